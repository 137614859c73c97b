"""Batches that kill the process: noting which one is running, and finding the sample at fault across restarts."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import TypeVar

from hardy.data.batch import Batch, Divisible, MicroBatch, label_of
from hardy.distributed.context import RunContext
from hardy.errors import Crashed, StopTraining
from hardy.faults.deaths import Remedy, choose_remedy, deaths_by_batch
from hardy.faults.failures import ErrorKind, Failure
from hardy.faults.restarts import Attempt, BatchId, InFlight, Stage, Suspects
from hardy.faults.search import MOST_PROBES, fill
from hardy.parallel.strategy import Strategy
from hardy.progress import Phase
from hardy.rundir.events import notice
from hardy.rundir.in_flight import InFlightStep

T = TypeVar("T")
Probe = Callable[[Callable[[], MicroBatch | None]], object]
"""Loads a micro-batch and runs the step on it, which may kill the process. Its errors and results do not matter."""


class FatalBatches:
    """All ranks call its methods together."""

    def __init__(
        self, context: RunContext, strategy: Strategy, attempts: Sequence[Attempt], in_flight: InFlightStep
    ) -> None:
        self._context, self._peers, self._strategy = context, context.peers, strategy
        self.deaths, self.in_flight = deaths_by_batch(attempts), in_flight
        self._attempts = len(attempts)

    def remedy(self, which: BatchId) -> Remedy:
        return choose_remedy(self.deaths.get(which, ()), self._context.settings.faults.retries)

    def failure(self, which: BatchId) -> Failure:
        last = self.deaths[which][-1]
        summary = f"{len(self.deaths[which])} attempts crashed in it. The last time: {last.cause}"
        return Failure(ErrorKind.HANG if last.has_hung else ErrorKind.CRASH, summary, last.reason)

    def begin(self, which: BatchId, batch: Batch, probe: Probe) -> None:
        """Do what earlier deaths in this batch call for, and note that it now runs."""
        remedy = self.remedy(which)
        if remedy is Remedy.DROP:
            self._drop_suspect(which, batch)
        elif remedy is Remedy.SEARCH and self._search(which, batch, probe) and which.loader != "train":
            # A validation step may collect its outputs anywhere, so only a restart undoes the probes.
            self.in_flight.mark(InFlight(which, Stage.CLEARED))
            raise StopTraining(
                Crashed(f"No single sample of {which.loader} crashes the process. Trying again.")
            )
        is_last = remedy in (Remedy.SEARCH, Remedy.RUN_LAST)
        self.in_flight.mark(InFlight(which, Stage.LAST if is_last else Stage.FIRST))

    def _last_suspects(self, which: BatchId) -> Suspects | None:
        last = self.deaths[which][-1].died_in
        return last.suspects if last else None

    def _drop_suspect(self, which: BatchId, batch: Batch) -> None:
        suspects = self._last_suspects(which)
        if suspects is not None and suspects.rank == self._peers.rank and batch.divide is not None:
            for micro_batch in batch.divide():
                if suspects.first in micro_batch.indices:
                    micro_batch.drop(suspects.first, self.failure(which), quarantine=True)

    def _search(self, which: BatchId, batch: Batch, probe: Probe) -> bool:
        """Returns only if no sample kills the process, and then whether the step was run."""
        self.in_flight.set(None)  # A death while the storage is out is not the batch's fault.
        labels = set(chain.from_iterable(self._peers.gather("labels", list(map(label_of, batch.indices)))))
        self._on_all_ranks(partial(batch.wait_for_storage, labels, self._attempts))
        if batch.divide is None:
            return False
        micro_batches = batch.divide()
        message = (
            f"Attempts keep dying at step {which.step}. Trying its {which.loader} samples one at a time."
        )
        self._context.recorder.record(notice(message))
        if self._can_probe_alone(which, micro_batches, labels, probe):
            for suspects in self._groups(which, micro_batches):
                self._mark(InFlight(which, Stage.PROBE, suspects))
                self._on_all_ranks(partial(self._probe, suspects, micro_batches, probe))
        return True

    def _mark(self, running: InFlight) -> None:
        self.in_flight.mark(running)
        self._peers.barrier("marked")  # Rank 0 has written it down.

    def _on_all_ranks(self, action: Callable[[], T]) -> T:
        def run() -> T:
            try:
                return action()
            finally:
                self._context.activity.enter(Phase.REDUCE)

        return self._peers.run_on_all("fatal search", run)

    def _can_probe_alone(
        self, which: BatchId, micro_batches: Sequence[Divisible], labels: set[str], probe: Probe
    ) -> bool:
        """Run the step on other samples, on all ranks. A death here is no sample's fault: the batch is skipped."""
        first, collectives = micro_batches[0] if micro_batches else None, self._strategy.count_collectives()
        self._mark(InFlight(which, Stage.LAST))

        def try_others() -> None:
            if first is not None:
                own = list(first.indices)
                probe(lambda: first.load_others(labels) or first.load(fill(own, own[-1:])))

        self._on_all_ranks(try_others)
        return all(self._peers.gather("alone", self._strategy.count_collectives() == collectives))

    def _groups(self, which: BatchId, micro_batches: Sequence[Divisible]) -> list[Suspects]:
        """What to try, one group after the other over all ranks, so that a death points to one of them."""
        known, culprit = self._last_suspects(which), self.deaths[which][-1].culprit
        rank, own = self._peers.rank, [list(micro_batch.indices) for micro_batch in micro_batches]
        if known is not None:
            own = [[position for position in positions if known.hold(rank, position)] for positions in own]
        elif culprit is not None and culprit != rank and culprit < self._peers.size:
            own = []
        every = self._peers.gather("suspects", own)
        total = sum(len(positions) for theirs in every for positions in theirs)
        size = max(1, -(-total // MOST_PROBES))
        return [
            Suspects(rank, positions[start], positions[start : start + size][-1])
            for rank, theirs in enumerate(every)
            for positions in theirs
            for start in range(0, len(positions), size)
        ]

    def _probe(self, suspects: Suspects, micro_batches: Sequence[Divisible], probe: Probe) -> None:
        if stop := self._context.stops.pending():
            raise stop
        for micro_batch in micro_batches:
            positions = list(micro_batch.indices)
            kept = [position for position in positions if suspects.hold(self._peers.rank, position)]
            if kept:
                probe(partial(micro_batch.load, fill(positions, kept)))
