"""What to do about a batch in which earlier attempts died."""

from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto

from hardy.faults.failures import AlarmKind
from hardy.faults.restarts import Attempt, BatchId, Stage

_MORE_DEATHS_FOR_SEARCH = 3
"""For a second bad sample in the batch, or a second round of narrowing."""


class Remedy(Enum):
    RUN = auto()
    SEARCH = auto()
    """Try its samples one at a time, so that the next death names one."""
    DROP = auto()
    RUN_LAST = auto()
    SKIP = auto()


def choose_remedy(deaths: Sequence[Attempt], retries: int) -> Remedy:
    """`deaths` are the attempts that ended in this batch, oldest first."""
    if not deaths or (last := deaths[-1].died_in) is None:
        return Remedy.RUN
    if last.stage is Stage.CLEARED:
        return Remedy.RUN_LAST
    if last.has_one_suspect:
        return Remedy.DROP
    enough = max(retries, 2)
    # An exception that recurs is stronger evidence than a death, which may have come from outside.
    is_blocked_again = sum(attempt.alarm is AlarmKind.BLOCKED for attempt in deaths) >= 2
    if is_blocked_again or last.stage is Stage.LAST or len(deaths) > enough + _MORE_DEATHS_FOR_SEARCH:
        return Remedy.SKIP
    return Remedy.SEARCH if len(deaths) >= enough else Remedy.RUN


def deaths_by_batch(attempts: Sequence[Attempt]) -> dict[BatchId, list[Attempt]]:
    deaths = defaultdict(list)
    for attempt in _since_last_final(attempts):
        if attempt.died_in is not None:
            deaths[attempt.died_in.batch].append(attempt)
    return dict(deaths)


def hung_steps(attempts: Sequence[Attempt]) -> set[int]:
    steps = set()
    for attempt in _since_last_final(attempts):
        if attempt.died_in is not None and attempt.has_hung:
            steps.add(attempt.died_in.batch.step)
        elif attempt.alarm is AlarmKind.HANG and attempt.ended_at_step is not None:  # Such as a GPU's.
            steps.add(attempt.ended_at_step)
    return steps


def _since_last_final(attempts: Sequence[Attempt]) -> Sequence[Attempt]:
    return attempts[max((i + 1 for i, attempt in enumerate(attempts) if attempt.is_final), default=0) :]
