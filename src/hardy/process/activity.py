"""What the training thread is doing, for the watchdog and for the account of where time goes."""

from collections import defaultdict
from collections.abc import Callable, Container
from time import perf_counter


class Activity:
    def __init__(self) -> None:
        self.phase = "start"
        self.moves = 0
        """Grows with every sign of life."""
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.warm_up_limit: float | None = float("inf")
        """The deadline of this process's first step, which may tune kernels. None once that is done."""
        self.failure: tuple[str, float] | None = None
        """An error on this rank, and how long the others may take to reach the vote on it."""
        self.newsworthy: Container[str] = ()
        """Phases that the other ranks must hear of at once, by `announce`."""
        self.announce: Callable[[], None] = lambda: None
        self._since = perf_counter()

    def enter(self, phase: str) -> None:
        now = perf_counter()
        self.seconds[self.phase] += now - self._since
        self.phase, self._since = phase, now
        self.moves += 1
        if phase in self.newsworthy:
            self.announce()

    def tick(self, _detail: object = None) -> None:
        self.moves += 1
