"""A step's error, in the form in which the ranks vote on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hardy.data.batch import plain_index
from hardy.distributed.activity import UnvotedError
from hardy.distributed.context import RunContext
from hardy.errors import Failed, HardyError
from hardy.faults import classification
from hardy.faults.classification import Action, Classifier, Origin, choose_action
from hardy.faults.failures import ErrorKind, Failure
from hardy.progress import Phase
from hardy.transfers import raise_if_broken

_ACTIONS_BY_SEVERITY = (Action.RETRY, Action.SKIP, Action.STOP)
_KINDS_BY_SEVERITY = (
    ErrorKind.NONFINITE_GRADIENT,  # Any of the others causes this on the remaining ranks.
    ErrorKind.EMPTY_MEAN,
    ErrorKind.NONFINITE_LOSS,
    ErrorKind.BATCH_TOO_SMALL,
    ErrorKind.OUT_OF_MEMORY,
    ErrorKind.EXCEPTION,
    ErrorKind.HANG,
    ErrorKind.CRASH,
)


@dataclass(frozen=True)
class StepError:
    failure: Failure
    rank: int
    indices: list[Any] = field(default_factory=list)
    """The samples under suspicion."""
    action: Action = Action.RETRY
    stop_with: HardyError | None = None
    """Set exactly when the action is to stop."""
    in_backward: bool = False
    origin: Origin = Origin.BUG
    """The default is for values that are not finite, which no waiting cures."""

    @property
    def kind(self) -> ErrorKind:
        return self.failure.kind

    @property
    def signature(self) -> str:
        return f"{self.origin} {self.failure.signature}"

    @property
    def _severity(self) -> tuple[int, int]:
        return _ACTIONS_BY_SEVERITY.index(self.action), _KINDS_BY_SEVERITY.index(self.kind)

    def merged(self, other: "StepError") -> "StepError":
        """The more severe of two ranks' errors."""
        worst = other if other._severity > self._severity else self
        indices = self.indices + other.indices if self._severity == other._severity else worst.indices
        return replace(worst, indices=indices, in_backward=self.in_backward or other.in_backward)


def catch_step_error(
    exception: Exception,
    indices: Sequence[Any],
    usual_seconds: float,
    context: RunContext,
    classify: Classifier,
) -> StepError:
    """Classify an exception for the vote, or raise it again if no vote can be held.

    If the other ranks take far longer than `usual_seconds` to reach the vote, they are blocked by this one.
    """
    raise_if_broken(context.device)  # Whatever the exception says, it is then not the batch's fault.
    if classification.is_lost_peer(exception) or classification.is_broken_device(exception):
        raise exception
    failure, stop_with = Failure.of(exception), exception if isinstance(exception, HardyError) else None
    try:
        action = Action.STOP if stop_with else choose_action(exception, classify)
    except HardyError as misuse:
        action, stop_with = Action.STOP, misuse
    if action is Action.STOP:
        stop_with = stop_with or Failed(f"The step raised an error.\n{failure.full_text}")
    elif action is Action.RETRY and classification.is_out_of_memory(exception):
        failure = replace(failure, kind=ErrorKind.OUT_OF_MEMORY)
    elif classification.is_batch_too_small(exception):
        failure = replace(failure, kind=ErrorKind.BATCH_TOO_SMALL)
    timeout = min(context.settings.faults.step_timeout, 5 + 5 * usual_seconds)
    context.activity.unvoted_error = UnvotedError(failure.full_text, timeout)
    in_backward = context.activity.phase in (Phase.BACKWARD, Phase.REDUCE)
    origin = (
        Origin.BUG if failure.kind is ErrorKind.BATCH_TOO_SMALL else classification.likely_origin(exception)
    )
    listed = plain_index(list(indices))
    return StepError(failure, context.peers.rank, listed, action, stop_with, in_backward, origin)
