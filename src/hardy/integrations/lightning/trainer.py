"""The `Trainer` whose methods and hooks call those of a LightningModule."""

import inspect
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from hardy import seeds
from hardy.callbacks import Hook
from hardy.cluster import node_name
from hardy.config.loading import Config
from hardy.data.adapters import holds_loaders
from hardy.data.batch import Layout, Unit, ValidationNeeds
from hardy.distributed.context import RunContext
from hardy.distributed.gpu import open_gpu
from hardy.distributed.peers import Peers
from hardy.distributed.placement import find_placement
from hardy.errors import UsageError
from hardy.faults.classification import is_faulty_gpu
from hardy.integrations.lightning.checks import (
    defines,
    is_lightning,
    refuse_unsupported,
    with_lightning_defaults,
)
from hardy.integrations.lightning.log_state import LogState, missing_batches
from hardy.integrations.lightning.logs import Totals, forked_names, merged
from hardy.integrations.lightning.saved import CheckpointHooks, hyperparameters
from hardy.integrations.lightning.trainer_proxy import LightningState, TrainerProxy, call_hook
from hardy.launch.exits import exit_on_error
from hardy.launch.schedulers.job_files import give_up_node
from hardy.launch.standby.rank import Standby
from hardy.loop.spec import TrainerSpec
from hardy.parallel.strategy import Strategy
from hardy.state.metrics import state_names
from hardy.tensors import copy_tensors
from hardy.trainer import Trainer

_CPU = torch.device("cpu")
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")
_CALLED = (
    "prepare_data", "setup", "teardown", "configure_model", "configure_optimizers", "train_dataloader",
    "val_dataloader", "forward", "training_step", "validation_step", "on_fit_start", "on_fit_end",
    "on_before_backward", "on_save_checkpoint", "on_load_checkpoint", *_TRANSFER_HOOKS, *_GRADIENT_HOOKS,
    *(f"on_{stage}{part}_{edge}" for stage in ("train", "validation") for part in ("", "_epoch", "_batch")
      for edge in ("start", "end")),
)  # fmt: skip


class _Job(NamedTuple):
    """What the present call to `fit` or `validate` has joined."""

    context: RunContext
    strategy: Strategy
    saved_layout: Layout | None


class LightningTrainer(Trainer):
    """Trains a LightningModule: `LightningTrainer(cfg, module, datamodule).fit()`.

    `module` may also be a function that builds it, which then runs under `trainer.seed`.
    """

    def __init__(
        self,
        cfg: Any,
        module: Any,
        datamodule: Any = None,
        *,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        logger: Any = None,
    ) -> None:
        super().__init__(cfg)
        earlier = set(vars(self))
        for name in ("lightning.fabric.utilities.rank_zero", "lightning_fabric.utilities.rank_zero"):
            if name in sys.modules:  # It guessed when it was imported, and does not know every launcher.
                sys.modules[name].rank_zero_only.rank = self.rank
        if callable(module) and not isinstance(module, torch.nn.Module):
            self._seed_for_module()
            module = module()
        with exit_on_error():
            if not is_lightning(module, "LightningModule"):
                raise UsageError(f"LightningTrainer takes a LightningModule, not {type(module).__name__}.")
            if datamodule is not None and not is_lightning(datamodule, "LightningDataModule"):
                raise UsageError(
                    f"{type(datamodule).__name__} is no LightningDataModule. Pass loaders as train_dataloaders=."
                )
            refuse_unsupported(module, datamodule, _CALLED)
        self.model, self.datamodule = module, datamodule
        if defines(module, "on_save_checkpoint") or defines(module, "on_load_checkpoint"):
            self.checkpoint_hooks = CheckpointHooks(module)
        loggers = list(logger) if isinstance(logger, list | tuple) else [logger] if logger else []
        self.__lightning = LightningState(module, datamodule, loggers, train_loader=train_dataloaders)
        self._given_loaders = {"train_dataloader": train_dataloaders, "val_dataloader": val_dataloaders}
        # Checkpoints hold the datamodule's state as `_owners.0`, so this name must stay.
        self._owners = [owner for owner in (datamodule, module) if owner is not None]
        self._transfers = [(o, name) for name in _TRANSFER_HOOKS for o in self._first_to_define(name)]
        self.__log_state = LogState(self, self.__lightning, lambda: self._current.context)
        self._is_set_up = self._was_standby = False
        self._val_batches: dict[int, int] = {}
        self._val_totals: Totals = {}
        for owner in self._owners:
            owner.trainer = TrainerProxy(self, self.__lightning)
        self._hardy_private = frozenset(name for name in vars(self).keys() - earlier if name[0] == "_") | {
            "_current"
        }

    def _seed_for_module(self) -> None:
        key = seeds.derive(self.cfg.trainer.seed, "module")

        def seed_gpu() -> None:
            self._start_gpu()
            seeds.seed_gpu(key, self.device)

        if standby := Standby.if_waiting():
            standby.on_promotion.append(seed_gpu)
        else:
            seed_gpu()
        seeds.seed_all(key, _CPU)

    def _start_gpu(self) -> None:
        """Start CUDA, whose generator must exist to be seeded. This is before `fit` can handle a failed GPU."""
        with exit_on_error():
            try:
                open_gpu(self.device)
            except RuntimeError as error:
                if not is_faulty_gpu(error):
                    raise
                raise give_up_node(
                    f"The GPU of rank {self.rank} on {node_name()} has failed: {error}"
                ) from error

    # What to train

    def configure_model(self) -> Any:
        if not self._is_set_up:
            is_standby = self._was_standby = Standby.if_waiting() is not None
            if not is_standby:
                self._prepare_data(self._current.context.peers)
            elif self.world_size == 1:  # Else the live job has done it, and the others could not wait for it.
                self._prepare_data(Peers())
            # As if all had prepared.
            seeds.seed_all(seeds.derive(self.cfg.trainer.seed, "setup"), _CPU if is_standby else self.device)
            for owner in self._owners:
                owner.setup(stage="fit")
            self._call("configure_model")
            self._is_set_up = True
        self.__log_state.begin()
        return self.model

    def _prepare_data(self, peers: Peers, only_wait: bool = False) -> None:
        place = find_placement()
        for owner in self._owners:
            is_first = (place.local_rank if owner.prepare_data_per_node else place.rank) == 0
            peers.run_on_all("prepare", owner.prepare_data if is_first and not only_wait else type(None))

    def configure_optimizers(self) -> Any:
        optimizer, self.__lightning.schedulers = with_lightning_defaults(self._call("configure_optimizers"))
        return [optimizer], self.__lightning.schedulers

    def configure_loggers(self) -> Any:
        return self.__lightning.loggers

    def train_dataloader(self) -> Any:
        if (loader := self._loader("train_dataloader")) is None:
            raise UsageError("Define train_dataloader(), or pass a datamodule or train_dataloaders=.")
        if holds_loaders(loader):
            raise UsageError("hardy takes one training DataLoader, not several. Combine their datasets.")
        settings, saved = self._current.context.settings, self._current.saved_layout
        samples = settings.global_batch_size or (
            saved.per_step if saved and saved.unit is Unit.SAMPLES else None
        )
        each_round = (getattr(loader, "batch_size", None) or 0) * self.world_size
        self.__lightning.train_loader = loader
        self.__lightning.accumulation = (
            math.ceil(samples / each_round) if samples and each_round else settings.accumulate_grad_batches
        )
        return loader

    def val_dataloader(self) -> Any:
        lightning = self.__lightning
        if lightning.train_loader is not None and self._hardy_view().steps_per_epoch:
            most = (self.steps_per_epoch or 0) * lightning.accumulation
            own = (
                math.ceil(len(lightning.train_loader) / self.world_size)
                if lightning.accumulation > 1
                else most
            )
            lightning.batches_per_epoch = own if most - lightning.accumulation < own <= most else most
        given = self._loader("val_dataloader") if defines(self.model, "validation_step") else None
        lightning.val_loaders = given
        if not holds_loaders(given):
            return given
        loaders: Any = list(given.values()) if isinstance(given, Mapping) else given
        return loaders[0] if len(loaders) == 1 else loaders or None

    def _loader(self, name: str) -> Any:
        if self._given_loaders[name] is not None:
            return self._given_loaders[name]
        return next((getattr(owner, name)() for owner in self._first_to_define(name)), None)

    def _first_to_define(self, name: str) -> list[Any]:
        return [owner for owner in self._owners if defines(owner, name)][:1]

    # Steps

    def training_step(self, batch: Any) -> Any:
        lightning = self.__lightning
        self.__log_state.reload_if_replaced(in_step=True)
        turn = min(len(self.__log_state.micro_batches), lightning.accumulation - 1)
        lightning.batch_idx = index = (
            self.step - self.__log_state.stored["epoch_began"]
        ) * lightning.accumulation + turn
        lightning.logs.batch = batch = self._transfer(batch, 0)
        if self._call("on_train_batch_start", batch, index) == -1:
            raise UsageError("on_train_batch_start() returned -1. hardy cannot end an epoch early.")
        returned = self._call("training_step", batch, index)
        outputs = {} if returned is None else {"loss": returned}
        outputs = dict(returned) if isinstance(returned, Mapping) else outputs
        if isinstance(loss := outputs.get("loss"), torch.Tensor):
            self._call("on_before_backward", loss)
        if turn < lightning.accumulation - 1 and defines(self.model, "on_train_batch_end"):
            # A CUDA graph writes the next micro-batch's results to the same memory.
            outputs |= copy_tensors({k: v for k, v in outputs.items() if getattr(v, "requires_grad", False)})
        elif isinstance(loss, torch.Tensor):
            outputs["loss"] = loss.detach()
        self.__log_state.micro_batches.append((outputs, batch, index))
        self.__log_state.send_to_host()
        return None if returned is None else {"loss": loss}

    def on_before_update(self) -> None:
        self.__log_state.reload_if_replaced(in_step=True)
        self._call("on_after_backward")
        self._call("on_before_optimizer_step", self.optimizers[0])
        self.__log_state.send_to_host()

    def on_after_update(self) -> None:
        self.__log_state.reload_if_replaced(in_step=True)
        self._end_batches(micro_batches := self.__log_state.micro_batches)
        batches_by_rank = self.__log_state.sync_step()
        if len(set(batches_by_rank)) > 1 and defines(self.model, "on_train_batch_end"):
            # A rank with fewer batches ran the hook less often, and its moving average, say, would lag.
            if self._current.strategy.shards > 1:  # No other rank has its shard to send.
                self._end_batches(missing_batches(micro_batches, batches_by_rank, self.rank, self.device))
                self.__log_state.reload()  # Their metrics have been counted.
            of_metrics, named = state_names(self.model.named_modules()), self.model.state_dict().items()
            tensors = [t for name, t in named if isinstance(t, torch.Tensor) and name not in of_metrics]
            self._current.strategy.broadcast(tensors)

    def _end_batches(self, micro_batches: list[tuple[Any, Any, int]]) -> None:
        self.__lightning.has_updated = True
        for outputs, batch, index in micro_batches:
            self.__lightning.logs.batch = batch
            self._call("on_train_batch_end", outputs, batch, index)
        self.__lightning.has_updated, self.__lightning.logs.batch = False, None

    def validation_step(self, batch: Any) -> None:
        self._begin_validation()
        logs, loader = self.__lightning.logs, int(self.val_name or 0)
        logs.loader = None if self.val_name is None else loader
        index, before = self._val_batches.get(loader, 0), self.__log_state.metrics.copy()
        several = () if self.val_name is None else (loader,)
        try:
            logs.batch = batch = self._transfer(batch, loader)
            self._call("on_validation_batch_start", batch, index, *several)
            outputs = self._call("validation_step", batch, index, *several)
            self._call("on_validation_batch_end", outputs, batch, index, *several)
            logged = logs.take()
        except Exception:  # The batch is tried again, and must count once.
            logs.clear()
            self.__log_state.metrics.load({}, before)
            raise
        finally:
            logs.loader = logs.batch = None
        self._val_batches[loader] = index + 1
        self._val_totals = merged([self._val_totals, logged["step"] | logged["epoch"]])

    def _transfer(self, batch: Any, loader: int) -> Any:
        for owner, name in self._transfers:
            device = (self.device,) if name == "transfer_batch_to_device" else ()
            batch = getattr(owner, name)(batch, *device, loader)
        return batch

    # Between steps

    def on_fit_start(self) -> None:
        self.__log_state.reload_if_replaced()
        self._call("on_fit_start")
        self._call("on_train_start")
        if self.step == 0:
            self.__log_state.sync_hooks()
        else:  # These hooks often reset metrics, which an undisturbed run would not have done here.
            self.__log_state.reload()

    def on_epoch_start(self) -> None:
        self.__log_state.reload_if_replaced()
        self.__log_state.stored["epoch_began"] = self.step
        self._call("on_train_epoch_start")
        self.__log_state.sync_hooks()
        self.__log_state.await_monitors()

    def _begin_validation(self) -> None:
        """Call the hooks that open a validation. Unless it is sharded, a rank learns of one with its first batch."""
        if self.__lightning.stage != "validate":
            self.__log_state.reload_if_replaced()
            self.__lightning.stage, self._val_batches = "validate", {}
            self._call("on_validation_start")
            self._call("on_validation_epoch_start")
            self._val_totals = self.__lightning.logs.take()["epoch"]

    def on_validation_end(self, metrics: dict[str, float]) -> None:
        with _evaluating(self.model):
            self._begin_validation()
            totals = merged(self._current.context.peers.gather("validation totals", self._val_totals))
            totals, values = self.__log_state.close_epoch(totals, "on_validation_epoch_end")
            metrics.update(values | forked_names(values, totals, "epoch"))
            self._call("on_validation_end")
        self.__log_state.sync()
        self.__lightning.stage, self.__lightning.metrics = "train", {}

    def on_epoch_end(self) -> None:
        self.__log_state.close_training_epoch()
        self.__log_state.require_monitors()

    def on_fit_end(self) -> None:
        if self._hardy_view().progress.epoch_started:  # As Lightning does when max_steps cuts an epoch short.
            self.__log_state.close_training_epoch()
        self.__log_state.reload_if_replaced()
        self._call("on_train_end")
        self._call("on_fit_end")
        for owner in self._owners:
            owner.teardown(stage="fit")
        self._is_set_up = not any(defines(owner, "teardown") for owner in self._owners)

    def _call(self, name: str, *args: Any) -> Any:
        return call_hook(self.model, name, *args)

    # For hardy's loop

    def _hardy_config(self) -> Config:
        config = super()._hardy_config()
        owners = {"hparams": self.model, "datamodule.hparams": self.datamodule}
        return replace(config, flat=hyperparameters(owners, config.flat) | config.flat)

    def _hardy_start_up(self) -> dict[str, Callable[[], Any]]:
        """This includes `setup`. The loaders depend on the checkpoint's batch size, which is not known yet."""
        return {"configure_model": self.configure_model}

    def _hardy_spec(
        self, context: RunContext, strategy: Strategy, saved_layout: Layout | None
    ) -> TrainerSpec:
        self._current, self.__lightning.stage = _Job(context, strategy, saved_layout), None
        if self._was_standby:  # Another node may have had none, and waits for this one.
            self._was_standby = False
            self._prepare_data(context.peers, only_wait=True)
        spec = super()._hardy_spec(context, strategy, saved_layout)
        hooks = dict(spec.hooks)
        is_plain = type(self).on_before_update is LightningTrainer.on_before_update
        if is_plain and not any(defines(self.model, name) for name in _GRADIENT_HOOKS):
            del hooks[Hook.BEFORE_UPDATE]  # It costs a second vote.
        if strategy.shards > 1:  # They may swap weights in, which all ranks must do, and not in a step.
            hooks[Hook.VALIDATION_START] = self._begin_validation
        trains = self.__lightning.train_loader is not None or self._first_to_define("train_dataloader")
        loader = spec.train_dataloader if trains else None
        needs = _validation_needs(self.model)
        return replace(spec, hooks=hooks, train_dataloader=loader, is_lightning=True, validation_needs=needs)


def _validation_needs(module: Any) -> ValidationNeeds:
    """Lightning gives all ranks equally many batches. This hook usually stacks their outputs, and may gather those."""
    if not defines(module, "on_validation_epoch_end"):
        return ValidationNeeds.NOTHING
    code = getattr(inspect.unwrap(module.on_validation_epoch_end), "__code__", None)
    gathers = code is not None and "all_gather" in code.co_names
    return ValidationNeeds.EQUAL_COUNTS if gathers else ValidationNeeds.A_BATCH_EACH


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, mode in modes:
            module.training = mode
