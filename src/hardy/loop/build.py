"""Calling the user's `configure_*` methods, and building from them what training, validating and replay all need."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from hardy import seeds
from hardy.config.settings import Settings
from hardy.data.adapters import WrappedLoader, as_data_loader
from hardy.data.batch import BatchSource, Layout, Unit
from hardy.data.sources import BatchSources
from hardy.distributed.context import RunContext
from hardy.errors import UsageError
from hardy.faults.skip_log import SkipLog
from hardy.loop.adjustments import Adjustments
from hardy.loop.callback_checks import callbacks_by_name, check_hooks
from hardy.loop.epoch_hooks import EpochHooks
from hardy.loop.evaluation import Evaluator
from hardy.loop.evaluation_weights import using_evaluation_weights
from hardy.loop.fatal_batches import FatalBatches
from hardy.loop.meta_init import MetaInit
from hardy.loop.modes import describe_trained_in_eval, train_pretrained_parts
from hardy.loop.spec import TrainerSpec
from hardy.loop.spec_checks import check_manual, check_returns, check_signatures, unsupported_hooks
from hardy.loop.unsaved_warnings import UnsavedWarnings
from hardy.parallel.strategy import Strategy
from hardy.progress import Phase
from hardy.rundir.events import notice
from hardy.rundir.in_flight import InFlightStep
from hardy.state.attributes import CALLBACKS, PLAIN_DICTS, Attributes
from hardy.state.lock import StateLock
from hardy.state.registry import StateRegistry
from hardy.step.manual_transaction import ManualTransaction
from hardy.step.optimization import Optimization, Update, read_optimization
from hardy.step.precision import Precision
from hardy.step.schedulers import Schedulers
from hardy.step.transaction import Transaction
from hardy.step.view import TrainerView
from hardy.step.vote import Vote
from hardy.text import abbreviate


@dataclass(frozen=True)
class Built:
    """What `build` returns. Only the code that assembles a run sees this, and passes each part on by name."""

    precision: Precision
    state: StateRegistry
    train_loader: Any
    train_source: BatchSource | None
    val_sources: dict[str, BatchSource]
    updates: list[Update]
    schedulers: Schedulers
    unsaved: UnsavedWarnings
    adjustments: Adjustments
    hooks: EpochHooks
    meta: MetaInit
    evaluation_weights: Callable[[], AbstractContextManager[None]]
    """Puts the weights that callbacks give in the model for a while."""


def build(
    spec: TrainerSpec,
    context: RunContext,
    lock: StateLock,
    strategy: Strategy,
    sources: BatchSources,
    *,
    saved_layout: Layout | None = None,
    is_new_run: bool = False,
    keep_model: bool = False,
) -> Built:
    """Build the model, the data and the optimizers. With `keep_model`, only what validating the model needs."""
    settings = context.settings
    check_signatures(spec)
    precision = Precision(settings.precision, context.device, spec.fabric)
    attributes = Attributes(spec.namespace, settings.checkpoint.exclude)

    def call(method: Callable[[], Any], name: str) -> Any:
        context.activity.enter(Phase.START)
        seeds.seed_all(seeds.of_method(settings.seed, method, name), context.device)
        return method()

    if not keep_model:
        spec.namespace["model"] = as_model(call(spec.configure_model, "configure_model"), spec.namespace)
    meta = MetaInit(attributes, context.device, settings.seed)
    if not keep_model:
        for module in attributes.modules().values():
            precision.convert(module)
        strategy.shard(attributes, spec.shard_model)
        meta.allocate()
        _prepare_model(attributes, precision, settings.compile)
    strategy.attach(attributes)
    loader = source = None
    if spec.train_dataloader is not None and not keep_model:
        make_loader = partial(call, spec.train_dataloader, "train_dataloader")
        loader = as_data_loader(make_loader(), "train_dataloader", make_loader)
        source = sources.open_training(
            loader, saved_layout, is_new_run=is_new_run, pad=_pads(attributes, settings)
        )
        _show_sizes(spec.view, source, settings)
    make_val_loaders = partial(call, spec.val_dataloader, f"{spec.split}_dataloader")
    val_sources = sources.open_validation(make_val_loaders, needs=spec.validation_needs, split=spec.split)
    optimization = Optimization()
    if source is not None:
        given = call(spec.configure_optimizers, "configure_optimizers")
        optimization = read_optimization(given, spec.training_step, bool(val_sources), spec.is_manual)
        if spec.is_manual:
            check_manual(optimization.optimizers, source.layout)
        else:
            check_returns([update.step for update in optimization.updates])
        strategy.check_optimizers(optimization.optimizers)
        spec.view.optimizers = optimization.optimizers
        managed = [*optimization.optimizers, *(config.scheduler for config in optimization.scheduled)]
        if loader is not None and isinstance(loader.dataset, WrappedLoader):  # Its state is the stream's.
            managed.append(loader.dataset.loader)
        attributes = Attributes(spec.namespace, settings.checkpoint.exclude, managed)
    if not keep_model:
        spec.namespace[CALLBACKS] = callbacks_by_name(call(spec.configure_callbacks, "configure_callbacks"))
        place_modules(attributes, precision)
    check_hooks(spec.namespace[CALLBACKS].values(), spec.split)
    for owner in (spec.trainer_class, *map(type, attributes.callbacks().values())):
        for warning in unsupported_hooks(owner):
            context.recorder.record(notice(warning))
    if source is not None and not spec.is_lightning:
        train_pretrained_parts(attributes, optimization.optimizers)
    _check_attributes(attributes, settings.checkpoint.exclude)
    schedulers = Schedulers(optimization.scheduled)
    state = StateRegistry(
        context,
        attributes,
        lock,
        optimizers=optimization.optimizers,
        schedulers=schedulers,
        scaler=precision,
        stream=source,
        is_data_sharded=source is not None and source.layout.sharded,
        saves_metrics=not spec.is_lightning,
        mesh=strategy.mesh,
        is_manual=spec.is_manual and source is not None,
    )
    unsaved = UnsavedWarnings(
        spec.trainer_class, attributes, getattr(loader, "dataset", None), context.recorder
    )
    adjustments = Adjustments(loader)
    hooks = EpochHooks(
        context,
        spec.callbacks,
        state=state,
        log=spec.view.log,
        unsaved=unsaved,
        adjustments=adjustments,
        schedulers=schedulers,
        schedules_first=spec.is_lightning and not schedulers.monitors,
        check_modes=partial(describe_trained_in_eval, attributes, optimization.optimizers),
        after_hook=strategy.release,
    )
    return Built(
        precision,
        state,
        loader,
        source,
        val_sources,
        optimization.updates,
        schedulers,
        unsaved,
        adjustments,
        hooks,
        meta,
        partial(using_evaluation_weights, spec.callbacks, state, strategy),
    )


def make_evaluator(
    spec: TrainerSpec,
    context: RunContext,
    built: Built,
    strategy: Strategy,
    skip_log: SkipLog,
    fatal: FatalBatches | None = None,
) -> Evaluator:
    """Without `fatal`, as outside a run, a death is not traced to its batch."""
    return Evaluator(
        context,
        built.val_sources,
        spec.validation_step,
        state=built.state,
        precision=built.precision,
        strategy=strategy,
        fatal=fatal or FatalBatches(context, strategy, (), InFlightStep(None, 0)),
        view=spec.view,
        classify=spec.classify_error,
        skip_log=skip_log,
        callbacks=spec.callbacks,
    )


def make_transactions(
    spec: TrainerSpec, context: RunContext, built: Built, strategy: Strategy, vote: Vote
) -> list[Transaction]:
    """One for each update that a batch gets."""
    return [
        (ManualTransaction if spec.is_manual else Transaction)(
            context,
            update,
            part,
            state=built.state,
            strategy=strategy,
            precision=built.precision,
            vote=vote,
            callbacks=spec.callbacks,
            view=spec.view,
            classify=spec.classify_error,
        )
        for part, update in enumerate(built.updates)
    ]


def _show_sizes(view: TrainerView, source: BatchSource, settings: Settings) -> None:
    layout, steps_per_epoch = source.layout, source.steps_per_epoch
    units = layout.advance * (layout.world_size if layout.sharded else 1)
    view.global_batch_size = (
        units if layout.unit is Unit.SAMPLES else layout.batch_size and units * layout.batch_size
    )
    by_epochs = settings.max_epochs and steps_per_epoch and settings.max_epochs * steps_per_epoch
    view.has_data, view.steps_per_epoch = True, steps_per_epoch
    view.total_steps = min(filter(None, (by_epochs, settings.max_steps)), default=None)


def _pads(attributes: Attributes, settings: Settings) -> bool:
    if (setting := settings.faults.replace_dropped) != "auto":
        return bool(setting)
    return any(isinstance(module, nn.SyncBatchNorm) for _, module in attributes.submodules())


def as_model(given: Any, namespace: Mapping[str, Any]) -> nn.Module:
    """The module that stands for what `configure_model` has returned."""
    model = namespace.get("model") if given is None else given
    if isinstance(model, Mapping) and all(isinstance(part, nn.Module) for part in model.values()):
        model = nn.ModuleDict(model)
    if not isinstance(model, nn.Module):
        raise UsageError(f"configure_model() must return a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise UsageError("configure_model() must return the plain module. hardy wraps it in DDP itself.")
    if lazy := [name for name, parameter in model.named_parameters() if nn.parameter.is_lazy(parameter)]:
        raise UsageError(
            f"{abbreviate(lazy, 3)} has no shape yet. Call the model once on an example in configure_model()."
        )
    return model


def _prepare_model(attributes: Attributes, precision: Precision, compiles: bool) -> None:
    model = attributes.namespace["model"]
    # First, since transformers picks its kernels by device when the mode changes.
    place_modules(attributes, precision)
    if not any(module.training for module in model.modules()):
        model.train()  # As `from_pretrained` leaves it.
    if compiles:  # In place, so that the module stays the plain one.
        for part in model.children() if type(model).forward is nn.Module.forward else [model]:
            part.compile()


def place_modules(attributes: Attributes, precision: Precision) -> None:
    for module in attributes.modules().values():
        precision.place(module)


def _check_attributes(attributes: Attributes, exclude: tuple[str, ...]) -> None:
    for name in PLAIN_DICTS:
        if not isinstance(attributes.namespace[name], dict):
            raise UsageError(
                f"self.{name} must stay a dict, not become a {type(attributes.namespace[name]).__name__}."
            )
    known = attributes.names()
    for name in exclude:
        if name.partition(".")[0] in attributes.namespace and name not in known:
            raise UsageError(
                f"trainer.checkpoint.exclude names '{name}', but the trainer has: {abbreviate(sorted(known))}."
            )
