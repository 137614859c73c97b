"""One place for a snapshot in shared memory: a file of tensors, and a manifest that is written last."""

import fcntl
import io
import mmap
import os
from contextlib import suppress

import torch

from hardy.checkpoint import manifest
from hardy.checkpoint.manifest import Manifest
from hardy.launch.protocol import MemoryFile, SlotFiles


class Slot:
    """Its methods raise FileNotFoundError once the launcher has let go of the memory."""

    def __init__(self, files: SlotFiles) -> None:
        self._files = files
        self._locked: io.FileIO | None = None

    def read_manifest(self) -> Manifest | None:
        """None if the slot is empty, or its writer was cut short. Raises DamagedCheckpoint."""
        with _open(self._files.manifest) as file:
            data = file.readall()
        return manifest.parse(data, "a snapshot") if data else None

    def commit(self, contents: Manifest) -> None:
        with io.BufferedWriter(_open(self._files.manifest)) as file:
            file.write(manifest.dump(contents))

    def clear(self) -> None:
        """Remove the snapshot. The pages stay, since new ones are several times slower to fill."""
        with _open(self._files.manifest) as file:
            file.truncate(0)

    def free(self) -> None:
        """Give the memory back. Nothing may have it mapped."""
        with suppress(FileNotFoundError):
            self.clear()
            with self.open_data() as file:
                file.truncate(0)

    def open_data(self) -> io.FileIO:
        return _open(self._files.data)

    def map(self, size: int) -> mmap.mmap:
        with self.open_data() as file:
            if os.fstat(file.fileno()).st_size < size:
                file.truncate(size)
            return mmap.mmap(file.fileno(), size)

    def as_tensor(self, size: int) -> torch.Tensor:
        """Its first bytes, with no copy."""
        return torch.frombuffer(self.map(max(size, 1)), dtype=torch.uint8)[:size]

    def allocated(self) -> int:
        """The bytes of memory that it holds already."""
        with self.open_data() as file:
            return os.fstat(file.fileno()).st_blocks * 512

    def lock(self) -> bool:
        """Become the one process that writes here, unless another is."""
        if self._locked is None:
            file = self.open_data()
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.close()
                return False
            self._locked = file
        return True

    def unlock(self) -> None:
        if self._locked is not None:
            fcntl.flock(self._locked, fcntl.LOCK_UN)  # Closing would leave it to any forked loader worker.
            self._locked.close()
            self._locked = None


def _open(file: MemoryFile) -> io.FileIO:
    if os.readlink(file.path) != f"/memfd:{file.name} (deleted)":
        raise FileNotFoundError(f"{file.path} is not the launcher's shared memory")
    return io.FileIO(file.path, "r+")
