"""Importing modules once for all ranks, and noticing when a fork could not stand in for a new process."""

import gc
import importlib
import os
import random
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

CORE = ("torch", "torch._dynamo", "hardy.trainer", "hardy.config.loading")
"""What every run imports. torch._dynamo comes with the first optimizer."""
ON_DEMAND = "lightning.fabric"
"""Slower to import than all the rest, and few runs need it: it is preloaded once a rank has used it."""

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_PORT")
# These note the rank on import too, in a place where `become_rank` can correct it.
_KEEP_RANK = {
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}
_PROBE_SECONDS = 10


@dataclass(frozen=True)
class PreloadFailure:
    """The server has imported something that it must not fork with."""

    module: str
    why: str
    import_failed: bool = False


def preload(module: str, names: Iterable[str] = ()) -> PreloadFailure | None:
    # Libraries ask whether there is a GPU as they are imported. Asked this way, CUDA stays untouched.
    with environment({"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}), _rank_variables_read() as reads:
        try:
            __import__(module, fromlist=sorted(names))
        except BaseException as error:
            return PreloadFailure(
                module, traceback.format_exception_only(error)[-1].strip(), import_failed=True
            )
    if threading.active_count() > 1:
        return PreloadFailure(module, "it starts a thread")
    if reads:
        return PreloadFailure(module, reads[0])
    why = _try_a_fork() if "torch" in sys.modules else None
    return PreloadFailure(module, why) if why else None


def become_rank() -> None:
    """Redo in a fork what a new process would have done differently from its siblings."""
    random.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    for module, variable in _KEEP_RANK.items():
        if module in sys.modules:
            sys.modules[module].rank_zero_only.rank = int(os.environ[variable])
    importlib.invalidate_caches()


@contextmanager
def environment(changes: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Keep the collector off what is imported here, for good. Imports make much that lasts and little garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # Or later collections would walk it all: at exit, and in a fork, which copies each page.
        gc.enable()


def fork() -> int:
    with warnings.catch_warnings():
        # Python counts the idle threads of BLAS libraries, which prepare for a fork by themselves.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


@contextmanager
def _rank_variables_read() -> Iterator[list[str]]:
    reads: list[str] = []
    kind: Any = type(os.environ)
    lookup = kind.__getitem__

    def noting_lookup(self: Any, name: str) -> Any:
        if name in RANK_VARIABLES:
            callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe(1)))
            reader = next(caller for caller in callers if caller not in ("os", "collections.abc"))
            if reader not in _KEEP_RANK:
                reads.append(f"{reader} reads {name} on import")
        return lookup(self, name)

    kind.__getitem__ = noting_lookup
    try:
        yield reads
    finally:
        kind.__getitem__ = lookup


def _try_a_fork() -> str | None:
    torch = sys.modules["torch"]
    if torch.cuda.is_initialized() or _has_opened("/dev/nvidia-uvm"):
        return "it initializes CUDA"
    from hardy import compat  # Only now that torch is imported.

    if (child := fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
            signal.alarm(_PROBE_SECONDS)
            torch.ones(1 << 17).add_(1)  # Hangs if OpenMP's threads were started before the fork.
        finally:
            os._exit(int(compat.is_forked_after_cuda()))
    exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return {0: None, 1: "it initializes CUDA"}.get(exit_code, "it starts OpenMP's threads")


def _has_opened(device: str) -> bool:
    """Whether this process has the device open. Libraries other than torch can start the driver too."""
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}") == device:
                return True
    return False
