"""Reading a checkpoint's bytes against their checksums. This needs no torch."""

import io
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

from xxhash import xxh3_128

from hardy.checkpoint import manifest
from hardy.checkpoint.manifest import Manifest, Slice
from hardy.checkpoint.shard_index import ShardIndex, shards_between
from hardy.errors import DamagedCheckpoint
from hardy.rundir.storage import Folder

CHUNK = 1 << 20
"""Small enough to be hashed while it is still in the cache."""
_BYTES_PER_THREAD = 32 << 20
_MOST_THREADS = 4

_NOWHERE = memoryview(bytearray())

Job = TypeVar("Job", bound=tuple[str, Slice] | tuple[str, Slice, Any, Any])
"""It begins with a tensor's key and one of its slices."""


class SliceReader:
    """For one thread. It holds one file open at a time."""

    def __init__(self, contents: Manifest, open_file: Callable[[str], io.RawIOBase]) -> None:
        self._tensors, self._open_file = contents.tensors, open_file
        self._streams: dict[str, io.RawIOBase] = {}

    def read(self, key: str, part: Slice, into: memoryview = _NOWHERE, skip: int = 0) -> None:
        """Check the slice. Its bytes from `skip` on go into the memory, as many as fit."""
        size = self._tensors[key].bytes_of(part)
        _require(_checksum(self._stream(part), part.start, size, into, skip), key, part)

    def read_unchecked(self, part: Slice, into: memoryview, skip: int) -> str:
        """Read only those bytes of the slice, and return their checksum."""
        return _checksum(self._stream(part), part.start + skip, len(into), into)

    def check_in_pieces(self, key: str, part: Slice, edges: Sequence[int]) -> list[str]:
        """Check the slice, and return the checksum of each piece between two of these bytes in it."""
        whole, stream = xxh3_128(), self._stream(part)
        pieces = [_checksum(stream, part.start + a, b - a, also=whole) for a, b in pairwise(edges)]
        _require(whole.hexdigest(), key, part)
        return pieces

    def close(self) -> None:
        while self._streams:
            self._streams.popitem()[1].close()

    def _stream(self, part: Slice) -> io.RawIOBase:
        if part.file not in self._streams:
            self.close()
            self._streams[part.file] = self._open_file(part.file)
        return self._streams[part.file]


class Contents:
    """A checkpoint's files. Damage raises DamagedCheckpoint, and what cannot be read now raises OSError."""

    def __init__(self, folder: Folder, known: Manifest | None = None) -> None:
        self.folder = folder
        self.manifest = known or manifest.read(folder)
        self._places = {key: place for place, key in enumerate(sorted(self.manifest.sharded))}
        self._indices: dict[int, ShardIndex] = {}
        self._checked: set[str] = set()

    @property
    def size(self) -> int:
        return sum(file.size for file in self.manifest.files.values())

    def check_files(self, names: Iterable[str] | None = None) -> None:
        """Sizes and headers: all but the tensors' own bytes. By default, of every file."""
        for name in sorted(set(self.manifest.files if names is None else names) - self._checked):
            file = self.manifest.files[name]
            if self.folder.is_link(name):
                raise DamagedCheckpoint(f"{name} is a link, which could lead out of the folder")
            if (size := self.folder.size(name)) is None:
                raise DamagedCheckpoint(f"{name} is missing")
            if size != file.size:
                raise DamagedCheckpoint(f"{name} has {size} bytes, not {file.size}")
            with self._open(name, read_ahead=False) as stream:
                if _checksum(stream, 0, file.header_size) != file.header_checksum:
                    raise DamagedCheckpoint(f"the header of {name} does not match its checksum")
            self._checked.add(name)

    def slices(self, key: str, offset: list[int], shape: list[int]) -> list[Slice]:
        """At least those that overlap this block of the tensor. No other shard's index is read."""
        entry, dim = self.manifest.tensors[key], self.manifest.sharded.get(key)
        if dim is None:
            return entry.slices
        numbers = shards_between(
            entry.shape[dim], offset[dim], offset[dim] + shape[dim], len(self.manifest.shards)
        )
        for number in numbers:
            if number not in self._indices:
                self._indices[number] = ShardIndex(self.folder, self.manifest, number, self._places)
        return [self._indices[number].block(key) for number in numbers]

    def verify(self) -> None:
        """Read everything, and keep nothing."""

        def check(job: tuple[str, Slice], reader: SliceReader) -> None:
            reader.read(*job)

        self.check_files()
        self.for_each(
            [(key, part) for key, entry in self.manifest.tensors.items() for part in entry.slices], check
        )
        for number in range(len(self.manifest.shards)):
            index = ShardIndex(self.folder, self.manifest, number, self._places)
            self.for_each([(key, index.block(key)) for key in self._places], check)

    def for_each(self, jobs: Iterable[Job], action: Callable[[Job, SliceReader], object]) -> None:
        """Call `action` for each job, in several threads.

        Each thread takes one stretch of the files, and reads it in order.
        """

        def work_through(stretch: list[Job]) -> None:
            with self.reading() as reader:
                for job in stretch:
                    action(job, reader)

        ordered = sorted(jobs, key=lambda job: (job[1].file, job[1].start))
        sizes = [self.manifest.tensors[job[0]].bytes_of(job[1]) for job in ordered]
        total, done = sum(sizes), 0
        if (threads := min(_MOST_THREADS, total // _BYTES_PER_THREAD)) < 2:
            work_through(ordered)
            return
        stretches: list[list[Job]] = [[] for _ in range(threads)]
        for job, size in zip(ordered, sizes, strict=True):
            stretches[done * threads // (total + 1)].append(job)
            done += size
        with ThreadPoolExecutor(threads, "hardy-load") as pool:
            list(pool.map(work_through, stretches))

    def reading(self, *, read_ahead: bool = True) -> "closing[SliceReader]":
        return closing(SliceReader(self.manifest, partial(self._open, read_ahead=read_ahead)))

    def _open(self, name: str, *, read_ahead: bool = True) -> io.RawIOBase:
        try:
            return self.folder.open(name, read_ahead=read_ahead)
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{name} is missing") from None


def _require(checksum: str, key: str, part: Slice) -> None:
    if checksum != part.checksum:
        raise DamagedCheckpoint(f"'{key[:200]}' in {part.file} does not match its checksum")


def _checksum(
    stream: io.RawIOBase,
    start: int,
    size: int,
    into: memoryview = _NOWHERE,
    skip: int = 0,
    also: xxh3_128 | None = None,
) -> str:
    checksum, done = xxh3_128(), 0
    scratch = memoryview(bytearray(min(size - len(into), CHUNK)))
    stream.seek(start)
    while done < size:
        is_kept = skip <= done < skip + len(into)
        chunk = into[done - skip :][:CHUNK] if is_kept else scratch[: (skip if done < skip else size) - done]
        if not (count := stream.readinto(chunk)):
            break
        checksum.update(chunk[:count])
        if also is not None:
            also.update(chunk[:count])
        done += count
    return checksum.hexdigest() if done == size else "cut short"
