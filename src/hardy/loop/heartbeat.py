"""A rank's background chores: flushing its records and, on rank 0, the status and the progress bar."""

import time
from contextlib import suppress

from hardy.cluster import node_name
from hardy.distributed.context import RunContext
from hardy.errors import Interrupted, Stopped
from hardy.launch.client import LauncherClient
from hardy.periodic import PeriodicThread
from hardy.reporting import console
from hardy.reporting.progress_bar import ProgressLines, open_display
from hardy.reporting.status_writer import StatusWriter
from hardy.rundir.events import EventKind, TimingEvent
from hardy.rundir.ownership import Ownership
from hardy.rundir.status import beat_seconds, is_stop_requested

_TIMING_SECONDS = 30.0


class StatusHeartbeat:
    """A thread that runs until `close`. It also notices the requests to stop that come through files."""

    def __init__(
        self, context: RunContext, ownership: Ownership, launcher: LauncherClient, status: StatusWriter | None
    ) -> None:
        """`status` is given on rank 0 alone."""
        self._context, self._ownership, self._launcher, self._status = context, ownership, launcher, status
        self._timed_at = time.monotonic()
        self._display: ProgressLines | None = None
        self._redraws: PeriodicThread | None = None
        self._on_error = context.recorder.record_thread_error
        self._beats = PeriodicThread(
            "hardy-heartbeat", beat_seconds(ownership.run), self._beat, self._on_error
        )

    def show_progress(self) -> None:
        if (status := self._status) is not None:
            self._display = display = open_display()
            self._redraws = PeriodicThread(
                "hardy-progress", 0.25, lambda: display.show(status.current()), self._on_error
            )

    def _beat(self) -> None:
        if self._launcher.is_gone:
            self._context.stops.request(Interrupted("The launcher is gone."))
        with self._context.activity.in_background("writing the run's events, metrics or status"):
            self._write()

    def _write(self) -> None:
        stops = self._context.stops
        if time.monotonic() - self._timed_at > _TIMING_SECONDS:
            self._timed_at = time.monotonic()
            record_timing(self._context)
        self._context.recorder.flush()
        if self._status is None:
            return
        with suppress(OSError):  # A failed save says what is wrong with the storage.
            if self._ownership.is_replaced():
                stops.request(Interrupted("Another job has taken over the run."))
                return
            self._status.write()
            if is_stop_requested(self._ownership.run, self._launcher.id):
                stops.request(Stopped("Stopped by 'hardy stop'."))

    def close(self, timeout: float = 30.0) -> None:
        self._beats.close(timeout)
        if self._redraws is not None and self._display is not None:
            self._redraws.close(console.STALL_SECONDS)
            console.stderr.queue.put(self._display.close)  # A blocked `print` may hold the bar's lock.
            console.stderr.wait()


def record_timing(context: RunContext) -> None:
    activity = context.activity
    event = TimingEvent(
        EventKind.TIMING,
        "Time by phase.",
        seconds={phase.value: round(total, 4) for phase, total in activity.seconds.copy().items()},
        host=node_name(),
        steps=activity.steps,
        first_step=activity.first_step_seconds,
    )
    context.recorder.record(event, quiet=True)
