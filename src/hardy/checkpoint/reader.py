"""Loading a checkpoint's tensors and state. Every byte is checked as it is read."""

from collections.abc import Mapping
from typing import Any

import torch

from hardy.checkpoint.integrity import Contents, SliceReader
from hardy.checkpoint.manifest import Slice
from hardy.checkpoint.tensor_files import raw_bytes
from hardy.state import codec
from hardy.state.source import tensor_keys
from hardy.transfers import use_device

_CPU = torch.device("cpu")


class Checkpoint(Contents):
    """A checkpoint folder as a `StateSource`."""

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

    def load(
        self, tree: Any, into: Mapping[str, torch.Tensor] | None = None, device: torch.device = _CPU
    ) -> Any:
        self.check_files()
        found, targets = {}, into or {}

        def fill(key: str, read: SliceReader) -> None:
            use_device(device)
            found[key] = self.read_tensor(key, read, targets.get(key), device)

        if device.type == "cuda":  # The threads copy on the default stream, which may not be the caller's.
            torch.cuda.synchronize(device)
        self.for_each(set(tensor_keys(tree)), fill)
        return codec.decode(tree, found.__getitem__)

    def read_tensor(
        self, key: str, read: SliceReader, target: torch.Tensor | None = None, device: torch.device = _CPU
    ) -> torch.Tensor:
        entry = self.manifest.tensors[key]
        dtype = codec.DTYPES[entry.dtype]
        if target is None or target.dtype != dtype or list(target.shape) != entry.shape:
            place = _CPU if entry.device == "cpu" else device
            target = torch.empty_permuted(entry.shape, entry.order, dtype=dtype, device=place)
        for part in entry.slices:
            block = _block(target.detach(), part)
            is_direct = block.is_cpu and block.is_contiguous() and not block.is_neg()
            buffer = block if is_direct else torch.empty(part.shape, dtype=dtype, device=_CPU)
            read(key, part, raw_bytes(buffer))
            if not is_direct:
                block.copy_(buffer)
        return target


def _block(tensor: torch.Tensor, part: Slice) -> torch.Tensor:
    if part.shape == list(tensor.shape):
        return tensor
    return tensor[
        tuple(slice(start, start + size) for start, size in zip(part.offset, part.shape, strict=True))
    ]
