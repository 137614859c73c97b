"""The description of a failure that loading, steps, the run's events and `hardy replay` all share."""

import re
import traceback
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hardy.faults.classification import text_of
from hardy.records import StrEnum


class ErrorKind(StrEnum):
    EXCEPTION = "exception"
    OUT_OF_MEMORY = "out_of_memory"
    BATCH_TOO_SMALL = "batch_too_small"
    """BatchNorm was given a single sample."""
    NONFINITE_LOSS = "nonfinite_loss"
    NONFINITE_GRADIENT = "nonfinite_gradient"
    EMPTY_MEAN = "empty_mean"
    """A micro-batch of weight 0 gave NaN, as a mean over no tokens does."""
    UNBATCHABLE = "unbatchable"
    """The sample cannot be collated with the others."""
    OUT_OF_HANDLES = "out_of_handles"
    """Out of shared memory or of file descriptors."""
    WORKER_INIT = "worker_init"
    HANG = "hang"
    CRASH = "crash"
    BROKEN_DEVICE = "broken_device"

    @property
    def is_nonfinite(self) -> bool:
        return self in (ErrorKind.NONFINITE_LOSS, ErrorKind.NONFINITE_GRADIENT)

    @property
    def is_fatal(self) -> bool:
        """Whether the process in which it happens is lost."""
        return self in (ErrorKind.HANG, ErrorKind.CRASH, ErrorKind.BROKEN_DEVICE)


class AlarmKind(StrEnum):
    """Why the ranks can no longer act together."""

    LOST = "lost"
    """A rank or a node died, or cannot be reached."""
    NO_HEARTBEAT = "silent"
    HANG = "hang"
    ERROR = "error"
    """A rank raised an error that no step could undo."""
    BLOCKED = "stuck"
    """A rank raised an error, and the others wait for it in a collective of the user's."""


@dataclass(frozen=True)
class Failure:
    """An error as text, which can be stored, sent, and kept without keeping its frames alive."""

    kind: ErrorKind
    summary: str
    traceback: str = ""

    @staticmethod
    def of(error: BaseException, kind: ErrorKind = ErrorKind.EXCEPTION) -> "Failure":
        trace = traceback.TracebackException.from_exception(error)
        package = str(Path(__file__).parents[1])
        # The traceback starts where the user's code does.
        last_own = max((i for i, f in enumerate(trace.stack) if f.filename.startswith(package)), default=-1)
        if last_own + 1 < len(trace.stack):
            del trace.stack[: last_own + 1]
        first_line = text_of(error).strip().partition("\n")[0][:300]
        summary = f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
        advice = "".join(f"\n{advice}" for text, advice in _ADVICE.items() if text in first_line)
        return Failure(kind, summary, "".join(trace.format()).rstrip()[-20_000:] + advice)

    @property
    def cause(self) -> str:
        """The summary with its numbers and paths masked, so that repeats can be grouped. Shapes are kept."""
        return _VARYING.sub(lambda match: match.group(1) or "#", self.summary)

    @cached_property
    def signature(self) -> str:
        """The kind, class and line of the error. It is the same for all samples and batch sizes, unlike the message."""
        frames = _FRAME.findall(self.traceback) if self.kind is ErrorKind.EXCEPTION else []
        return f"{self.kind} {self.summary.partition(':')[0]} {frames[-1:]}"

    @property
    def full_text(self) -> str:
        return self.traceback or self.summary


_ADVICE = {
    "mixed torch.Tensor and DTensor": (
        "Under trainer.strategy=fsdp, a block's parameters are whole only inside that block's own call, and in a hook "
        "all are shards. Call the block itself, use full_tensor(), or choose other blocks in shard_model()."
    ),
    "FSDP does not support deepcopy": "Make the copy in configure_model(). hardy then shards it as it does the model.",
}
_FRAME = re.compile(r'File "([^"]*)", line (\d+)')
_VARYING = re.compile(r"(\[[\d, ]*\])|0x[0-9a-f]+|'[^' ]*/[^']*'|(?<![A-Za-z\d])\d+")
