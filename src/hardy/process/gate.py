"""Keeps a rescue and a change of state from ever overlapping."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from hardy.transfers import use_device


class Gate:
    """The training thread changes lasting state only inside `with gate:`."""

    def __init__(self, device: torch.device) -> None:
        self.before_change: Callable[[], None] = lambda: None
        """Waits until a background save has copied what is about to change."""
        self._lock = threading.RLock()
        self._frozen = False
        self._spoiled = False
        self._device = device
        self._changed: torch.cuda.Event | None = None

    def __enter__(self) -> None:
        self.before_change()
        self._acquire()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._spoiled |= kind is not None
        self._release()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Enter without waiting for a save, to read the state or to undo a step."""
        self._acquire()
        try:
            yield
        finally:
            self._release()

    def _acquire(self) -> None:
        if self._frozen:
            threading.Event().wait()  # The watchdog is about to end the process.
        self._lock.acquire()

    def _release(self) -> None:
        try:
            if self._device.type == "cuda" and not self._spoiled:
                self._changed = torch.cuda.current_stream(self._device).record_event()
        except BaseException:
            self._spoiled = True
            raise
        finally:
            self._lock.release()

    def freeze(self, patience: float) -> bool:
        """Allow no more changes, ever. Returns whether the last one was finished. Makes no CUDA call."""
        self._frozen = True
        return self._lock.acquire(timeout=patience) and not self._spoiled

    def await_device(self, patience: float) -> bool:
        """After `freeze`. On a GPU a change is only queued, perhaps behind a kernel that will never end."""
        with suppress(RuntimeError):  # The GPU is broken.
            use_device(self._device)
            for _ in range(int(patience * 100) + 1):
                if self._changed is None or self._changed.query():
                    return True
                time.sleep(0.01)
        return False
