"""Finding a rank that keeps the others waiting."""

from collections.abc import Sequence
from statistics import median

WINDOW_STEPS = 50
_SLOWER_BY = 1.5
_LEAST_LOSS_SECONDS = 0.25
_WINDOWS_IN_A_ROW = 3


class Stragglers:
    def __init__(self) -> None:
        self._suspect: int | None = None
        self._windows = 0

    def observe(self, busy_seconds: Sequence[float]) -> tuple[int, float] | None:
        """Return the rank and its ratio once it is persistently slow. Takes each rank's busy time in one window."""
        slowest = max(range(len(busy_seconds)), key=busy_seconds.__getitem__)
        own = busy_seconds[slowest]
        usual = median(seconds for rank, seconds in enumerate(busy_seconds) if rank != slowest)
        if own < usual * _SLOWER_BY or own - usual < _LEAST_LOSS_SECONDS:
            self._suspect = None
            return None
        self._windows = self._windows + 1 if slowest == self._suspect else 1
        self._suspect = slowest
        return (slowest, own / max(usual, 1e-9)) if self._windows == _WINDOWS_IN_A_ROW else None
