"""A trainer as one rank had it at some step, with no other rank and no run folder behind it."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

from hardy.callbacks import Hook
from hardy.checkpoint import manifest
from hardy.checkpoint.catalog import Catalog, locate
from hardy.checkpoint.manifest import Manifest
from hardy.config.settings import Settings
from hardy.data import order
from hardy.data.batch import Batch, Layout, Unit, plain_index
from hardy.diagnosis.replay.reloading import ReplaySources
from hardy.diagnosis.replay.seeking import DataPosition, plan_route, seek
from hardy.diagnosis.replay.target import Target
from hardy.distributed.activity import Activity
from hardy.distributed.context import RunContext
from hardy.distributed.peers import Peers
from hardy.distributed.placement import DataRank
from hardy.distributed.signals import StopRequests
from hardy.errors import DamagedCheckpoint, StopTraining, UsageError
from hardy.loop.build import build, place_modules
from hardy.loop.restore import Restorer
from hardy.loop.resume_plan import saved_layout
from hardy.parallel.strategy import Strategy
from hardy.reporting.recorder import Recorder
from hardy.rundir.events import Event
from hardy.rundir.storage import Folder
from hardy.state.lock import StateLock
from hardy.text import abbreviate
from hardy.trainer import Trainer
from hardy.transfers import use_device

T = TypeVar("T")


class _EchoingPeers(Peers):
    """One rank of several, to which the others always say what it says."""

    def gather(self, topic: str, value: T) -> list[T]:
        return [value] * self.size

    def broadcast(self, topic: str, value: T) -> T:
        return value


class _SilentRecorder(Recorder):
    def record(self, event: Event, *, quiet: bool = False) -> None:
        pass


class ReplayContext:
    def __init__(
        self, trainer: Trainer, target: Target, checkpoint: str | None, timeout: float | None
    ) -> None:
        self.target, self.rank, self.progress = target, trainer.rank, trainer._hardy_view().progress
        config, self._saved = trainer._hardy_config(), _read_manifests(Catalog(target.run))
        nearest = min(self._saved.values(), key=lambda saved: abs(saved.step - target.step), default=None)
        layout = saved_layout(nearest)
        self.context = context = RunContext(
            settings=_replay_settings(config.settings, target, layout, timeout),
            device=trainer.device,
            peers=_EchoingPeers(self.rank, target.ranks),
            progress=self.progress,
            activity=Activity(),
            stops=StopRequests(),
            recorder=_SilentRecorder(self.rank, self.progress),
        )
        self._candidates = self._nearest() if checkpoint is None else _named(checkpoint, target.run)
        use_device(trainer.device)
        self.spec = trainer._hardy_spec(context, Strategy(), None)
        sources = ReplaySources(
            context, DataRank(self.rank, target.ranks), self.spec.classify_error, target.loader
        )
        self.built = built = build(
            self.spec, context, StateLock(trainer.device), Strategy(), sources, saved_layout=layout
        )
        by_name = {"train": built.train_source, **built.val_sources}
        if (source := by_name.get(target.loader)) is None:
            raise UsageError(
                f"The trainer has no loader '{target.loader}'. It has: {abbreviate(list(by_name))}."
            )
        self.batch_source, self.reloader = source, sources.reloaders[target.loader]
        self._restorer = Restorer(context, built.state, built.meta, built.train_source, config.flat)
        self._loaded: Folder | None = None
        self.about_weights = self._restore()
        self._restored = DataPosition(self.progress.step, self.progress.epoch, self.progress.cursor)
        self._begun_epoch = self.progress.epoch if self.progress.epoch_started else None
        built.hooks.call(Hook.FIT_START)
        place_modules(built.state.attributes, built.precision)
        built.state.load_pending()

    def _nearest(self) -> list[Folder | None]:
        """The checkpoints, nearest first. None stands for the model as the run began with it."""
        root, step = Catalog(self.target.run).root, self.target.step
        steps: dict[str | None, float] = {
            name: saved.step + 0.5 * bool(saved.state["progress"]["part"])
            for name, saved in reversed(self._saved.items())
        }
        if not self.context.settings.resume_from:
            steps[None] = 0
        ranked = sorted(steps, key=lambda name: (abs(steps[name] - step), steps[name]))
        return [root / name if name else None for name in ranked]

    def _restore(self) -> str:
        restorer = self._restorer
        damaged: list[str] = []
        for folder in self._candidates:
            if folder is None and damaged:  # A damaged checkpoint may have left some of its weights behind.
                continue
            if folder is None:
                restorer.from_start()
                break
            try:
                restorer.from_first_good(folder.parent, [folder.name], is_own=False)
            except StopTraining as stop:
                if isinstance(stop.error, UsageError):
                    raise
                damaged.append(folder.name)
            else:
                self._loaded = folder
                break
        else:
            raise UsageError(
                f"No checkpoint can be loaded. Tried: {abbreviate(damaged) or 'none'}. Name one with --checkpoint."
            )
        name = self._loaded.name if self._loaded else "as the run began"
        damage = f" {abbreviate(damaged)} cannot be loaded." if damaged else ""
        if (distance := self.progress.step - self.target.step) == 0 and not self.progress.part:
            return f"Weights: {name}, the ones that this step used.{damage}"
        return (
            f"Weights: {name}, from {abs(distance)} step(s) {'earlier' if distance < 0 else 'later'}. They are not "
            f"the ones that this step used, so a failure that depends on the weights may not show.{damage}"
        )

    def training_batch(self, show_progress: Callable[[], None]) -> Batch | None:
        target, loader = self.target, self.reloader.loader
        marks = [
            DataPosition(*(s.state["progress"][key] for key in DataPosition._fields))
            for s in self._saved.values()
        ]
        events = [position for fault in target.faults if (position := _position_of(fault))]
        resumable = [*marks, *events]
        if self.reloader.is_stream:  # Its position is known only at the checkpoint that was loaded.
            resumable = [self._restored] if self._restored in marks else []
        marks += [
            DataPosition(step + 1, epoch, cursor + self.batch_source.advance)
            for step, epoch, cursor in events
        ]
        is_regular = self.batch_source.layout.unit is Unit.SAMPLES and order.is_replaced(loader.sampler)
        route = plan_route(target.step, marks, resumable, self.batch_source, is_regular)
        batch = seek(target.step, route, self.batch_source, self._enter_epoch, show_progress)
        self.progress.step, self.progress.part = target.step, 0
        return batch

    def _enter_epoch(self, epoch: int, first_step: int) -> None:
        self.progress.step, self.progress.epoch = first_step, epoch
        if self.spec.callbacks.has(Hook.EPOCH_START):
            self.built.hooks.call(Hook.EPOCH_START)
            if epoch == self._begun_epoch and (folder := self._loaded):
                # What the hook did to the dataset is wanted. What it did to the state must not count twice.
                self._restorer.from_first_good(folder.parent, [folder.name], is_own=False)

    def validation_batches(self, show_progress: Callable[[], None]) -> list[tuple[int, Batch]]:
        """The batches, with their turns, that have a sample that the run recorded, or all if it recorded none."""
        target, most, found = self.target, self.context.settings.validation.max_batches, []
        progress, wanted = self.progress, target.samples()
        if progress.step and not progress.epoch_started:  # Saved after the epoch that this validation ended.
            progress.epoch -= 1
        epochs = [fault.epoch for fault in target.faults if fault.epoch is not None]
        progress.step, progress.epoch = target.step, max(epochs, default=progress.epoch)
        with closing(self.batch_source.batches(0, 0)) as batches:
            for turn, batch in enumerate(islice(batches, most and -(-(most - self.rank) // target.ranks))):
                if not wanted or any(index in wanted for index in self._indices(batch)):
                    found.append((turn, batch))
                show_progress()
        return found

    def _indices(self, batch: Batch) -> list[Any]:
        """The batch's samples. A stream does not say which it has dropped, so a batch with any may be the one."""
        is_short = self.reloader.is_stream and batch.load(1).drops
        return self.target.samples() if is_short else plain_index(list(batch.indices))


def _replay_settings(
    settings: Settings, target: Target, layout: Layout | None, timeout: float | None
) -> Settings:
    """The run's settings, with no retries, and with the data divided as it was."""
    is_sharded = target.is_sharded or settings.sharded_by_rank is True
    if layout and layout.world_size == target.ranks and target.loader == "train":
        is_sharded = layout.sharded
    limits = replace(settings.faults, retries=0, outage_timeout=0.0)
    if timeout:
        limits = replace(limits, sample_timeout=timeout, step_timeout=timeout)
    return replace(settings, sharded_by_rank=is_sharded, faults=limits)


def _position_of(fault: Event) -> DataPosition | None:
    """Where the data stood at a fault. One without samples may have come from past the end of an epoch."""
    if fault.epoch is None or fault.cursor is None or not fault.indices:
        return None
    return DataPosition(fault.step, fault.epoch, fault.cursor)


def _read_manifests(catalog: Catalog) -> dict[str, Manifest]:
    found = {}
    for name in catalog.list().usable:
        with suppress(DamagedCheckpoint):
            found[str(name)] = manifest.read(catalog.folder(name))
    return found


def _named(checkpoint: str, run: Folder) -> list[Folder | None]:
    if checkpoint in ("latest", "best") or checkpoint.isdecimal():
        return [*locate(str(run), int(checkpoint) if checkpoint.isdecimal() else checkpoint)]
    return [*locate(checkpoint)]
