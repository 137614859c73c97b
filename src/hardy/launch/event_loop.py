"""The launcher's main thread waits only here, so that signals and deadlines always get through."""

import importlib
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from types import FrameType, ModuleType
from typing import TypeVar

from hardy.launch.forkserver.preload import environment, lasting_imports
from hardy.reporting import console

T = TypeVar("T")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGQUIT)
_LONGEST_WAIT = 0.5
_ECHO_SECONDS = 0.3  # One Ctrl-C arrives twice when a wrapper such as `timeout` passes it on.


def say(message: str) -> None:
    console.say(message, "hardy run")


def import_torch() -> ModuleType:
    """Import torch without the C++ stack that c10d logs for each failed call. The launcher explains those."""
    level = os.environ.get("TORCH_CPP_LOG_LEVEL", "ERROR")
    with environment({"TORCH_CPP_LOG_LEVEL": level}), lasting_imports():
        return importlib.import_module("torch")


class EventLoop:
    def __init__(self, extra_signals: Iterable[signal.Signals] = ()) -> None:
        self.signals: list[signal.Signals] = []
        """Requests to stop, in the order of arrival."""
        self._suspend_callbacks: list[Callable[[signal.Signals], None]] = []
        self._now, self._last_reading = 0.0, time.monotonic()
        self._echo_until = 0.0
        self._earlier_threads = set(threading.enumerate())
        self._awake, self._alarm = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        wanted = {*STOP_SIGNALS, *extra_signals, signal.SIGTSTP}
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
            wanted.remove(signal.SIGHUP)
        self._previous = {number: signal.signal(number, self._handle_signal) for number in wanted}

    def on_suspend(self, callback: Callable[[signal.Signals], None]) -> None:
        """Have it called with SIGSTOP when Ctrl-Z suspends the launcher, and with SIGCONT afterwards."""
        self._suspend_callbacks.append(callback)

    def now(self) -> float:
        """Seconds for which the launcher has been running. Time spent suspended does not count."""
        reading = time.monotonic()
        self._now += min(reading - self._last_reading, 2 * _LONGEST_WAIT)
        self._last_reading = reading
        return self._now

    @property
    def must_quit_now(self) -> bool:
        """Whether the user will not wait for a save."""
        return self.signals.count(signal.SIGINT) > 1 or signal.SIGQUIT in self.signals

    def wait(self, seconds: float, *readable: int) -> None:
        """Return early on a signal, on finished background work, or when there is something to read."""
        select.select([self._awake, *readable], [], [], min(seconds, _LONGEST_WAIT))
        with suppress(BlockingIOError):
            os.read(self._awake, 4096)
        self.now()

    def wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._alarm, b"!")

    def background(self, work: Callable[[], T]) -> Future[T]:
        """Run work in a thread. It is for calls to other hosts, which can block for ever."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
            self.wake()

        threading.Thread(target=run, name="hardy-nodes", daemon=True).start()
        return future

    def finish(self, future: Future[T], seconds: float) -> bool:
        """Wait for background work, unless that takes too long or a further signal arrives."""
        deadline, signals = self.now() + seconds, len(self.signals)
        while not future.done() and self.now() < deadline and len(self.signals) == signals:
            self.wait(_LONGEST_WAIT)
        return future.done()

    @property
    def has_running_threads(self) -> bool:
        """Whether any that the launcher started is left. That includes torch's, such as the rendezvous heartbeat."""
        return not self._earlier_threads.issuperset(threading.enumerate())

    def close(self) -> None:
        # Once the job is stopping, a repeated signal must not replace its exit code.
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_IGN if self.signals else handler)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTSTP:
            for callback in self._suspend_callbacks:
                callback(signal.SIGSTOP)
            os.kill(os.getpid(), signal.SIGSTOP)
            for callback in self._suspend_callbacks:
                callback(signal.SIGCONT)
        elif number != signal.SIGINT or time.monotonic() > self._echo_until:
            if number == signal.SIGINT:
                self._echo_until = time.monotonic() + _ECHO_SECONDS
            self.signals.append(signal.Signals(number))
            self.wake()
