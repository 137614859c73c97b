"""What a LightningModule finds as `self.trainer`."""

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from hardy.errors import Failed, UsageError
from hardy.integrations.lightning.inspection import defines, implements
from hardy.integrations.lightning.logs import LogBuffer
from hardy.integrations.lightning.manual import ManualStrategy
from hardy.trainer import Trainer

_TO_TENSOR = "_LightningModule__to_tensor"


class Unsupported(UsageError, AttributeError):
    """An attribute that the proxy lacks. It is an AttributeError too, so that `hasattr` works."""


@dataclass
class LightningState:
    """What the adapter keeps current for the proxy."""

    module: Any
    datamodule: Any
    loggers: list[Any]
    callbacks: list[Any] = field(default_factory=list)
    """Those that are called."""
    given_callbacks: list[Any] = field(default_factory=list)
    manual: ManualStrategy | None = None
    function: str = "fit"
    """Or `test`, or `predict`."""
    logs: LogBuffer = field(default_factory=LogBuffer)
    stage: str | None = None
    """`train`, `validate`, `test` or `predict`."""
    batch_idx: int = 0
    has_updated: bool = False
    """Between the update and the end of its step, when Lightning has counted it and hardy has not."""
    accumulation: int = 1
    batches_per_epoch: int | None = None
    train_loader: Any = None
    val_loaders: Any = None
    test_loaders: Any = None
    predict_loader: Any = None
    schedulers: list[dict[str, Any]] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    """Those that the run's own do not hold yet."""

    def has_hook(self, name: str) -> bool:
        return defines(self.module, name) or self.callbacks_have(name)

    def callbacks_have(self, name: str) -> bool:
        return any(implements(callback, name) for callback in self.callbacks)

    def call(self, name: str, *args: Any) -> Any:
        """Call the callbacks' hook and then the module's. A step may leave out `batch_idx`."""
        module, hook = self.module, getattr(self.module, name)
        if name.endswith("_step") and not name.startswith("on_"):
            kinds = [parameter.kind for parameter in inspect.signature(hook).parameters.values()]
            args = args[:1] if kinds == [inspect.Parameter.POSITIONAL_OR_KEYWORD] else args
        with self.in_hook(name):
            for callback in self.callbacks if name.startswith("on_") else ():
                getattr(callback, name)(module.trainer, module, *args)
            return hook(*args)

    @contextmanager
    def in_hook(self, name: str) -> Iterator[None]:
        """`self.log` takes its defaults from the hook. Under manual optimization, hooks run inside the step."""
        module, outer = self.module, self.module._current_fx_name
        module._current_fx_name = name
        vars(module)[_TO_TENSOR] = partial(_to_tensor, module)
        try:
            yield
        finally:
            module._current_fx_name = outer
            if outer is None:
                vars(module).pop(_TO_TENSOR, None)


def _to_tensor(module: Any, value: Any, name: str) -> Any:
    """Keep a logged float on the host. Lightning puts it on the GPU, with a copy that waits for the device."""
    if not isinstance(value, torch.Tensor):
        value = torch.tensor(value, dtype=torch.promote_types(torch.get_default_dtype(), torch.float32))
    return getattr(type(module), _TO_TENSOR)(module, value, name)


class _Strategy:
    def __init__(self, trainer: Trainer, lightning: LightningState) -> None:
        self._trainer, self._lightning = trainer, lightning

    @property
    def _lightning_optimizers(self) -> list[Any]:
        return self._lightning.manual.optimizers if self._lightning.manual else self._trainer.optimizers

    def backward(self, *args: Any, **kwargs: Any) -> Any:
        assert self._lightning.manual is not None  # The module has checked that.
        return self._lightning.manual.backward(*args, **kwargs)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return self._trainer.fabric.strategy.all_reduce(tensor, group, reduce_op)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer.fabric.strategy, name)


def _reads(read: Any) -> Any:
    return property(lambda self: read(self._hardy, self._lightning))


def _optimizer_steps(trainer: Trainer) -> int:
    return int(trainer.state.get("lightning", {}).get("optimizer_steps", 0))


def _always(value: Any) -> Any:
    return property(lambda _: value)


class TrainerProxy:
    """Replaces Lightning's trainer. Attributes are read-only properties, so start-up can tell which exist."""

    __slots__ = ("_hardy", "_lightning", "_logger_connector", "_strategy")

    def __init__(self, trainer: Trainer, lightning: LightningState) -> None:
        self._hardy, self._lightning, self._strategy = trainer, lightning, _Strategy(trainer, lightning)
        self._logger_connector = SimpleNamespace(should_reset_tensors=lambda _: False)

    current_epoch = _reads(lambda t, f: t.epoch)
    global_step = _reads(lambda t, f: _optimizer_steps(t) if f.manual else t.step + f.has_updated)
    max_epochs = _reads(lambda t, f: t.cfg.trainer.max_epochs or -1)
    max_steps = _reads(lambda t, f: t.cfg.trainer.max_steps or -1)
    accumulate_grad_batches = _reads(lambda t, f: f.accumulation)
    gradient_clip_val = _reads(lambda t, f: t.cfg.trainer.gradient_clip_val)
    precision = _reads(lambda t, f: t.cfg.trainer.precision)
    num_training_batches = _reads(lambda t, f: f.batches_per_epoch or math.inf)
    is_last_batch = _reads(lambda t, f: f.batch_idx + 1 == f.batches_per_epoch)
    training = _reads(lambda t, f: f.stage == "train")
    validating = _reads(lambda t, f: f.stage == "validate")
    testing = _reads(lambda t, f: f.stage == "test")
    predicting = _reads(lambda t, f: f.stage == "predict")
    evaluating = _reads(lambda t, f: f.stage in ("validate", "test"))
    state = _reads(lambda t, f: SimpleNamespace(fn=f.function, stage=f.stage))
    sanity_checking = fast_dev_run = barebones = interrupted = _always(False)
    limit_train_batches = _always(1.0)
    log_every_n_steps = _always(1)
    progress_bar_callback = ckpt_path = gradient_clip_algorithm = _always(None)
    callbacks = _reads(lambda t, f: f.given_callbacks)
    check_val_every_n_epoch = _reads(lambda t, f: t.cfg.trainer.validation.every_epochs or 1)

    global_rank = _reads(lambda t, f: t.rank)
    world_size = _reads(lambda t, f: t.world_size)
    is_global_zero = _reads(lambda t, f: t.rank == 0)
    local_rank = _reads(lambda t, f: t.fabric.local_rank)
    num_devices = _reads(lambda t, f: t.fabric.strategy.num_processes if t.world_size > 1 else 1)
    num_nodes = _reads(lambda t, f: t.fabric.strategy.num_nodes if t.world_size > 1 else 1)
    node_rank = _reads(lambda t, f: t.fabric.node_rank)

    model = lightning_module = _reads(lambda t, f: f.module)
    datamodule = _reads(lambda t, f: f.datamodule)
    train_dataloader = _reads(lambda t, f: f.train_loader)
    val_dataloaders = _reads(lambda t, f: f.val_loaders)
    test_dataloaders = _reads(lambda t, f: f.test_loaders)
    predict_dataloaders = _reads(lambda t, f: f.predict_loader)
    optimizers = _reads(lambda t, f: t.optimizers)
    lr_scheduler_configs = _reads(lambda t, f: [SimpleNamespace(**config) for config in f.schedulers])
    loggers = _reads(lambda t, f: f.loggers)
    logger = _reads(lambda t, f: f.loggers[0] if f.loggers else None)
    default_root_dir = log_dir = _reads(lambda t, f: t.run_dir)

    _results = _reads(lambda t, f: f.logs)
    _accelerator_connector = _reads(lambda t, f: SimpleNamespace(is_distributed=t.world_size > 1))

    @property
    def strategy(self) -> _Strategy:
        return self._strategy

    @property
    def estimated_stepping_batches(self) -> int:
        try:
            total = self._hardy.total_steps
        except Failed:
            raise UsageError(
                "self.trainer.estimated_stepping_batches is known only after train_dataloader(). "
                "Use it in configure_optimizers() or later."
            ) from None
        if total is None:
            raise UsageError("self.trainer.estimated_stepping_batches is unknown: set trainer.max_steps.")
        return total

    @property
    def callback_metrics(self) -> dict[str, torch.Tensor]:
        known = self._hardy._hardy_view().progress.metrics | self._lightning.metrics
        return {name: torch.tensor(value) for name, value in known.items()}

    logged_metrics = progress_bar_metrics = callback_metrics

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self._hardy.rank == 0:
            print(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "precision_plugin" and self._lightning.manual:  # For the module's `clip_gradients` alone.
            return self._lightning.manual
        raise Unsupported(
            f"self.trainer.{name} is not supported: hardy's replacement for Lightning's trainer does not have it."
        )
