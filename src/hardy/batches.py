"""Changing the tensors in a batch, while its containers keep their types and attributes."""

import copy
import operator
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from dataclasses import fields, is_dataclass
from typing import Any


def map_batch(batch: Any, is_leaf: Callable[[Any], bool], change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each leaf. A container is copied only if something in it has changed.

    Lightning's `apply_to_collection` calls each container's constructor. That fails for a frozen dataclass
    or a dict with arguments of its own, and loses any other attribute.
    """
    if is_leaf(batch):
        return change(batch)
    if not (old := _items(batch)):
        return batch
    new = {key: map_batch(item, is_leaf, change) for key, item in old.items()}
    return batch if all(map(operator.is_, new.values(), old.values())) else _with_items(batch, new)


def _items(container: Any) -> dict[Any, Any]:
    if isinstance(container, Mapping):
        return dict(container)
    if isinstance(container, tuple | MutableSequence) and not isinstance(container, bytearray):
        return dict(enumerate(container))
    if is_dataclass(container) and not isinstance(container, type):
        return {f.name: getattr(container, f.name) for f in fields(container) if hasattr(container, f.name)}
    return {}


def _with_items(container: Any, items: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        return getattr(type(container), "_make", type(container))(items.values())
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return type(container)(items)  # type: ignore[call-arg]
    clone: Any = copy.copy(container)
    if not isinstance(clone, MutableMapping | MutableSequence):
        for name, item in items.items():
            object.__setattr__(clone, name, item)
        return clone
    for name, held in getattr(clone, "__dict__", {}).items():
        if type(held) in (dict, list):  # A wrapper would write through to the original.
            vars(clone)[name] = held.copy()
    for key, item in items.items():
        clone[key] = item
    return clone
