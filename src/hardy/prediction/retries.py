"""What follows when `predict_step` fails: exactly the samples at fault are left out, or else the job ends."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from hardy.data.batch import Batch, Divisible, Drop, MicroBatch, label_of
from hardy.errors import Failed, HardyError, Interrupted, StopTraining
from hardy.faults.classification import Origin
from hardy.faults.failures import ErrorKind, Failure
from hardy.faults.restarts import BatchId, InFlight
from hardy.faults.search import fill
from hardy.loop.batch_retries import BatchRetries, Step
from hardy.prediction.step import PredictStep
from hardy.rundir.events import EventKind
from hardy.step.errors import StepError
from hardy.step.vote import StepReport


class PredictionRetries(BatchRetries):
    """Unlike a validation's, this step may run any number of times, since it keeps nothing but its rows."""

    skips_whole_batches = False

    @cached_property
    def fatal_steps(self) -> set[int]:
        """Those in which earlier attempts died."""
        return {batch.step for batch in self._fatal.deaths}

    def try_many(self, batches: Iterator[Batch], step: PredictStep) -> tuple[list[Batch], StepReport]:
        """Try each batch once, up to this rank's first error, and then vote. After an error no rows are kept."""
        # Turn 1 keeps a death here from being held against the first batch.
        self._fatal.in_flight.mark(InFlight(BatchId(self._context.progress.step, "predict", turn=1)))
        taken, own = [], StepReport()
        while own.error is None and (batch := next(batches, None)):
            taken.append(batch)
            step.begin(batch)
            own = own.merged(self._attempt(batch, step.keep))
        report = self._vote(own)
        self._fatal.in_flight.set(None)
        if error := report.error:
            if stop := error.stop_with or report.stop:
                raise StopTraining(stop)
            self.record(EventKind.STEP_RETRIED, "Retrying", error, "predict")
            step.take_rows()
        return taken, report

    def run_one(self, batch: Batch, step: PredictStep) -> StepReport:
        """The report has no error. A step that keeps killing the process comes back with all its samples dropped."""
        step.begin(batch)
        report, first = self.run("predict", 0, batch, step.keep, step.run), self._context.progress.step
        if (error := report.error) is None:
            return report
        if not error.kind.is_fatal:
            raise StopTraining(_explain(error))
        self.record(EventKind.STEP_SKIPPED, "Skipped", error, "predict")
        drops = [Drop(str(index), error.failure) for index in range(first, first + batch.samples)]
        return replace(report, error=None, drops=drops)

    def _attempt_without_culprit(
        self, batch: Batch, step: Step, probe: Step, failed: StepReport
    ) -> StepReport:
        assert batch.divide is not None and failed.error is not None
        try:
            [samples] = batch.divide()  # A rank gets one batch at a time.
            if not self._works_at_all(samples, probe):
                return failed
            for position, failure in list(self._bad_among(list(samples.indices), samples, probe)):
                samples.drop(position, failure, quarantine=False)
        except HardyError as error:
            return StepReport(self._catch(error, (), self._usual_seconds or 1))
        return self._attempt(batch, step)

    def _works_at_all(self, samples: Divisible, probe: Step) -> bool:
        """Tell bad samples from a bug, by batches of the same size with other contents."""
        own = list(samples.indices)
        others = samples.load_others(set(map(label_of, samples.indices.values())))
        if others is not None and self._failure(probe, others) is None:
            return True
        alone = (samples.load(fill(own, [position])) for position in (own[0], own[len(own) // 2], own[-1]))
        return any(micro is not None and self._failure(probe, micro) is None for micro in alone)

    def _bad_among(
        self, group: Sequence[int], samples: Divisible, probe: Step
    ) -> Iterator[tuple[int, Failure]]:
        """Search by halves. A single sample has to fail twice, since an error may come and go."""
        for _ in range(2 if len(group) == 1 else 1):
            micro = samples.load(fill(list(samples.indices), group))
            if micro is None or (failure := self._failure(probe, micro)) is None:
                return
        assert failure is not None
        if len(group) == 1:
            yield group[0], failure
        else:
            yield from self._bad_among(group[: len(group) // 2], samples, probe)
            yield from self._bad_among(group[len(group) // 2 :], samples, probe)

    def _failure(self, probe: Step, micro: MicroBatch) -> Failure | None:
        error = self._try(probe, micro)
        if stop := (error and error.stop_with) or self._context.stops.pending():
            raise stop
        return error.failure if error else None


def _explain(error: StepError) -> HardyError:
    problem = (
        f"predict_step() fails on the batch from sample {min(error.indices)}, and no sample explains that."
    )
    if error.origin is Origin.IO:
        advice = "Run it again when the I/O error has passed, or raise trainer.faults.outage_timeout."
        return Interrupted(f"{problem} {advice}\n{error.failure.full_text}")
    advice = "Lower the batch size" if error.kind is ErrorKind.OUT_OF_MEMORY else "Fix the bug"
    return Failed(f"{problem} {advice}, and run it again to resume.\n{error.failure.full_text}")
