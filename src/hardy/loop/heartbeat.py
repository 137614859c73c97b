"""The background chores of a run: its record, its status, its progress bar, and its loggers."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from hardy.checkpoint.ownership import Ownership
from hardy.errors import Interrupted, Stopped
from hardy.process.activity import Activity
from hardy.process.launcher import Launcher
from hardy.process.scheduler import node_name
from hardy.process.signals import StopRequests
from hardy.record.progress_bar import ProgressLines, open_display
from hardy.record.recorder import Recorder
from hardy.record.status_writer import StatusWriter, beat_seconds

_TIMING_SECONDS = 30.0


class Repeater:
    """Calls `action` in a thread of its own until closed."""

    def __init__(self, name: str, seconds: float, action: Callable[[], None]) -> None:
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._repeat, args=(seconds, action), name=name, daemon=True)
        self._thread.start()

    def _repeat(self, seconds: float, action: Callable[[], None]) -> None:
        while not self._closed.wait(seconds):
            action()

    def close(self, patience: float = 30.0) -> None:
        self._closed.set()
        self._thread.join(patience)


class Heartbeat:
    def __init__(
        self,
        owned: Ownership,
        status: StatusWriter | None,
        recorder: Recorder,
        activity: Activity,
        stops: StopRequests,
        launcher: Launcher,
    ) -> None:
        """`status` is given on rank 0 alone."""
        self.steps = 0
        self.first_step_seconds: float | None = None
        self._owned, self._status, self._recorder = owned, status, recorder
        self._activity, self._stops, self._launcher = activity, stops, launcher
        self._timed_at = time.monotonic()
        self._display: ProgressLines | None = None
        self._beats = Repeater("hardy-heartbeat", beat_seconds(owned.run), self._beat)
        self._redraws: Repeater | None = None

    def show_progress(self) -> None:
        if (status := self._status) is not None:
            self._display = display = open_display()
            self._redraws = Repeater("hardy-progress", 0.25, lambda: display.show(status.refresh()))

    def _beat(self) -> None:
        if self._launcher.is_gone:
            self._stops.request(Interrupted("The launcher is gone."))
        if time.monotonic() - self._timed_at > _TIMING_SECONDS:
            self.note_timing()
        self._recorder.flush()
        with suppress(OSError):  # A failed save says what is wrong with the storage.
            if self._status is not None and self._owned.is_replaced():
                self._stops.request(Interrupted("Another job has taken over the run."))
            elif self._status is not None:
                self._status.write()
                if self._owned.run.read("stop").decode(errors="replace").strip() == self._launcher.id:
                    self._stops.request(Stopped("Stopped by 'hardy stop'."))

    def note_timing(self) -> None:
        self._timed_at = time.monotonic()
        seconds = {phase: round(total, 4) for phase, total in self._activity.seconds.copy().items()}
        details: dict[str, Any] = {
            "host": node_name(),
            "steps": self.steps,
            "first_step": self.first_step_seconds,
        }
        self._recorder.note("timing", "Time by phase.", seconds=seconds, **details)

    def close(self, patience: float = 30.0) -> None:
        self._beats.close(patience)
        if self._redraws is not None and self._display is not None:
            self._redraws.close(patience)
            self._display.close()
