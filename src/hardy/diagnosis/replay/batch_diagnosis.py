"""One rank's share of a batch, examined in the order in which it can fail: loading, collating, the step."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from hardy.data.batch import Batch, MicroBatch
from hardy.diagnosis.replay.context import ReplayContext
from hardy.diagnosis.replay.debugging import Case, debug
from hardy.diagnosis.replay.isolation import Prober, failure_of
from hardy.diagnosis.replay.narrowing import Offsets, narrow
from hardy.diagnosis.replay.reloading import Reloadable
from hardy.diagnosis.replay.steps import Metrics, Steps
from hardy.errors import Failed, StopTraining
from hardy.faults.failures import ErrorKind, Failure
from hardy.text import abbreviate

T = TypeVar("T")
Step = Callable[[MicroBatch], Metrics | Failure]


@dataclass
class Report:
    seen: list[Any] = field(default_factory=list)
    """The samples that were examined."""
    culprits: list[Any] = field(default_factory=list)
    has_failed: bool = False


class BatchDiagnosis:
    def __init__(self, replay: ReplayContext, prober: Prober, show: Callable[[str], None]) -> None:
        self._replay, self._prober, self._steps, self._show = replay, prober, Steps(replay), show
        self._limits = replay.context.settings.faults
        self._report = Report()
        self._shown: set[object] = set()
        self._first: Case | None = None
        self._working: Case | None = None
        self._running: Sequence[Any] = ()
        """The user's functions that are being examined."""

    def run(self) -> Report:
        replay, on_progress = self._replay, self._prober.show_progress
        if replay.target.loader != "train":
            for turn, batch in self._read(lambda: replay.validation_batches(on_progress)) or ():
                for micro_batch, offsets in self._load(batch):
                    self._step("validation_step", micro_batch, offsets, partial(self._steps.validate, turn))
        elif found := self._read(lambda: [replay.training_batch(on_progress)]):
            self._train(self._load(found[0]) if found[0] else [])
        if not self._report.seen and not self._report.has_failed:
            self._say(f"Rank {replay.rank} had none of these samples.")
        return self._report

    def _read(self, find: Callable[[], T]) -> T | None:
        """Read up to the batch. A stream or a sampler may fail on the way."""

        def attempt() -> T | Failure:
            try:
                return find()
            except (Failed, StopTraining) as error:
                summary, _, traceback = str(error).partition("\n")
                return Failure(ErrorKind.EXCEPTION, summary, traceback)

        # The batch source has a deadline of its own for a stream's workers, and tries three times.
        tries = 4 if self._replay.reloader.is_stream and self._replay.reloader.loader.num_workers else 1
        found = self._prober.do("reading up to the batch", tries * self._limits.sample_timeout, attempt)
        if not isinstance(found, Failure):
            return found
        self._report_failure(f"Rank {self._replay.rank} cannot read up to the batch", [], found, None)
        return None

    def _train(self, loaded: list[tuple[Reloadable, Offsets]]) -> None:
        names = self._steps.names
        for part, name in enumerate(names):
            step = partial(self._steps.train, part)
            results = [self._step(name, micro_batch, offsets, step) for micro_batch, offsets in loaded]
            if part + 1 < len(names) and all(results) and loaded:
                update = partial(self._update, part, loaded)
                if failure := self._prober.do(f"updating after {name}", self._limits.stall_timeout, update):
                    self._report_failure(f"The update after {name} fails", [], failure, None)
                    return

    def _update(self, part: int, loaded: list[tuple[Reloadable, Offsets]]) -> None:
        self._steps.update(part, [micro_batch.load(offsets, fill=True) for micro_batch, offsets in loaded])

    def _load(self, batch: Batch) -> list[tuple[Reloadable, Offsets]]:
        """Each micro-batch, with the samples that reach the step."""
        loaded, usable = self._read(lambda: batch.load(1)), []
        if loaded is None:
            return []
        target, rank = self._replay.target, self._replay.rank
        dropped = target.unloadable(rank)
        pieces = [self._replay.reloader.micro_batch(micro) for micro in loaded.micro_batches]
        if indices := [index for micro_batch in pieces for index in micro_batch.indices]:
            self._say(f"Rank {rank}, samples {abbreviate(indices, 16)}:")
        if loaded.drops:  # A stream gave None for these, so they are in no piece.
            numbers = [
                number
                for number in dropped
                if all(number not in micro_batch.indices for micro_batch in pieces)
            ]
            self._report.seen += numbers
            failure = loaded.drops[0].failure
            self._report_failure(f"  The stream lacks {len(loaded.drops)} sample(s)", numbers, failure, None)
        for micro_batch in pieces:
            self._report.seen += micro_batch.indices
            offsets = self._collate(
                micro_batch, tuple(o for o in range(len(micro_batch.indices)) if self._loads(micro_batch, o))
            )
            if fixed := [
                micro_batch.indices[offset] for offset in offsets if micro_batch.indices[offset] in dropped
            ]:
                self._say(
                    f"  Sample {abbreviate(fixed)} loads now. The run dropped it, so the step goes without."
                )
            if offsets := tuple(offset for offset in offsets if micro_batch.indices[offset] not in dropped):
                usable.append((micro_batch, offsets))
        return usable

    def _ask(self, what: str, seconds: float, action: Callable[[], T]) -> T | Failure:
        def attempt() -> T | Failure:
            try:
                return action()
            except Exception as error:
                return failure_of(error)

        return self._prober.ask(what, seconds, attempt)

    def _loads(self, micro_batch: Reloadable, offset: int) -> bool:
        index, load = micro_batch.indices[offset], partial(micro_batch.load_sample, offset)
        dataset = self._replay.reloader.loader.dataset
        self._running = [getattr(dataset, name, None) for name in ("__getitem__", "__getitems__")]
        if failure := self._ask(f"loading sample {index}", self._limits.sample_timeout, load):
            self._report_failure(f"  Sample {index} cannot be loaded", [index], failure, load)
        return failure is None

    def _collate(self, micro_batch: Reloadable, offsets: Offsets) -> Offsets:
        seconds, self._running = self._limits.sample_timeout, [self._replay.reloader.collate_fn]

        def load(some_offsets: Offsets) -> None:
            micro_batch.load(some_offsets)

        def probe(some_offsets: Offsets) -> Failure | None:
            return self._ask("collating", seconds, partial(load, some_offsets))

        if not offsets or (failure := probe(offsets)) is None:
            return offsets
        # A search by halves would end at a pair, and could not tell which of the two is the odd one.
        odd = (
            {}
            if failure.kind.is_fatal
            else self._ask("collating", seconds, partial(micro_batch.find_unbatchable, offsets))
        )
        if isinstance(odd, dict):
            for offset, problem in odd.items():
                index, again = micro_batch.indices[offset], partial(load, offsets)
                self._report_failure(f"  Sample {index} does not fit", [index], problem, again)
            offsets = tuple(offset for offset in offsets if offset not in odd)
        return self._narrow("Collating", micro_batch, offsets, probe, load)

    def _step(self, name: str, micro_batch: Reloadable, offsets: Offsets, step: Step) -> bool:
        """Run a step on these samples, and return whether it works."""
        outcomes: dict[Offsets, Metrics | Failure] = {}
        updates = self._replay.built.updates
        self._running = [self._replay.spec.validation_step, *(update.step for update in updates)]

        def run(some_offsets: Offsets) -> Metrics | Failure:
            return step(micro_batch.load(some_offsets, fill=some_offsets == offsets))

        def probe(some_offsets: Offsets) -> Failure | None:
            found = self._ask(f"running {name}", self._limits.step_timeout, partial(run, some_offsets))
            outcomes[some_offsets] = found
            return found if isinstance(found, Failure) else None

        rest = self._narrow(name, micro_batch, offsets, probe, run)
        if isinstance(metrics := outcomes.get(rest), dict):
            values = abbreviate([f"{key}={value:.7g}" for key, value in metrics.items()], 4)
            which = abbreviate([micro_batch.indices[offset] for offset in rest], 4)
            self._say(f"  {name} works on {'the rest' if rest != offsets else which}: {values or 'no loss'}")
            self._working = self._working or Case(partial(run, rest), False, self._running)
        return rest == offsets

    def _narrow(
        self,
        name: str,
        micro_batch: Reloadable,
        offsets: Offsets,
        probe: Callable[[Offsets], Failure | None],
        run: Callable[[Offsets], object],
    ) -> Offsets:
        """Report the samples at fault, and return the others."""
        found = narrow(offsets, probe)
        groups, rest = found.groups, found.rest if found.is_rest_working else ()
        if len(groups) > 2 and not rest and all(len(group.offsets) == 1 for group in groups):
            headline = f"  {name} fails on every sample that was tried, so suspect the code or the weights"
            self._report_failure(headline, [], groups[0].failure, partial(run, offsets))
            return ()
        for group in groups:
            indices = [micro_batch.indices[offset] for offset in group.offsets]
            which = (
                f"sample {indices[0]}" if len(indices) == 1 else f"samples {abbreviate(indices, 16)} together"
            )
            self._report_failure(
                f"  {name} fails on {which}", indices, group.failure, partial(run, group.as_run)
            )
        if not found.is_rest_working:
            self._say(f"  {name} fails on the other {len(found.rest)} too. They were not examined.")
        return rest

    def _report_failure(
        self, headline: str, indices: Sequence[Any], failure: Failure, again: Callable[[], object] | None
    ) -> None:
        self._report.has_failed = True
        self._report.culprits += indices
        self._say(f"{headline}: {failure.summary}")
        if failure.traceback and failure.signature not in self._shown:
            self._shown.add(failure.signature)
            self._say(textwrap.indent(failure.traceback, "      "))
        if again is not None:
            self._first = self._first or Case(
                again, not (failure.kind.is_fatal or failure.kind.is_nonfinite), self._running
            )

    def _say(self, text: str) -> None:
        self._prober.once(lambda: self._show(text))

    def debug(self, even_if_working: bool) -> bool:
        """Debug the first failure, and return whether there was anything to debug."""
        if (case := self._first or (self._working if even_if_working else None)) is None:
            return False
        self._prober.ask("debugging", float("inf"), partial(debug, case, self._steps))
        return True
