"""The restart policy of the ranks: recognising a batch that kills the process, and a crash loop."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from hardy.errors import RunState
from hardy.faults.failures import AlarmKind


@dataclass(frozen=True)
class Attempt:
    """How one earlier start of the job's processes went."""

    number: int
    state: RunState | None
    """None if all its ranks were killed at once."""
    crashed: bool
    cause: str
    reason: str
    ended_at_step: int | None
    alarm: AlarmKind | None
    died_in_step: int | None
    """Set if it crashed during a step whose batch may be the cause."""
    updates_at_start: int | None
    seconds: float
    first_step_seconds: float
    crash_traceback: str = ""
    """The signal and the stack, if a rank crashed in native code."""

    @property
    def is_final(self) -> bool:
        """Whether it took a person to start the next one."""
        return self.state in (RunState.FINISHED, RunState.FAILED, RunState.STOPPED)


def most_attempts_without_progress(retries: int) -> int:
    """The limit of a crash loop. It is enough to get past two poison batches in a row."""
    return 2 * (retries + 1) + 1


def without_progress(attempts: Sequence[Attempt], updates: int) -> list[Attempt]:
    """The latest attempts that left the run no further than `updates`. The count restarts after a final one."""
    stalled: list[Attempt] = []
    for attempt in reversed(attempts):
        if attempt.is_final or (attempt.updates_at_start is not None and attempt.updates_at_start < updates):
            break
        stalled.insert(0, attempt)
    return stalled


@dataclass(frozen=True)
class FatalSteps:
    """Steps at which earlier attempts died."""

    deaths: Counter[int]
    causes: dict[int, str]
    hung: frozenset[int]
    poisoned: frozenset[int]
    """Those that have killed so many attempts that they are skipped."""

    @classmethod
    def of(cls, attempts: Sequence[Attempt], retries: int) -> "FatalSteps":
        deaths: Counter[int] = Counter()
        stuck: Counter[int] = Counter()
        causes, hung = {}, set()
        for attempt in reversed(attempts):
            if attempt.is_final:
                break
            if (step := attempt.died_in_step) is not None:
                deaths[step] += 1
                stuck[step] += attempt.alarm is AlarmKind.BLOCKED
                causes[step] = attempt.cause
                if attempt.alarm in (AlarmKind.HANG, AlarmKind.NO_HEARTBEAT):
                    hung.add(step)
            elif attempt.alarm is AlarmKind.HANG and attempt.ended_at_step is not None:  # Such as a GPU's.
                hung.add(attempt.ended_at_step)
        # An exception that recurs is stronger evidence than a death, which may have come from outside.
        poisoned = {step for step in deaths if deaths[step] > max(retries, 2) or stuck[step] >= 2}
        return cls(deaths, causes, frozenset(hung), frozenset(poisoned))
