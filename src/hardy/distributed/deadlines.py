"""The watchdog's rules: how long each phase may take, and when time does not count. These are pure functions."""

import math
from collections.abc import Sequence
from enum import IntEnum

from hardy import compat
from hardy.config.settings import FaultSettings
from hardy.progress import Phase


class TimeoutClass(IntEnum):
    """How slow a rank's present work may be. A rank's timeout is paused while any other is in a slower class."""

    WAITING = 0
    STEPPING = 1
    SLOW = 2
    PREPARING = 3
    """Loading, importing, compiling, writing events or in a debugger."""


SLOW_PHASES = (Phase.START, Phase.VALIDATION, Phase.HOOK, Phase.SAVE)
_COMPILER_AND_IMPORT_FILES = (*compat.COMPILER_FILES, "importlib._bootstrap>")
_DEBUGGER_FILES = ("/bdb.py", "/pdb.py", "/pydevd.py")
_RUN_FOLDER_FILES = ("/rundir/journal.py", "/rundir/in_flight.py")
_LEAST_OVERDUE_SECONDS = 5.0


def choose_timeout(
    phase: Phase, stack: Sequence[str], first_step_timeout: float | None, limits: FaultSettings
) -> tuple[TimeoutClass, float]:
    """Rate the training thread's work. `stack` has the file of each of its frames, if it has stalled."""
    if any(file.endswith(_DEBUGGER_FILES) for file in stack):
        return TimeoutClass.PREPARING, math.inf
    if any(file.endswith(_COMPILER_AND_IMPORT_FILES) for file in stack) or waits_for_run_folder(stack):
        return TimeoutClass.PREPARING, limits.stall_timeout
    if phase is Phase.DATA:
        return TimeoutClass.PREPARING, limits.sample_timeout
    if phase is Phase.REDUCE:
        return TimeoutClass.WAITING, limits.step_timeout
    if phase in SLOW_PHASES:
        return TimeoutClass.SLOW, limits.stall_timeout
    if first_step_timeout is not None:
        return TimeoutClass.SLOW, min(limits.stall_timeout, first_step_timeout)
    return TimeoutClass.STEPPING, limits.step_timeout


def waits_for_run_folder(stack: Sequence[str]) -> bool:
    """Whether the training thread is in one of hardy's own writes, which may come in any phase."""
    return any(file.endswith(_RUN_FOLDER_FILES) for file in stack)


def is_step_overdue(phase: Phase, stalled: float, step_seconds: float) -> bool:
    """Whether the user's step has taken far longer than usual, though perhaps not `step_timeout` yet."""
    is_in_step = phase in (Phase.FORWARD, Phase.BACKWARD)
    return is_in_step and stalled > max(_LEAST_OVERDUE_SECONDS, 4 * step_seconds)


def may_be_waiting(own: TimeoutClass, slowest_other: TimeoutClass, has_unvoted_error: bool) -> bool:
    """Whether this rank may only be waiting for a slower one, so that its time does not count.

    A rank that has raised an error does not wait out the others' first step, since they may be blocked by it.
    """
    return slowest_other > (TimeoutClass.SLOW if has_unvoted_error else own)


def is_slow_work(timeout_class: TimeoutClass, timeout: float, limits: FaultSettings) -> bool:
    """Whether the work may hold the GIL for longer than a step, and so silence the heartbeats."""
    return timeout_class is TimeoutClass.SLOW or timeout > max(limits.step_timeout, limits.sample_timeout)


def allowed_silence(timeout_class: TimeoutClass, timeout: float, limits: FaultSettings) -> float:
    """How long the other ranks and the launcher should wait for this rank's next heartbeat."""
    if is_slow_work(timeout_class, timeout, limits):
        return max(limits.step_timeout, min(timeout, limits.stall_timeout))
    return limits.step_timeout
