"""The prediction loop. In one step each rank predicts one batch, and `Progress.step` advances by their samples."""

from contextlib import closing
from dataclasses import dataclass
from time import perf_counter

from hardy.data.batch import Batch, BatchSource, Drop
from hardy.distributed.context import RunContext
from hardy.errors import Failed, HardyError, Interrupted, RunState, StopTraining
from hardy.faults.budget import ALWAYS_ALLOWED
from hardy.faults.classification import Origin
from hardy.faults.failures import ErrorKind
from hardy.faults.restarts import BatchId
from hardy.loop.fatal_batches import FatalBatches
from hardy.prediction.parts import Footer
from hardy.prediction.retries import PredictionRetries
from hardy.prediction.step import PredictStep
from hardy.prediction.writer import PartWriter
from hardy.rundir.events import EventKind
from hardy.step.budget import SkipBudget
from hardy.step.errors import StepError
from hardy.step.vote import StepReport


@dataclass(frozen=True)
class PredictionLoop:
    context: RunContext
    source: BatchSource
    step: PredictStep
    retries: PredictionRetries
    fatal: FatalBatches
    budget: SkipBudget
    writer: PartWriter

    def run(self) -> Footer:
        progress, writer = self.context.progress, self.writer
        try:
            self._run_batches()
        except StopTraining as stop:
            # A sample that is left out of a part stays out, and what has ended the job may be why it failed.
            if stop.error.state is not RunState.FAILED or progress.skipped_samples == writer.last.left_out:
                self._close_part()
            writer.wait()
            raise
        if not writer.last.is_last:
            writer.close_part(self.budget.sample_debt)
        writer.wait()
        return writer.last

    def _run_batches(self) -> None:
        progress = self.context.progress
        with closing(self.source.batches(0, progress.step)) as batches:
            for batch in batches:
                if BatchId(progress.step, "predict") in self.fatal.deaths:
                    self._close_part()
                    self.writer.wait()
                report = self._run_step(batch)
                if report.stop and progress.step < self.writer.last.origin.dataset_size:
                    raise StopTraining(report.stop)
                # Not within a run of bad samples, which may yet exceed the budget and be fixed.
                if report.save_due_or_failed and report.weight:
                    self._close_part()
        if progress.step != self.writer.last.origin.dataset_size:
            raise StopTraining(Failed("The dataset's length has changed while predict() was reading it."))

    def _close_part(self) -> None:
        progress, last = self.context.progress, self.writer.last
        if progress.step - progress.skipped_samples > last.samples - last.left_out:
            self.writer.close_part(self.budget.sample_debt)

    def _run_step(self, batch: Batch) -> StepReport:
        progress, activity, began = self.context.progress, self.context.activity, perf_counter()
        self.step.begin(batch.indices[0] if batch.indices else 0)
        report = self.retries.run("predict", 0, batch, self.step.keep, self.step.run)
        try:
            self._count_drops(self._skip(batch, report.error) if report.error else report.drops, batch)
        except HardyError as error:
            raise StopTraining(error) from None
        self.writer.add(self.step.rows)
        progress.skipped_samples += batch.samples - int(report.weight)
        progress.step = progress.updates = progress.cursor = progress.step + batch.samples
        activity.steps, activity.first_step_timeout = activity.steps + 1, None
        activity.step_seconds = max(perf_counter() - began, 0.99 * activity.step_seconds)
        return report

    def _skip(self, batch: Batch, error: StepError) -> list[Drop]:
        """Leave out batches that keep killing the process. Any other error that no sample explains ends the job."""
        first, failure = self.context.progress.step, error.failure
        if failure.kind.is_fatal:
            self.retries.record(EventKind.STEP_SKIPPED, "Skipped", error, "predict")
            return [Drop(str(index), failure) for index in range(first, first + batch.samples)]
        problem = f"predict_step() fails on the batch from sample {min(error.indices)}, and no sample explains that."
        if error.origin is Origin.IO:
            advice = "Run it again when the I/O error has passed, or raise trainer.faults.outage_timeout."
            raise Interrupted(f"{problem} {advice}\n{failure.full_text}")
        advice = "Lower the batch size" if failure.kind is ErrorKind.OUT_OF_MEMORY else "Fix the bug"
        raise Failed(f"{problem} {advice}, and run it again to resume.\n{failure.full_text}")

    def _count_drops(self, drops: list[Drop], batch: Batch) -> None:
        progress, size = self.context.progress, self.writer.last.origin.dataset_size
        self.budget.count_drops(drops, batch.samples, progress.step + batch.samples)
        # The budget takes a run of bad samples for one fault, and cannot know how many earlier attempts have had.
        allowed = max(ALWAYS_ALLOWED, self.context.settings.faults.max_skipped_fraction * size)
        if drops and (lost := progress.skipped_samples + len(drops)) > allowed:
            raise Failed(
                f"Stopped at sample {progress.step}: too many samples could not be used, {lost} of all {size}. "
                f"The last: {drops[-1].failure.summary}\n  Fix the data, or raise trainer.faults.max_skipped_fraction."
            )
