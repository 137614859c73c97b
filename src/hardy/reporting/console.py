"""Printing for the user. A log whose reader has stalled, a full disk or a closed terminal must not stop the run."""

import atexit
import os
import select
import sys
import threading
from contextlib import suppress
from functools import partial
from typing import TextIO

from hardy.reporting.write_queue import WriteQueue
from hardy.text import printable

STALL_SECONDS = 1.0
"""A console that takes nothing for this long is no longer waited for."""
EXIT_SECONDS = 5.0
"""The same when the process ends, since what is not written by then is lost."""
MOST_WAITING = 10_000


class Output:
    """`sys.stdout` or `sys.stderr`, written by a thread. What a stalled one has no room for is left out."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.queue, self._left_out = WriteQueue(f"hardy-{self._name}"), 0

    def write(self, text: str) -> None:
        if len(self.queue) >= MOST_WAITING and not (_may_wait() and self.queue.drain(STALL_SECONDS)):
            self._left_out += 1
        else:
            self.queue.put(partial(self._write_now, getattr(sys, self._name), text))

    def wait(self) -> None:
        """Wait briefly for what was written, so that it comes before the user's next `print` or a crash."""
        if _may_wait():
            self.queue.wait(STALL_SECONDS)

    def _write_now(self, stream: TextIO, text: str) -> None:
        if self._left_out and not self.queue:
            count, self._left_out = self._left_out, 0
            text += f"hardy: {count} message(s) were left out here, since this output was blocked.\n"
        if stream is getattr(sys, f"__{self._name}__") and "write" not in vars(stream):
            # Blocking in Python's buffer would hold its lock, which a fork and the exit both need.
            data = text.encode(stream.encoding, "backslashreplace")
            while data:
                data = data[os.write(stream.fileno(), data) :]
        else:  # A notebook, a test, a tracker or the progress bar is capturing it.
            with suppress(OSError, ValueError, AttributeError):  # It may pass the text on to that buffer.
                select.select([], [stream.fileno()], [])
            stream.write(text)
            stream.flush()


stdout, stderr = Output("stdout"), Output("stderr")


def say(message: str, program: str = "hardy") -> None:
    stderr.write(f"{program}: {printable(message)}\n")
    stderr.wait()


def is_blocked() -> bool:
    """Whether a `print` would block now."""
    with suppress(OSError):
        if len(select.select([], [1, 2], [], 0)[1]) < 2:
            return True
    return stderr.queue.is_stalled(STALL_SECONDS)  # A file counts as writable even on a disk that hangs.


@atexit.register
def drain() -> bool:
    """Wait for hardy's own output. Returns False if the console has stalled."""
    results = [output.queue.drain(EXIT_SECONDS) for output in (stdout, stderr)]
    return all(results)


def flush() -> bool:
    """The same, with what the user has printed. After False, end with `os._exit`: Python's own exit would block."""
    stdout.queue.put(lambda: sys.stdout.flush())
    stderr.queue.put(lambda: sys.stderr.flush())
    return drain()


def _may_wait() -> bool:
    """hardy's own threads, which save and hold the deadlines, never wait for the console."""
    return not threading.current_thread().daemon
