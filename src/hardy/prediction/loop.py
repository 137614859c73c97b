"""The prediction loop. In one step each rank predicts one batch, and `Progress.step` advances by their samples.

Batches differ in cost, so a vote after each step would have every rank wait for the slowest. So the ranks run up to a
second of steps between votes. If any of those fails, all are run again with a vote each.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from time import perf_counter

from hardy.data.batch import Batch, BatchSource, Drop
from hardy.distributed.context import RunContext
from hardy.errors import Failed, HardyError, RunState, StopTraining
from hardy.faults.budget import ALWAYS_ALLOWED
from hardy.prediction.parts import Footer
from hardy.prediction.retries import PredictionRetries
from hardy.prediction.step import PredictStep
from hardy.prediction.writer import PartWriter
from hardy.step.budget import SkipBudget
from hardy.step.vote import StepReport

_SECONDS_BETWEEN_VOTES = 1.0
_MOST_STEPS_BETWEEN_VOTES = 64


class PredictionLoop:
    def __init__(
        self,
        context: RunContext,
        source: BatchSource,
        step: PredictStep,
        retries: PredictionRetries,
        budget: SkipBudget,
        writer: PartWriter,
    ) -> None:
        self._context, self._progress, self._size = context, context.progress, writer.last.origin.dataset_size
        self._source, self._step, self._retries = source, step, retries
        self._budget, self._writer = budget, writer
        self._step_seconds = _SECONDS_BETWEEN_VOTES
        self._again: deque[Batch] = deque()
        """Taken from the source, and not yet agreed on."""
        longest = _MOST_STEPS_BETWEEN_VOTES * source.advance
        self._votes_until = max((step + longest for step in retries.fatal_steps), default=0)
        """Up to this sample every step gets a vote, so that an error or a death points to one batch."""

    def run(self) -> Footer:
        writer = self._writer
        try:
            with closing(self._source.batches(0, self._progress.step)) as batches:
                self._run_batches(batches)
        except StopTraining as stop:
            # A sample that is left out of a part stays out, and what has ended the job may be why it failed.
            if (
                stop.error.state is not RunState.FAILED
                or self._progress.skipped_samples == writer.last.left_out
            ):
                self._close_part()
            writer.wait()
            raise
        if not writer.last.is_last:
            writer.close_part(self._budget.sample_debt)
        writer.wait()
        return writer.last

    def _run_batches(self, batches: Iterator[Batch]) -> None:
        progress, writer = self._progress, self._writer
        while batch := self._again.popleft() if self._again else next(batches, None):
            if progress.step in self._retries.fatal_steps:
                self._close_part()
                writer.wait()
            steps, began = self._steps_until_vote(), perf_counter()
            if steps == 1:
                taken, report = [batch], self._retries.run_one(batch, self._step)
            else:
                taken, report = self._retries.try_many(chain([batch], islice(batches, steps - 1)), self._step)
            if report.error:
                self._again, self._votes_until = deque(taken), progress.step + steps * self._source.advance
                continue
            self._commit(taken, report, perf_counter() - began)
            if report.stop and progress.step < self._size:
                raise StopTraining(report.stop)
            # A run of bad samples may yet exceed the budget, and be fixed.
            is_in_bad_run = any(drop.label == str(progress.step - 1) for drop in report.drops)
            if (report.save_due_or_failed or writer.steps_left <= 0) and not is_in_bad_run:
                self._close_part()
        if progress.step != self._size:
            raise StopTraining(Failed("The dataset's length has changed while predict() was reading it."))

    def _steps_until_vote(self) -> int:
        if self._context.peers.size == 1 or self._progress.step < self._votes_until:
            return 1
        steps = min(
            _SECONDS_BETWEEN_VOTES / self._step_seconds, _MOST_STEPS_BETWEEN_VOTES, self._writer.steps_left
        )
        return self._context.peers.broadcast("steps", int(max(1, steps)))

    def _commit(self, batches: Sequence[Batch], report: StepReport, seconds: float) -> None:
        progress, activity = self._progress, self._context.activity
        samples = sum(batch.samples for batch in batches)
        try:
            self._count_drops(report.drops, samples)
        except HardyError as error:
            raise StopTraining(error) from None
        self._writer.add(self._step.take_rows(), len(batches))
        progress.skipped_samples += samples - int(report.weight)
        progress.step = progress.updates = progress.cursor = progress.step + samples
        activity.steps, activity.first_step_timeout = activity.steps + len(batches), None
        activity.step_seconds = max(seconds, 0.99 * activity.step_seconds)
        self._step_seconds = seconds / len(batches)

    def _count_drops(self, drops: list[Drop], samples: int) -> None:
        progress = self._progress
        self._budget.count_drops(drops, samples, progress.step + samples)
        # The budget takes a run of bad samples for one fault, and cannot know how many earlier attempts have had.
        allowed = max(ALWAYS_ALLOWED, self._context.settings.faults.max_skipped_fraction * self._size)
        if drops and (lost := progress.skipped_samples + len(drops)) > allowed:
            raise Failed(
                f"Stopped at sample {progress.step}: too many samples could not be used, {lost} of all {self._size}. "
                f"The last: {drops[-1].failure.summary}\n  Fix the data, or raise trainer.faults.max_skipped_fraction."
            )

    def _close_part(self) -> None:
        """Unless it would have no rows."""
        progress, last = self._progress, self._writer.last
        if progress.step - progress.skipped_samples > last.samples - last.left_out:
            self._writer.close_part(self._budget.sample_debt)
