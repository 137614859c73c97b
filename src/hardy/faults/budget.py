"""When skipping stops being bad luck and becomes a bug."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from hardy.text import some

ALWAYS_ALLOWED = 10
LONGEST_STREAK = 5
"""So many steps in a row may be skipped."""
SAMPLE_WINDOW = 100_000
STEP_WINDOW = 10_000


def settle(debt: float, skipped: int, seen: int, fraction: float) -> float:
    """Skips add to a debt that good work pays off, so a long healthy past is no licence for the present."""
    return max(0.0, debt + skipped - fraction * seen)


def is_over(debt: float, seen_in_all: int, fraction: float, window: int) -> bool:
    return debt > max(ALWAYS_ALLOWED, fraction * min(seen_in_all, window))


@dataclass
class Causes:
    """The recent skips, grouped for the message that ends a run."""

    _counts: Counter[str] = field(default_factory=Counter)
    _examples: dict[str, tuple[str, list[object]]] = field(default_factory=dict)

    def add(self, cause: str, summary: str, indices: Sequence[object]) -> None:
        if cause in self._counts or len(self._counts) < 100:
            self._counts[cause] += 1
            known = self._examples.setdefault(cause, (summary, []))[1]
            known += indices[: 9 - len(known)]

    def __str__(self) -> str:
        lines = []
        for cause, count in self._counts.most_common(5):
            summary, indices = self._examples[cause]
            where = f" (samples {some(indices[:8])}{', ...' * (len(indices) > 8)})" if indices else ""
            lines.append(f"  {count} x {summary}{where}")
        return "\n".join(lines)
