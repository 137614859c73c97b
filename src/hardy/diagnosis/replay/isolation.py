"""Running code that may kill or hang the process, and surviving that.

The diagnosis runs in a fork, and announces each probe. When one proves fatal, it starts over in a new
fork that is handed all answers so far. No probe forks by itself, since CUDA and OpenMP do not survive that.
"""

import faulthandler
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from enum import Enum, auto
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar

from hardy.diagnosis.exiting import exit_now, run_and_exit
from hardy.distributed.signals import DUMP_SIGNAL
from hardy.durations import format_duration
from hardy.errors import Failed
from hardy.faults.classification import is_broken_device
from hardy.faults.failures import ErrorKind, Failure
from hardy.launch.forkserver.preload import fork
from hardy.reporting.console import say
from hardy.system import signal_on_parent_death

T = TypeVar("T")

_POLL_SECONDS = 0.05
_REMARK_AFTER_SECONDS = 10.0


def failure_of(error: BaseException) -> Failure:
    """Describe an error, or raise it again if it has broken the device, which ends this fork."""
    if is_broken_device(error):
        raise error
    return Failure.of(error)


class _Message(Enum):
    PROBE = auto()
    ANSWER = auto()
    PROGRESS = auto()
    NO_DEADLINE = auto()
    FATAL = auto()
    RESULT = auto()


class Prober:
    """The fork's side. Given the same answers, a diagnosis must ask the same questions."""

    def __init__(self, pipe: Connection, answers: list[Any]) -> None:
        self._pipe, self._answers = pipe, answers[::-1]

    def ask(self, what: str, seconds: float, action: Callable[[], T]) -> T | Failure:
        if self._answers:
            return self._answers.pop()  # type: ignore[no-any-return]
        answer = self._attempt(what, seconds, action)
        self._pipe.send((_Message.ANSWER, answer))
        return answer

    def do(self, what: str, seconds: float, action: Callable[[], T]) -> T | Failure:
        """Run an action that is wanted for its effect, so that each new fork repeats it."""
        if self._answers:
            return self._answers.pop() or action()
        result = self._attempt(what, seconds, action)
        self._pipe.send((_Message.ANSWER, None))
        return result

    def once(self, action: Callable[[], object]) -> None:
        """Run an action with no deadline, and in only one of the forks."""
        self.ask("", float("inf"), action)

    def show_progress(self) -> None:
        self._pipe.send((_Message.PROGRESS, None))

    def lift_deadline(self) -> None:
        self._pipe.send((_Message.NO_DEADLINE, None))

    def finish(self, result: object) -> NoReturn:
        self._pipe.send((_Message.RESULT, result))
        exit_now(0)

    def _attempt(self, what: str, seconds: float, action: Callable[[], T]) -> T:
        self._pipe.send((_Message.PROBE, (what, seconds)))
        try:
            return action()
        except Exception as error:
            if not is_broken_device(error):
                raise
            self._pipe.send((_Message.FATAL, Failure.of(error, ErrorKind.BROKEN_DEVICE)))
            exit_now(1)


def isolated(diagnose: Callable[[Prober], NoReturn]) -> Any:
    """What `diagnose` passes to `finish`. If it exits instead, so does this process."""
    answers: list[Any] = []
    while True:
        ours, theirs = Pipe(duplex=False)
        with tempfile.TemporaryFile("w+", errors="replace") as stacks, ours:
            sys.stdout.flush()
            sys.stderr.flush()
            if (pid := fork()) == 0:
                _serve(diagnose, Prober(theirs, answers), stacks)
            theirs.close()
            child = _Child(pid, ours, stacks)
            before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the fork, and its debugger.
            try:
                kind, value = child.follow(answers)
            finally:
                signal.signal(signal.SIGINT, before)
                child.end()
        if kind is _Message.RESULT:
            return value
        answers.append(value)


def _serve(diagnose: Callable[[Prober], NoReturn], prober: Prober, stacks: IO[str]) -> NoReturn:
    def breakpoint_without_deadline() -> None:
        import pdb

        prober.lift_deadline()
        pdb.Pdb().set_trace(sys._getframe(1))

    def work() -> None:
        signal_on_parent_death(signal.SIGKILL)
        faulthandler.enable(stacks, all_threads=False)
        faulthandler.register(DUMP_SIGNAL, stacks, all_threads=False)
        sys.breakpointhook = breakpoint_without_deadline
        diagnose(prober)

    run_and_exit(work)


class _Child:
    def __init__(self, pid: int, pipe: Connection, stacks: IO[str]) -> None:
        self._pid, self._pipe, self._stacks = pid, pipe, stacks
        self._code: int | None = None

    def follow(self, answers: list[Any]) -> tuple[_Message, Any]:
        """Wait until it gives its result, or a probe is fatal. Polls are counted, as time runs on in Ctrl-Z."""
        what, limit, polls = "", float("inf"), 0
        while True:
            has_ended = self._has_ended()
            if message := self._receive():
                (kind, value), polls = message, 0
                if kind in (_Message.RESULT, _Message.FATAL):
                    return kind, value
                if kind is _Message.PROBE:
                    what, limit = value
                elif kind is _Message.NO_DEADLINE:
                    limit = float("inf")
                elif kind is _Message.ANSWER:
                    answers.append(value)
                    what, limit = "", float("inf")
            elif has_ended:
                return _Message.FATAL, self._explain_end(what)
            elif (polls := polls + 1) * _POLL_SECONDS > limit:
                os.kill(self._pid, DUMP_SIGNAL)
                time.sleep(0.2)
                return _Message.FATAL, Failure(
                    ErrorKind.HANG, f"Hung for {format_duration(limit)}", self._read_stack()
                )
            elif polls == round(_REMARK_AFTER_SECONDS / _POLL_SECONDS) and limit < float("inf"):
                say(
                    f"Still {what}. After {format_duration(limit)} that counts as a hang; --timeout changes this."
                )

    def _receive(self) -> tuple[_Message, Any] | None:
        try:
            return self._pipe.recv() if self._pipe.poll(_POLL_SECONDS) else None
        except EOFError:
            time.sleep(_POLL_SECONDS)
            return None

    def _has_ended(self) -> bool:
        if self._code is None and (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
            self._code = os.waitstatus_to_exitcode(ended[1])
        return self._code is not None

    def _explain_end(self, what: str) -> Failure:
        code = self._code or 0
        if code == 130 or (code > 0 and not what):  # It has said why.
            raise SystemExit(code)
        how = signal.Signals(-code).name if code < 0 else f"exit code {code}"
        failure = Failure(ErrorKind.CRASH, f"The process died ({how})", self._read_stack())
        if not what:
            raise Failed(
                f"The script ended ({how}) before the batch was replayed.\n{failure.traceback}".strip()
            )
        return failure

    def _read_stack(self) -> str:
        """The user's frames of the dumped stack, in which the innermost call comes first."""
        self._stacks.seek(0)
        return self._stacks.read().partition(f'  File "{Path(__file__).parents[2]}/')[0].strip()

    def end(self) -> None:
        if not self._has_ended():
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
