"""Keeping the memory that one training step frees for the next, on the CPU.

glibc gives the top of its heap back to the kernel. In a new run the optimizer's state lies above the gradients, which
prevents that. A resumed run loads that state first, so each step would return its gradients' pages and fault them in
again, which takes a third of a large model's step.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_NEVER = -1
# glibc raises both thresholds up to these as a program runs, but stops doing so once either has been set.
_LARGEST_MMAP_THRESHOLD, _LARGEST_TRIM_THRESHOLD = 32 * 2**20, 64 * 2**20
_VARIABLES = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_", "MALLOC_MMAP_MAX_")


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Do not shrink the heap in this block, unless the user has tuned malloc."""
    is_tuned = any(map(os.getenv, _VARIABLES)) or "glibc.malloc." in os.getenv("GLIBC_TUNABLES", "")
    if is_tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    library = ctypes.CDLL(None)
    library.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
    library.mallopt(_M_TRIM_THRESHOLD, _NEVER)
    try:
        yield
    finally:
        library.mallopt(_M_TRIM_THRESHOLD, _LARGEST_TRIM_THRESHOLD)
