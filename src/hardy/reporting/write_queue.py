"""Writing to something that may stall, such as a pipe or a network disk, without stalling with it."""

import threading
import time
from collections import deque
from collections.abc import Callable


class WriteQueue:
    """Calls functions in order, in a thread that lasts until none is left."""

    def __init__(self, name: str, on_error: Callable[[BaseException], None] = lambda _: None) -> None:
        self._name, self._on_error = name, on_error
        self._writes: deque[Callable[[], object]] = deque()
        self._lock = threading.RLock()  # A signal handler may write too.
        self._thread: threading.Thread | None = None
        self._progress_at = 0.0

    def __len__(self) -> int:
        return len(self._writes)

    def put(self, write: Callable[[], object]) -> None:
        with self._lock:
            self._writes.append(write)
            if self._thread is None or not self._thread.is_alive():
                self._progress_at = time.monotonic()
                self._thread = thread = threading.Thread(target=self._work, name=self._name, daemon=True)
                try:
                    thread.start()
                except RuntimeError:  # No more threads are allowed, or Python is exiting.
                    self._thread = threading.current_thread()
                    self._work()

    def wait(self, timeout: float) -> bool:
        """Return whether all is written. `timeout` counts from the last progress, so a stall costs it only once."""
        if (thread := self._thread) is not None and thread.is_alive():
            thread.join(max(0.0, self._progress_at + timeout - time.monotonic()))
        return self._thread is None

    def drain(self, timeout: float) -> bool:
        """Like `wait`, but for as long as no single write takes `timeout`."""
        while not self.wait(timeout):
            if self.is_stalled(timeout):
                return False
        return True

    def is_stalled(self, seconds: float) -> bool:
        return self._thread is not None and time.monotonic() - self._progress_at >= seconds

    def _work(self) -> None:
        while write := self._take():
            try:
                write()
            except BaseException as error:
                self._on_error(error)
            self._progress_at = time.monotonic()

    def _take(self) -> Callable[[], object] | None:
        with self._lock:
            if self._thread is threading.current_thread():  # Else a signal handler has started another.
                if self._writes:
                    return self._writes.popleft()
                self._thread = None
        return None
