"""Work that a thread repeats at fixed intervals."""

import threading
from collections.abc import Callable


class PeriodicThread:
    """Calls `action` in a thread of its own until closed."""

    def __init__(self, name: str, seconds: float, action: Callable[[], None]) -> None:
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._repeat, args=(seconds, action), name=name, daemon=True)
        self._thread.start()

    def _repeat(self, seconds: float, action: Callable[[], None]) -> None:
        while not self._closed.wait(seconds):
            action()

    def close(self, timeout: float = 30.0) -> None:
        self._closed.set()
        self._thread.join(timeout)
