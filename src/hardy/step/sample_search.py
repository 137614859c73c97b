"""Finding the samples that make a training step fail, so that the rest of its batch can be used."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from hardy.data.batch import Batch, Divisible, label_of
from hardy.distributed.context import RunContext
from hardy.faults.failures import ErrorKind, Failure
from hardy.faults.search import fill, separate
from hardy.parallel.strategy import Strategy
from hardy.progress import Phase
from hardy.step.result import nonfinite_rows
from hardy.step.skips import StepSkips
from hardy.step.transaction import Transaction
from hardy.step.vote import StepReport


class Outcome(Enum):
    DROPPED = auto()
    NO_FAILURE = auto()
    """Every sample worked this time."""
    UNEXPLAINED = auto()


class _BadSample(NamedTuple):
    micro_batch: Divisible
    position: int
    failure: Failure
    is_certain: bool


class _Unexplained(Exception):
    """The failure cannot be traced to samples."""


class SampleSearch:
    """Each rank tries parts of its own micro-batches. Those tries reduce no gradients, and are all undone."""

    def __init__(self, context: RunContext, strategy: Strategy, skips: StepSkips) -> None:
        self._context, self._strategy, self._skips = context, strategy, skips

    def run(self, batch: Batch, transaction: Transaction, report: StepReport) -> Outcome:
        """All ranks call this together, and get the same answer."""
        assert batch.divide is not None
        transaction.prepare()
        collectives = self._strategy.count_collectives()
        failing: list[tuple[Divisible, Failure]] = []
        bad: list[_BadSample] = []
        works_on_others = False

        def try_whole_batch() -> None:
            nonlocal works_on_others
            assert batch.divide is not None
            micro_batches = batch.divide()
            for micro_batch in micro_batches:
                if failure := self._probe(transaction, micro_batch, list(micro_batch.indices)):
                    failing.append((micro_batch, failure))
            # If all ranks raise before the step's collective, only a step that works will show it.
            others = (
                micro_batches[0].load_others(set(map(label_of, batch.indices))) if micro_batches else None
            )
            works_on_others = others is not None and transaction.probe(others) is None
            if self._strategy.count_collectives() != collectives:
                raise _Unexplained

        def narrow() -> None:
            for micro_batch, failure in failing:
                bad.extend(self._narrow(transaction, micro_batch, failure, works_on_others))

        if not self._on_all_ranks(try_whole_batch) or not self._on_all_ranks(narrow):
            return Outcome.UNEXPLAINED
        return self._drop(bad, batch, report)

    def _on_all_ranks(self, action: Callable[[], None]) -> bool:
        """Returns False if the search has ended on any rank."""

        def attempt() -> bool:
            try:
                action()
            except _Unexplained:
                return False
            finally:
                self._context.activity.enter(Phase.REDUCE)
            return True

        peers = self._context.peers
        return all(peers.gather("searched", peers.run_on_all("search", attempt)))

    def _probe(self, transaction: Transaction, micro_batch: Divisible, kept: Sequence[int]) -> Failure | None:
        if (loaded := micro_batch.load(fill(list(micro_batch.indices), kept))) is None:
            raise _Unexplained
        return transaction.probe(loaded)

    def _narrow(
        self, transaction: Transaction, micro_batch: Divisible, failure: Failure, works_on_others: bool
    ) -> list[_BadSample]:
        def probe(good: Sequence[int], group: Sequence[int]) -> Failure | None:
            if stop := self._context.stops.pending():
                raise stop
            return self._probe(transaction, micro_batch, [*good, *group])

        if self._skips.is_skipping and not works_on_others:
            raise _Unexplained  # A bug must stop the run soon.
        positions, suspects = list(micro_batch.indices), set()
        if failure.kind.is_nonfinite and (whole := micro_batch.load(positions)):
            suspects = {positions[row] for row in nonfinite_rows(whole)}
        good, groups = separate(positions, failure, probe, suspects)
        if not good and not works_on_others:
            raise _Unexplained
        bad = []
        for samples, found in groups:
            is_singled_out = len(samples) == 1 and (bool(good) or len(positions) == 1)
            if is_singled_out and probe(good, samples) is None:
                continue  # It has failed by chance.
            for position in samples:
                # Whether a sample fits in memory depends on the others in its batch.
                is_certain = found.kind is not ErrorKind.OUT_OF_MEMORY and (
                    is_singled_out or (not good and position in suspects)
                )
                bad.append(_BadSample(micro_batch, position, found, is_certain))
        return bad

    def _drop(self, bad: list[_BadSample], batch: Batch, report: StepReport) -> Outcome:
        own = [label_of(sample.micro_batch.indices[sample.position]) for sample in bad]
        labels = [label for theirs in self._context.peers.gather("bad samples", own) for label in theirs]
        if not labels:
            return Outcome.NO_FAILURE
        # So many bad samples are more likely a bug, which skipping the step reverts.
        if not self._skips.allows_drops([*labels, *(drop.label for drop in report.drops)], batch.samples):
            return Outcome.UNEXPLAINED
        for sample in bad:
            sample.micro_batch.drop(sample.position, sample.failure, quarantine=sample.is_certain)
        return Outcome.DROPPED
