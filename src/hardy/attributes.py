"""Finding the state among a trainer's attributes."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

PLAIN = ("state", "rank_state")
_FIXED = (int, float, str, bytes, tuple, frozenset, type(None))


def plain_name(name: str) -> str:
    """A parameter's name as the plain module knows it, without what torch.compile put in."""
    return name.replace("_orig_mod.", "").removesuffix("._orig_mod")


@dataclass
class Before:
    """What a step in flight may have changed, as it was before."""

    buffers: dict[str, torch.Tensor | None] = field(default_factory=dict)
    """By full name, such as `model.norm.running_mean`."""
    values: dict[str, Any] = field(default_factory=dict)
    """By attribute: `state`, `rank_state`, and the `state_dict` of small objects."""


class _GeneratorState:
    """A random generator of torch, numpy or the standard library, as something with a `state_dict`."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator

    def state_dict(self) -> dict[str, Any]:
        if isinstance(own := self._generator, np.random.Generator):
            return {"state": own.bit_generator.state}
        return {"state": own.getstate() if isinstance(own, random.Random) else own.get_state()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if isinstance(own := self._generator, np.random.Generator):
            own.bit_generator.state = saved["state"]
        else:
            (own.setstate if isinstance(own, random.Random) else own.set_state)(saved["state"])


class Attributes:
    def __init__(self, namespace: dict[str, Any], exclude: tuple[str, ...]) -> None:
        self.namespace = namespace
        self.managed: list[object] = []
        """Optimizers and schedulers, which are saved in their own way."""
        self._exclude = exclude

    def is_excluded(self, name: str) -> bool:
        return any(name == prefix or name.startswith(f"{prefix}.") for prefix in self._exclude)

    def refill(self, name: str, values: dict[str, Any]) -> None:
        """Replace what `state` or `rank_state` holds. An attribute that is a second name for a value follows it."""
        held = self.namespace[name]
        successors = {
            id(old): values[key] for key, old in held.items() if key in values and not isinstance(old, _FIXED)
        }
        for attribute, value in list(self.namespace.items()) if successors else ():
            self.namespace[attribute] = successors.get(id(value), value)
        held.clear()
        held.update(values)

    def stateful(self) -> dict[str, Any]:
        """Everything with `state_dict` and `load_state_dict`, also directly inside a list or a dict."""
        found, seen = {}, {id(item) for item in self.managed}
        for name, value in self._candidates():
            if id(value) in seen or isinstance(value, Dataset | DataLoader | type):
                continue
            if (
                isinstance(value, torch.Generator | np.random.Generator | np.random.RandomState)
                or type(value) is random.Random
            ):
                found[name] = _GeneratorState(value)
            elif all(
                callable(getattr(type(value), method, None)) for method in ("state_dict", "load_state_dict")
            ):
                found[name] = getattr(value, "_orig_mod", value)
            seen.add(id(value))
        return found

    def _candidates(self) -> Iterator[tuple[str, Any]]:
        names = sorted(self.namespace.keys() - PLAIN, key=lambda name: (name != "model", name))
        for name in names:
            value = self.namespace[name]
            yield name, value
            if type(value) in (list, tuple, dict) and len(value) <= 1000:
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    yield f"{name}.{key}", item

    def generators(self) -> dict[str, Any]:
        """These are saved for each rank: they are often seeded by rank, and otherwise drift apart."""
        found = self.stateful().items()
        return {n: item for n, item in found if isinstance(item, _GeneratorState) and not self.is_excluded(n)}

    def modules(self) -> dict[str, nn.Module]:
        return {name: value for name, value in self.stateful().items() if isinstance(value, nn.Module)}

    def submodules(self) -> Iterator[tuple[str, nn.Module]]:
        for name, module in self.modules().items():
            for path, part in module.named_modules(prefix=name, remove_duplicate=False):
                yield plain_name(path), part

    def parameters(self) -> dict[str, nn.Parameter]:
        """Each once, under its first name."""
        found: dict[int, tuple[str, nn.Parameter]] = {}
        for name, module in self.modules().items():
            for path, parameter in module.named_parameters(prefix=name):
                found.setdefault(id(parameter), (plain_name(path), parameter))
        return dict(found.values())

    def buffer_slots(self) -> list[tuple[str, nn.Module, str]]:
        """The full name, owner and own name of each saved buffer. A module may rebind the tensor."""
        return [
            (f"{path}.{name}", module, name)
            for path, module in self.submodules()
            for name in module._buffers
            if name not in module._non_persistent_buffers_set and not self.is_excluded(f"{path}.{name}")
        ]
