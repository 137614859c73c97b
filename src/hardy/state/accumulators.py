"""Undoing what an extra run of a step has added to plain attributes, such as a list of outputs or a running sum."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from hardy import compat
from hardy.state.attributes import CALLBACKS, PLAIN_DICTS, Attributes
from hardy.state.unsaved import MODULE_INTERNALS

_MOST_KEYS, _MOST_LEVELS, _MOST_ELEMENTS = 64, 2, 4096


class Accumulators:
    """The lists, numbers and small tensors of the trainer, its callbacks and top modules, also in small dicts.

    Only a list's length is noted, so this takes no longer as outputs pile up.
    """

    def __init__(self, attributes: Attributes) -> None:
        self._undos: list[Callable[[], object]] = []
        owners = attributes.modules() | attributes.users_callbacks()
        for owner in (attributes.namespace, *map(vars, owners.values())):
            for name in owner.keys() - MODULE_INTERNALS - {*PLAIN_DICTS, CALLBACKS}:
                self._note(owner, name, 0)

    def restore(self) -> None:
        for undo in self._undos:
            undo()

    def _note(self, holder: dict[Any, Any], key: Any, level: int) -> None:
        value = holder[key]
        if isinstance(value, list | deque):
            self._undos.append(partial(_cut, value, len(value)))
        elif isinstance(value, dict) and len(value) <= _MOST_KEYS and level < _MOST_LEVELS:
            self._undos.append(partial(_keep_only, value, set(value)))
            for inner in value:
                self._note(value, inner, level + 1)
        elif _is_small_tensor(value):
            self._undos.append(partial(_refill, value, compat.version_of(value), value.clone()))
        elif type(value) not in (int, float):
            return
        self._undos.append(partial(holder.__setitem__, key, value))


def _is_small_tensor(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and value.layout is torch.strided
    return (
        is_plain and value.numel() <= _MOST_ELEMENTS and not value.requires_grad and not value.is_inference()
    )


def _cut(items: list[Any] | deque[Any], length: int) -> None:
    while len(items) > length:
        items.pop()


def _keep_only(values: dict[Any, Any], keys: set[Any]) -> None:
    for key in values.keys() - keys:
        del values[key]


def _refill(tensor: torch.Tensor, version: int, saved: torch.Tensor) -> None:
    if compat.version_of(tensor) != version and tensor.shape == saved.shape:
        tensor.detach().copy_(saved)
