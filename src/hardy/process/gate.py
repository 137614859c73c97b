"""Keeps a rescue and a change of state from ever overlapping."""

import threading
from collections.abc import Callable

import torch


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
        self.hold()

    def hold(self) -> None:
        """Enter without waiting for a save, in order to read the state. `release` leaves."""
        if self._frozen:
            threading.Event().wait()  # The watchdog is about to end the process.
        self._lock.acquire()

    def release(self) -> None:
        if self._device.type == "cuda" and not self._spoiled:
            self._changed = torch.cuda.current_stream(self._device).record_event()
        self._lock.release()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._spoiled |= kind is not None
        self.release()

    def freeze(self, patience: float) -> bool:
        """Allow no more changes, ever. Returns whether the state is whole."""
        self._frozen = True
        if not self._lock.acquire(timeout=patience) or self._spoiled:
            return False
        # On CUDA a change is only queued, perhaps behind a collective that will never return.
        pause = threading.Event()
        for _ in range(int(patience * 100) + 1):
            if self._changed is None or self._changed.query():
                return True
            pause.wait(0.01)
        return False
