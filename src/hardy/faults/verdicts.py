"""What an exception means."""

import errno
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from hardy.errors import Failed

Verdict = Literal["retry", "skip", "stop"]
Classifier = Callable[[BaseException], Verdict | None]

_BUGS = (NameError, ImportError, SyntaxError, NotImplementedError)
_LIKELY_BUGS = (*_BUGS, TypeError, AttributeError, LookupError, AssertionError, ZeroDivisionError)
_PERMANENT = {errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EFBIG}

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|_ALLOC_FAILED")
_FAULTY_GPU = re.compile(
    r"ECC error|NVLink error|or a hardware error|fallen off the bus|GPU is lost|GPU cannot be opened"
    r"|CUDA\b.*(: unknown error|unspecified launch failure|launch timed out|busy or unavailable)"
)
_GPU_SEGFAULT = re.compile(r"illegal (memory access|instruction)|misaligned address")
_BROKEN_DEVICE = re.compile(
    rf"CUDA error|device-side assert|NCCL error|CU(BLAS|DNN)_STATUS_EXECUTION|{_FAULTY_GPU.pattern}"
)
_LOST_PEER = re.compile(r"by peer \[|gloo/transport|ncclRemoteError|remote process exited")
_OUT_OF_HANDLES = re.compile(
    r"Too many open files|shared memory|unable to (write to|resize) file </torch_|items of ancdata"
)
_OUTAGE_NAME = re.compile(r"Timeout|Connection|Unavailable|Throttl")


def judge(error: BaseException, override: Classifier) -> Verdict:
    """For an error in a sample or a step. `retry` ends in a skip if the error stays."""
    verdict = override(error)
    if verdict not in ("retry", "skip", "stop", None):
        raise Failed(f"classify_error returned {verdict!r}. Return 'retry', 'skip', 'stop' or None.")
    return verdict or ("stop" if isinstance(error, _BUGS) else "retry")


def is_likely_bug(error: BaseException) -> bool:
    return isinstance(error, _LIKELY_BUGS)


def is_out_of_memory(error: BaseException) -> bool:
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or _says(error, _OUT_OF_MEMORY)


def is_broken_device(error: BaseException) -> bool:
    return not is_out_of_memory(error) and not is_lost_peer(error) and _says(error, _BROKEN_DEVICE)


def is_faulty_gpu(error: BaseException) -> bool:
    """The hardware or its driver has failed. No batch can cause that."""
    return _says(error, _FAULTY_GPU)


def is_gpu_segfault(error: BaseException) -> bool:
    """A kernel's bug can cause it, and so can bad data or a failing GPU."""
    return is_broken_device(error) and _says(error, _GPU_SEGFAULT)


def is_lost_peer(error: BaseException) -> bool:
    return _says(error, _LOST_PEER)


def is_out_of_handles(error: BaseException) -> bool:
    """Out of shared memory or of file descriptors."""
    return any(_OUT_OF_HANDLES.search(text_of(link)) for link in _chain(error))


def may_be_outage(error: BaseException) -> bool:
    """Whether it reads like storage or a network that may come back. A missing file does not."""
    return any(
        (isinstance(link, OSError) and not isinstance(link, FileNotFoundError | PermissionError))
        or _OUTAGE_NAME.search(type(link).__name__)
        for link in _chain(error)
    )


def is_permanent(error: OSError) -> bool:
    """Whether trying the same storage operation again is pointless."""
    return error.errno in _PERMANENT or isinstance(error, PermissionError | FileNotFoundError)


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its __str__ fails)"


def _says(error: BaseException, pattern: re.Pattern[str]) -> bool:
    return any(isinstance(link, RuntimeError) and pattern.search(text_of(link)) for link in _chain(error))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.__cause__


@dataclass(frozen=True)
class Problem:
    """An error as text, which can be stored, sent, and kept without keeping its frames alive."""

    summary: str
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Problem":
        told = traceback.TracebackException.from_exception(error)
        package = str(Path(__file__).parents[1])
        # The story starts where the user's code does.
        last_own = max((i for i, f in enumerate(told.stack) if f.filename.startswith(package)), default=-1)
        if last_own + 1 < len(told.stack):
            del told.stack[: last_own + 1]
        first_line = text_of(error).strip().partition("\n")[0][:300]
        summary = f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
        return cls(summary, "".join(told.format()).rstrip()[-20_000:])

    @property
    def cause(self) -> str:
        """The summary less what tells one occurrence from the next. Shapes stay."""
        return re.sub(
            r"(\[[\d, ]*\])|0x[0-9a-f]+|'[^' ]*/[^']*'|(?<![A-Za-z\d])\d+", _keep_shape, self.summary
        )

    @property
    def story(self) -> str:
        return self.traceback or self.summary


def _keep_shape(match: re.Match[str]) -> str:
    return match.group(1) or "#"
