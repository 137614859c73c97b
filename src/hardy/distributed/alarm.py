"""The message that tells every rank that they can no longer act together."""

import sys
import threading
import traceback
from dataclasses import dataclass

from hardy.errors import HardyError
from hardy.faults.failures import AlarmKind
from hardy.rundir.process_id import ProcessId


@dataclass(frozen=True)
class Alarm:
    kind: AlarmKind
    error: HardyError
    """What every rank exits with."""
    culprit: int | None = None
    blameless: bool = False
    """Whether the batch in flight is known not to be the cause."""
    faulty_host: str | None = None
    """The culprit's node, if its GPU has failed."""
    frozen_process: ProcessId | None = None
    """The culprit, if it is silent and may have to be killed."""


def all_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "\n".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident()
    )
