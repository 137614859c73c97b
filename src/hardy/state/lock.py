"""The lock that keeps a change of state from overlapping a rescue, or the copy that a save is making."""

import threading
from collections.abc import Callable
from contextlib import suppress

import torch

from hardy.retry import attempts
from hardy.transfers import use_device


class StateLock:
    """The training thread changes lasting state only inside `with lock:`."""

    def __init__(self, device: torch.device) -> None:
        self._lock = threading.RLock()
        self._is_frozen = False
        self._is_inconsistent = False
        """Whether a change has raised an error half way."""
        self._gpu = device if device.type == "cuda" else None
        self._last_change: torch.cuda.Event | None = None
        self._pending_copies: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        self.wait_for_copy()
        self.acquire()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_inconsistent |= kind is not None
        self.release()

    def delay_next_change(self, wait: Callable[[], None]) -> None:
        """Have `wait` called before anything changes. A save copies the optimizers while the next step runs."""
        self._pending_copies.append(wait)

    @property
    def has_pending_copy(self) -> bool:
        return bool(self._pending_copies)

    def wait_for_copy(self) -> None:
        while self._pending_copies:
            self._pending_copies[-1]()
            self._pending_copies.pop()

    def acquire(self) -> None:
        """Enter without waiting for a save's copy, to read the state or to undo a step."""
        if self._is_frozen:
            threading.Event().wait()  # The watchdog is about to end the process.
        self._lock.acquire()

    def release(self) -> None:
        try:
            if self._gpu is not None and not self._is_inconsistent:
                self._last_change = torch.cuda.current_stream(self._gpu).record_event()
        except BaseException:
            self._is_inconsistent = True
            raise
        finally:
            self._lock.release()

    def freeze(self, timeout: float) -> bool:
        """Allow no more changes, ever. Returns whether the last one was finished. Makes no CUDA call."""
        self._is_frozen = True
        return self._lock.acquire(timeout=timeout) and not self._is_inconsistent

    def wait_for_device(self, timeout: float) -> bool:
        """Return whether the GPU has done the last change. It was only queued, perhaps behind a kernel that hangs."""
        if self._gpu is None:
            return True
        with suppress(RuntimeError):  # The GPU is broken.
            use_device(self._gpu)
            change = self._last_change
            return any(change is None or change.query() for _ in attempts(timeout, delay=0.01))
        return False
