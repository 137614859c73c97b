"""What to do with a training step that has failed."""

from enum import Enum, auto
from typing import Any

from hardy.config.settings import FaultSettings
from hardy.faults.classification import Action
from hardy.faults.failures import ErrorKind
from hardy.rundir.events import Event, EventKind, SkipEvent
from hardy.step.errors import StepError

MOST_PIECES = 64


class Recovery(Enum):
    RETRY = auto()
    SPLIT = auto()
    """Retry with each micro-batch in twice as many pieces."""
    SKIP = auto()


def choose_recovery(error: StepError, tries: int, limits: FaultSettings, can_split: bool) -> Recovery:
    """Decide how to continue. `tries` counts the one that has just failed."""
    if error.action is Action.SKIP:
        return Recovery.SKIP
    # These two usually come back, so one retry is enough to tell.
    is_retried_once = tries > min(limits.retries, 1)
    if error.kind is ErrorKind.OUT_OF_MEMORY and limits.split_on_oom and can_split and is_retried_once:
        return Recovery.SPLIT
    if error.kind.is_nonfinite and is_retried_once:
        return Recovery.SKIP
    return Recovery.RETRY if tries <= limits.retries else Recovery.SKIP


def step_event(kind: EventKind, what: str, error: StepError, loader: str, step: int, **fields: Any) -> Event:
    """The event for a retried, split or skipped step. The rank that had the error records it for all."""
    where = f"step {step}" if loader == "train" else f"a batch of {loader}"
    event_class = SkipEvent if kind is EventKind.STEP_SKIPPED else Event
    message = f"{what} {where}: {error.failure.summary}"
    return event_class.about(
        error.failure, kind, message, rank=error.rank, loader=loader, indices=error.indices, **fields
    )
