"""What a dataset keeps in its attributes, at any depth: its settings, counters and random generators."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from hardy import compat
from hardy.state.attributes import GeneratorState, is_generator
from hardy.tensors import is_equal

_MOST_OBJECTS, _MOST_ITEMS = 1000, 32
_ITEM = re.compile(r"(\[\d+\])+$")
_SCALARS = (bool, int, float, str)


class _Attribute(NamedTuple):
    path: str
    owner: Any
    name: str

    @property
    def value(self) -> Any:
        return vars(self.owner).get(self.name, getattr(type(self.owner), self.name, None))


def _reachable(root: Any, root_name: str = "dataset") -> Iterator[tuple[str, Any]]:
    """All that it refers to, nearest first, and with its path. A trainer and a model are not looked into."""
    queue, seen = deque([(root_name, root)]), set[int]()
    while queue and len(seen) < _MOST_OBJECTS:
        path, value = queue.popleft()
        if id(value) not in seen:
            yield path, value
        if id(value) in seen or _is_leaf(value):
            continue
        seen.add(id(value))
        if isinstance(value, list | tuple | dict):
            items = islice(value.items() if isinstance(value, dict) else enumerate(value), _MOST_ITEMS)
            queue.extend((f"{path}[{key!r}]", item) for key, item in items if type(key) in _SCALARS)
        elif isinstance(value, MethodType):
            queue.append((path, value.__self__))
        elif isinstance(value, partial | FunctionType):
            queue.extend((f"{path}({place})", item) for place, item in enumerate(_bound_values(value)))
        else:
            queue.extend((f"{path}.{name}", item) for name, item in _own(value).items())


def _is_leaf(value: Any) -> bool:
    return isinstance(value, (*_SCALARS, type, ModuleType)) or _is_model(value) or _is_trainers(value)


def _is_model(value: Any) -> bool:
    """Not every module is one: torchvision's transforms are modules too."""
    return isinstance(value, nn.Module) and next(value.parameters(), None) is not None


def _is_trainers(value: Any) -> bool:
    modules = (str(base.__module__) for base in type(value).__mro__)
    return any(module.startswith("hardy.") and module != "hardy.data.adapters" for module in modules)


def _bound_values(function: Any) -> Iterator[Any]:
    if isinstance(function, partial):
        yield from (function.func, *function.args, *function.keywords.values())
    for cell in getattr(function, "__closure__", None) or ():
        with suppress(ValueError):  # It is empty.
            yield cell.cell_contents


def _own(value: Any) -> dict[str, Any]:
    """Its attributes, with the plain defaults on its class. Setting one to its default changes nothing."""
    if type(own := getattr(value, "__dict__", None)) is not dict:
        return {}
    kind: Any = type(value)
    return {name: getattr(kind, name, None) for name in _default_names(kind)} | own


@cache
def _default_names(kind: type) -> list[str]:
    items = (item for base in kind.__mro__ for item in vars(base).items())
    return [name for name, value in items if (value is None or type(value) in _SCALARS) and name[:2] != "__"]


def _attributes(dataset: Any) -> Iterator[_Attribute]:
    for path, owner in _reachable(dataset):
        for name in () if _is_leaf(owner) else _own(owner):
            yield _Attribute(f"{path}.{name}", owner, name)


def settings_of(part: Any, name: str) -> dict[str, list[str]]:
    """For each attribute, something that changes when it does. It means nothing to another process."""
    found = defaultdict(list)
    for path, value in _reachable(part, name):
        attribute = _ITEM.sub("", path)
        if isinstance(value, _SCALARS):
            found[attribute].append(repr(value))
        elif isinstance(value, torch.Tensor) and not value.is_inference():
            found[attribute].append(repr((id(value), compat.version_of(value))))
        elif isinstance(value, np.ndarray):
            found[attribute].append(repr((id(value), value.flat[:_MOST_ITEMS].tobytes())))
        else:
            found[attribute].append(repr((type(value), len(value) if type(value) is list else None)))
    return dict(found)


def refers_to_trainer(part: Any) -> bool:
    return any(_is_model(value) or _is_trainers(value) for _, value in _reachable(part))


def loaders_with_persistent_workers(dataset: Any) -> list[DataLoader[Any]]:
    return [
        value
        for _, value in _reachable(dataset)
        if isinstance(value, DataLoader) and value.persistent_workers
    ]


def generators_of(dataset: Any) -> list[str]:
    return [path for path, value in _reachable(dataset) if is_generator(value)]


class CarriedState:
    """What a stream carries from one pass to the next: a count of epochs in `__iter__`, or a generator of its own.

    A count is an integer that a pass raises by one. Other values are left alone: they may stand for an open file.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._epoch: int | None = None
        self._watched: list[tuple[_Attribute, Any, Any]] = []
        """With the value and the state that each had when this pass began."""
        self._owners: list[tuple[Any, dict[str, Any]]] = []
        """The objects that hold those, with all their attributes at that time."""
        self._initial: dict[str, Any] = {}
        """Of those that have moved."""
        self._carried: dict[str, Any] = {}

    def restore(self, epoch: int, carried: dict[str, Any]) -> None:
        """Put back what the epoch before has left, unless that is the one that this process has just read."""
        self.moved()
        if self._epoch is None or epoch != self._epoch + 1:
            states = self._initial | carried
            for found in _attributes(self._dataset) if states else ():
                if is_generator(found.value) and isinstance(states.get(found.path), dict):
                    GeneratorState(found.value).load_state_dict(states[found.path])
                elif type(found.value) is int and type(states.get(found.path)) is int:
                    vars(found.owner)[found.name] = states[found.path]
        self._epoch, self._carried, self._watched = epoch, carried, []

    def reset(self) -> None:
        """Undo a pass that has only just begun, with the stream's place, where that is kept in integers alone."""
        self.moved()
        for owner, before in self._owners:
            changed = {name: now for name, now in vars(owner).items() if now is not before.get(name)}
            # Beside other changes, an integer may be the size of something that has been loaded.
            if all(type(now) is int and type(before.get(name)) is int for name, now in changed.items()):
                vars(owner).update({name: before[name] for name in changed})
        self._epoch = None
        self.restore(0, {})

    def begin_pass(self) -> None:
        found = (
            found
            for found in _attributes(self._dataset)
            if type(found.value) is int or is_generator(found.value)
        )
        self._watched = [(attribute, attribute.value, _state(attribute.value)) for attribute in found]
        owners = {id(attribute.owner): attribute.owner for attribute, _, _ in self._watched}
        self._owners = [(owner, _own(owner)) for owner in owners.values()]

    def moved(self) -> dict[str, Any]:
        """What the next pass would start from, if this one ended here."""
        states = {}
        for attribute, value, before in self._watched:
            now = attribute.value
            if type(value) is int:
                has_moved = type(now) is int and now == value + 1
            else:
                has_moved = now is value and (
                    attribute.path in self._carried or not is_equal(_state(now), before)
                )
            if has_moved:
                states[attribute.path] = _state(now)
                self._initial.setdefault(attribute.path, before)
        return states


def _state(value: Any) -> Any:
    return value if type(value) is int else GeneratorState(value).state_dict()
