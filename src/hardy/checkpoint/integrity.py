"""Reading a checkpoint's bytes against their checksums. This needs no torch."""

import io
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from xxhash import xxh3_128

from hardy.checkpoint import manifest
from hardy.checkpoint.manifest import Manifest, Slice
from hardy.errors import DamagedCheckpoint
from hardy.rundir.storage import Folder

CHUNK = 1 << 20
"""Small enough to be hashed while it is still in the cache."""
_BYTES_PER_THREAD = 32 << 20
_MOST_THREADS = 4

SliceReader = Callable[[str, Slice, memoryview | None], None]
"""Reads a slice of the named tensor into the given memory, or only checks it."""


class Contents:
    """A checkpoint's files. Damage raises DamagedCheckpoint, and what cannot be read now raises OSError."""

    def __init__(self, folder: Folder, known: Manifest | None = None) -> None:
        self.folder = folder
        self.manifest = known or manifest.read(folder)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.manifest.files.values())

    def check_files(self) -> None:
        """Sizes and headers: all but the tensors' own bytes."""
        for name, file in self.manifest.files.items():
            if self.folder.is_link(name):
                raise DamagedCheckpoint(f"{name} is a link, which could lead out of the folder")
            if (size := self.folder.size(name)) is None:
                raise DamagedCheckpoint(f"{name} is missing")
            if size != file.size:
                raise DamagedCheckpoint(f"{name} has {size} bytes, not {file.size}")
            with self._open(name, read_ahead=False) as stream:
                if _checksum(stream, 0, file.header_size, None) != file.header_checksum:
                    raise DamagedCheckpoint(f"the header of {name} does not match its checksum")

    def verify(self) -> None:
        """Read everything, and keep nothing."""

        def check(key: str, read: SliceReader) -> None:
            for part in self.manifest.tensors[key].slices:
                read(key, part, None)

        self.check_files()
        self.for_each(self.manifest.tensors, check)

    def for_each(self, keys: Iterable[str], action: Callable[[str, SliceReader], object]) -> None:
        """Call `action` for each tensor, in several threads.

        Each thread takes one stretch of the files, and reads it in order.
        """

        def work_through(stretch: list[str]) -> None:
            with self.reading() as read:
                for key in stretch:
                    action(key, read)

        tensors = self.manifest.tensors
        ordered = sorted(keys, key=lambda key: [(part.file, part.start) for part in tensors[key].slices])
        sizes = [sum(map(tensors[key].bytes_of, tensors[key].slices)) for key in ordered]
        total, done = sum(sizes), 0
        if (threads := min(_MOST_THREADS, total // _BYTES_PER_THREAD)) < 2:
            work_through(ordered)
            return
        stretches: list[list[str]] = [[] for _ in range(threads)]
        for key, size in zip(ordered, sizes, strict=True):
            stretches[done * threads // (total + 1)].append(key)
            done += size
        with ThreadPoolExecutor(threads, "hardy-load") as pool:
            list(pool.map(work_through, stretches))

    @contextmanager
    def reading(self) -> Iterator[SliceReader]:
        """A function that reads slices, for one thread. It holds one file open at a time."""
        streams: dict[str, io.RawIOBase] = {}

        def close() -> None:
            while streams:
                streams.popitem()[1].close()

        def read(key: str, part: Slice, into: memoryview | None) -> None:
            if part.file not in streams:
                close()
                streams[part.file] = self._open(part.file)
            size = self.manifest.tensors[key].bytes_of(part)
            if _checksum(streams[part.file], part.start, size, into) != part.checksum:
                raise DamagedCheckpoint(f"'{key[:200]}' in {part.file} does not match its checksum")

        try:
            yield read
        finally:
            close()

    def _open(self, name: str, *, read_ahead: bool = True) -> io.RawIOBase:
        try:
            return self.folder.open(name, read_ahead=read_ahead)
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{name} is missing") from None


def _checksum(stream: io.RawIOBase, start: int, size: int, into: memoryview | None) -> str:
    checksum, done = xxh3_128(), 0
    scratch = memoryview(bytearray(min(size, CHUNK) if into is None else 0))
    stream.seek(start)
    while done < size:
        chunk = scratch[: size - done] if into is None else into[done : done + CHUNK]
        if not (count := stream.readinto(chunk)):
            break
        checksum.update(chunk[:count])
        done += count
    return checksum.hexdigest() if done == size else "cut short"
