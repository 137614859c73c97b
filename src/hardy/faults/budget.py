"""The skip budget: how many samples or steps may be skipped before that counts as a bug.

Each skip adds 1 to a balance, the "debt", and each sample or step that is seen takes `max_skipped_fraction`
off it. It never goes below 0, so a long healthy past does not excuse a burst of failures now.
"""

from collections import Counter
from collections.abc import Sequence, Set

from hardy.faults.failures import ErrorKind, Failure
from hardy.sample_sets import SampleSet
from hardy.text import abbreviate

ALWAYS_ALLOWED = 10
LONGEST_STREAK = 5
"""So many steps in a row may be skipped."""
SAMPLE_WINDOW = 100_000
STEP_WINDOW = 10_000
_MOST_CAUSES, _MOST_EXAMPLES = 100, 8


def next_debt(debt: float, skipped: int, seen: int, fraction: float) -> float:
    return max(0.0, debt + skipped - fraction * seen)


def count_faults(new: Set[str], known: SampleSet, most_in_all: float) -> int:
    """What newly dropped samples add to the debt.

    Consecutive indices are one damaged shard, and count once, as long as the whole dataset's budget holds them.
    """
    if len(new) + len(known) > most_in_all:
        return len(new)
    before = (str(int(label) - 1) if label.isdecimal() else None for label in new)
    return sum(label not in new and label not in known for label in before)


def is_over(debt: float, seen_in_all: int, fraction: float, window: int) -> bool:
    return debt > max(ALWAYS_ALLOWED, fraction * min(seen_in_all, window))


class SkipCauses:
    """The skips grouped by cause, for the message that ends a run."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._examples: dict[str, tuple[Failure, list[object]]] = {}

    def add(self, failure: Failure, samples: Sequence[object] = ()) -> None:
        if (cause := failure.cause) in self._counts or len(self._counts) < _MOST_CAUSES:
            self._counts[cause] += 1
            known = self._examples.setdefault(cause, (failure, []))[1]
            known += samples[: _MOST_EXAMPLES + 1 - len(known)]

    @property
    def commonest_kind(self) -> ErrorKind:
        [(cause, _)] = self._counts.most_common(1)
        return self._examples[cause][0].kind

    def __str__(self) -> str:
        lines = []
        for cause, count in self._counts.most_common(5):
            failure, samples = self._examples[cause]
            more = ", ..." * (len(samples) > _MOST_EXAMPLES)
            where = f" (samples {abbreviate(samples[:_MOST_EXAMPLES])}{more})" if samples else ""
            lines.append(f"  {count} x {failure.summary}{where}")
        return "\n".join(lines)
