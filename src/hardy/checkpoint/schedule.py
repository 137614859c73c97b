"""When a checkpoint is due."""

import math
import time
from collections.abc import Callable

from hardy.config.settings import CheckpointSettings
from hardy.durations import format_duration
from hardy.records import StrEnum

SHORTEST, LONGEST = 30.0, 1800.0
_ASSUMED_UPTIME = 4 * 3600.0
_WRITING_SHARE = 0.1
"""Writing in the background is not free: it competes for cores, memory and the network."""


class SaveReason(StrEnum):
    """The `why` of a checkpoint event."""

    START = "start"
    STEPS = "steps"
    TIME = "time"
    BEST = "best"
    PRECAUTION = "caution"
    """Before a step or a validation that may have killed an earlier attempt."""
    STOP = "stop"
    LAST = "last"
    RESCUE = "rescue"


def best_interval(pause: float, writing: float, uptime: float, failures: int) -> float:
    """Young and Daly's optimum, sqrt(2 x cost x time between failures).

    One assumed stretch of four hours keeps the estimate sane until the run has a history of its own.
    """
    between_failures = (_ASSUMED_UPTIME + uptime) / (1 + failures)
    optimum = math.sqrt(2 * (pause + _WRITING_SHARE * writing) * between_failures)
    return min(LONGEST, max(SHORTEST, optimum, 2 * writing))


class SaveSchedule:
    def __init__(
        self,
        settings: CheckpointSettings,
        earlier_uptime: float,
        earlier_failures: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings, self._clock, self._failures = settings, clock, earlier_failures
        self._last_save = clock()
        self._run_began = self._last_save - earlier_uptime
        self._is_automatic = settings.every == "auto" and settings.every_steps is None
        self._announced = math.inf
        self.interval = math.inf if settings.every == "auto" else settings.every
        if self._is_automatic:  # Until a save has been measured.
            self.interval = SHORTEST

    def is_milestone(self, step: int) -> bool:
        every = self._settings.milestone_steps
        return bool(every and step and step % every == 0)

    def is_due_at(self, step: int) -> bool:
        every = self._settings.every_steps
        return bool(every and step % every == 0) or self.is_milestone(step)

    def is_time(self) -> bool:
        return self._clock() - self._last_save >= self.interval

    def restart_clock(self) -> None:
        self._last_save = self._clock()

    def adapt(self, pause: float, writing: float) -> str | None:
        """Learn from a save. Returns what to tell the user, if the interval has changed much."""
        if not self._is_automatic:
            return None
        uptime = self._clock() - self._run_began
        self.interval = best_interval(pause, writing, uptime, self._failures)
        if 1 / 1.5 < self.interval / self._announced < 1.5:
            return None
        self._announced = self.interval
        return (
            f"Saving every {format_duration(self.interval)}: a save pauses training for {format_duration(pause)} "
            f"and takes {format_duration(writing)} more to write. The run has had {self._failures} crash(es) in "
            f"{format_duration(uptime)}."
        )
