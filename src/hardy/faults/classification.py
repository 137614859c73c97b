"""Classifying an exception: what kind of fault it is, and whether to retry, skip or stop."""

import errno
import re
from collections.abc import Callable, Iterator

from hardy.errors import Failed
from hardy.records import StrEnum

Classifier = Callable[[BaseException], str | None]
"""The trainer's `classify_error`."""


class Action(StrEnum):
    RETRY = "retry"
    """And skip, if the error keeps coming."""
    SKIP = "skip"
    STOP = "stop"


class Origin(StrEnum):
    """What an error reads like. That decides how long hardy waits for it to pass."""

    BUG = "bug"
    UNKNOWN = "unknown"
    IO = "io"


class GpuUnavailable(RuntimeError):
    """CUDA cannot start on a GPU that torch has counted."""


_BUGS = (NameError, ImportError, SyntaxError, NotImplementedError)
_LIKELY_BUGS = (*_BUGS, TypeError, AttributeError, LookupError, AssertionError, ZeroDivisionError)
_PERMANENT = {errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EFBIG}

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|_ALLOC_FAILED")
_FAULTY_GPU = re.compile(
    r"ECC error|NVLink error|or a hardware error|fallen off the bus|GPU is lost"
    r"|CUDA\b.*(: unknown error|unspecified launch failure|launch timed out|busy or unavailable)"
)
_GPU_SEGFAULT = re.compile(r"illegal (memory access|instruction)|misaligned address")
_BROKEN_DEVICE = re.compile(r"CUDA error|device-side assert|NCCL error|CU(BLAS|DNN)_STATUS_EXECUTION")
_LOST_PEER = re.compile(r"by peer \[|gloo/transport|ncclRemoteError|remote process exited")
_OUT_OF_HANDLES = re.compile(
    r"Too many open files|shared memory|unable to (write to|resize) file </torch_|items of ancdata"
)
_SINGLE_SAMPLE = re.compile(r"Expected more than 1 value per channel")
_OUTAGE_NAME = re.compile(r"Timeout|Connection|Unavailable|Throttl")
_OUTAGE_NUMBERS = {
    *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.ENOTCONN, errno.ENODEV, errno.ENXIO),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH),
}
_OUTAGE_TEXT = re.compile(
    r"(?i)timed out|connection (reset|refused|aborted|closed)|(service|temporarily) unavailable|stale file handle"
    r"|input/output error|name resolution|network.(connection|is unreachable)|too many requests|slow ?down"
    r"|bad gateway|gateway time|server (error|disconnected)"
)


def choose_action(error: BaseException, classify: Classifier) -> Action:
    """Decide what to do about an error in a sample or a step. The user's `classify` has the first word."""
    chosen = classify(error)
    if chosen is None:
        return Action.STOP if isinstance(error, _BUGS) else Action.RETRY
    if chosen not in list(Action):
        raise Failed(f"classify_error returned {chosen!r}. Return 'retry', 'skip', 'stop' or None.")
    return Action(chosen)


def is_likely_bug(error: BaseException) -> bool:
    return isinstance(error, _LIKELY_BUGS)


def is_out_of_memory(error: BaseException) -> bool:
    named = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    return named or _matches(error, _OUT_OF_MEMORY)


def is_batch_too_small(error: BaseException) -> bool:
    """Whether BatchNorm has refused a single sample."""
    return any(_SINGLE_SAMPLE.search(text_of(link)) for link in _chain(error))


def is_broken_device(error: BaseException) -> bool:
    is_broken = _matches(error, _BROKEN_DEVICE) or is_faulty_gpu(error)
    return is_broken and not is_out_of_memory(error) and not is_lost_peer(error)


def is_faulty_gpu(error: BaseException) -> bool:
    """Whether the hardware or its driver has failed. No batch can cause that."""
    return isinstance(error, GpuUnavailable) or _matches(error, _FAULTY_GPU)


def is_gpu_segfault(error: BaseException) -> bool:
    """Whether a kernel made an illegal access. A bug, bad data or a failing GPU can cause that."""
    return is_broken_device(error) and _matches(error, _GPU_SEGFAULT)


def is_nccl_error(error: BaseException) -> bool:
    return "NCCL" in text_of(error)


def is_lost_peer(error: BaseException) -> bool:
    return _matches(error, _LOST_PEER)


def is_out_of_handles(error: BaseException) -> bool:
    """Whether the process is out of shared memory or of file descriptors."""
    return any(_OUT_OF_HANDLES.search(text_of(link)) for link in _chain(error))


def may_be_outage(error: BaseException) -> bool:
    """Whether it reads like storage or a network that may come back. A missing file does not."""
    return any(
        (isinstance(link, OSError) and not isinstance(link, FileNotFoundError | PermissionError))
        or _OUTAGE_NAME.search(type(link).__name__)
        for link in _chain(error)
    )


def likely_origin(error: BaseException) -> Origin:
    """Many libraries raise a plain OSError for a damaged file, so I/O is told by its number, class name or text."""
    for link in _chain(error):
        has_number = isinstance(link, OSError) and link.errno in _OUTAGE_NUMBERS
        has_name = any(_OUTAGE_NAME.search(kind.__name__) for kind in type(link).__mro__)
        if has_number or has_name or _OUTAGE_TEXT.search(text_of(link)):
            return Origin.IO
    return Origin.BUG if is_likely_bug(error) else Origin.UNKNOWN


def is_permanent(error: OSError) -> bool:
    """Whether trying the same storage operation again is pointless."""
    return error.errno in _PERMANENT or isinstance(error, PermissionError | FileNotFoundError)


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(its __str__ fails)"


def _matches(error: BaseException, pattern: re.Pattern[str]) -> bool:
    return any(isinstance(link, RuntimeError) and pattern.search(text_of(link)) for link in _chain(error))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is None:
            return
        yield error
        error = error.__cause__
