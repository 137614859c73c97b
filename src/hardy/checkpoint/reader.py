"""Loading a checkpoint. Every byte is checked as it is read."""

import io
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from xxhash import xxh3_128

from hardy.checkpoint import codec, manifest
from hardy.checkpoint.manifest import Damaged, Slice
from hardy.checkpoint.tensor_files import CHUNK, raw_bytes
from hardy.storage import Folder

Opener = Callable[[str], io.RawIOBase]

_CPU = torch.device("cpu")
_BYTES_PER_THREAD = 32 << 20


class Checkpoint:
    """Raises Damaged for what is not as it was written, and OSError for what cannot be read now."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.manifest = manifest.read(folder)

    def check_files(self) -> None:
        for name, file in self.manifest.files.items():
            if self.folder.is_link(name):
                raise Damaged(f"{name} is a link, which could lead out of the folder")
            if (size := self.folder.size(name)) != file.size:
                raise Damaged(
                    f"{name} is missing" if size is None else f"{name} has {size} bytes, not {file.size}"
                )
            with self._open(name) as stream:
                header = memoryview(bytearray(file.header_size))
                _read(stream, 0, header, file.header_checksum, f"the header of {name}")

    def verify(self) -> None:
        """Read everything, one tensor at a time."""
        self.check_files()
        self._for_each(self.manifest.tensors, lambda key, opened: self._read_tensor(key, opened, None, _CPU))
        self._keys_in([self.manifest.state, self.manifest.ranks])

    def _keys_in(self, tree: Any) -> set[str]:
        keys = set(codec.tensor_keys(tree))
        if missing := keys - self.manifest.tensors.keys():
            raise Damaged(f"its state names the tensor {min(missing)[:200]!r}, which it does not hold")
        return keys

    def load(
        self, tree: Any, into: Mapping[str, torch.Tensor] | None = None, device: torch.device = _CPU
    ) -> Any:
        """Decode a part of the manifest's state. Tensors in `into`, by key, are filled in place.

        A tensor that was saved from a GPU goes to `device`.
        """
        self.check_files()
        found, targets = {}, into or {}

        def read(key: str, opened: Opener) -> None:
            found[key] = self._read_tensor(key, opened, targets.get(key), device)

        self._for_each(self._keys_in(tree), read)
        return codec.decode(tree, found.__getitem__)

    def _for_each(self, keys: Iterable[str], action: Callable[[str, Opener], object]) -> None:
        """Each thread takes one stretch of the files, and reads it in order."""
        tensors = self.manifest.tensors
        ordered = sorted(keys, key=lambda key: [(part.file, part.start) for part in tensors[key].slices])
        sizes = [sum(map(tensors[key].bytes_of, tensors[key].slices)) for key in ordered]
        total, done = sum(sizes), 0
        threads = max(1, min(4, os.cpu_count() or 1, total // _BYTES_PER_THREAD))
        stretches: list[list[str]] = [[] for _ in range(threads)]
        for key, size in zip(ordered, sizes, strict=True):
            stretches[done * threads // (total + 1)].append(key)
            done += size
        if threads == 1:
            self._work_through(action, ordered)
            return
        with ThreadPoolExecutor(threads, "hardy-load") as pool:
            list(pool.map(partial(self._work_through, action), stretches))

    def _work_through(self, action: Callable[[str, Opener], object], keys: list[str]) -> None:
        streams: dict[str, io.RawIOBase] = {}

        def opened(name: str) -> io.RawIOBase:
            if name not in streams:
                while streams:
                    streams.popitem()[1].close()
                streams[name] = self._open(name)
            return streams[name]

        try:
            for key in keys:
                action(key, opened)
        finally:
            for stream in streams.values():
                stream.close()

    def _open(self, name: str) -> io.RawIOBase:
        try:
            return self.folder.open(name)
        except FileNotFoundError:
            raise Damaged(f"{name} is missing") from None

    @torch.no_grad()
    def _read_tensor(
        self, key: str, opened: Opener, target: torch.Tensor | None, device: torch.device
    ) -> torch.Tensor:
        entry = self.manifest.tensors[key]
        dtype = codec.DTYPES[entry.dtype]
        if target is None or target.dtype != dtype or list(target.shape) != entry.shape:
            place = _CPU if entry.device == "cpu" else device
            target = torch.empty_permuted(entry.shape, entry.order, dtype=dtype, device=place)
        if len(entry.slices) > 1:
            target.zero_()  # Slices that overlap must not expose old memory.
        for part in entry.slices:
            block = _block(target, part)
            is_direct = block.is_cpu and block.is_contiguous()
            buffer = block if is_direct else torch.empty(part.shape, dtype=dtype)
            _read(
                opened(part.file),
                part.start,
                raw_bytes(buffer),
                part.checksum,
                f"'{key[:200]}' in {part.file}",
            )
            if not is_direct:
                block.copy_(buffer)
        return target


def _block(tensor: torch.Tensor, part: Slice) -> torch.Tensor:
    if part.shape == list(tensor.shape):
        return tensor
    return tensor[
        tuple(slice(start, start + size) for start, size in zip(part.offset, part.shape, strict=True))
    ]


def _read(stream: io.RawIOBase, start: int, into: memoryview, expected: str, what: str) -> None:
    checksum, done = xxh3_128(), 0
    stream.seek(start)
    while done < len(into):
        if not (count := stream.readinto(into[done : done + CHUNK])):
            raise Damaged(f"{what} is cut short")
        checksum.update(into[done : done + count])
        done += count
    if checksum.hexdigest() != expected:
        raise Damaged(f"{what} does not match its checksum")
