"""Tensors that stay in their files until a rank reads its own block of them."""

import io
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from hardy.checkpoint.reader import Checkpoint
from hardy.checkpoint.tensor_files import raw_bytes
from hardy.rundir.storage import Folder
from hardy.state.codec import DTYPES
from hardy.state.source import tensor_key
from hardy.tensors import block_at


@dataclass(frozen=True)
class StoredTensor:
    shape: torch.Size
    read: Callable[[list[int], list[int]], torch.Tensor]
    """Takes a block's offset and shape."""


Weight = torch.Tensor | StoredTensor


def read_block(weight: Weight, offset: list[int], shape: list[int]) -> torch.Tensor:
    return weight.read(offset, shape) if isinstance(weight, StoredTensor) else block_at(weight, offset, shape)


def in_checkpoint(checkpoint: Checkpoint, tree: dict[str, Any]) -> dict[str, StoredTensor]:
    keys = {name: key for name, node in tree.items() if (key := tensor_key(node)) is not None}
    return {
        name: StoredTensor(torch.Size(checkpoint.shape_of(key)), partial(checkpoint.read_block, key))
        for name, key in keys.items()
    }


def in_safetensors(file: Folder) -> dict[str, StoredTensor]:
    """The safetensors package would read a remote file whole, and map far more of a local one than a rank needs."""
    with io.BufferedReader(file.open(read_ahead=False)) as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(min(length, file.size() or 0)))
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(
            torch.Size(entry["shape"]),
            partial(
                _read_rows,
                file,
                8 + length + entry["data_offsets"][0],
                entry["shape"],
                DTYPES[entry["dtype"]],
            ),
        )
        for name, entry in header.items()
    }


def _read_rows(
    file: Folder, start: int, whole: list[int], dtype: torch.dtype, offset: list[int], shape: list[int]
) -> torch.Tensor:
    rows = torch.empty(shape[:1] + whole[1:], dtype=dtype, device="cpu")
    with io.BufferedReader(file.open(read_ahead=False)) as stream:
        stream.seek(start + sum(offset[:1]) * math.prod(whole[1:]) * dtype.itemsize)
        if stream.readinto(raw_bytes(rows)) != rows.nbytes:
            raise EOFError(f"{file} is cut short")
    return block_at(rows, [0, *offset[1:]], shape)
