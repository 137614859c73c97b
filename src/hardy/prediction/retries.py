"""Finding exactly the samples on which `predict_step` fails, so that all others in their batch are written."""

from collections.abc import Iterator, Sequence

from hardy.data.batch import Batch, Divisible, MicroBatch, label_of
from hardy.errors import HardyError
from hardy.faults.failures import Failure
from hardy.faults.search import fill
from hardy.loop.batch_retries import BatchRetries, Step
from hardy.step.vote import StepReport


class PredictionRetries(BatchRetries):
    """Unlike a validation's, this step may run any number of times, since it keeps nothing but its rows."""

    skips_whole_batches = False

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
