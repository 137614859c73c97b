"""A deadline for the calls that block on a loader worker: sending to it, and taking over its batch."""

import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess

_POLL_SECONDS = 0.1


class PipeTimeout:
    """Kills a worker that freezes half way through a message, which makes the blocked call fail."""

    def __init__(self, timeout: float, on_wait: Callable[[], None]) -> None:
        self._timeout, self._on_wait = timeout, on_wait
        self._call: list[BaseProcess] | None = None
        """A new list for each call, so that two calls to one worker are told apart."""
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="hardy-pipe-timeout", daemon=True)
        self._thread.start()

    def over(self, worker: BaseProcess) -> "PipeTimeout":
        self._call = [worker]
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._call = None

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        last, waited = None, 0.0
        while not self._closed.wait(_POLL_SECONDS):
            call = self._call
            last, waited = call, waited + _POLL_SECONDS if call is last else 0.0
            if call is not None and waited <= self._timeout + _POLL_SECONDS:
                self._on_wait()
                if waited > self._timeout:
                    call[0].kill()
