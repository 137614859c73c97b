"""How far an offline Weights & Biases run has been written. A kill loses the block that was being filled."""

import struct
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

STEP_KEY = "trainer/global_step"

# LevelDB's log format, after a header of W&B's own: a record is whole, or in parts over several blocks.
_BLOCK, _FILE_HEADER, _HEADER = 32768, b":W&B", struct.Struct("<IHB")
_WHOLE, _FIRST, _LAST = 1, 2, 4
_BLOCKS_READ = 256


def last_step(path: Path) -> int:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size // _BLOCK - _BLOCKS_READ) * _BLOCK)
        return max(steps(file.read()), default=-1)


def steps(blocks: bytes) -> Iterator[int]:
    record_type = import_module("wandb.proto.wandb_internal_pb2").Record
    for data in _records(blocks):
        for item in record_type.FromString(data).history.item:
            if STEP_KEY in (item.key, *item.nested_key):
                yield int(item.value_json)


def _records(blocks: bytes) -> Iterator[bytes]:
    place, parts = 7 if blocks.startswith(_FILE_HEADER) else 0, list[bytes]()
    while True:
        if (left := -place % _BLOCK) < _HEADER.size:
            place += left
        if place + _HEADER.size > len(blocks):
            return
        _, size, kind = _HEADER.unpack_from(blocks, place)
        place += _HEADER.size + size
        if place > len(blocks):
            return
        if kind in (_WHOLE, _FIRST):
            parts = [blocks[place - size : place]]
        elif parts:
            parts.append(blocks[place - size : place])
        if parts and kind in (_WHOLE, _LAST):
            yield b"".join(parts)
            parts = []
