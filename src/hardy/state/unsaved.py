"""Finding what the trainer and its modules hold that no checkpoint does."""

import dis
import inspect
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn

from hardy import compat
from hardy.fsdp_compat import FSDP_ATTRIBUTES
from hardy.state.attributes import CALLBACKS, PLAIN_DICTS, Attributes
from hardy.state.metrics import find_metrics

MODULE_INTERNALS = frozenset(vars(nn.Module()))
_FRAMEWORKS = (
    "torch.",
    "torchmetrics.",
    "lightning",
    "pytorch_lightning.",
    "transformers.",
    "peft.",
    "hardy.",
)


class UnsavedValue(NamedTuple):
    path: str
    """Of its module, such as `model.norm`. Empty for the trainer's own."""
    name: str
    value: Any

    @property
    def label(self) -> str:
        return f"self.{self.path}.{self.name}" if self.path else f"self.{self.name}"


@cache
def read_before_set(kind: type) -> frozenset[str]:
    """The attributes that one of the class's own methods reads and then sets, or that a step only reads."""
    found = set()
    for base in kind.__mro__:
        methods = {} if base.__module__.startswith(_FRAMEWORKS) else vars(base)
        for method, function in methods.items():
            if method != "__init__" and inspect.isfunction(function):
                uses = [
                    i for i in dis.get_instructions(inspect.unwrap(function)) if i.opname.endswith("_ATTR")
                ]
                first = {use.argval: use.opname for use in reversed(uses)}
                stored = {use.argval for use in uses if use.opname == "STORE_ATTR"}
                read = {name for name, how in first.items() if how == "LOAD_ATTR"}
                found |= read if method == "training_step" else read & stored
    return frozenset(found)


def saved_ids(attributes: Attributes) -> set[int]:
    """The identities of the objects that a checkpoint holds."""
    plain = [attributes.namespace[name] for own in PLAIN_DICTS for name in (own, *attributes.aliases(own))]
    tensors = [*attributes.parameters().values(), *filter(torch.is_tensor, attributes.buffers().values())]
    return set(map(id, [*attributes.stateful().values(), *attributes.managed, *plain, *tensors]))


def find_unsaved(attributes: Attributes, modules: Iterable[tuple[str, nn.Module]]) -> Iterator[UnsavedValue]:
    """The unsaved attributes of the trainer, its callbacks and these modules, and their non-persistent buffers."""
    saved, stateful = saved_ids(attributes), attributes.stateful()
    for name, value in attributes.namespace.items():
        if name not in stateful and id(value) not in saved and name != CALLBACKS:
            yield UnsavedValue("", name, value)
    for path, callback in attributes.users_callbacks().items():
        if path not in stateful:  # What a `state_dict` leaves out cannot be told.
            yield from (
                UnsavedValue(path, n, value) for n, value in vars(callback).items() if id(value) not in saved
            )
    modules = list(modules)
    metrics = find_metrics(modules)
    for path, module in (pair for pair in modules if pair[0] not in metrics):
        for name, value in vars(module).items():
            if (
                name not in MODULE_INTERNALS
                and not name.startswith(FSDP_ATTRIBUTES)
                and id(value) not in saved
            ):
                yield UnsavedValue(path, name, value)
        for name in compat.non_persistent_buffers_of(module):
            yield UnsavedValue(path, name, compat.buffers_of(module).get(name))
