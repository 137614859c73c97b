"""Finding the state among a trainer's attributes."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from hardy import compat
from hardy.fsdp_compat import is_unit, shards_by_whole

PLAIN_DICTS = ("state", "rank_state")
CALLBACKS = "_hardy_callbacks"
"""The trainer's attribute that holds its callbacks by name. They are saved as `callbacks.NAME`."""
_FIXED = (int, float, str, bytes, tuple, frozenset, type(None))

Aliases = dict[str, list[Any]]
"""Attribute -> the keys that lead to the same object in a plain dict."""


def plain_name(name: str) -> str:
    """A parameter's name as the plain module knows it, without what torch.compile put in."""
    return name.replace("_orig_mod.", "").removesuffix("._orig_mod")


def is_transformers_model(module: nn.Module) -> bool:
    return hasattr(type(module), "_init_weights") and hasattr(type(module), "from_pretrained")


def state_of(module: nn.Module) -> dict[str, Any]:
    """Its `state_dict`. A sharded module gives its parameters themselves, and their shards even during a pass."""
    if not any(map(is_unit, module.modules())):
        return module.state_dict()
    state = module.state_dict(keep_vars=True)
    shards = shards_by_whole(module)
    return {name: shards.get(id(value), value) for name, value in state.items()}


def _changeable(values: dict[Any, Any], above: list[Any]) -> Iterator[tuple[int, list[Any]]]:
    for key, value in values.items():
        if not isinstance(value, _FIXED):
            yield id(value), [*above, key]
            if isinstance(value, dict) and len(above) < 4:
                yield from _changeable(value, [*above, key])


def is_generator(value: object) -> bool:
    kind: Any = type(value)
    return _is_generator_class(kind)


# These are asked of every attribute, many times for each save.
@cache
def _is_generator_class(kind: type) -> bool:
    return kind is random.Random or issubclass(
        kind, torch.Generator | np.random.Generator | np.random.RandomState
    )


@cache
def _is_stateful_class(kind: type) -> bool:
    has_methods = all(callable(getattr(kind, method, None)) for method in ("state_dict", "load_state_dict"))
    return _is_generator_class(kind) or (has_methods and not issubclass(kind, Dataset | DataLoader | type))


class GeneratorState:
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
    """A live view of a trainer's `__dict__`. `managed` are the optimizers and schedulers, which are saved apart."""

    def __init__(
        self, namespace: dict[str, Any], exclude: tuple[str, ...] = (), managed: Sequence[object] = ()
    ) -> None:
        self.namespace, self.managed, self.exclude = namespace, managed, exclude

    def is_excluded(self, name: str) -> bool:
        return any(name == prefix or name.startswith(f"{prefix}.") for prefix in self.exclude)

    def names(self) -> set[str]:
        """All that `exclude` can name."""
        buffers = Attributes(self.namespace).buffers()
        return {*self.stateful(), *self.parameters(), *buffers, *(name for name, _ in self.submodules())}

    def aliases(self, name: str) -> Aliases:
        """The attributes that point into a plain dict, as after `self.history = self.state["history"] = []`."""
        if not (paths := dict(_changeable(self.namespace[name], []))):
            return {}
        return {key: paths[id(value)] for key, value in self.namespace.items() if id(value) in paths}

    def refill(self, name: str, values: dict[str, Any], aliases: Aliases) -> None:
        """Replace what `state` or `rank_state` holds."""
        held = self.namespace[name]
        held.clear()
        held.update(values)
        for attribute, keys in aliases.items():
            if attribute in self.namespace:  # A checkpoint does not get to shadow the trainer's methods.
                with suppress(LookupError, TypeError):
                    self.namespace[attribute] = reduce(getitem, keys, held)

    def stateful(self) -> dict[str, Any]:
        """Everything with `state_dict` and `load_state_dict`, also directly inside a list or a dict."""
        found, seen = {}, {id(item) for item in self.managed}
        for name, value in self._candidates():
            kind: Any = type(value)
            if _is_stateful_class(kind) and id(value) not in seen:
                found[name] = GeneratorState(value) if _is_generator_class(kind) else compat.uncompiled(value)
                seen.add(id(value))
        return found

    def _candidates(self) -> Iterator[tuple[str, Any]]:
        names = sorted(
            self.namespace.keys() - {*PLAIN_DICTS, CALLBACKS}, key=lambda name: (name != "model", name)
        )
        for name in names:
            value = self.namespace[name]
            yield name, value
            if name == "model":  # Before any attribute that also holds one.
                yield from self.callbacks().items()
            if type(value) in (list, tuple, dict) and len(value) <= 1000:
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    yield f"{name}.{key}", item

    def callbacks(self) -> dict[str, Any]:
        return {f"callbacks.{name}": item for name, item in self.namespace.get(CALLBACKS, {}).items()}

    def users_callbacks(self) -> dict[str, Any]:
        """The objects whose code the user wrote, without any adapter around them."""
        inner = {name: getattr(item, "_hardy_wrapped", item) for name, item in self.callbacks().items()}
        return {name: item for name, item in inner.items() if not type(item).__module__.startswith("hardy.")}

    def modules(self) -> dict[str, nn.Module]:
        return {name: value for name, value in self.stateful().items() if isinstance(value, nn.Module)}

    def submodules(self) -> Iterator[tuple[str, nn.Module]]:
        for name, module in self.modules().items():
            for path, part in module.named_modules(prefix=name, remove_duplicate=False):
                yield plain_name(path), part

    def unique_submodules(self) -> list[nn.Module]:
        """Every module once, parents first."""
        return list({id(module): module for _, module in self.submodules()}.values())

    def parameters(self) -> dict[str, nn.Parameter]:
        """Each parameter once, under its first name. Of a sharded one, always the shard."""
        found: dict[int, tuple[str, nn.Parameter]] = {}
        for name, module in self.modules().items():
            named = list(module.named_parameters(prefix=name))
            shards = shards_by_whole(module)
            for path, parameter in named:
                parameter = shards.get(id(parameter), parameter)
                found.setdefault(id(parameter), (plain_name(path), parameter))
        return dict(found.values())

    def buffer_slots(self) -> list[tuple[str, nn.Module, str]]:
        """The full name, owner and own name of each saved buffer. A module may rebind the tensor."""
        return [
            (f"{path}.{name}", module, name)
            for path, module in self.submodules()
            for name in compat.buffers_of(module)
            if name not in compat.non_persistent_buffers_of(module) and not self.is_excluded(f"{path}.{name}")
        ]

    def buffers(self) -> dict[str, torch.Tensor | None]:
        """The saved buffers, by full name."""
        return {name: compat.buffers_of(module)[own] for name, module, own in self.buffer_slots()}
