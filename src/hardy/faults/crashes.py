"""Whether to restart after an error that no step could undo: one in set-up, an update or a hook."""

from hardy.errors import Crashed, Failed, HardyError
from hardy.faults import classification
from hardy.faults.failures import Failure
from hardy.faults.restarts import Attempt


def explain_crash(
    error: Exception, where: str, step: int, has_trained: bool, last_attempt: Attempt | None
) -> HardyError:
    """Return Crashed, which restarts, unless the error looks like a bug or has just been seen at this very step.

    `where` names the rank and the phase.
    """
    if isinstance(error, HardyError):
        return error
    failure = Failure.of(error)
    message = f"{where} at step {step}, raised {failure.summary}\n{failure.traceback}"
    cause = f"{where}, raised {failure.cause}"
    is_external = (
        classification.is_broken_device(error)
        or classification.is_lost_peer(error)
        or classification.may_be_outage(error)
    )
    is_repeat = last_attempt is not None and (last_attempt.cause, last_attempt.ended_at_step) == (cause, step)
    is_bug = is_repeat or not has_trained or classification.is_likely_bug(error)
    return Failed(message, cause) if is_bug and not is_external else Crashed(message, cause)


def may_be_the_batch(error: Exception) -> bool:
    """Whether the batch may have caused a crash. A bad label can trip a CUDA assert, but not an ECC error."""
    return (
        classification.is_broken_device(error)
        and not classification.is_faulty_gpu(error)
        and not classification.is_nccl_error(error)
    )
