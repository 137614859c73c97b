"""Waiting for an error to pass, such as an outage of the data's storage."""

import time

from hardy.distributed.activity import Activity
from hardy.distributed.context import RunContext
from hardy.durations import format_duration
from hardy.errors import Interrupted
from hardy.faults.failures import Failure
from hardy.rundir.events import Event, EventKind

_NAP = 0.05


def pause(activity: Activity, seconds: float) -> None:
    """Sleep without looking hung to the watchdog."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, _NAP))
        activity.tick()


def pause_before_retry(activity: Activity, failures: int, failed_at: float) -> None:
    """Back off. The time since a worker had the error counts, so much of this passes while earlier steps run."""
    pause(activity, failed_at + min(2.0, 0.05 * 3 ** (failures - 1)) - time.monotonic())


class Outage:
    """The pauses between the tries of one thing that keeps failing. The first records the event."""

    def __init__(self, context: RunContext, what: str, rank: int | None = None) -> None:
        """`what` starts the event's message. Where all ranks wait together, `rank` is the one that records it."""
        self._context, self._what, self._rank = context, what, rank
        self._began = time.monotonic()
        self.pauses = 0

    def has_lasted(self, seconds: float) -> bool:
        return time.monotonic() - self._began >= seconds

    @property
    def wants_fresh_worker(self) -> bool:
        """A worker may hold a stale handle or a dead connection. Starting one is slow, so that gets ever rarer."""
        return self.pauses.bit_count() == 1

    def pause(self, failure: Failure, timeout: float) -> None:
        if not self.pauses:
            message = (
                f"{self._what} keeps failing: {failure.summary}. Nothing is skipped; waiting up to "
                f"{format_duration(timeout)} for that to pass."
            )
            self._context.recorder.record(Event.about(failure, EventKind.OUTAGE, message, rank=self._rank))
        left = self._began + timeout - time.monotonic()
        pause(self._context.activity, min(0.1 * 2 ** min(self.pauses, 5), 2.0, left))
        self.pauses += 1

    def giving_up(self, failure: Failure) -> Interrupted:
        waited = format_duration(time.monotonic() - self._began)
        return Interrupted(
            f"The data has been unreadable for {waited}: {failure.summary}\n"
            "  Run it again when the storage is back, or raise trainer.faults.outage_timeout."
        )
