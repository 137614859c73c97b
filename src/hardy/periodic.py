"""Work that a thread repeats at fixed intervals."""

import threading
from collections.abc import Callable
from contextlib import suppress


class PeriodicThread:
    """Calls `action` in a thread of its own until closed. No error ends it: `on_error` gets the first of each type."""

    def __init__(
        self, name: str, seconds: float, action: Callable[[], None], on_error: Callable[[BaseException], None]
    ) -> None:
        self._seconds, self._action, self._on_error = seconds, action, on_error
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._repeat, name=name, daemon=True)
        self._thread.start()

    def _repeat(self) -> None:
        reported: set[type] = set()
        while not self._closed.wait(self._seconds):
            try:
                self._action()
            except BaseException as error:
                if type(error) not in reported:
                    with suppress(Exception):  # Memory may still be short.
                        self._on_error(error)
                        reported.add(type(error))

    def close(self, timeout: float = 30.0) -> None:
        self._closed.set()
        self._thread.join(timeout)
