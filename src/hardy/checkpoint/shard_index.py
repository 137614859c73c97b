"""Where one shard's blocks lie in its file. Listing every block in the manifest would not scale to many ranks."""

import json
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace

from xxhash import xxh3_128_hexdigest

from hardy.checkpoint.manifest import MOST_BYTES, Manifest, Shard, Slice, TensorInfo, fills_file
from hardy.errors import DamagedCheckpoint
from hardy.rundir.storage import Folder

_DIGITS = 32


def block_of_shard(whole: Sequence[int], dim: int, shard: int, shards: int) -> tuple[list[int], list[int]]:
    """The offset and the shape of a shard's block, as `torch.chunk` cuts them. The last ones may be empty."""
    size = -(-whole[dim] // shards)
    start, end = (min(whole[dim], size * edge) for edge in (shard, shard + 1))
    offset, shape = [0] * len(whole), list(whole)
    offset[dim], shape[dim] = start, end - start
    return offset, shape


def shards_between(length: int, start: int, end: int, shards: int) -> range:
    """The shards whose blocks hold any of the rows from `start` up to `end`."""
    size = -(-length // shards)
    return range(start // size, -(-end // size)) if end > start else range(0)


def index_name(file: str) -> str:
    return f"{file.removesuffix('.safetensors')}.json"


def write_index(folder: Folder, file: str, blocks: Sequence[Slice]) -> Shard:
    """`blocks` are in the order of their tensors' keys."""
    index = {"starts": [block.start for block in blocks], "checksums": [block.checksum for block in blocks]}
    folder.write(index_name(file), data := json.dumps(index).encode())
    return Shard(file, xxh3_128_hexdigest(data))


class ShardIndex:
    """One shard's index, read and checked. It is held compactly, since an export needs those of all shards."""

    def __init__(self, folder: Folder, manifest: Manifest, number: int, places: Mapping[str, int]) -> None:
        """`places` numbers the sharded tensors in the order of their keys."""
        self._manifest, self._number, self._places = manifest, number, places
        shard = manifest.shards[number]
        self._file, name = shard.file, index_name(shard.file)
        if (size := folder.size(name)) is None or size > MOST_BYTES or folder.is_link(name):
            raise DamagedCheckpoint(f"{name} is missing" if size is None else f"{name} is not an index")
        if xxh3_128_hexdigest(data := folder.read(name)) != shard.index_checksum:
            raise DamagedCheckpoint(f"{name} does not match its checksum")
        try:
            index = json.loads(data)
            self._starts, self._checksums = array("q", index["starts"]), "".join(index["checksums"])
            is_valid = len(self._starts) == len(places) and self._fills_file()
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
            is_valid = False
        if not is_valid:
            raise DamagedCheckpoint(f"{name} does not describe {self._file}")

    def block(self, key: str) -> Slice:
        manifest, place = self._manifest, self._places[key]
        whole, dim = manifest.tensors[key].shape, manifest.sharded[key]
        offset, shape = block_of_shard(whole, dim, self._number, len(manifest.shards))
        checksum = self._checksums[place * _DIGITS : (place + 1) * _DIGITS]
        return Slice(self._file, self._starts[place], offset, shape, checksum)

    def _fills_file(self) -> bool:
        spans = []
        for key, entry in self._manifest.tensors.items():
            parts = [self.block(key)] if key in self._places else entry.slices
            spans += [(part.start, entry.bytes_of(part)) for part in parts if part.file == self._file]
        return fills_file(self._manifest.files[self._file], spans)


def whole_entry(block: TensorInfo, shape: list[int]) -> TensorInfo:
    """The entry for a sharded tensor, from that of one of its blocks."""
    return replace(block, shape=shape, order=list(range(len(shape))), slices=[])
