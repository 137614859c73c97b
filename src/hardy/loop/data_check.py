"""Checking that a resumed run gets the data that an undisturbed one would have got.

A checkpoint holds a fingerprint of the next step's batch, so the check loads nothing that was consumed. At an
epoch's end there is no next batch yet, and it holds that of the last one, with what is needed to load it again.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from hardy.data.adapters import WrappedLoader
from hardy.data.batch import Batch, BatchSource, Loaded
from hardy.data.dataset_state import generators_of
from hardy.data.fingerprint import Fingerprint, fingerprint
from hardy.data.iterable import IterableSource
from hardy.data.map_style import MapStyleSource
from hardy.data.sample_reader import Task
from hardy.distributed.context import RunContext
from hardy.loop.adjustments import Adjustments
from hardy.loop.read_ahead import ReadAhead
from hardy.progress import Phase
from hardy.records import from_json, to_json
from hardy.rundir.events import notice
from hardy.state.registry import StateRegistry
from hardy.text import abbreviate

_ORDER = "the order of the samples"


@dataclass(frozen=True)
class SeenBatch:
    """One rank's first micro-batch of a step."""

    rank: int
    step: int
    fields: Fingerprint
    task: list[Any] = field(default_factory=list)
    """Its epoch, key, positions and indices, if it is to be loaded again."""


class DataCheck:
    def __init__(
        self,
        context: RunContext,
        source: BatchSource,
        loader: DataLoader[Any],
        state: StateRegistry,
        batches: ReadAhead,
        adjustments: Adjustments,
    ) -> None:
        self._context, self._progress, self._peers = context, context.progress, context.peers
        self._source, self._loader, self._state, self._batches = source, loader, state, batches
        self._adjustments = adjustments
        self._adjusted: list[str] = []
        self._latest: SeenBatch | None = None
        self._latest_task: Task | None = None
        self._is_resumed = False
        self._noted_step: int | None = None
        self._for_save: list[SeenBatch] = []
        self._expected: list[SeenBatch] = []
        self._different: list[str] = []

    # Taking fingerprints

    def note_loaded(self, batch: Batch, loaded: Loaded) -> None:
        """Call it before the step can change the data. A rescue may need the fingerprint at any time."""
        step = self._progress.step
        if loaded.micro_batches and not loaded.drops and self._noted_step != step:
            self._latest, self._noted_step = self._seen(batch, loaded.micro_batches[0].data), step
            self._latest_task = getattr(self._source, "last_task", None)
            for expected in self._expected:
                if (expected.rank, expected.step) == (self._peers.rank, step):
                    self._different = _differences(expected.fields, self._latest.fields)

    def _seen(self, batch: Batch, data: Any) -> SeenBatch:
        fields = fingerprint(data)
        fields[_ORDER] = hash(tuple([index for index in batch.indices[:64] if type(index) is int]))
        return SeenBatch(self._peers.rank, self._progress.step, fields)

    def prepare_save(self) -> None:
        """Get every rank's fingerprint. All ranks call this together, when no hook will run before the next load."""
        if self._expected or (self._for_save and self._for_save[0].step == self._progress.step):
            return
        if found := self._batches.look():
            self._latest = self._seen(*found)
        self._context.activity.enter(Phase.REDUCE)
        every = self._peers.gather("fingerprints", to_json(self._own_for_save()))
        self._for_save = [from_json(SeenBatch, theirs) for theirs in every if theirs]

    def _own_for_save(self) -> SeenBatch | None:
        latest = self._latest
        if latest is None or latest.step == self._progress.step:
            return latest
        task = self._latest_task if self._batches.has_epoch_ended else None
        if task is None or latest.step != self._progress.step - 1 or not self._is_dataset_as_made():
            return None
        is_plain = all(type(index) is int for index in task.indices)
        again = [task.epoch, task.key, list(task.positions), list(task.indices)]
        return SeenBatch(latest.rank, latest.step, latest.fields, again) if is_plain else None

    def _is_dataset_as_made(self) -> bool:
        """Whether no hook and no `set_epoch` can have changed it, so that an earlier batch can be made again."""
        has_no_epochs = isinstance(self._source, MapStyleSource) and self._source.is_same_in_all_epochs
        return has_no_epochs and self._adjustments.can_repeat_earlier_batch()

    def describe(self) -> dict[str, Any]:
        """What a manifest holds for the check. A rescue has only the fingerprint of its own rank."""
        step = self._progress.step
        is_current = self._for_save and self._for_save[0].step == step - bool(self._for_save[0].task)
        found = self._expected or (self._for_save if is_current else filter(None, [self._own_for_save()]))
        adjusted = self._adjusted or self._adjustments.in_force()
        return {"fingerprints": [to_json(seen) for seen in found], "adjusted": adjusted}

    # Comparing them

    def expect(self, saved: Mapping[str, Any]) -> None:
        """Take what `describe` gave, from a checkpoint that has been loaded."""
        self._expected = [from_json(SeenBatch, seen) for seen in saved.get("fingerprints", ())]
        self._adjusted = saved.get("adjusted", [])
        self._is_resumed = True
        self._latest, self._noted_step, self._for_save, self._different = None, None, [], []

    def check_before_training(self) -> None:
        """Do the checks that cannot wait for the first step's batch."""
        if self._is_resumed and isinstance(self._source, IterableSource):
            self._check_stream(self._source)
        elif isinstance(self._source, MapStyleSource) and any(expected.task for expected in self._expected):
            self._state.metrics.pool()  # Or `begin_step` would, which only some ranks call below.
            for expected in self._expected if self._is_dataset_as_made() else ():
                if expected.rank == self._peers.rank and expected.task:
                    self._different = self._compare_again(self._source, expected)
            self._conclude(self._progress.step)

    def _check_stream(self, source: IterableSource) -> None:
        progress = self._progress
        has_ended = any(self._peers.gather("ended", source.has_ended))  # Then new workers would miss a pass.
        self._report_any_lost_workers(progress.step, is_first_pass=not (progress.epoch or has_ended))
        if not self._peers.broadcast("release", source.lacks_base_seed):
            return
        depends = self._peers.run_on_all(
            "look", partial(source.depends_on_base_seed_or_earlier_epochs, progress.epoch)
        )
        if any(self._peers.gather("release", depends)):
            progress.mark_inexact("an older hardy read this stream in another way")
            self._warn(
                "This stream reads its worker's seed, counts its epochs or has randomness of its own, and the "
                "hardy that saved this run did not keep those as PyTorch does. Samples may be lost or repeated "
                f"in epoch {progress.epoch}."
            )

    def _compare_again(self, source: MapStyleSource, expected: SeenBatch) -> list[str]:
        self._state.begin_step()
        data = source.read_again(Task(*expected.task))
        uses_state = self._state.has_step_changed_anything()  # Which has moved on since.
        self._state.undo_step()
        return [] if data is None or uses_state else _differences(expected.fields, fingerprint(data))

    def check_step(self, step: int) -> None:
        """Call it on all ranks after that step."""
        if self._adjusted:
            self._check_adjustments(step)
        if self._expected:
            self._conclude(step)
        if isinstance(self._source, IterableSource) and self._source.has_changed:
            self._source.has_changed = False
            if not self._report_any_lost_workers(step, is_first_pass=not self._progress.epoch):
                self._report(["the stream"], step)

    def _report_any_lost_workers(self, step: int, is_first_pass: bool) -> bool:
        """Call it when a stream is read again. In the first pass, new workers are as good as the old."""
        dataset = self._loader.dataset
        if is_first_pass or not (isinstance(dataset, WrappedLoader) and dataset.persistent):
            return False
        with self._state.lock:
            self._progress.mark_inexact("the loader's own persistent workers were started again", step)
        self._warn(
            "The loader has persistent workers of its own, whose state is lost. Set persistent_workers=False, "
            "or return a plain DataLoader."
        )
        return True

    def _check_adjustments(self, step: int) -> None:
        self._context.activity.enter(Phase.REDUCE)
        saved, self._adjusted = self._adjusted, []
        # The rank that saved is not known, and another's shard may never have been changed.
        by_rank = self._peers.gather("adjustments", self._adjustments.lost(saved))
        if lost := [name for name in saved if all(name in theirs for theirs in by_rank)]:
            with self._state.lock:
                self._progress.mark_inexact("a hook's change to the data was lost", step)
            self._expected = []  # That explains any other batch.
            self._warn(
                f"A hook had changed {abbreviate(lost, 3)}, which the restart has undone. Set it in on_fit_start too."
            )

    def _conclude(self, step: int) -> None:
        self._context.activity.enter(Phase.REDUCE)
        different, self._expected, self._different = self._different, [], []
        if different := next(filter(None, self._peers.gather("data", different)), []):
            self._report(different, step)

    def _report(self, different: list[str], step: int) -> None:
        with self._state.lock:
            self._progress.mark_inexact("the data was not the same when it was read again", step)
            was_reported, self._progress.has_data_differed = self._progress.has_data_differed, True
        if was_reported:
            return
        cause = "The data has changed, or it depends on the clock, on an unseeded generator or on a count of calls."
        if _ORDER in different:
            cause = "The sampler's order must follow from set_epoch and the global generators alone."
        elif generators := generators_of(self._loader.dataset):
            cause = f"The likely cause is {abbreviate(generators, 3)}, a generator that hardy does not seed."
        self._warn(
            f"At step {step}, {abbreviate(different, 3)} came out differently when it was read again. {cause} "
            "Where the order has changed, this epoch loses or repeats samples. Training goes on."
        )

    def _warn(self, problem: str) -> None:
        self._context.recorder.record(notice(f"WARNING: the run is not exact. {problem}"))


def _differences(old: Fingerprint, new: Fingerprint) -> list[str]:
    """The fields that differ. Only one of the two may know the order, which explains all else if it differs."""
    if _ORDER in old.keys() & new.keys() and old[_ORDER] != new[_ORDER]:
        return [_ORDER]
    return [path for path in old | new if path != _ORDER and old.get(path) != new.get(path)]
