"""Loading a checkpoint's tensors and state. Every byte is checked as it is read."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from hardy.checkpoint.integrity import Contents, SliceReader
from hardy.checkpoint.manifest import Manifest, Slice
from hardy.checkpoint.shared_checks import SharedChecks, is_worth_sharing
from hardy.checkpoint.tensor_files import raw_bytes
from hardy.errors import DamagedCheckpoint
from hardy.fsdp_compat import is_dtensor, local_of, own_block
from hardy.rundir.storage import Folder
from hardy.state import codec
from hardy.state.shards import block_of
from hardy.state.source import tensor_keys
from hardy.tensors import block_at
from hardy.transfers import use_device

_CPU = torch.device("cpu")


class _Read(NamedTuple):
    """A slice, or the block of it that begins at `offset`, and where that goes."""

    key: str
    part: Slice
    offset: Sequence[int]
    into: torch.Tensor


class Checkpoint(Contents):
    """A checkpoint folder as a `StateSource`."""

    def __init__(self, folder: Folder, known: Manifest | None = None) -> None:
        super().__init__(folder, known)
        self.shared_checks = SharedChecks()
        """Ranks that have loaded DTensors must compare its `remainder`."""

    def __str__(self) -> str:
        return str(self.folder)

    @property
    def replicated(self) -> dict[str, Any]:
        return self.manifest.state

    @property
    def ranks(self) -> list[Any]:
        return self.manifest.ranks

    def shape_of(self, key: str) -> list[int]:
        return self.manifest.tensors[key].shape

    def dtype_of(self, key: str) -> torch.dtype:
        return codec.DTYPES[self.manifest.tensors[key].dtype]

    def load(
        self, tree: Any, into: Mapping[str, torch.Tensor] | None = None, device: torch.device = _CPU
    ) -> Any:
        targets = into or {}
        # The ranks of a sharded model check the files between them.
        if not any(map(is_dtensor, targets.values())):
            self.check_files()
        found = {key: self._target(key, targets.get(key), device) for key in sorted(set(tensor_keys(tree)))}
        reads = [
            read
            for key, tensor in found.items()
            for read in self._plan(key, local_of(tensor), own_block(tensor)[0])
        ]
        self.check_files({read.part.file for read in reads})

        blocks = {key: block_of(tensor) for key, tensor in found.items() if is_dtensor(tensor)}

        def fill(read: _Read, reader: SliceReader) -> None:
            use_device(device)
            if (block := blocks.get(read.key)) and is_worth_sharing(read.part, block):
                with _as_bytes(read.into) as memory:
                    self.shared_checks.read(reader, read.key, read.part, block, memory)
            else:
                _fill(read, reader)

        if device.type == "cuda":  # The threads copy on the default stream, which may not be the caller's.
            torch.cuda.synchronize(device)
        self.for_each(reads, fill)
        return codec.decode(tree, found.__getitem__)

    def read_block(self, key: str, offset: list[int], shape: list[int]) -> torch.Tensor:
        """A part of a tensor, or all of it, as a contiguous one on the CPU."""
        block = torch.empty(shape, dtype=self.dtype_of(key), device=_CPU)
        reads = list(self._plan(key, block, offset))
        self.check_files({read.part.file for read in reads})
        with self.reading(read_ahead=False) as reader:
            for read in reads:
                _fill(read, reader)
        return block

    def _target(self, key: str, given: torch.Tensor | None, device: torch.device) -> torch.Tensor:
        entry, dtype = self.manifest.tensors[key], self.dtype_of(key)
        if given is not None and list(given.shape) == entry.shape:
            if given.dtype == dtype:
                return given
            if is_dtensor(given):
                return torch.empty_like(given, dtype=dtype)
        place = _CPU if entry.device == "cpu" else device
        return torch.empty_permuted(entry.shape, entry.order, dtype=dtype, device=place)

    def _plan(self, key: str, block: torch.Tensor, offset: list[int]) -> Iterator[_Read]:
        """The reads that fill the block of a tensor which begins at `offset`."""
        block, shape, whole = block.detach(), list(block.shape), self.shape_of(key)
        parts = self.slices(key, offset, shape)
        if shape == whole:
            reads = [
                _Read(key, part, [0] * len(shape), block_at(block, part.offset, part.shape)) for part in parts
            ]
        else:
            reads = list(_overlaps(key, parts, whole, block, offset))
        if sum(read.into.numel() for read in reads) != block.numel():
            raise DamagedCheckpoint(f"it lacks a part of '{key}'")
        yield from reads


def _overlaps(
    key: str, parts: list[Slice], whole: list[int], block: torch.Tensor, offset: list[int]
) -> Iterator[_Read]:
    from torch.distributed.checkpoint.metadata import (
        ChunkStorageMetadata,
        TensorProperties,
        TensorStorageMetadata,
    )
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    chunks = [ChunkStorageMetadata(torch.Size(part.offset), torch.Size(part.shape)) for part in parts]
    stored = TensorStorageMetadata(TensorProperties(block.dtype), torch.Size(whole), chunks)
    for item in create_read_items_for_chunk_list(
        key, stored, [ChunkStorageMetadata(torch.Size(offset), block.shape)]
    ):
        if (into := block_at(block, item.dest_offsets, item.lengths)).numel():
            yield _Read(key, parts[item.storage_index.index or 0], item.storage_offsets, into)


def _fill(read: _Read, reader: SliceReader) -> None:
    key, part, offset, into = read
    if list(into.shape[1:]) == part.shape[1:]:
        with _as_bytes(into) as memory:
            reader.read(key, part, memory, offset[0] * into[0].nbytes if any(offset) else 0)
    else:  # It is not one stretch of the slice's bytes.
        reader.read(key, part, raw_bytes(whole := torch.empty(part.shape, dtype=into.dtype, device=_CPU)))
        into.copy_(block_at(whole, offset, into.shape))


@contextmanager
def _as_bytes(tensor: torch.Tensor) -> Iterator[memoryview]:
    """Memory whose contents end up in the tensor: its own, if that can be."""
    is_direct = tensor.is_cpu and tensor.is_contiguous() and not tensor.is_neg()
    buffer = tensor if is_direct else torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
    yield raw_bytes(buffer)
    if not is_direct:
        tensor.copy_(buffer)
