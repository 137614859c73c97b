"""Noticing when a hook or a step changes something that a resumed run would not have."""

from collections import deque
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from hardy import compat
from hardy.attributes import PLAIN, Attributes, plain_name
from hardy.record.recorder import Recorder
from hardy.text import some

_SCALARS = (bool, int, float, str)
_MOST_ITEMS = 256
_RESTORING_METHODS = ("on_load_checkpoint", "set_extra_state")


class UnsavedChanges:
    def __init__(self, trainer: type, attributes: Attributes, dataset: Any, recorder: Recorder) -> None:
        self._attributes, self._dataset, self._recorder = attributes, dataset, recorder
        self._set_at_start = _names_in(trainer, "on_fit_start")
        self._told: set[str] = set()
        self._values: dict[str, object] = {}
        self._keys: set[str] = set()
        self._own: dict[str, object] | None = None

    def after_steps(self) -> None:
        """What was absent or None at the first call is taken for scratch."""
        now = self._own_values()
        first = self._own = now if self._own is None else self._own
        self._warn(
            [name for name in first if now.get(name, first[name]) != first[name]],
            "{} has changed during training, and no checkpoint holds it: a resumed run has it as at start-up. If "
            "it carries over between steps, keep it in self.state or a buffer. For an epoch's mean, use self.log.",
        )

    def before_hook(self) -> None:
        self._values, self._keys = self._plain_values(), self._saved_keys()

    def after_hook(self, hook: str) -> None:
        changed = [
            name for name, value in self._plain_values().items() if self._values.get(name, self) != value
        ]
        model = type(self._attributes.namespace["model"])
        restored = self._set_at_start | _names_in(model, *_RESTORING_METHODS)
        self._told.update(name for name in changed if name.rpartition(".")[2] in restored)
        self._warn(
            changed,
            f"{hook} changed {{}}, which no checkpoint holds, and a resumed run will not call it again. Keep "
            "such values in self.state, or set them in on_fit_start as well.",
        )
        self._warn(
            sorted(self._saved_keys() ^ self._keys),
            f"{hook} added or removed {{}}. A checkpoint can be loaded only into a trainer that has the same "
            "state from the start, so do that in configure_model.",
        )

    def _warn(self, names: list[str], message: str) -> None:
        if new := [name for name in names if name not in self._told]:
            self._told.update(new)
            self._recorder.announce("notice", f"WARNING: {message.format(some(new, 4))}")

    def _plain_values(self) -> dict[str, object]:
        owners = {"self": self._attributes.namespace, "the dataset": getattr(self._dataset, "__dict__", {})}
        owners |= {f"self.{path}": vars(module) for path, module in self._attributes.submodules()}
        return {
            f"{owner}.{name}": value
            for owner, values in owners.items()
            for name, value in values.items()
            if isinstance(value, _SCALARS) and value == value and name != "training" and name[0] != "_"
        }

    def _own_values(self) -> dict[str, object]:
        """Of the trainer and of the modules that it holds, where a LightningModule keeps its lists."""
        attributes, modules = self._attributes, self._attributes.modules()
        saved = [*attributes.stateful().values(), *attributes.managed, self._dataset]
        saved += [t for module in modules.values() for t in (*module.parameters(), *module.buffers())]
        saved += [
            attributes.namespace[name] for plain in PLAIN for name in (plain, *attributes.second_names(plain))
        ]
        passed_over, found = set(map(id, saved)), {}
        owners = {"self": (attributes.namespace, set[str]())}
        for path, module in modules.items():
            restored = _names_in(type(module), *_RESTORING_METHODS)
            if not attributes.is_excluded(path):
                owners[f"self.{path}"] = vars(module), {"training", *restored}
        for owner, (values, exempt) in owners.items():
            for name, value in values.items():
                if name[0] != "_" and name not in exempt and (mark := _mark(value, passed_over)) is not None:
                    found[f"{owner}.{name}"] = mark
        return found

    def _saved_keys(self) -> set[str]:
        keys = {*self._attributes.parameters(), *(name for name, _, _ in self._attributes.buffer_slots())}
        return {
            f"self.{plain_name(key)}"
            for key in keys | self._attributes.stateful().keys()
            if not self._attributes.is_excluded(key)
        }


def _names_in(kind: type, *methods: str) -> set[str]:
    """The attributes that these methods mention."""
    codes = (getattr(getattr(kind, method, None), "__code__", None) for method in methods)
    return {name for code in codes if code is not None for name in code.co_names}


def _mark(value: Any, passed_over: set[int], depth: int = 2) -> object:
    """Something cheap that changes when the value does, or None."""
    if id(value) in passed_over:
        return None
    if isinstance(value, torch.Tensor):
        return None if value.is_inference() else (id(value), compat.version_of(value))
    if isinstance(value, _SCALARS):
        return value if value == value else None
    if depth and isinstance(value, list | deque | dict):
        items = islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
        return len(value), [_mark(item, passed_over, depth - 1) for item in items]
    if depth == 2 and not isinstance(value, nn.Module | Dataset | DataLoader):
        # In a helper object only tensors count, as in a moving average. A timer or a writer changes too.
        held = [item for item in getattr(value, "__dict__", {}).values() if _holds_tensors(item)]
        return [_mark(item, passed_over, 1) for item in held] or None
    return None


def _holds_tensors(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return isinstance(next(iter(items), None), torch.Tensor)
