"""Writing a .safetensors file as a stream, with a checksum for each entry.

The safetensors package writes only to a local path or to one large bytes object, and gives no checksums.
"""

import errno
import fcntl
import json
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import BinaryIO

import numpy as np
import torch
from xxhash import xxh3_128, xxh3_128_hexdigest

from hardy.checkpoint.integrity import CHUNK
from hardy.checkpoint.manifest import File, Slice, TensorInfo
from hardy.forks import delaying_forks
from hardy.rundir.storage import Folder
from hardy.state.codec import DTYPE_NAMES

_PAGE = 4096
_INSPECTED_BYTES = 4 << 20
_WRITE_BACK_BYTES = 16 << 20
WRITE_BYTES = 64 << 20


def memory_order(tensor: torch.Tensor) -> list[int]:
    dimensions = range(tensor.dim())
    return (
        list(dimensions) if tensor.is_contiguous() else sorted(dimensions, key=lambda d: -tensor.stride()[d])
    )


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a contiguous tensor's memory."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor. After `numpy()` it could never be resized again, as a buffer may be."""
    if not tensor.numel():
        return memoryview(bytearray())
    view = as_bytes(tensor)
    layout = {"data": (view.data_ptr(), False), "shape": (len(view),), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=view)).data


def in_file_order(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Sort wider types first, which leaves every entry aligned with no padding."""
    return dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))


def describe(tensor: torch.Tensor) -> TensorInfo:
    return TensorInfo(
        DTYPE_NAMES[tensor.dtype], list(tensor.shape), memory_order(tensor), tensor.device.type, []
    )


def checksum_of(tensor: torch.Tensor, inspect: Callable[[torch.Tensor], None] | None = None) -> str:
    """Hash a contiguous CPU tensor. `inspect` gets it piece by piece, each while it is still in the cache."""
    if inspect is None:
        return xxh3_128_hexdigest(raw_bytes(tensor))
    checksum = xxh3_128()
    for piece in tensor.detach().reshape(-1).split(_INSPECTED_BYTES // tensor.element_size()):
        inspect(piece)
        checksum.update(raw_bytes(piece))
    return checksum.hexdigest()


def write_file(
    folder: Folder,
    name: str,
    entries: Mapping[str, TensorInfo],
    fetch: Callable[[str], torch.Tensor],
    memory: memoryview | None = None,
    checksum: Callable[[str, torch.Tensor], str] = lambda key, tensor: checksum_of(tensor),
    write_bytes: int = WRITE_BYTES,
) -> tuple[File, dict[str, TensorInfo]]:
    """Write a file. `fetch` gives each entry's data in turn, as a contiguous CPU tensor.

    If those tensors lie end to end from the start of a page, `memory` is all of them. It then goes to a local disk
    `write_bytes` at a time.
    """
    if memory is not None and (not folder.is_local or len(memory) < CHUNK):
        memory = None
    head = _header(entries, 8 if memory is None else _PAGE)
    written, position = {}, len(head)
    with folder.create(name) as file:
        file.write(head)
        writing = (
            _streaming(file, folder.is_local) if memory is None else _all_at_once(file, memory, write_bytes)
        )
        with writing as take:
            for key, entry in entries.items():
                with delaying_forks():
                    data = raw_bytes(tensor := fetch(key))
                    part = Slice(name, position, [0] * len(entry.shape), entry.shape, checksum(key, tensor))
                take(data)
                written[key] = TensorInfo(entry.dtype, entry.shape, entry.order, entry.device, [part])
                position += len(data)
    return File(position, len(head), xxh3_128_hexdigest(head)), written


def _header(entries: Mapping[str, TensorInfo], alignment: int) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, entry in entries.items():
        start, end = end, end + entry.nbytes
        header[key] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % alignment)
    return len(text).to_bytes(8, "little") + text


@contextmanager
def _streaming(file: BinaryIO, is_local: bool) -> Iterator[Callable[[memoryview], None]]:
    """Gives a function that writes an entry."""
    position, flushed = file.tell(), 0

    def take(data: memoryview) -> None:
        nonlocal position, flushed
        for offset in range(0, len(data), CHUNK):
            position += file.write(data[offset : offset + CHUNK])
            if is_local and position - flushed >= _WRITE_BACK_BYTES:
                # This starts the disk on the new pages, and frees those that it has finished.
                with suppress(OSError, AttributeError):
                    os.posix_fadvise(file.fileno(), 0, position, os.POSIX_FADV_DONTNEED)
                flushed = position

    yield take


@contextmanager
def _all_at_once(
    file: BinaryIO, memory: memoryview, write_bytes: int
) -> Iterator[Callable[[memoryview], None]]:
    """Another thread keeps the disk busy, which leaves only the checksums to do."""
    file.flush()
    with ThreadPoolExecutor(1, "hardy-write") as pool:
        writing = pool.submit(_write_uncached, file.fileno(), memory, write_bytes)
        yield lambda data: None
        writing.result()


def _write_uncached(descriptor: int, memory: memoryview, write_bytes: int) -> None:
    """Write with O_DIRECT. A copy into the page cache would take a core from training, and as much memory."""
    flags, done = fcntl.fcntl(descriptor, fcntl.F_GETFL), 0
    whole_pages = memory[: len(memory) // _PAGE * _PAGE]
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | getattr(os, "O_DIRECT", 0))
        while done < len(whole_pages):
            done += os.write(descriptor, whole_pages[done : done + write_bytes])
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EFAULT, errno.EOPNOTSUPP):  # Not every file system can.
            raise
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    while done < len(memory):
        done += os.write(descriptor, memory[done : done + write_bytes])
