"""Waiting for the data's storage to come back."""

import time
from functools import partial

from hardy.distributed.activity import Activity
from hardy.distributed.context import RunContext
from hardy.durations import format_duration
from hardy.errors import Interrupted
from hardy.faults.failures import Failure
from hardy.retry import attempts
from hardy.rundir.events import Event, EventKind


def pause(activity: Activity, seconds: float) -> None:
    """Sleep without looking hung to the watchdog."""
    for _ in range(max(1, round(seconds / 0.05))):
        time.sleep(0.05)
        activity.tick()


def pause_before_retry(activity: Activity, failures: int) -> None:
    pause(activity, min(2.0, 0.05 * 3 ** (failures - 1)))


class Outage:
    """One wait for the storage. Constructing it records the event."""

    def __init__(self, context: RunContext, failure: Failure, began: float) -> None:
        self._stops, self._failure, self._began = context.stops, failure, began
        timeout = context.settings.faults.outage_timeout
        message = (
            f"The data cannot be read at all: {failure.summary}. Nothing is skipped; waiting up to "
            f"{format_duration(timeout)} for it to come back."
        )
        context.recorder.record(Event.about(failure, EventKind.OUTAGE, message))
        left = began + timeout - time.monotonic()
        self._attempts = attempts(left, delay=0.1, max_delay=2.0, sleep=partial(pause, context.activity))
        next(self._attempts)  # The one that has just failed.

    def wait(self) -> None:
        """Wait until the next try, or raise if it is time to give up."""
        if error := self._stops.pending():
            raise error
        if next(self._attempts, None) is None:
            waited = format_duration(time.monotonic() - self._began)
            raise Interrupted(
                f"The data has been unreadable for {waited}: {self._failure.summary}\n"
                "  Run it again when the storage is back, or raise trainer.faults.outage_timeout."
            )
