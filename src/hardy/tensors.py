"""Walking, copying and checking nested values that hold tensors."""

import copy
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hardy.fsdp_compat import local_of

_IMMUTABLE = (int, float, str, bool, bytes, type(None))


def tensors_in(data: Any) -> Iterator[torch.Tensor]:
    if isinstance(data, torch.Tensor):
        yield data
    elif isinstance(data, Mapping | list | tuple):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from tensors_in(item)


def deep_copy(value: Any) -> Any:
    """`deepcopy`, but quick for the usual things, and able to copy a tensor that has a gradient."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is dict:
        return {key: item if type(item) in _IMMUTABLE else deep_copy(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind(item if type(item) in _IMMUTABLE else deep_copy(item) for item in value)
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


def copy_tensors(value: Any) -> Any:
    """Copy the tensors in a value, and share its other objects."""
    if type(value) is dict:
        return {key: copy_tensors(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copy_tensors, value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def is_equal(one: Any, other: Any) -> bool:
    """Whether two nested values hold the same. NaN equals NaN, and other objects count only by their type."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, Mapping):
        return one.keys() == other.keys() and all(is_equal(item, other[key]) for key, item in one.items())
    if isinstance(one, list | tuple | deque):
        return len(one) == len(other) and all(map(is_equal, one, other))
    if isinstance(one, torch.Tensor):
        one, other = local_of(one), local_of(other)
        return one.shape == other.shape and (one.is_sparse or bool(((one == other) | (one != one)).all()))
    if isinstance(one, np.ndarray | np.generic):
        return bool(one.tobytes() == other.tobytes())
    return bool(one == other or one != one) if isinstance(one, (*_IMMUTABLE, set)) else True


def block_at(tensor: torch.Tensor, offset: Sequence[int], shape: Sequence[int]) -> torch.Tensor:
    if list(shape) == list(tensor.shape):
        return tensor
    return tensor[tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))]


def dtype_name(tensor: torch.Tensor) -> str:
    """As an attribute of `torch`."""
    return str(tensor.dtype).removeprefix("torch.")


def is_finite(tensor: torch.Tensor) -> bool:
    """Of a sharded tensor, only this rank's part."""
    tensor = local_of(tensor)
    if tensor.layout is not torch.strided or not tensor.is_floating_point() or tensor.element_size() == 1:
        return True
    # A sum needs no temporary. Only when it overflows is the slow way needed.
    return bool(tensor.detach().sum().isfinite()) or bool(tensor.isfinite().all())
