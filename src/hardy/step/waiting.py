"""Waiting for a step's error to pass, before any sample or batch is blamed for it."""

from hardy.data.outage import Outage
from hardy.distributed.context import RunContext
from hardy.errors import StopTraining
from hardy.faults.patience import seconds_for_step
from hardy.progress import Phase
from hardy.rundir.in_flight import InFlightStep
from hardy.step.errors import StepError
from hardy.step.vote import StepReport


class Waiting:
    """All ranks use it together."""

    def __init__(self, context: RunContext, what: str, in_flight: InFlightStep) -> None:
        self._context, self._what, self._in_flight = context, what, in_flight
        self._outage: Outage | None = None
        self._lasting: set[tuple[str, bool]] = set()
        """Errors that waiting has not cured. So a bug costs one wait, and not one for each step."""

    def reset(self) -> None:
        self._outage = None

    def pause(self, report: StepReport, may_be_a_sample: bool) -> bool:
        """Pause before another try. Returns False instead if the report's error has had its time."""
        context, error = self._context, report.error
        assert error is not None
        seconds = seconds_for_step(error.origin, may_be_a_sample, context.settings.faults.outage_timeout)
        if not seconds or (error.signature, may_be_a_sample) in self._lasting:
            return False
        outage = self._outage = self._outage or Outage(context, self._what, error.rank)
        context.activity.enter(Phase.REDUCE)
        if context.peers.broadcast("waited", outage.has_lasted(seconds)):
            return False
        if report.stop:
            raise StopTraining(report.stop)
        with self._in_flight.blameless():
            outage.pause(error.failure, seconds)
        return True

    def note_lasting(self, error: StepError, was_a_sample: bool) -> None:
        """Call it when samples are dropped for this error, or its batch is skipped."""
        self._lasting |= {(error.signature, True), (error.signature, was_a_sample)}
        self.reset()
