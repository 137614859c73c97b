"""Taking a batch that trains nothing to the end: retry it, wait, leave out a sample, or skip it."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

from hardy.data.batch import Batch, MicroBatch, plain_index
from hardy.distributed.context import RunContext
from hardy.errors import HardyError, StopTraining
from hardy.faults.classification import Action, Classifier
from hardy.faults.deaths import Remedy
from hardy.faults.failures import ErrorKind
from hardy.faults.restarts import BatchId
from hardy.faults.search import groups_to_leave_out
from hardy.loop.fatal_batches import FatalBatches
from hardy.parallel.strategy import Strategy
from hardy.rundir.events import EventKind
from hardy.step.errors import StepError, catch_step_error
from hardy.step.retries import step_event
from hardy.step.vote import StepReport, Vote
from hardy.step.waiting import Waiting

Step = Callable[[MicroBatch], object]
"""Runs the user's code and keeps its results. If it raises, it has kept nothing."""


class BatchRetries:
    skips_whole_batches = True
    """Whether the "skip" of `classify_error` is for the batch. If not, its samples are searched at once."""

    def __init__(
        self,
        context: RunContext,
        strategy: Strategy,
        fatal: FatalBatches,
        classify: Classifier,
        what: str,
        vote: Vote | None = None,
    ) -> None:
        """`what` names the step in messages."""
        self._context, self._strategy, self._fatal, self._classify = context, strategy, fatal, classify
        self._vote, self._waiting = vote or Vote(context), Waiting(context, what, fatal.in_flight)
        self._unexplained: set[tuple[str, int]] = set()
        """The loader and turn of batches that were skipped. They are not searched again."""
        self._has_collectives, self._usual_seconds = False, 0.0
        self.failed_votes = 0

    def run(self, name: str, turn: int, batch: Batch, step: Step | None, probe: Step) -> StepReport:
        """Returns the last vote, which has an error if the batch was skipped. Without `step` this rank only votes.

        `probe` runs a part of the batch and keeps nothing, to find a sample that kills the process.
        """
        which = BatchId(self._context.progress.step, name, turn)
        if self._fatal.remedy(which) is Remedy.SKIP:
            indices = plain_index(list(batch.indices)) if step else []
            return self._vote(
                StepReport(StepError(self._fatal.failure(which), self._context.peers.rank, indices))
            )
        self._fatal.begin(which, batch, partial(self._probe, probe))
        report = self._run_with_retries(name, turn, batch, step, probe)
        self._fatal.in_flight.set(None)
        return report

    def _probe(self, step: Step, load: Callable[[], MicroBatch | None]) -> None:
        if (micro := load()) is not None:
            self._try(step, micro)
            self._context.activity.unvoted_error = None

    def _run_with_retries(
        self, name: str, turn: int, batch: Batch, step: Step | None, probe: Step
    ) -> StepReport:
        """Only the ranks that failed retry, so that nothing is counted twice."""
        own = self._attempt(batch, step) if step else StepReport()
        may_be_a_sample = batch.divide is not None and (name, turn) not in self._unexplained
        self._waiting.reset()
        report, tries = self._vote(own), 1
        while (error := report.error) is not None:
            self.failed_votes, searches = self.failed_votes + 1, False
            if stop_with := error.stop_with or report.stop:
                raise StopTraining(stop_with)
            if error.action is not Action.SKIP and tries <= self._context.settings.faults.retries:
                self.record(EventKind.STEP_RETRIED, "Retrying", error, name)
            elif error.action is Action.SKIP or not self._waiting.pause(report, may_be_a_sample):
                if (error.action is Action.SKIP and self.skips_whole_batches) or not may_be_a_sample:
                    self._waiting.note_lasting(error, was_a_sample=False)
                    self._unexplained.add((name, turn))
                    break
                may_be_a_sample, searches = False, self._can_search(name, turn)
            if own.error and step:
                own = (
                    self._attempt_without_culprit(batch, step, probe, own)
                    if searches
                    else self._attempt(batch, step)
                )
            report, tries = self._vote(own), tries + 1
            if searches and report.error is None:
                self._waiting.note_lasting(error, was_a_sample=True)
        return report

    def _can_search(self, name: str, turn: int) -> bool:
        """Not if the step talks to other ranks, nor after a skipped batch, since a bug must stop the run soon."""
        has_collectives = any(self._context.peers.gather("alone", self._has_collectives))
        return not has_collectives and (name, turn - 1) not in self._unexplained

    def _attempt(self, batch: Batch, step: Step) -> StepReport:
        report = StepReport()
        try:
            micro_batches, report.drops = batch.load(1)
        except HardyError as error:
            report.error = self._catch(error, (), self._usual_seconds or 1)
            return report
        for micro in micro_batches:
            report.error = report.error or self._try(step, micro)
            report.weight += 0 if report.error else micro.size
        return report

    def _attempt_without_culprit(
        self, batch: Batch, step: Step, probe: Step, failed: StepReport
    ) -> StepReport:
        """Leave out one sample after the other. The first try that works is the batch's result.

        A search by halves would be faster. But its parts would be counted, and a metric such as AUC needs the batch.
        """
        assert batch.divide is not None and failed.error is not None
        failure = failed.error.failure
        try:
            [micro_batch] = batch.divide()  # A rank gets one at a time.
            positions = list(micro_batch.indices)
            known = list(filter(micro_batch.has_failed_before, positions))
            for left_out in groups_to_leave_out(positions, known):
                if stop := self._context.stops.pending():
                    raise stop
                rest = micro_batch.load([position for position in positions if position not in left_out])
                if rest is not None and self._try(step, rest) is None:
                    for position in left_out:
                        # The error may just have passed, and that cannot be checked without counting twice.
                        is_lasting = micro_batch.can_quarantine and position in known and len(left_out) <= 2
                        micro_batch.drop(
                            position, failure, is_lasting and failure.kind is ErrorKind.EXCEPTION
                        )
                    return StepReport(weight=rest.size, drops=batch.load(1).drops)
        except HardyError as error:
            return StepReport(self._catch(error, (), self._usual_seconds or 1))
        return failed

    def _try(self, step: Step, micro: MicroBatch) -> StepError | None:
        began, collectives = perf_counter(), self._strategy.count_collectives()
        try:
            step(micro)
            self._usual_seconds = max(perf_counter() - began, 0.9 * self._usual_seconds)
            return None
        except Exception as exception:
            return self._catch(exception, micro.indices, self._usual_seconds or 1 + perf_counter() - began)
        finally:
            self._has_collectives |= self._strategy.count_collectives() != collectives

    def _catch(self, exception: Exception, indices: Sequence[Any], usual_seconds: float) -> StepError:
        return catch_step_error(exception, indices, usual_seconds, self._context, self._classify)

    def record(self, kind: EventKind, what: str, error: StepError, name: str) -> None:
        self._context.recorder.record(step_event(kind, what, error, name, self._context.progress.step))
