"""When the next snapshot is due."""

import statistics
from collections import deque

MOST_SHARE = 0.01
_AIMED_SHARE = 0.9 * MOST_SHARE
_GUESSED_SECONDS, _GUESSED_BYTES_A_SECOND = 0.003, 4e9


class SnapshotSchedule:
    """Spaces snapshots by their usual cost. The first into each slot is slow, and leaves no long gap."""

    def __init__(self, now: float) -> None:
        self._costs = deque[float](maxlen=9)
        self.due_at = now + _GUESSED_SECONDS / _AIMED_SHARE

    def note(self, began: float, cost: float, size: int) -> None:
        """Learn from a snapshot of `size` bytes, which has cost training `cost` seconds."""
        if not self._costs:
            self._costs += [_GUESSED_SECONDS + size / _GUESSED_BYTES_A_SECOND] * 2
        self._costs.append(cost)
        self.due_at = began + statistics.median_low(self._costs) / _AIMED_SHARE
