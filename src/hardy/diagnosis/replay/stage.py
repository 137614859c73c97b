"""A trainer as one rank had it at some step, with no other rank and no run folder behind it."""

from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from hardy.checkpoint import manifest
from hardy.checkpoint.catalog import Catalog, locate
from hardy.checkpoint.manifest import Damaged, Manifest
from hardy.data import order
from hardy.data.batch import Batch, Feed, plain_index
from hardy.diagnosis.replay.pieces import Planner, Source
from hardy.diagnosis.replay.seeking import Mark, plan_way, seek
from hardy.diagnosis.replay.target import Target
from hardy.errors import UsageError
from hardy.loop.assembly import assemble, place_modules
from hardy.loop.boundaries import Boundaries
from hardy.loop.briefing import saved_layout
from hardy.loop.restoring import Restorer
from hardy.process.peers import Halt, Peers
from hardy.record.journal import Row
from hardy.record.recorder import Recorder
from hardy.storage import Folder
from hardy.text import some
from hardy.trainer import Trainer
from hardy.transfers import use_device

T = TypeVar("T")


class _Alone(Peers):
    """One rank of several, to which the others always say what it says."""

    def gather(self, topic: str, value: T) -> list[T]:
        return [value] * self.size

    def broadcast(self, topic: str, value: T) -> T:
        return value


class _Quiet(Recorder):
    def tell(self, kind: str, message: str, *, durable: bool = False, **details: Any) -> None:
        pass


class Stage:
    def __init__(
        self, trainer: Trainer, target: Target, checkpoint: str | None, timeout: float | None
    ) -> None:
        self.target, self.rank, self.view = target, trainer.rank, trainer._view()
        self.recipe, self.progress = trainer._recipe(), self.view.progress
        self._session = session = trainer._session()
        self._saved = _read_manifests(Catalog(target.run))
        self._candidates = self._nearest() if checkpoint is None else _named(checkpoint, target.run)
        nearest = min(self._saved.values(), key=lambda saved: abs(saved.step - target.step), default=None)
        layout = saved_layout(nearest)
        is_sharded = target.is_sharded or session.settings.sharded_by_rank is True
        if layout and layout.world_size == target.ranks and target.loader == "train":
            is_sharded = layout.sharded
        limits = replace(session.settings.faults, retries=0, outage_timeout=0.0)
        if timeout:
            limits = replace(limits, sample_timeout=timeout, step_timeout=timeout)
        session.settings = replace(session.settings, sharded_by_rank=is_sharded, faults=limits)
        session.world.peers = _Alone(self.rank, target.ranks)
        session.recorder = _Quiet(self.rank, self.progress)
        use_device(trainer.device)
        self._sources: dict[str, Source] = {}
        watched = replace(
            self.recipe,
            train_dataloader=self._tapping(self.recipe.train_dataloader, "train"),
            val_dataloader=self._tapping(self.recipe.val_dataloader, "val"),
        )
        self.machine = assemble(watched, self.view, session, layout)
        feeds = {"train": self.machine.feed, **self.machine.evaluator.feeds}
        if (feed := feeds.get(target.loader)) is None:
            raise UsageError(f"The trainer has no loader '{target.loader}'. It has: {some(list(feeds))}.")
        self.feed: Feed = feed
        self.source = self._sources[target.loader]
        self.source.tap(feed, Planner(target.loader, self.source.loader, self.machine.tools.around))
        self._hooks = Boundaries(self.machine, self.recipe)
        self._loaded: Folder | None = None
        self.about_weights = self._restore()
        self._restored = Mark(self.progress.step, self.progress.epoch, self.progress.cursor)
        self._begun_epoch = self.progress.epoch if self.progress.epoch_started else None
        self._hooks.call("on_fit_start")
        place_modules(self.machine.attributes, self.machine.tools.precision)
        self.machine.state.place_homeless()

    def _tapping(self, make: Callable[[], Any] | None, name: str) -> Any:
        def tapped() -> Any:
            given = make and make()
            loaders = dict(enumerate(given)) if isinstance(given, list | tuple) else given
            named = (
                {f"{name}/{k}": v for k, v in loaders.items()}
                if isinstance(loaders, Mapping)
                else {name: given}
            )
            if isinstance(loader := named.get(self.target.loader), DataLoader):
                self._sources[self.target.loader] = Source(loader)
            return given

        tapped.__name__ = getattr(make, "__name__", name)  # Its seed is derived from its name.
        return make and tapped

    def _nearest(self) -> list[Folder | None]:
        """The best first. None stands for the model as the run began with it."""
        root, step = Catalog(self.target.run).root, self.target.step
        steps: dict[str | None, float] = {
            name: saved.step + 0.5 * bool(saved.state["progress"]["part"])
            for name, saved in reversed(self._saved.items())
        }
        if not self._session.settings.resume_from:
            steps[None] = 0
        ranked = sorted(steps, key=lambda name: (abs(steps[name] - step), steps[name]))
        return [root / name if name else None for name in ranked]

    def _restore(self) -> str:
        restorer, settings = Restorer(self.machine, self._session), self._session.settings
        passed: list[str] = []
        for folder in self._candidates:
            if folder is None and passed:  # A damaged checkpoint may have left some of its weights behind.
                continue
            if folder is None:
                if settings.init_from:
                    restorer.from_weights(settings.init_from)
                break
            try:
                restorer.from_first_good(folder.parent, [folder.name], is_own=False)
            except Halt as halt:
                if isinstance(halt.ending, UsageError):
                    raise
                passed.append(folder.name)
            else:
                self._loaded = folder
                break
        else:
            raise UsageError(
                f"No checkpoint can be loaded. Tried: {some(passed) or 'none'}. Name one with --checkpoint."
            )
        told = self._loaded.name if self._loaded else "as the run began"
        damage = f" {some(passed)} cannot be loaded." if passed else ""
        if (distance := self.progress.step - self.target.step) == 0 and not self.progress.part:
            return f"Weights: {told}, which are this step's own.{damage}"
        return (
            f"Weights: {told}, from {abs(distance)} step(s) {'earlier' if distance < 0 else 'later'}. They are not "
            f"this step's own, so a failure that depends on the weights may not show.{damage}"
        )

    def training_batch(self, show_life: Callable[[], None]) -> Batch | None:
        target, loader = self.target, self.source.loader
        marks = [Mark(*(s.state["progress"][key] for key in Mark._fields)) for s in self._saved.values()]
        events = [Mark(f["step"], f["epoch"], f["cursor"]) for f in target.faults if _is_placed(f)]
        resumable = [*marks, *events]
        if self.source.is_stream:  # Its position is known only at the checkpoint that was loaded.
            resumable = [self._restored] if self._restored in marks else []
        marks += [Mark(step + 1, epoch, cursor + self.feed.advance) for step, epoch, cursor in events]
        is_regular = self.feed.layout.unit == "samples" and order.is_replaced(loader.sampler)
        way = plan_way(target.step, marks, resumable, self.feed, is_regular)
        batch = seek(target.step, way, self.feed, self._enter_epoch, show_life)
        self.progress.step, self.progress.part = target.step, 0
        return batch

    def _enter_epoch(self, epoch: int, first_step: int) -> None:
        self.progress.step, self.progress.epoch = first_step, epoch
        if "on_epoch_start" in self.recipe.hooks:
            self._hooks.call("on_epoch_start")
            if epoch == self._begun_epoch and (folder := self._loaded):
                # What the hook did to the dataset is wanted. What it did to the state must not count twice.
                Restorer(self.machine, self._session).from_first_good(
                    folder.parent, [folder.name], is_own=False
                )

    def validation_batches(self, show_life: Callable[[], None]) -> list[tuple[int, Batch]]:
        """By turn: those with a sample that the run complained of, or all if it did not."""
        target, most, found = self.target, self._session.settings.validation.max_batches, []
        progress, wanted = self.progress, target.samples()
        if progress.step and not progress.epoch_started:  # Saved after the epoch that this validation ended.
            progress.epoch -= 1
        epochs = [fault["epoch"] for fault in target.faults if "epoch" in fault]
        progress.step, progress.epoch = target.step, max(epochs, default=progress.epoch)
        with closing(self.feed.batches(0, 0)) as batches:
            for turn, batch in enumerate(islice(batches, most and -(-(most - self.rank) // target.ranks))):
                if not wanted or any(index in wanted for index in self._indices(batch)):
                    found.append((turn, batch))
                show_life()
        return found

    def _indices(self, batch: Batch) -> list[Any]:
        """A stream does not say which samples it has dropped, so a batch with any may be the one."""
        is_short = self.source.is_stream and batch.load(1).drops
        return self.target.samples() if is_short else plain_index(list(batch.indices))


def _is_placed(fault: Row) -> bool:
    """A fault without samples may have come from looking past the end of an epoch."""
    return "cursor" in fault and bool(fault.get("indices"))


def _read_manifests(catalog: Catalog) -> dict[str, Manifest]:
    found = {}
    for name in catalog.list().usable:
        with suppress(Damaged):
            found[str(name)] = manifest.read(catalog.folder(name))
    return found


def _named(checkpoint: str, run: Folder) -> list[Folder | None]:
    if checkpoint in ("latest", "best") or checkpoint.isdecimal():
        return [*locate(str(run), int(checkpoint) if checkpoint.isdecimal() else checkpoint)]
    return [*locate(checkpoint)]
