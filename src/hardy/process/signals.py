"""Signals only leave a note. The next vote carries it to every rank."""

import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from hardy.errors import HardyError, Interrupted, Stopped

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT)
DUMP_SIGNAL = signal.SIGURG
"""Makes a rank or a worker print its stacks, even while it holds the GIL. Harmless to any other process."""

_ECHO_SECONDS = 0.3  # One Ctrl-C arrives twice when a launcher passes it on.


class StopRequests:
    def __init__(self) -> None:
        self.first: HardyError | None = None
        self._ctrl_c_at: float | None = None
        self.out_of_time: Callable[[], HardyError | None] = lambda: None

    def pending(self) -> HardyError | None:
        return self.first or self.out_of_time()

    def request(self, ending: HardyError) -> None:
        self.first = self.first or ending

    @contextmanager
    def from_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # Python lets only the main thread handle signals.
            return
        # nohup asks for HUP to be ignored.
        wanted = [s for s in STOP_SIGNALS if s != signal.SIGHUP or signal.getsignal(s) != signal.SIG_IGN]
        before = {number: signal.signal(number, self._note) for number in wanted}
        faulthandler.register(DUMP_SIGNAL, file=2, all_threads=True)
        try:
            yield
        finally:
            faulthandler.unregister(DUMP_SIGNAL)
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if number != signal.SIGINT:
            self.request(Interrupted(f"Received {signal.Signals(number).name}."))
        elif self._ctrl_c_at is None:
            self._ctrl_c_at = time.monotonic()
            self.request(Stopped("Stopped by Ctrl-C."))
            os.write(2, b"\nhardy: Saving, then stopping. Press Ctrl-C again to quit at once.\n")
        elif time.monotonic() - self._ctrl_c_at > _ECHO_SECONDS:
            if is_interactive():
                raise KeyboardInterrupt
            os._exit(Stopped.exit_code)


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules
