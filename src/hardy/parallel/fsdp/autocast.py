"""Keeping autocast from holding the whole model in 16 bits.

Autocast caches its copy of each weight, and autograd saves that copy for backward. Here the copy is made again in
backward, when FSDP has gathered the weight anyway. So the arithmetic is still that of DDP.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from hardy import compat

_Saved = Callable[[], torch.Tensor]


@contextmanager
def keeping_no_casts(device: torch.device) -> Iterator[None]:
    if not torch.is_autocast_enabled(device.type):
        yield
        return
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.autograd.graph.saved_tensors_hooks(_pack, lambda saved: saved()):
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)


def _pack(tensor: torch.Tensor) -> _Saved:
    source = compat.cast_leaf_of(tensor)
    if type(source) is nn.Parameter and source.device == tensor.device:
        return partial(
            _cast_again, source, tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset())
        )
    return partial(_unchanged, tensor.detach(), compat.version_of(tensor))


def _cast_again(
    weight: nn.Parameter, dtype: torch.dtype, shape: torch.Size, stride: tuple[int, ...], offset: int
) -> torch.Tensor:
    return weight.detach().to(dtype, copy=True).as_strided(shape, stride, offset)


def _unchanged(tensor: torch.Tensor, version: int) -> torch.Tensor:
    """Autograd leaves this check to the hooks."""
    if compat.version_of(tensor) != version:
        raise RuntimeError(
            f"A tensor of shape {list(tensor.shape)} that backward needs has been modified by an inplace operation."
        )
    return tensor
