"""The restart policy of the ranks: how earlier attempts ended, and recognising a crash loop."""

from collections.abc import Sequence
from dataclasses import dataclass

from hardy.errors import RunState
from hardy.faults.failures import AlarmKind
from hardy.records import StrEnum


@dataclass(frozen=True)
class BatchId:
    step: int
    loader: str = "train"
    turn: int = 0
    """Which batch of a validation."""


class Stage(StrEnum):
    """What an attempt was doing with a batch."""

    FIRST = "first"
    PROBE = "probe"
    """Trying some of its samples alone."""
    CLEARED = "cleared"
    """Restarting, since all those tries have worked."""
    LAST = "last"
    """Running it after a search. One more death, and it is skipped."""


@dataclass(frozen=True)
class Suspects:
    """The samples of one rank from one position to another."""

    rank: int
    first: int
    last: int

    def hold(self, rank: int, position: int) -> bool:
        return rank == self.rank and self.first <= position <= self.last


@dataclass(frozen=True)
class InFlight:
    batch: BatchId
    stage: Stage = Stage.FIRST
    suspects: Suspects | None = None

    @property
    def has_one_suspect(self) -> bool:
        return self.suspects is not None and self.suspects.first == self.suspects.last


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
    died_in: InFlight | None
    """Set if it crashed during a batch that may be the cause."""
    updates_at_start: int | None
    seconds: float
    first_step_seconds: float
    crash_traceback: str = ""
    """The signal and the stack, if a rank crashed in native code."""
    culprit: int | None = None
    snapshot: str | None = None
    """The one that it resumed from, if any."""

    @property
    def has_hung(self) -> bool:
        return self.alarm in (AlarmKind.HANG, AlarmKind.NO_HEARTBEAT)

    @property
    def is_final(self) -> bool:
        """Whether it took a person to start the next one."""
        return self.state in (RunState.FINISHED, RunState.FAILED, RunState.STOPPED)


def most_attempts_without_progress(retries: int) -> int:
    """The limit of a crash loop. It is enough to get past two poison batches in a row."""
    return 2 * (retries + 1) + 1


def without_progress(attempts: Sequence[Attempt], updates: int) -> list[Attempt]:
    """The latest attempts that left the run no further than `updates`.

    The count restarts after a final one, and after one that has found a bad sample. The skip budget limits those.
    """
    stalled: list[Attempt] = []
    for attempt in reversed(attempts):
        if attempt.is_final or (attempt.updates_at_start is not None and attempt.updates_at_start < updates):
            break
        if attempt.died_in is not None and attempt.died_in.has_one_suspect:
            break
        stalled.insert(0, attempt)
    return stalled
