"""What the training thread is doing and how long things take, for the watchdog, the time limit and the report."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter

from hardy.progress import Phase


@dataclass(frozen=True)
class UnvotedError:
    """An error in this rank's step, on which the ranks have not voted yet."""

    text: str
    timeout: float
    """How long the other ranks may take to reach that vote."""


@dataclass(eq=False)
class BackgroundWork:
    """A call to the storage or the GPU that another thread than the training thread is making."""

    what: str
    seconds: float = 0.0
    """How long it has taken so far. The watchdog counts them."""


class Activity:
    def __init__(self) -> None:
        self.phase = Phase.START
        self.moves = 0
        """Grows whenever the training thread shows that it is not stuck."""
        self.seconds: defaultdict[Phase, float] = defaultdict(float)
        self.steps = 0
        """Run by this process."""
        self.first_step_timeout: float | None = math.inf
        """The first step may tune kernels, so it gets longer. None once it is done."""
        self.first_step_seconds: float | None = None
        self.step_seconds = self.save_seconds = 0.0
        """The slowest recent step, and the slowest recent save from its start until it was durable."""
        self.is_in_hook = False
        """For the hooks of every step. They get a hook's timeout, without the heartbeats that announce a slow phase."""
        self.unvoted_error: UnvotedError | None = None
        self.background: list[BackgroundWork] = []
        self._watched: Container[Phase] = ()
        self._on_watched: Callable[[], None] = lambda: None
        self._since = perf_counter()

    def enter(self, phase: Phase) -> None:
        now = perf_counter()
        self.seconds[self.phase] += now - self._since
        self.phase, self._since = phase, now
        self.moves += 1
        if phase in self._watched:
            self._on_watched()

    def tick(self, _detail: object = None) -> None:
        """Show that the phase is making progress."""
        self.moves += 1

    @contextmanager
    def in_background(self, what: str) -> Iterator[None]:
        """Give another thread's work a deadline of `stall_timeout`. Waits for other ranks belong outside."""
        self.background.append(work := BackgroundWork(what))
        try:
            yield
        finally:
            self.background.remove(work)

    def watch(self, phases: Container[Phase], callback: Callable[[], None]) -> None:
        """From now on, call `callback` in the training thread when it enters one of these phases."""
        self._on_watched, self._watched = callback, phases

    def seconds_to_stop(self) -> float:
        """How long an orderly stop may take. One save may be in flight, and early ones hold no optimizer state."""
        return 2 * self.step_seconds + 4 * self.save_seconds
