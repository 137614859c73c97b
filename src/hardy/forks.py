"""Keeping a fork apart from the calls into torch that hardy's own threads make.

torch lets go of the GIL in a call, and takes C locks there, above all when an operator first runs. A process that is
forked at that moment inherits such a lock without its owner, and hangs. The first save runs just as the first loader
workers are forked.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from hardy.retry import attempts

_LONGEST_DELAY = 5.0
"""A call that waits for a stuck GPU must not hold up training."""


class _Calls:
    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(before=self._hold, after_in_parent=self._release, after_in_child=self._reset)

    def _reset(self) -> None:
        self.forking, self.running = threading.RLock(), set[object]()

    def _hold(self) -> None:
        self.forking.acquire()
        any(not self.running for _ in attempts(_LONGEST_DELAY, delay=0.0005, max_delay=0.01))

    def _release(self) -> None:
        self.forking.release()


_calls = _Calls()


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Have any fork wait until the block ends. Keep it short, free of I/O, and do not nest it."""
    with _calls.forking:
        _calls.running.add(call := object())
    try:
        yield
    finally:
        _calls.running.discard(call)
