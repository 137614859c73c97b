"""The ways a run or a command ends early, each with its exit code."""

import re

from hardy.records import StrEnum


class RunState(StrEnum):
    RUNNING = "running"
    INTERRUPTED = "interrupted"
    STOPPED = "stopped"
    FAILED = "failed"
    FINISHED = "finished"


class HardyError(Exception):
    """An error that hardy can explain. The message says what happened, where, and what to do."""

    exit_code = 1
    state = RunState.FAILED

    def __init__(self, message: str = "", cause: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause or re.sub(r" at step \d+", "", message.partition("\n")[0])
        """One line that is the same whenever this kind of error recurs. Restarts are counted by it."""

    def to_json(self) -> list[str]:
        kind = next((kind for kind in type(self).__mro__ if kind in _SENDABLE.values()), Failed)
        return [kind.__name__, str(self), self.cause]

    @staticmethod
    def from_json(data: list[str]) -> "HardyError":
        return _SENDABLE[data[0]](*data[1:])


class Failed(HardyError):
    """Running it again will not help."""


class DamagedCheckpoint(Failed):
    """The checkpoint is not what was written."""


class UsageError(HardyError):
    """Wrong usage or config."""

    exit_code = 2


class Interrupted(HardyError):
    """The job has to give up its machines: a signal, a time limit or an outage. Run it again later."""

    exit_code = 75
    state = RunState.INTERRUPTED


class Crashed(Interrupted):
    """A process or a device was lost. Restarting at once will help."""


class Stopped(HardyError):
    """The user asked for it."""

    exit_code = 130
    state = RunState.STOPPED


_SENDABLE = {kind.__name__: kind for kind in (Failed, UsageError, Interrupted, Crashed, Stopped)}


class StopTraining(Exception):
    """Ends the run in order. Every rank raises it at the same point, with a consistent state."""

    def __init__(self, error: HardyError) -> None:
        super().__init__(str(error))
        self.error = error


class StopWithoutSaving(StopTraining):
    """The same, where a last checkpoint cannot or must not be written."""
