"""Checking a slice that many ranks each need a little of, without all of them reading all of it.

Each rank reads its own rows, and one of them also checks the slice. That one takes the checksum of every rank's rows on
the way. All these checksums are folded into one number for each rank, and the ranks' numbers cancel out if every rank
has read the bytes that were checked.
"""

import threading

from xxhash import xxh3_64_intdigest

from hardy.checkpoint.integrity import SliceReader
from hardy.checkpoint.manifest import Slice
from hardy.checkpoint.shard_index import block_of_shard, shards_between
from hardy.state.shards import Block

_FEWEST_SHARDS = 3
"""With two, a check for both saves too little."""


def is_worth_sharing(part: Slice, block: Block) -> bool:
    return (
        block.dim == 0
        and part.shape[1:] == block.whole[1:]
        and len(_shards_in(part, block)) >= _FEWEST_SHARDS
    )


class SharedChecks:
    def __init__(self) -> None:
        self.remainder = 0
        """The exclusive or of all ranks' must be 0."""
        self._lock = threading.Lock()

    def read(self, reader: SliceReader, key: str, part: Slice, block: Block, into: memoryview) -> None:
        """Read this rank's rows of the slice."""
        shards, (first, *_), (rows, *_) = _shards_in(part, block), part.offset, part.shape
        starts = (block_of_shard(block.whole, 0, shard, block.count)[0][0] for shard in shards)
        edges = [*(max(0, start - first) for start in starts), rows]
        place = shards.index(block.index)
        row_bytes = len(into) // (edges[place + 1] - edges[place])
        self._fold(key, part, block.index, reader.read_unchecked(part, into, edges[place] * row_bytes))
        if place == xxh3_64_intdigest(ascii(key).encode()) % len(shards):
            checksums = reader.check_in_pieces(key, part, [edge * row_bytes for edge in edges])
            for shard, checksum in zip(shards, checksums, strict=True):
                self._fold(key, part, shard, checksum)

    def _fold(self, key: str, part: Slice, shard: int, checksum: str) -> None:
        with self._lock:
            self.remainder ^= xxh3_64_intdigest(ascii((key, part.offset, shard, checksum)).encode())


def _shards_in(part: Slice, block: Block) -> range:
    return shards_between(block.whole[0], part.offset[0], part.offset[0] + part.shape[0], block.count)
