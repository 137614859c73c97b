"""Writing a .safetensors file as a stream, with a checksum for each entry.

The safetensors package writes only to a local path or to one large bytes object, and gives no checksums.
"""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import BinaryIO

import torch
from xxhash import xxh3_128, xxh3_128_hexdigest

from hardy.checkpoint.codec import DTYPE_NAMES
from hardy.checkpoint.manifest import Entry, File, Slice
from hardy.storage import Folder

CHUNK = 1 << 20
"""Small enough to be hashed and copied while it is in the cache."""
_WRITE_BACK_BYTES = 16 << 20


def memory_order(tensor: torch.Tensor) -> list[int]:
    dimensions = range(tensor.dim())
    return (
        list(dimensions) if tensor.is_contiguous() else sorted(dimensions, key=lambda d: -tensor.stride()[d])
    )


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor."""
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8).numpy().data if tensor.numel() else memoryview(bytearray())


def in_file_order(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """Wider types first, which leaves every entry aligned with no padding."""
    return sorted(tensors, key=lambda key: -tensors[key].element_size())


def describe(tensor: torch.Tensor) -> Entry:
    return Entry(DTYPE_NAMES[tensor.dtype], list(tensor.shape), memory_order(tensor), tensor.device.type, [])


def write_file(
    folder: Folder, name: str, entries: Mapping[str, Entry], fetch: Callable[[str], torch.Tensor]
) -> tuple[File, dict[str, Entry]]:
    """`fetch` gives each entry's data in turn, as a contiguous CPU tensor."""
    header, end = {}, 0
    for key, entry in entries.items():
        size = entry.bytes_of(Slice(name, 0, [], entry.shape, ""))
        header[key] = {"dtype": entry.dtype, "shape": entry.shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    written, position, flushed = {}, len(head), 0
    with folder.create(name) as file:
        file.write(head)
        for key, entry in entries.items():
            data, checksum, start = raw_bytes(fetch(key)), xxh3_128(), position
            for offset in range(0, len(data), CHUNK):
                checksum.update(chunk := data[offset : offset + CHUNK])
                position += file.write(chunk)
                if folder.is_local and position - flushed >= _WRITE_BACK_BYTES:
                    _start_write_back(file, flushed, position)
                    flushed = position
            part = Slice(name, start, [0] * len(entry.shape), entry.shape, checksum.hexdigest())
            written[key] = Entry(entry.dtype, entry.shape, entry.order, entry.device, [part])
    return File(position, len(head), xxh3_128_hexdigest(head)), written


def _start_write_back(file: BinaryIO, start: int, end: int) -> None:
    """Have the disk work while the rest is hashed, so that the final sync finds little left to do."""
    with suppress(OSError, AttributeError):
        os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_DONTNEED)
