"""Asking Linux whether a CPU tensor's memory has been written, without reading it.

The kernel write-protects the pages and lifts that from each one that is written, by whatever means. torch cannot
tell: BatchNorm and `.data` leave `_version` alone, and its copy-on-write storage misses an older numpy alias.
This is the asynchronous mode of userfaultfd, read with the PAGEMAP_SCAN ioctl. It needs Linux 6.7.
"""

import ctypes
import fcntl
import mmap
import os
import platform
import struct
import sys
from functools import cache
from weakref import WeakSet

import torch

# From linux/userfaultfd.h, linux/fs.h and linux/mman.h.
_NR_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_UFFD_API, _UFFD_USER_MODE_ONLY = 0xAA, 1
_UFFD_FEATURE_WP_UNPOPULATED, _UFFD_FEATURE_WP_ASYNC = 1 << 13, 1 << 15
_UFFDIO_API, _UFFDIO_REGISTER, _UFFDIO_WRITEPROTECT = 0xC018AA3F, 0xC020AA00, 0xC018AA06
_UFFDIO_REGISTER_MODE_WP, _UFFDIO_WRITEPROTECT_MODE_WP = 2, 1
_PAGEMAP_SCAN, _PM_SCAN_CHECK_WPASYNC, _PAGE_IS_WRITTEN = 0xC0606610, 2, 2
_MADV_COLLAPSE = 25

_watches: "WeakSet[PageWatch]" = WeakSet()


class PageWatch:
    """Notices any write to a tensor from now on. Raises OSError where the kernel cannot see them all."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._pid, self._layout, self._is_written = os.getpid(), _layout(tensor), False
        self._alias = tensor.detach()  # Keeps the memory, should the tensor be replaced.
        userfaultfd, self._pagemap = _open(self._pid)
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        first, end = tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
        start, stop = first + -first % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start >= stop or torch.cuda.is_initialized() or not _is_private(first, end):
            raise OSError("A GPU, another process or a file's writer could change this memory unseen.")
        # The pages at both ends also hold other data, so their bytes are compared instead.
        self._ends = [
            (at, ctypes.string_at(at, size)) for at, size in ((first, start - first), (stop, end - stop))
        ]
        self._start, self._stop = start, stop
        for other in _watches:  # Protecting a page again erases what the kernel knew of it.
            if other._start < stop and start < other._stop:
                other._look()
        # Huge pages, where there are any to be had, leave 512 times fewer entries to scan.
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), _MADV_COLLAPSE)
        fcntl.ioctl(userfaultfd, _UFFDIO_REGISTER, _pack(start, stop - start, _UFFDIO_REGISTER_MODE_WP, 0))
        fcntl.ioctl(
            userfaultfd, _UFFDIO_WRITEPROTECT, _pack(start, stop - start, _UFFDIO_WRITEPROTECT_MODE_WP)
        )
        self._found = (ctypes.c_uint64 * 3)()
        # A `struct pm_scan_arg`, to find at most one written page.
        where = 96, _PM_SCAN_CHECK_WPASYNC, start, stop, 0, ctypes.addressof(self._found), 1, 1
        self._scan = _pack(*where, 0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN)
        _watches.add(self)

    def is_unchanged(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` views the watched memory in the same way, and nothing has written there."""
        self._look()
        return not self._is_written and _layout(tensor) == self._layout

    def _look(self) -> None:
        self._is_written = (
            self._is_written
            or os.getpid() != self._pid
            or self._alias.data_ptr() != self._layout[0]  # A resize has freed the memory.
            or any(ctypes.string_at(at, len(was)) != was for at, was in self._ends)
            or self._has_written_page()
        )

    def _has_written_page(self) -> bool:
        try:
            return bool(fcntl.ioctl(self._pagemap, _PAGEMAP_SCAN, self._scan))
        except OSError:  # These addresses have been mapped anew.
            return True


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def _pack(*fields: int) -> bytearray:
    return bytearray(struct.pack(f"{len(fields)}Q", *fields))


@cache
def _open(pid: int) -> tuple[int, int]:
    """A userfaultfd and the page map. Both stay with the process that opened them, so a fork needs its own."""
    if sys.platform != "linux" or platform.machine() not in _NR_USERFAULTFD:
        raise OSError("This system has no userfaultfd.")
    syscall = ctypes.CDLL(None).syscall
    if (userfaultfd := syscall(_NR_USERFAULTFD[platform.machine()], os.O_CLOEXEC | _UFFD_USER_MODE_ONLY)) < 0:
        raise OSError("userfaultfd is not allowed here.")
    try:
        fcntl.ioctl(
            userfaultfd,
            _UFFDIO_API,
            _pack(_UFFD_API, _UFFD_FEATURE_WP_ASYNC | _UFFD_FEATURE_WP_UNPOPULATED, 0),
        )
        return userfaultfd, os.open("/proc/self/pagemap", os.O_RDONLY)
    except OSError:
        os.close(userfaultfd)
        raise


def _is_private(start: int, stop: int) -> bool:
    """Whether these addresses are neither shared nor mapped from a file."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, permissions, _, _, inode = line.split()[:5]
            low, high = (int(address, 16) for address in span.split(b"-"))
            if low < stop and start < high and (permissions[3:] != b"p" or inode != b"0"):
                return False
    return True
