"""The `Trainer` whose methods and hooks call those of a LightningModule."""

import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from hardy import seeds
from hardy.callbacks import Callback, Hook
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
from hardy.integrations.lightning.adoption import adopt
from hardy.integrations.lightning.callback_state import Saved, register
from hardy.integrations.lightning.callbacks import sort_callbacks, with_settings
from hardy.integrations.lightning.checks import manual_problems, refuse_unsupported, require_methods
from hardy.integrations.lightning.evaluation import EvaluationHooks
from hardy.integrations.lightning.inspection import defines, implements, is_lightning
from hardy.integrations.lightning.log_state import Job, LogState, missing_batches
from hardy.integrations.lightning.manual import ManualStrategy
from hardy.integrations.lightning.optimizers import with_lightning_defaults
from hardy.integrations.lightning.saved import CheckpointHooks, hyperparameters
from hardy.integrations.lightning.trainer_proxy import LightningState, TrainerProxy
from hardy.launch.exits import exit_on_error
from hardy.launch.schedulers.job_files import give_up_node
from hardy.launch.standby.rank import Standby
from hardy.loop.result import Result
from hardy.loop.spec import MakeSpec, TrainerSpec
from hardy.parallel.strategy import Strategy
from hardy.prediction.job import Prediction
from hardy.rundir.events import notice
from hardy.state.metrics import state_names
from hardy.tensors import copy_tensors
from hardy.trainer import Trainer

_CPU = torch.device("cpu")
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_GRADIENT_HOOKS = ("on_after_backward", "on_before_optimizer_step")
_CHECKPOINT_HOOKS = ("on_save_checkpoint", "on_load_checkpoint")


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
        test_dataloaders: Any = None,
        predict_dataloaders: Any = None,
        logger: Any = None,
        callbacks: Any = None,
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
        loggers = list(logger) if isinstance(logger, list | tuple) else [logger] if logger else []
        has_loader = val_dataloaders is not None or any(
            defines(o, "val_dataloader") for o in (module, datamodule)
        )
        validates = has_loader and defines(module, "validation_step")
        self._sorted = found = sort_callbacks(callbacks, module.configure_callbacks(), validates)
        self.__lightning = lightning = LightningState(
            module, datamodule, loggers, found.called, found.every, train_loader=train_dataloaders
        )
        if not module.automatic_optimization:
            lightning.manual = ManualStrategy(self, module, lightning.call)
        self.model, self.datamodule = module, datamodule
        if any(map(lightning.has_hook, _CHECKPOINT_HOOKS)):
            with_hooks = [c for c in found.called if any(implements(c, name) for name in _CHECKPOINT_HOOKS)]
            self.checkpoint_hooks = CheckpointHooks(module, with_hooks)
        self._given_loaders = {
            "train_dataloader": train_dataloaders,
            "val_dataloader": val_dataloaders,
            "test_dataloader": test_dataloaders,
            "predict_dataloader": predict_dataloaders,
        }
        # Checkpoints hold the datamodule's state as `_owners.0`, so this name must stay.
        self._owners = [owner for owner in (datamodule, module) if owner is not None]
        self._transfers = [(o, name) for name in _TRANSFER_HOOKS for o in self._first_to_define(name)]
        registered = [register(callback, self.rank, self.device) for callback in found.called]
        found.of_hardy[:0] = registered
        saved = [callback for callback in registered if isinstance(callback, Saved)]
        self.__log_state = LogState(self, lightning, lambda: self._current, saved)
        self._validation, self._test = (
            EvaluationHooks(stage, lightning, self.__log_state, self._transfer)
            for stage in ("validate", "test")
        )
        self._set_up_for: set[str] = set()
        self._was_standby = self._has_announced = False
        for callback in found.called:
            callback.log, callback.log_dict = module.log, module.log_dict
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
        self._set_up()
        self.__log_state.begin()
        return self.model

    def _set_up(self) -> None:
        if (stage := self.__lightning.function) in self._set_up_for:
            return
        is_standby = self._was_standby = Standby.if_waiting() is not None
        if not is_standby:
            self._prepare_data(self._current.context.peers)
        elif self.world_size == 1:  # Else the live job has done it, and the others could not wait for it.
            self._prepare_data(Peers())
        # As if all had prepared.
        seeds.seed_all(seeds.derive(self.cfg.trainer.seed, "setup"), _CPU if is_standby else self.device)
        self._call_for_stage("setup")
        self._call("configure_model")
        self._set_up_for.add(stage)

    def _tear_down(self) -> None:
        self._call_for_stage("teardown")
        if self.__lightning.has_hook("teardown") or defines(self.datamodule, "teardown"):
            self._set_up_for.discard(self.__lightning.function)

    def _call_for_stage(self, name: str) -> None:
        stage = self.__lightning.function
        if self.datamodule is not None:
            getattr(self.datamodule, name)(stage=stage)
        for callback in self.__lightning.callbacks:
            getattr(callback, name)(self.model.trainer, self.model, stage=stage)
        getattr(self.model, name)(stage=stage)

    def _prepare_data(self, peers: Peers, only_wait: bool = False) -> None:
        place = find_placement()
        for owner in self._owners:
            is_first = (place.local_rank if owner.prepare_data_per_node else place.rank) == 0
            peers.run_on_all("prepare", owner.prepare_data if is_first and not only_wait else type(None))

    def configure_optimizers(self) -> Any:
        lightning, given = self.__lightning, self._call("configure_optimizers")
        optimizers, lightning.schedulers = with_lightning_defaults(given, lightning.manual is not None)
        if lightning.manual is None:
            return optimizers, lightning.schedulers
        lightning.manual.wrap(optimizers)
        self.lr_schedulers = [
            config["scheduler"] for config in lightning.schedulers
        ]  # Saved as an attribute.
        return optimizers, []

    def configure_callbacks(self) -> list[Callback]:
        return self._sorted.of_hardy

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
        return _numbered(given)

    def test_dataloader(self) -> Any:
        self._set_up()
        self.__lightning.test_loaders = self._loader("test_dataloader")
        return _numbered(self.__lightning.test_loaders)

    def predict_dataloader(self) -> Any:
        self._set_up()
        self.__lightning.predict_loader = loader = _numbered(self._loader("predict_dataloader"))
        if loader is None or holds_loaders(loader):
            raise UsageError(
                "predict() takes one DataLoader, from predict_dataloader() or predict_dataloaders=."
            )
        return loader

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
        updates = self._hardy_view().manual
        before_borrowed = self.__log_state.metrics.copy() if updates and updates.is_borrowed else None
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
        if isinstance(loss := outputs.get("loss"), torch.Tensor) and updates is None:
            self._call("on_before_backward", loss)
        if before_borrowed is not None:  # Its own rank counts that batch.
            lightning.logs.clear()
            self.__log_state.metrics.load({}, before_borrowed)
        if turn < lightning.accumulation - 1 and lightning.has_hook("on_train_batch_end"):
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
        if len(set(batches_by_rank)) > 1 and self.__lightning.has_hook("on_train_batch_end"):
            # A rank with fewer batches ran the hook less often, and its moving average, say, would lag.
            # No other rank can send it its shard, or what a callback holds.
            if self._current.strategy.shards > 1 or self.__lightning.callbacks_have("on_train_batch_end"):
                self._end_batches(missing_batches(micro_batches, batches_by_rank, self.rank, self.device))
                self.__log_state.reload()  # Their metrics have been counted.
                self.__log_state.sync()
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
        self._validation.step(batch, self.val_name)

    def test_step(self, batch: Any) -> None:
        self._test.step(batch, self.val_name)

    def predict_step(self, batch: Any) -> Any:
        if self.__lightning.stage != "predict":
            self._call("on_predict_start")
            self._call("on_predict_epoch_start")
            self.__lightning.stage = "predict"
        batch, index = self._transfer(batch, 0), self._hardy_view().batch_number
        self._call("on_predict_batch_start", batch, index)
        returned = self._call("predict_step", batch, index)
        self._call("on_predict_batch_end", returned, batch, index)
        return _as_columns(returned)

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
        self._allow_save_hooks(True)
        if self.step == 0:
            self.__log_state.sync_hooks()
        else:  # These hooks often reset metrics, which an undisturbed run would not have done here.
            self.__log_state.reload()
        if self.__log_state.stored.pop("owes_epoch_end", False):
            progress = self._hardy_view().progress
            progress.epoch -= 1
            self.__log_state.close_training_epoch()
            progress.epoch += 1

    def _allow_save_hooks(self, is_ready: bool) -> None:
        if "checkpoint_hooks" in vars(self):
            self.checkpoint_hooks.is_ready = is_ready

    def on_epoch_start(self) -> None:
        self.__log_state.reload_if_replaced()
        self.__log_state.stored["epoch_began"] = self.step
        self._call("on_train_epoch_start")
        self.__log_state.sync_hooks()
        self.__log_state.await_monitors()

    def on_validation_end(self, metrics: dict[str, float]) -> None:
        if self.__lightning.manual:
            self.model.zero_grad()  # As Lightning does, though the module may have meant to add to them.
        self._validation.end(metrics, self._current.context.peers)
        settings = self._current.context.settings
        monitors = {settings.checkpoint.monitor, settings.early_stopping.monitor}
        metrics.update(self.__log_state.epoch_so_far([name for name in monitors - metrics.keys() if name]))

    def on_test_end(self, metrics: dict[str, float]) -> None:
        self._test.end(metrics, self._current.context.peers)
        self._tear_down()

    def on_epoch_end(self) -> None:
        self.__log_state.close_training_epoch()
        self.__log_state.require_monitors()

    def on_fit_end(self) -> None:
        if self._hardy_view().progress.epoch_started:  # As Lightning does when max_steps cuts an epoch short.
            self.__log_state.close_training_epoch()
        self.__log_state.reload_if_replaced()
        self._call("on_train_end")
        self._call("on_fit_end")
        self._tear_down()

    def _call(self, name: str, *args: Any) -> Any:
        return self.__lightning.call(name, *args)

    # Running

    def validate(self, checkpoint: str | os.PathLike[str] | None = None) -> dict[str, float]:
        with self._running("fit"):
            return super().validate(checkpoint)

    def test(self, checkpoint: str | os.PathLike[str] | None = None) -> dict[str, float]:
        with self._running("test"):
            return super().test(checkpoint)

    def predict(
        self, output: str | os.PathLike[str], checkpoint: str | os.PathLike[str] | None = None
    ) -> Prediction:
        with self._running("predict"):
            result = super().predict(output, checkpoint)
            if self.__lightning.stage == "predict":
                self._call("on_predict_end")
            if "predict" in self._set_up_for:
                self._tear_down()
            return result

    @contextmanager
    def _running(self, function: str) -> Iterator[None]:
        with exit_on_error():
            refuse_unsupported(self.__lightning, function)
            require_methods(self.model, *["test_step"] * (function == "test"))
        self.__lightning.function = function
        try:
            yield
        finally:
            self.__lightning.function = "fit"

    # For hardy's loop

    def _hardy_fit(self, make_spec: MakeSpec) -> Result:
        with exit_on_error():
            settings, found = self._hardy_config().settings, self._sorted
            conflicts = manual_problems(settings, found.of_hardy) if self.__lightning.manual else []
            refuse_unsupported(self.__lightning, "fit", found.problems + conflicts)
            require_methods(self.model, "training_step", "configure_optimizers")
        return super()._hardy_fit(make_spec)

    def _hardy_config(self) -> Config:
        config, _ = with_settings(super()._hardy_config(), self._sorted.settings)
        owners = {"hparams": self.model, "datamodule.hparams": self.datamodule}
        return replace(config, flat=hyperparameters(owners, config.flat) | config.flat)

    def _hardy_start_up(self) -> dict[str, Callable[[], Any]]:
        """This includes `setup`. The loaders depend on the checkpoint's batch size, which is not known yet."""
        return {"configure_model": self.configure_model}

    def _hardy_spec(
        self, context: RunContext, strategy: Strategy, saved_layout: Layout | None
    ) -> TrainerSpec:
        self._current, self.__lightning.stage = Job(context, strategy, saved_layout), None
        self._allow_save_hooks(False)
        if self._was_standby:  # Another node may have had none, and waits for this one.
            self._was_standby = False
            self._prepare_data(context.peers, only_wait=True)
        spec = super()._hardy_spec(context, strategy, saved_layout)
        hooks, lightning = dict(spec.hooks), self.__lightning
        is_plain = type(self).on_before_update is LightningTrainer.on_before_update
        if lightning.manual or (is_plain and not any(map(lightning.has_hook, _GRADIENT_HOOKS))):
            del hooks[Hook.BEFORE_UPDATE]  # It costs a second vote.
        word, evaluation = (
            ("test", self._test) if lightning.function == "test" else ("validation", self._validation)
        )
        if strategy.shards > 1:  # They may swap weights in, which all ranks must do, and not in a step.
            hooks[Hook.VALIDATION_START] = evaluation.begin
        has_loader = lightning.train_loader is not None or self._first_to_define("train_dataloader")
        trains = has_loader and lightning.function == "fit"
        self._announce(context)
        return replace(
            spec,
            hooks=hooks,
            train_dataloader=spec.train_dataloader if trains else None,
            adopt=partial(adopt, self, lightning, vars(self).get("checkpoint_hooks")),
            is_lightning=True,
            is_manual=lightning.manual is not None,
            validation_needs=_validation_needs([self.model, *lightning.callbacks], f"on_{word}_epoch_end"),
        )

    def _announce(self, context: RunContext) -> None:
        if self._has_announced:
            return
        self._has_announced = True
        notices = self._sorted.notices + with_settings(super()._hardy_config(), self._sorted.settings)[1]
        if self.__lightning.manual and context.settings.max_steps:
            notices.append(
                "trainer.max_steps counts batches. Lightning's counts the steps of all optimizers."
            )
        for message in notices:
            context.recorder.record(notice(message))


def _numbered(given: Any) -> Any:
    """One loader, or a list of several, as Lightning tells them apart by their numbers."""
    if not holds_loaders(given):
        return given
    loaders: Any = list(given.values()) if isinstance(given, Mapping) else given
    return loaders[0] if len(loaders) == 1 else loaders or None


def _as_columns(returned: Any) -> Any:
    if isinstance(returned, tuple):
        return {f"prediction_{number}": part for number, part in enumerate(returned)}
    return returned if returned is None or isinstance(returned, Mapping) else {"prediction": returned}


def _validation_needs(owners: list[Any], hook: str) -> ValidationNeeds:
    """Lightning gives all ranks equally many batches. This hook usually stacks their outputs, and may gather those."""
    methods = [inspect.unwrap(getattr(owner, hook)) for owner in owners if defines(owner, hook)]
    if any("all_gather" in getattr(getattr(method, "__code__", None), "co_names", ()) for method in methods):
        return ValidationNeeds.EQUAL_COUNTS
    return ValidationNeeds.A_BATCH_EACH if methods else ValidationNeeds.NOTHING
