"""Waiting for storage to come back."""

import time

from hardy.data.batch import Surroundings
from hardy.errors import Interrupted
from hardy.faults.verdicts import Problem
from hardy.text import span


def pause(around: Surroundings, seconds: float) -> None:
    """Sleep without looking hung."""
    for _ in range(max(1, round(seconds / 0.05))):
        time.sleep(0.05)
        around.activity.tick()


class Outage:
    def __init__(self, around: Surroundings, problem: Problem, began: float) -> None:
        self._around, self._problem, self._began = around, problem, began
        self._delay = 0.1
        around.recorder.tell(
            "outage",
            f"The data cannot be read at all: {problem.summary}. Nothing is skipped; waiting up to "
            f"{span(around.limits.outage_timeout)} for it to come back.",
            cause=problem.cause,
            traceback=problem.traceback,
        )

    def wait(self) -> None:
        """Before the next try. Raises when it is time to give up."""
        if ending := self._around.stop_request():
            raise ending
        if (waited := time.monotonic() - self._began) > self._around.limits.outage_timeout:
            raise Interrupted(
                f"The data has been unreadable for {span(waited)}: {self._problem.summary}\n"
                "  Run it again when the storage is back, or raise trainer.faults.outage_timeout."
            )
        pause(self._around, self._delay)
        self._delay = min(2 * self._delay, 2.0)
