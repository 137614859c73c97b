"""Requests to stop. A signal only records one, and the next vote carries it to every rank."""

import faulthandler
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType

from hardy.errors import HardyError, Interrupted, Stopped
from hardy.reporting import console
from hardy.system import is_interactive

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT)
DUMP_SIGNAL = signal.SIGURG
"""Makes a rank or a worker print its stacks, even while it holds the GIL. Harmless to any other process."""

_ECHO_SECONDS = 0.3  # One Ctrl-C arrives twice when a launcher passes it on.


class StopRequests:
    """Why this rank should stop after its step: a signal, a time limit, `hardy stop` or another rank."""

    def __init__(
        self,
        seconds_to_stop: Callable[[], float] = lambda: 0.0,
        true_cause: Callable[[], HardyError | None] = lambda: None,
    ) -> None:
        """`true_cause` may know better than a signal's name why it was sent."""
        self._seconds_to_stop, self._true_cause = seconds_to_stop, true_cause
        self._first: HardyError | None = None
        self._deadlines: list[tuple[float, str]] = []
        self._ctrl_c_at: float | None = None
        self._arrivals: int | None = None
        self._pid = os.getpid()

    def pending(self) -> HardyError | None:
        if self._first is None:
            for deadline, reason in self._deadlines:
                if time.time() + self._seconds_to_stop() > deadline:
                    return Interrupted(reason)
        return self._first

    def request(self, error: HardyError) -> None:
        self._first = self._first or error

    def stop_before(self, deadline: float, reason: str) -> None:
        """Request a stop early enough to have saved by `deadline`, in seconds since 1970."""
        self._deadlines.append((deadline, reason))

    @contextmanager
    def from_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield  # Python lets only the main thread handle signals.
            return
        with ExitStack() as undo:
            self._arrivals, wakeup_fd = os.pipe()
            for descriptor in (self._arrivals, wakeup_fd):
                os.set_blocking(descriptor, False)
                undo.callback(os.close, descriptor)
            undo.callback(setattr, self, "_arrivals", None)
            undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup_fd, warn_on_full_buffer=False))
            for number in STOP_SIGNALS:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                    before = signal.signal(number, self._handle)
                    undo.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
            faulthandler.register(DUMP_SIGNAL, file=2, all_threads=True)
            undo.callback(faulthandler.unregister, DUMP_SIGNAL)
            yield

    def look_for_signals(self) -> None:
        """Notice signals from another thread. Python runs no handler while the main thread is in a collective."""
        with suppress(OSError):
            for number in b"" if self._arrivals is None else os.read(self._arrivals, 64):
                if number in STOP_SIGNALS and signal.getsignal(number) == self._handle:
                    self._request_for(number)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if os.getpid() != self._pid:  # A process that the user's code has forked must stay killable.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.look_for_signals()
        if self._first is None:  # Something else has taken the wake-up descriptor.
            self._request_for(number)
        waited = time.monotonic() - (self._ctrl_c_at or time.monotonic())
        if number == signal.SIGINT and waited > _ECHO_SECONDS and is_interactive():
            raise KeyboardInterrupt

    def _request_for(self, number: int) -> None:
        if number != signal.SIGINT:
            self.request(self._true_cause() or Interrupted(f"Received {signal.Signals(number).name}."))
        elif self._ctrl_c_at is None:
            self._ctrl_c_at = time.monotonic()
            self.request(Stopped("Stopped by Ctrl-C."))
            if os.environ.get("LOCAL_RANK", "0") == "0":
                console.stderr.write("\nhardy: Saving, then stopping. Press Ctrl-C again to quit at once.\n")
        elif time.monotonic() - self._ctrl_c_at > _ECHO_SECONDS and not is_interactive():
            os._exit(Stopped.exit_code)


def _forget_wakeup_fd() -> None:
    """Keep a forked child's signals from reaching its parent."""
    if isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), StopRequests):
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_forget_wakeup_fd)
