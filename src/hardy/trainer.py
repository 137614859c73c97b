"""The class that users subclass."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, cast

import torch
from omegaconf import DictConfig
from torch.optim import Optimizer

from hardy import compat, fsdp_compat
from hardy.callbacks import Callback, Hook, bind_callback, hooks_of, overrides
from hardy.cluster import current_job, use_granted_gpus
from hardy.config.loading import Config, prepare
from hardy.config.settings import ValidationSettings
from hardy.data.batch import Layout
from hardy.distributed.context import RunContext
from hardy.distributed.placement import choose_device, find_placement
from hardy.errors import Failed, UsageError
from hardy.launch.exits import exit_on_error
from hardy.launch.standby.rank import Standby
from hardy.loop.callback_checks import read_callbacks
from hardy.loop.fit import fit
from hardy.loop.result import Result
from hardy.loop.session import Session, run_in_session
from hardy.loop.spec import MakeSpec, TrainerSpec
from hardy.loop.start_up import METHODS, StartUp
from hardy.loop.validate import validate
from hardy.parallel.full_state import full_state_dict
from hardy.parallel.strategy import Strategy
from hardy.prediction.job import Prediction, PredictionJob
from hardy.progress import Progress
from hardy.rundir.events import notice
from hardy.rundir.storage import Folder, open_folder
from hardy.step.view import TrainerView

if TYPE_CHECKING:
    from lightning.fabric import Fabric
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")
Loader = Iterable[Any] | Callable[[], Any]


class _assignable_property(Generic[T]):
    """A property that a subclass may assign to, since one written for an earlier release may use its name."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        return cast(T, self) if instance is None else self._read(instance)


class Trainer:
    """Override `configure_model`, `configure_optimizers`, `train_dataloader` and `training_step`; call `fit`.

    Any attribute with `state_dict` and `load_state_dict` is checkpointed, and so are `state` and `rank_state`.
    """

    model: Any
    """What `configure_model` returned: the plain module, on its device."""

    _hardy_private: frozenset[str] = frozenset()
    """Attributes that an integration keeps for itself, which `hardy drill` does not take for the user's."""

    def __init__(self, cfg: Mapping[Any, Any] | DictConfig | str | os.PathLike[str] | None = None) -> None:
        with exit_on_error():
            compat.require()
            config = prepare(cfg)
            if config.settings.strategy == "fsdp":
                compat.require(fsdp_compat.OLDEST, "trainer.strategy=fsdp", "trainer.strategy=ddp")
            if (job := current_job()) and job.array_task:
                own = f"{config.settings.run_dir.rstrip('/')}/task-{job.array_task}"
                config = replace(config, settings=replace(config.settings, run_dir=own))
            self.__config = config
            self.__run_dir = open_folder(config.settings.run_dir)
            self.__place = find_placement()
            use_granted_gpus(torch.cuda.device_count)
            self.__device = choose_device(
                config.settings.accelerator, self.__place, torch.cuda.device_count()
            )
        self.__view, self.__has_model, self.__is_running = TrainerView(), False, False
        self.__strategy = Strategy()
        self.cfg: DictConfig = config.tree
        self.state: dict[str, Any] = {}
        """Plain values and tensors to checkpoint. The same on all ranks."""
        self.rank_state: dict[str, Any] = {}
        """The same, for what differs between ranks."""

    # What to train

    def configure_model(self) -> Any:
        """Return the module, or a dict of modules."""
        raise self.__missing("configure_model")

    def shard_model(self, mesh: "DeviceMesh") -> None:
        """Optionally call `fully_shard(module, mesh=mesh)`, under `trainer.strategy=fsdp`.

        hardy then shards the repeated blocks of each module that this has not touched, and every root.
        """

    def configure_optimizers(self) -> Any:
        """Return an optimizer, or any of Lightning's forms. A scheduler must state its interval."""
        raise self.__missing("configure_optimizers")

    def train_dataloader(self) -> Loader:
        """Return an ordinary DataLoader over the whole dataset. hardy shards and resumes it.

        Any other iterable of batches works too, and so does a function that gives one batch at each call.
        """
        raise self.__missing("train_dataloader")

    def val_dataloader(self) -> Loader | Mapping[str, Loader] | None:
        """Optionally return a DataLoader, or a dict of them."""
        return None

    def training_step(self, batch: Any) -> Any:
        """Return the loss, a dict with "loss" and values to log, or None to leave this micro-batch out."""
        raise self.__missing("training_step")

    def validation_step(self, batch: Any) -> Any:
        """Return a dict of batch means, or of tensors with one value for each sample."""
        raise self.__missing("validation_step")

    def test_dataloader(self) -> Loader | Mapping[str, Loader] | None:
        """For `test`: a DataLoader, or a dict of them."""
        return None

    def test_step(self, batch: Any) -> Any:
        """As `validation_step`, which is also the default."""
        return self.validation_step(batch)

    def predict_dataloader(self) -> Loader:
        """For `predict`: an ordinary DataLoader over the whole dataset."""
        raise self.__missing("predict_dataloader")

    def predict_step(self, batch: Any) -> Any:
        """Return a dict of tensors or lists, each with one entry for each sample."""
        raise self.__missing("predict_step")

    def configure_callbacks(self) -> Callback | Iterable[Callback] | None:
        """Optionally return callbacks. Their hooks are called in this order, after the trainer's own."""
        return None

    def configure_loggers(self) -> Any:
        """Optionally return a Fabric or Lightning logger, or a list of them. Called on rank 0."""
        return None

    def classify_error(self, error: BaseException) -> Literal["retry", "skip", "stop"] | None:
        """Decide what an error in a sample or a step means. None leaves it to hardy."""
        return None

    # Hooks, which run on every rank

    def on_fit_start(self) -> None:
        """Called after restoring, each time the process starts."""

    def on_epoch_start(self) -> None:
        """Called before an epoch's first batch is loaded."""

    def on_before_update(self) -> None:
        """Called when the gradients are reduced and unscaled, and not yet clipped."""

    def on_after_update(self) -> None:
        """Called after each update that was applied. `step_outputs` holds what the step returned."""

    def on_validation_end(self, metrics: dict[str, float]) -> None:
        """Called after each validation, in eval mode. What is logged here can be monitored like its metrics."""

    def on_test_end(self, metrics: dict[str, float]) -> None:
        """Called after `test`. If it is not overridden, `on_validation_end` is called instead."""

    def on_epoch_end(self) -> None:
        """Called after the epoch's validation."""

    def on_fit_end(self) -> None:
        """Called once, when training is complete."""

    # Running

    def fit(self) -> Result:
        """Train, or resume training. Returns only when training is complete; otherwise the process exits."""
        return self._hardy_fit(self._hardy_spec)

    def validate(self, checkpoint: str | os.PathLike[str] | None = None) -> dict[str, float]:
        """Evaluate "latest", "best" or a path. By default: the model as it is after `fit`, else the latest."""
        self.__check_ready()
        work = partial(validate, self._hardy_spec, _location(checkpoint), self.__has_model)
        return self.__run(work, self._hardy_config(), self.__run_dir, self.__view.progress)

    def test(self, checkpoint: str | os.PathLike[str] | None = None) -> dict[str, float]:
        """As `validate`, on the whole of `test_dataloader`. The metrics are called `test/NAME`."""
        self.__check_ready()
        config = self._hardy_config()
        config = replace(config, settings=replace(config.settings, validation=ValidationSettings()))
        work = partial(validate, self._hardy_test_spec, _location(checkpoint), self.__has_model)
        return self.__run(work, config, self.__run_dir, self.__view.progress)

    def predict(
        self, output: str | os.PathLike[str], checkpoint: str | os.PathLike[str] | None = None
    ) -> Prediction:
        """Write what `predict_step` returns to a folder or URL as Parquet, or resume that. See `validate`."""
        self.__check_ready()
        with exit_on_error():
            job = PredictionJob(
                self._hardy_spec,
                os.fspath(output),
                _location(checkpoint),
                self.__has_model,
                self.__run_dir,
                self.__view.progress,
            )
            folder = job.folder
        return self.__run(job.run, self._hardy_config(), folder, Progress())

    def log(self, name: str, value: float | torch.Tensor) -> None:
        """Record a number, without waiting for the device. In a step it is averaged like a returned value."""
        self.__view.log.add(name, value)

    def collect(self, name: str, values: Any) -> None:
        """In a validation or test step: keep a tensor or a list with one entry for each sample, for `collected`."""
        self.__view.collecting.add(name, values)

    @_assignable_property
    def collected(self) -> dict[str, Any]:
        """In `on_validation_end`: what all ranks have collected, in the dataset's order and on the CPU."""
        if self.__view.collected is None:
            raise Failed("self.collected exists only in on_validation_end, and after validate() or test().")
        return self.__view.collected

    def full_state_dict(self) -> dict[str, Any]:
        """A copy of the model's `state_dict` on rank 0's host, with whole tensors. The other ranks get {}."""
        return full_state_dict(self.model, self.__strategy, is_wanted=self.rank == 0)

    # The run's progress and place

    @property
    def step(self) -> int:
        """Global batches finished, skipped ones included."""
        return self.__view.progress.step

    @property
    def updates(self) -> int:
        return self.__view.progress.updates

    @property
    def epoch(self) -> int:
        return self.__view.progress.epoch

    @property
    def steps_per_epoch(self) -> int | None:
        """The steps in one epoch, or None if the loader has no length."""
        return self.__sized("steps_per_epoch").steps_per_epoch

    @property
    def total_steps(self) -> int | None:
        """The steps in the whole run, or None if the loader has no length and there is no `max_steps`."""
        return self.__sized("total_steps").total_steps

    @_assignable_property
    def global_batch_size(self) -> int | None:
        """The samples in a full step over all ranks, or None if the loader has no batch size."""
        return self.__sized("global_batch_size").global_batch_size

    @_assignable_property
    def loggers(self) -> list[Any]:
        """From `on_fit_start` on: what `configure_loggers` returned. It is empty on all ranks but 0."""
        return self.__view.loggers

    @property
    def optimizers(self) -> list[Optimizer]:
        return self.__view.optimizers

    @property
    def step_outputs(self) -> list[dict[str, Any]]:
        """In `on_after_update`: what each of this rank's micro-batches returned, detached."""
        return self.__view.step_outputs

    @property
    def val_name(self) -> str | None:
        """In `validation_step`: the loader's key, if `val_dataloader` returned a dict."""
        return self.__view.val_name

    @property
    def run_dir(self) -> str:
        return str(self.__run_dir)

    @property
    def rank(self) -> int:
        return self.__place.rank

    @property
    def world_size(self) -> int:
        return self.__place.world_size

    @property
    def device(self) -> torch.device:
        return self.__device

    @cached_property
    def fabric(self) -> "Fabric":
        """A Fabric for collectives such as `all_gather`. Do not use its `setup`, `backward` or `save`."""
        from hardy.distributed.fabric import make_fabric

        return make_fabric(self.__place, self.__device, self.__config.settings.precision)

    # For hardy's own tools. The prefix keeps these apart from a subclass's names.

    def _hardy_fit(self, make_spec: MakeSpec) -> Result:
        self.__check_ready()
        config = self._hardy_config()  # First, since the start-up may change it.
        settings = config.settings
        with exit_on_error():
            if not (settings.max_epochs or settings.max_steps or settings.early_stopping.patience):
                raise UsageError("Say how long to train: set trainer.max_epochs or trainer.max_steps.")
            for name in ("configure_model", "train_dataloader", "configure_optimizers"):
                if not self.__overrides(name):
                    raise self.__missing(name)
        self.__view, start_up = TrainerView(), StartUp()
        if standby := Standby.if_waiting():
            start_up.prepare(standby, self._hardy_start_up(), vars(self), settings.seed, self.__place)
        return self.__run(partial(fit, make_spec, start_up), config, self.__run_dir, self.__view.progress)

    def _hardy_start_up(self) -> dict[str, Callable[[], Any]]:
        """The methods that a standby may call before it joins the job."""
        return {name: getattr(self, name) for name in METHODS}

    def _hardy_config(self) -> Config:
        return self.__config

    def _hardy_spec(
        self, context: RunContext, strategy: Strategy, saved_layout: Layout | None
    ) -> TrainerSpec:
        if strategy.shards > 1:  # Otherwise it is not needed after the run, and would keep its sockets open.
            self.__strategy = strategy
        return TrainerSpec(
            trainer_class=type(self),
            namespace=vars(self),
            view=self.__view,
            configure_model=self.configure_model,
            configure_optimizers=self.configure_optimizers,
            configure_loggers=self.configure_loggers,
            train_dataloader=self.train_dataloader if self.__overrides("train_dataloader") else None,
            val_dataloader=self.val_dataloader,
            training_step=self.training_step,
            validation_step=self.validation_step,
            classify_error=self.classify_error,
            hooks=hooks_of(self, Trainer, "val"),
            fabric=lambda: self.fabric,
            shard_model=self.shard_model,
            configure_callbacks=partial(
                read_callbacks, self.configure_callbacks, lambda text: context.recorder.record(notice(text))
            ),
            bind_callback=partial(bind_callback, self, "val"),
            predict_dataloader=self.predict_dataloader,
            predict_step=self.predict_step,
        )

    def _hardy_test_spec(
        self, context: RunContext, strategy: Strategy, saved_layout: Layout | None
    ) -> TrainerSpec:
        spec = self._hardy_spec(context, strategy, saved_layout)
        hooks = {
            hook: own for hook, own in hooks_of(self, Trainer, "test").items() if hook is Hook.VALIDATION_END
        }
        return replace(
            spec,
            split="test",
            val_dataloader=self.test_dataloader,
            validation_step=self.test_step,
            hooks=dict(spec.hooks) | hooks,
            bind_callback=partial(bind_callback, self, "test"),
        )

    def _hardy_view(self) -> TrainerView:
        return self.__view

    def __check_ready(self) -> None:
        if "cfg" not in vars(self) or "rank_state" not in vars(self):
            with exit_on_error():
                raise UsageError(f"{type(self).__name__}.__init__ must call super().__init__(cfg).")
        if self.__is_running:
            raise UsageError(
                "fit(), validate(), test() and predict() cannot be called from a hook or a step. "
                "See trainer.validation.every_steps."
            )

    def __run(self, work: Callable[[Session], T], config: Config, folder: Folder, progress: Progress) -> T:
        if Standby.current:
            Standby.current.wait()
            self.__place = find_placement()  # Only now is the port known.
        self.__is_running = True
        try:
            result = run_in_session(config, folder, self.__place, self.__device, progress, work)
        finally:
            self.__is_running = False
        self.__has_model = True
        return result

    def __overrides(self, name: str) -> bool:
        return overrides(self, Trainer, name)

    def __missing(self, name: str) -> UsageError:
        return UsageError(f"{type(self).__name__} must define {name}().")

    def __sized(self, name: str) -> TrainerView:
        if not self.__view.has_data:
            raise Failed(
                f"self.{name} is known only after train_dataloader(). Use it in configure_optimizers() or later. "
                "A job that only predicts calls neither."
            )
        return self.__view


def _location(checkpoint: str | os.PathLike[str] | None) -> str | None:
    return None if checkpoint is None else os.fspath(checkpoint)
