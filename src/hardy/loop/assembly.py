"""Calling the user's `configure_*` methods, and building the parts of a run from what they give."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from hardy import seeds
from hardy.attributes import PLAIN, Attributes
from hardy.checkpoint.state import Parts, RunState
from hardy.data.batch import Feed, Layout, Surroundings
from hardy.data.feeds import open_feed, training_layout, validation_layout
from hardy.data.plan import Share
from hardy.errors import UsageError
from hardy.loop.recipe import Recipe, View
from hardy.loop.recipe_checks import check_returns, check_signatures, stray_hooks
from hardy.loop.session import Session
from hardy.process.peers import Halt
from hardy.step.ballot import Vote
from hardy.step.evaluation import Evaluator
from hardy.step.optimization import Optimization, read_optimization
from hardy.step.precision import Precision
from hardy.step.reduction import share_from_first_rank
from hardy.step.schedule import Schedule
from hardy.step.transaction import Tools
from hardy.step.undo import Undo
from hardy.text import some


@dataclass(frozen=True)
class Machine:
    tools: Tools
    attributes: Attributes
    feed: Feed | None
    evaluator: Evaluator
    optimization: Optimization
    schedule: Schedule
    state: RunState
    dataset: Any

    def modules(self) -> list[nn.Module]:
        return all_modules(self.attributes)


def all_modules(attributes: Attributes) -> list[nn.Module]:
    return list({id(module): module for _, module in attributes.submodules()}.values())


def assemble(
    recipe: Recipe, view: View, session: Session, saved: Layout | None, *, keep_model: bool = False
) -> Machine:
    """`saved` is the layout to keep. With `keep_model`, build only what validating the present model needs."""
    settings, world = session.settings, session.world
    check_signatures(recipe)
    for warning in stray_hooks(recipe.kind):
        session.recorder.announce("notice", warning)
    around = Surroundings(
        settings.seed, settings.faults, world.peers, view.progress, session.activity, session.recorder,
        recipe.classify_error, session.stops.pending, world.device,
    )  # fmt: skip
    precision = Precision(settings.precision, world.device, recipe.fabric)
    attributes = Attributes(recipe.namespace, settings.checkpoint.exclude)

    def configured(method: Callable[[], Any]) -> Any:
        session.activity.enter("start")
        seeds.seed_all(seeds.derive(settings.seed, method.__name__), world.device)
        return method()

    if not keep_model:
        _adopt_model(configured(recipe.configure_model), attributes, precision, settings.compile)
    trains = recipe.train_dataloader is not None and not keep_model
    feed = loader = None
    if recipe.train_dataloader is not None and trains:
        loader = configured(recipe.train_dataloader)
        feed = _training_feed(loader, saved, _pads(attributes, session), view, session, around)
    feeds = _validation_feeds(configured(recipe.val_dataloader), session, around)
    optimization = Optimization()
    if trains:
        optimization = read_optimization(
            configured(recipe.configure_optimizers), recipe.training_step, bool(feeds)
        )
        check_returns([update.step for update in optimization.updates])
        view.optimizers = optimization.optimizers
        attributes.managed += [
            *optimization.optimizers,
            *(entry.scheduler for entry in optimization.scheduled),
        ]
        place_modules(attributes, precision)
    _check_attributes(attributes, settings.checkpoint.exclude)
    vote = Vote(world.peers, session.activity, session.stops.pending)
    tools = Tools(
        settings, around, world, precision, session.gate, Undo(attributes, session.gate), vote, view.log
    )
    evaluator = Evaluator(feeds, recipe.validation_step, lambda: all_modules(attributes), tools)
    view.val_name = lambda: evaluator.current_loader
    schedule, is_sharded = Schedule(optimization.scheduled), feed is not None and feed.layout.sharded
    parts = Parts(
        attributes, view.progress, optimization.optimizers, schedule, precision, feed, is_sharded,
        lambda: evaluator.modes_before,
    )  # fmt: skip
    return Machine(
        tools,
        attributes,
        feed,
        evaluator,
        optimization,
        schedule,
        RunState(parts, world.rank, world.device),
        getattr(loader, "dataset", None),
    )


def _adopt_model(model: Any, attributes: Attributes, precision: Precision, compiles: bool) -> None:
    model = attributes.namespace.get("model") if model is None else model
    if isinstance(model, Mapping) and all(isinstance(part, nn.Module) for part in model.values()):
        model = nn.ModuleDict(model)
    if not isinstance(model, nn.Module):
        raise UsageError(f"configure_model() must return a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise UsageError("configure_model() must return the plain module. hardy wraps it in DDP itself.")
    if lazy := [name for name, parameter in model.named_parameters() if nn.parameter.is_lazy(parameter)]:
        raise UsageError(
            f"{some(lazy, 3)} has no shape yet. Call the model once on an example in configure_model()."
        )
    attributes.namespace["model"] = model
    place_modules(
        attributes, precision
    )  # First: transformers picks its kernels by device when the mode changes.
    if not any(module.training for module in model.modules()):
        model.train()  # As `from_pretrained` leaves it. A mix of modes is taken to be on purpose.
    if compiles:  # In place, so that the module stays the plain one.
        for part in model.children() if type(model).forward is nn.Module.forward else [model]:
            part.compile()


def place_modules(attributes: Attributes, precision: Precision) -> None:
    for module in attributes.modules().values():
        precision.place(module)


def _pads(attributes: Attributes, session: Session) -> bool:
    if (setting := session.settings.faults.replace_dropped) != "auto":
        return bool(setting)
    return any(isinstance(module, nn.SyncBatchNorm) for _, module in attributes.submodules())


def _training_feed(
    loader: Any, saved: Layout | None, pads: bool, view: View, session: Session, around: Surroundings
) -> Feed:
    settings, world = session.settings, session.world
    layout = training_layout(loader, settings, saved, around)
    if (
        saved
        and session.briefing.is_foreign
        and (saved.batch_size, saved.accumulation) != (layout.batch_size, layout.accumulation)
    ):
        # A new run, with a batch of its own.
        layout = training_layout(loader, settings, replace(saved, unit=""), around)
    feed = open_feed("train", loader, layout, Share(world.rank, world.size), pads, around)
    session.cleanup.callback(feed.close)
    by_epochs = settings.max_epochs and feed.steps_per_epoch and settings.max_epochs * feed.steps_per_epoch
    view.has_data, view.steps_per_epoch = True, feed.steps_per_epoch
    view.total_steps = min(filter(None, (by_epochs, settings.max_steps)), default=None)
    return feed


def _validation_feeds(given: Any, session: Session, around: Surroundings) -> dict[str, Feed]:
    if isinstance(given, list | tuple):
        given = dict(enumerate(given))
    loaders = (
        {f"val/{name}": loader for name, loader in given.items()}
        if isinstance(given, Mapping)
        else {"val": given}
    )
    share, feeds = Share(session.world.rank, session.world.size), {}
    pads = session.settings.faults.replace_dropped is True  # In eval mode SyncBatchNorm has no collective.
    for name, loader in loaders.items() if given is not None else ():
        feeds[name] = open_feed(
            name, loader, validation_layout(name, loader, session.settings, around), share, pads, around
        )
        session.cleanup.callback(feeds[name].close)
    return feeds


def _check_attributes(attributes: Attributes, exclude: tuple[str, ...]) -> None:
    for name in PLAIN:
        if not isinstance(attributes.namespace[name], dict):
            raise UsageError(
                f"self.{name} must stay a dict, not become a {type(attributes.namespace[name]).__name__}."
            )
    known = {*attributes.stateful(), *attributes.parameters(), *(name for name, _ in attributes.submodules())}
    known |= {name for name, _, _ in Attributes(attributes.namespace, ()).buffer_slots()}
    for name in exclude:
        if name.partition(".")[0] in attributes.namespace and name not in known:
            raise UsageError(
                f"trainer.checkpoint.exclude names '{name}', but the trainer has: {some(sorted(known))}."
            )


def equalise_replicas(machine: Machine) -> None:
    """The seeds make the ranks' models equal already, unless their code draws from elsewhere."""
    parameters = [parameter.detach() for parameter in machine.attributes.parameters().values()]
    tensors = parameters + machine.tools.undo.buffers()
    peers = machine.tools.world.peers
    modules = machine.attributes.modules().items()
    sizes = peers.gather(
        "sizes", {name: sum(p.nbytes for p in module.parameters()) for name, module in modules}
    )
    for rank, own in enumerate(sizes):
        if odd := [name for name in own | sizes[0] if own.get(name) != sizes[0].get(name)]:
            raise Halt(
                UsageError(
                    f"self.{odd[0]} is not the same size on rank {rank} as on rank 0. Build it alike on all ranks."
                )
            )
    share_from_first_rank(tensors, machine.tools.world.gradient_group)
