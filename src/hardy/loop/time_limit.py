"""Stopping early enough to save before the wall time runs out."""

import time
from collections.abc import Callable

from hardy.errors import Interrupted
from hardy.process.scheduler import job_deadline
from hardy.text import span

_EXIT_SECONDS = 5.0


class TimeLimit:
    def __init__(self, limit: float | None, started: float) -> None:
        self.step_seconds = 0.0
        self.save_seconds: Callable[[], float] = lambda: 0.0
        self._ends: list[tuple[float, str]] = []
        if limit is not None:
            reason = f"The time limit of {span(limit)} is near."
            self._ends.append((started + limit - min(_EXIT_SECONDS, limit / 5), reason))
        if (deadline := job_deadline()) is not None:
            self._ends.append((deadline - _EXIT_SECONDS, "The job's wall time is nearly over."))

    def __call__(self) -> Interrupted | None:
        for end, reason in self._ends:
            # One save may be in flight, and the first ones hold no optimizer state yet.
            if time.time() + 2 * self.step_seconds + 4 * self.save_seconds() > end:
                return Interrupted(reason)
        return None
