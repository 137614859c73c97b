"""What to make of an error that no step could undo: one in set-up, an update or a hook."""

import re

from hardy.errors import Crashed, Failed, HardyError
from hardy.faults import verdicts
from hardy.faults.verdicts import Problem
from hardy.record.history import Attempt


def cause_of(reason: str) -> str:
    """One line, equal for ends that are alike."""
    who, raised, what = reason.partition("\n")[0].partition(" raised ")
    return re.sub(r" at step \d+", "", who) + raised + Problem(what).cause


def ending_for(
    error: Exception, where: str, step: int, has_trained: bool, last: Attempt | None
) -> HardyError:
    """A restart is worth it unless the error looks like a bug, or has just been seen at this very step."""
    if isinstance(error, HardyError):
        return error
    problem = Problem.of(error)
    reason = f"{where} raised {problem.summary}\n{problem.traceback}"
    if verdicts.is_broken_device(error) or verdicts.is_lost_peer(error) or verdicts.may_be_outage(error):
        return Crashed(reason)
    is_repeat = last is not None and (last.cause, last.ended_at_step) == (cause_of(reason), step)
    return (
        Failed(reason) if is_repeat or not has_trained or verdicts.is_likely_bug(error) else Crashed(reason)
    )


def may_be_the_batch(error: Exception) -> bool:
    """A bad label can trip a CUDA assert. It cannot cause an ECC error."""
    return verdicts.is_broken_device(error) and not verdicts.is_faulty_gpu(error) and "NCCL" not in str(error)
