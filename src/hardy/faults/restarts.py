"""What the earlier attempts say about this one: a poison batch, a crash loop, how often it fails."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from hardy.record.history import Attempt


def most_attempts_without_progress(retries: int) -> int:
    """Enough to get past two poison batches in a row."""
    return 2 * (retries + 1) + 1


def without_progress(attempts: Sequence[Attempt], updates: int) -> list[Attempt]:
    """The latest attempts that left the run no further than `updates`. A final end wipes the slate."""
    stalled: list[Attempt] = []
    for attempt in reversed(attempts):
        if attempt.is_final or (attempt.updates_at_start is not None and attempt.updates_at_start < updates):
            break
        stalled.insert(0, attempt)
    return stalled


@dataclass(frozen=True)
class Suspects:
    """Steps at which earlier attempts died."""

    deaths: Counter[int]
    causes: dict[int, str]
    hung: frozenset[int]
    poisoned: frozenset[int]

    @classmethod
    def among(cls, attempts: Sequence[Attempt], retries: int) -> "Suspects":
        deaths: Counter[int] = Counter()
        stuck: Counter[int] = Counter()
        causes, hung = {}, set()
        for attempt in reversed(attempts):
            if attempt.is_final:
                break
            if (step := attempt.died_in_step) is not None:
                deaths[step] += 1
                stuck[step] += attempt.alarm == "stuck"
                causes[step] = attempt.cause
                if attempt.alarm in ("hang", "silent"):
                    hung.add(step)
            elif attempt.alarm == "hang" and attempt.ended_at_step is not None:  # Such as a GPU's.
                hung.add(attempt.ended_at_step)
        # An exception that recurs is stronger evidence than a death, which may have come from outside.
        poisoned = {step for step in deaths if deaths[step] > max(retries, 2) or stuck[step] >= 2}
        return cls(deaths, causes, frozenset(hung), frozenset(poisoned))
