"""What a dataset keeps in its attributes, at any depth: its settings, counters and random generators."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from types import MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from hardy.state.attributes import GeneratorState, is_generator
from hardy.tensors import is_equal

_MOST_OBJECTS, _MOST_ITEMS = 1000, 32
_SCALARS = (bool, int, float, str)


class _Attribute(NamedTuple):
    path: str
    owner: Any
    name: str

    @property
    def value(self) -> Any:
        return vars(self.owner).get(self.name)


def _attributes(dataset: Any) -> Iterator[_Attribute]:
    """Those of the dataset and of all that it refers to, nearest first. A trainer's are not the dataset's."""
    queue, seen = deque([("dataset", dataset)]), set[int]()
    while queue and len(seen) < _MOST_OBJECTS:
        path, value = queue.popleft()
        is_foreign = isinstance(value, (*_SCALARS, type, ModuleType, nn.Module)) or _is_hardys(type(value))
        if id(value) in seen or is_foreign:
            continue
        seen.add(id(value))
        if isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            queue.extend(
                (f"{path}[{key!r}]", item)
                for key, item in islice(items, _MOST_ITEMS)
                if type(key) in _SCALARS
            )
        elif isinstance(value, MethodType):
            queue.append((path, value.__self__))
        elif isinstance(value, partial):
            queue.append((path, [value.func, *value.args, *value.keywords.values()]))
        elif type(own := getattr(value, "__dict__", None)) is dict:
            for name, item in own.copy().items():
                yield _Attribute(f"{path}.{name}", value, name)
                queue.append((f"{path}.{name}", item))


def _is_hardys(kind: type) -> bool:
    modules = (base.__module__ for base in kind.__mro__)
    return any(module.startswith("hardy.") and module != "hardy.data.adapters" for module in modules)


def settings_of(dataset: Any) -> dict[str, Any]:
    return {found.path: value for found in _attributes(dataset) if isinstance(value := found.value, _SCALARS)}


def generators_of(dataset: Any) -> list[str]:
    return [found.path for found in _attributes(dataset) if is_generator(found.value)]


class CarriedState:
    """What a stream carries from one pass to the next: a count of epochs in `__iter__`, or a generator of its own.

    A count is an integer that a pass raises by one. Other values are left alone: they may stand for an open file.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._epoch: int | None = None
        self._watched: list[tuple[_Attribute, Any, Any]] = []
        """With the value and the state that each had when this pass began."""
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

    def begin_pass(self) -> None:
        found = (
            found
            for found in _attributes(self._dataset)
            if type(found.value) is int or is_generator(found.value)
        )
        self._watched = [(attribute, attribute.value, _state(attribute.value)) for attribute in found]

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
