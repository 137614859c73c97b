"""Finding the samples that make a training step fail, so that the rest of its batch can be used."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from hardy.data.batch import Batch, Divisible, MicroBatch, label_of
from hardy.distributed.context import RunContext
from hardy.faults.failures import ErrorKind, Failure
from hardy.faults.search import fill, separate
from hardy.parallel.strategy import Strategy
from hardy.progress import Phase
from hardy.step.result import nonfinite_rows
from hardy.step.skips import StepSkips
from hardy.step.transaction import Transaction
from hardy.step.vote import StepReport

_VARIANTS = (1, 2, 3)


class Outcome(Enum):
    DROPPED = auto()
    NO_FAILURE = auto()
    """Every sample worked this time."""
    UNEXPLAINED = auto()


class _BadSample(NamedTuple):
    micro_batch: Divisible
    position: int
    failure: Failure
    is_lasting: bool


class _Unexplained(Exception):
    """The failure cannot be traced to samples."""


class _Probes:
    """One rank's part in one search. Its tries reduce no gradients, and are all undone."""

    def __init__(self, context: RunContext, transaction: Transaction) -> None:
        self._stops, self._transaction = context.stops, transaction
        self._failing: list[tuple[Divisible, Failure]] = []
        self._nonfinite: set[int] = set()
        """The positions of the samples that hold a value that is not finite."""
        self._works_on_others = False
        self.bad: list[_BadSample] = []

    def try_whole_batch(self, batch: Batch) -> None:
        assert batch.divide is not None
        micro_batches = batch.divide()
        for micro_batch in micro_batches:
            if failure := self._transaction.probe(partial(self._load_whole, micro_batch)):
                self._failing.append((micro_batch, failure))
        # If all ranks raise before the step's collective, only a step that works will show that it has one.
        if micro_batches:
            first, own = micro_batches[0], set(map(label_of, batch.indices))
            with suppress(_Unexplained):
                self._works_on_others = not self._transaction.probe(lambda: _required(first.load_others(own)))

    def _load_whole(self, micro_batch: Divisible) -> MicroBatch:
        whole = _required(micro_batch.load(positions := list(micro_batch.indices)))
        self._nonfinite.update(positions[row] for row in nonfinite_rows(whole))
        return whole

    def narrow(self, is_skipping: bool) -> None:
        if self._failing and is_skipping and not self._works_on_others:
            raise _Unexplained  # A bug must stop the run soon.
        for micro_batch, failure in self._failing:
            self._narrow(micro_batch, failure)

    def _probe(
        self, micro_batch: Divisible, good: Sequence[int], group: Sequence[int], variant: int = 0
    ) -> Failure | None:
        if stop := self._stops.pending():
            raise stop
        positions = fill(list(micro_batch.indices), [*good, *group])
        return self._transaction.probe(lambda: _required(micro_batch.load(positions, variant)))

    def _narrow(self, micro_batch: Divisible, failure: Failure) -> None:
        positions, probe = list(micro_batch.indices), partial(self._probe, micro_batch)
        nonfinite = self._nonfinite if failure.kind.is_nonfinite else set()
        suspects = nonfinite.union(filter(micro_batch.has_failed_before, positions))
        good, groups = separate(positions, failure, probe, suspects)
        if not good and not self._works_on_others:
            raise _Unexplained
        for samples, found in groups:
            # Whether a sample fits in memory depends on the others in its batch.
            is_lasting = micro_batch.can_quarantine and found.kind is not ErrorKind.OUT_OF_MEMORY
            if len(samples) == 1 and (good or len(positions) == 1):
                if probe(good, samples) is None:
                    continue  # It has failed by chance.
                # An unlucky crop or mask will be another in the next epoch.
                is_lasting = is_lasting and all(probe(good, samples, variant) for variant in _VARIANTS)
            else:
                is_lasting = is_lasting and not good and nonfinite.issuperset(samples)
            self.bad += [_BadSample(micro_batch, position, found, is_lasting) for position in samples]


def _required(loaded: MicroBatch | None) -> MicroBatch:
    if loaded is None:
        raise _Unexplained
    return loaded


class SampleSearch:
    def __init__(self, context: RunContext, strategy: Strategy, skips: StepSkips) -> None:
        self._context, self._strategy, self._skips = context, strategy, skips

    def run(self, batch: Batch, transaction: Transaction, report: StepReport) -> Outcome:
        """All ranks call this together, and get the same answer."""
        transaction.prepare()
        probes = _Probes(self._context, transaction)
        for stage in (
            partial(probes.try_whole_batch, batch),
            partial(probes.narrow, self._skips.is_skipping),
        ):
            peers = self._context.peers
            if not all(peers.gather("searched", peers.run_on_all("search", partial(self._run_alone, stage)))):
                return Outcome.UNEXPLAINED
        return self._drop(probes.bad, batch, report)

    def _run_alone(self, stage: Callable[[], None]) -> bool:
        """Returns whether the search can go on. It cannot if the step talks to other ranks."""
        collectives = self._strategy.count_collectives()
        try:
            stage()
        except _Unexplained:
            return False
        finally:
            self._context.activity.enter(Phase.REDUCE)
        return self._strategy.count_collectives() == collectives

    def _drop(self, bad: list[_BadSample], batch: Batch, report: StepReport) -> Outcome:
        own = [label_of(sample.micro_batch.indices[sample.position]) for sample in bad]
        labels = [label for theirs in self._context.peers.gather("bad samples", own) for label in theirs]
        if not labels:
            return Outcome.NO_FAILURE
        # So many bad samples are more likely a bug, which skipping the step reverts.
        if not self._skips.allows_drops([*labels, *(drop.label for drop in report.drops)], batch.samples):
            return Outcome.UNEXPLAINED
        for micro_batch, position, failure, is_lasting in bad:
            micro_batch.drop(position, failure, quarantine=is_lasting and micro_batch.can_quarantine)
        return Outcome.DROPPED
