"""The shared memory in which a node's ranks keep snapshots.

The launcher holds the files open, so they outlive any rank, and the kernel frees them however the launcher ends.
They have no name that could be left behind: the ranks open them through /proc.
"""

import os
import secrets

from hardy.launch.protocol import MemoryFile, NodeSlots, SlotFiles
from hardy.system import create_memory_file


class SharedMemory:
    """Two slots for each rank, and one for a rescue. They take no memory until they are written."""

    def __init__(self, ranks: int) -> None:
        self._descriptors: list[int] = []
        by_rank = tuple((self._slot(), self._slot()) for _ in range(ranks))
        self.slots = NodeSlots(by_rank, self._slot())

    def _slot(self) -> SlotFiles:
        return SlotFiles(self._file(), self._file())

    def _file(self) -> MemoryFile:
        name = f"hardy-snapshot-{secrets.token_hex(8)}"
        self._descriptors.append(descriptor := create_memory_file(name))
        return MemoryFile(f"/proc/{os.getpid()}/fd/{descriptor}", name)

    def is_in_use(self) -> bool:
        return any(os.fstat(descriptor).st_size for descriptor in self._descriptors)

    def close(self) -> None:
        """Let go of the memory. A rank that has mapped some keeps that until it is done."""
        while self._descriptors:
            os.close(self._descriptors.pop())
