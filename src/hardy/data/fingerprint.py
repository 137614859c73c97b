"""A spot check of a batch, cheap enough for every step. It is the same in any process, and reads no GPU memory."""

import ctypes
from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

Fingerprint = dict[str, int]
"""A hash for each field of a batch, by a path such as `batch['image']`."""

_MOST_FIELDS = 32
_MOST_ITEMS = 16
_WHOLE_UP_TO_BYTES = 1 << 15
_SAMPLED_ELEMENTS = 1024
_DEPTH = 5


def fingerprint(batch: Any) -> Fingerprint:
    found: Fingerprint = {}
    _add(found, "batch", batch, _DEPTH)
    return found


def _add(found: Fingerprint, path: str, value: Any, depth: int) -> None:
    if isinstance(value, torch.Tensor):
        found[path] = _of_tensor(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        found[path] = xxh3_64_intdigest(value.flat[:: _stride(value.size)].tobytes(), value.size)
    elif _is_plain(value):
        found[path] = _of_text(value)
    elif isinstance(value, list | tuple) and value and all(map(_is_plain, value[:_SAMPLED_ELEMENTS])):
        found[path] = _of_text(value[:_SAMPLED_ELEMENTS])
    elif depth:
        if isinstance(value, Mapping):
            parts = ((f"{path}[{key!r}]", item) for key, item in value.items() if _is_plain(key))
        elif isinstance(value, list | tuple):
            parts = ((f"{path}[{place}]", item) for place, item in enumerate(value))
        else:
            parts = ((f"{path}.{name}", item) for name, item in _attributes(value).items())
        for inner, item in islice(parts, _MOST_ITEMS):
            if len(found) < _MOST_FIELDS:
                _add(found, inner, item, depth - 1)


def _is_plain(value: Any) -> bool:
    return isinstance(value, int | float | str | bytes | np.generic)


def _attributes(value: Any) -> dict[str, Any]:
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    return slots | dict(getattr(value, "__dict__", {}))


def _stride(size: int) -> int:
    return size // _SAMPLED_ELEMENTS | 1  # Odd, or it would often stay in one column.


def _of_text(value: Any) -> int:
    return xxh3_64_intdigest(ascii(value).encode())


def _of_tensor(tensor: torch.Tensor) -> int:
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested or not tensor.data_ptr():
        return 0
    size = tensor.numel()
    if tensor.nbytes > _WHOLE_UP_TO_BYTES:
        tensor = tensor.detach().reshape(-1)[:: _stride(size)]
    tensor = tensor.contiguous()
    return xxh3_64_intdigest(ctypes.string_at(tensor.data_ptr(), tensor.nbytes), size)
