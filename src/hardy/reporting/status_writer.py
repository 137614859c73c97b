"""Keeping status.json current."""

import threading
import time
from collections import deque
from dataclasses import replace
from typing import Any

from hardy.errors import RunState
from hardy.progress import Progress
from hardy.rundir.status import BestMetric, Status, write_status
from hardy.rundir.storage import Folder
from hardy.text import redact

LONGEST_WAIT = 10.0
"""For an earlier write, which may never return."""


class StatusWriter:
    def __init__(self, run: Folder, progress: Progress, monitor: str | None, initial: Status) -> None:
        self._run, self._progress, self._monitor, self._status = run, progress, monitor, initial
        self._is_following = False
        self._recent: deque[tuple[float, int]] = deque(maxlen=60)
        self._updating, self._writing = threading.Lock(), threading.Lock()

    def follow_progress(self) -> None:
        """Start reporting this attempt's progress. Until its state is restored, the last attempt's is the true one."""
        self._is_following = True

    def update(self, **changes: Any) -> None:
        """Change fields of `Status`, for the next write."""
        with self._updating:
            self._status = replace(self._status, **changes)

    def current(self) -> Status:
        if not self._is_following:
            return self._status
        progress, best_step = self._progress, self._progress.best_step
        return replace(
            self._status,
            step=progress.step,
            epoch=progress.epoch,
            skipped_samples=progress.skipped_samples,
            skipped_steps=progress.skipped_steps,
            overflows=progress.overflows,
            inexact_from=progress.inexact_from,
            inexact_reason=progress.inexact_reason,
            edited_files=progress.edited_files.copy(),
            metrics=progress.metrics.copy(),
            best=None if best_step is None else BestMetric(self._monitor, progress.best_value, best_step),
            seconds_per_step=self._seconds_per_step(progress.step),
        )

    def _seconds_per_step(self, step: int) -> float | None:
        if not self._recent or step != self._recent[-1][1]:
            self._recent.append((time.monotonic(), step))
        (then, first), (now, last) = self._recent[0], self._recent[-1]
        if last > first:
            self.update(seconds_per_step=(now - then) / (last - first))
        return self._status.seconds_per_step

    def write(self, state: RunState = RunState.RUNNING, reason: str | None = None) -> None:
        has_lock = self._writing.acquire(timeout=LONGEST_WAIT)
        try:
            if state is RunState.RUNNING and self._status.state is not RunState.RUNNING:
                return  # A late heartbeat must not overwrite the end of the run.
            self.update(
                state=state, reason=reason and redact(reason), time=time.time(), beat=self._status.beat + 1
            )
            write_status(self._run, self.current())
            if self._status.state is not state:  # This write was slow, and has overwritten the end.
                write_status(self._run, self.current())
        finally:
            if has_lock:
                self._writing.release()
