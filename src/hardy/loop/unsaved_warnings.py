"""Warning when a hook or a step changes something that a resumed run would not have."""

from collections import deque
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from torch.utils.weak import WeakIdRef

from hardy import compat
from hardy.reporting.recorder import Recorder
from hardy.rundir.events import notice
from hardy.state.attributes import Attributes, plain_name
from hardy.state.optimizers import inner_optimizers
from hardy.state.unsaved import find_unsaved, read_before_set, saved_ids
from hardy.text import abbreviate

_SCALARS = (bool, int, float, str)
_MOST_ITEMS = 256
_OPTIMIZER_INTERNALS = ("defaults", "_opt_called", "_warned_capturable_if_run_uncaptured")


class UnsavedWarnings:
    def __init__(self, trainer: type, attributes: Attributes, dataset: Any, recorder: Recorder) -> None:
        self._trainer = trainer
        self._attributes, self._dataset, self._recorder = attributes, dataset, recorder
        self._set_at_start = _names_in(trainer, "on_fit_start")
        self._warned: set[str] = set()
        self._values: dict[str, object] = {}
        self._keys: set[str] = set()
        self._own: dict[str, object] | None = None

    def after_steps(self) -> None:
        """Compare with the first call. What was absent or None then counts as temporary, unless it is read back."""
        buffers = {
            id(buffer) for module in self._attributes.modules().values() for buffer in module.buffers()
        }
        ignored = saved_ids(self._attributes) | buffers | {id(self._dataset)}
        now, read_back = self._own_values(ignored), self._read_back_values(ignored) | self._optimizer_values()
        first = self._own = now if self._own is None else self._own
        first.update(read_back | first)
        now |= read_back
        self._warn(
            [name for name in first if now.get(name, first[name]) != first[name]],
            "{} has changed during training, and no checkpoint holds it: a resumed run gets its initial value. If "
            "it carries over between steps, keep it in self.state or a buffer. For an epoch's mean, use self.log.",
        )

    def before_hook(self) -> None:
        self._values, self._keys = self._plain_values(), self._saved_keys()

    def after_hook(self, hook: str) -> None:
        changed = [
            name for name, value in self._plain_values().items() if self._values.get(name, self) != value
        ]
        model = type(self._attributes.namespace["model"])
        restored = self._set_at_start | _restored_by(model)
        for callback in self._attributes.users_callbacks().values():
            restored |= _names_in(type(callback), "on_fit_start") | _restored_by(type(callback))
        self._warned.update(name for name in changed if name.rpartition(".")[2] in restored)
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
        if new := [name for name in names if name not in self._warned]:
            self._warned.update(new)
            if any(name.startswith("self.callbacks.") for name in new):
                message += " A callback can define state_dict() and load_state_dict()."
            self._recorder.record(notice(f"WARNING: {message.format(abbreviate(new, 4))}"))

    def _plain_values(self) -> dict[str, object]:
        """The public numbers and strings of the trainer, all its modules, and the dataset."""
        unsaved = find_unsaved(self._attributes, self._attributes.submodules())
        values = [(found.label, found.name, found.value) for found in unsaved]
        values += [
            (f"the dataset.{n}", n, value) for n, value in getattr(self._dataset, "__dict__", {}).items()
        ]
        return {
            label: value
            for label, name, value in values
            if isinstance(value, _SCALARS) and value == value and name != "training" and name[0] != "_"
        }

    def _own_values(self, ignored: set[int]) -> dict[str, object]:
        """A version of each public value of the trainer and its top modules, such as a LightningModule."""
        attributes = self._attributes
        modules = {path: m for path, m in attributes.modules().items() if not attributes.is_excluded(path)}
        owners = modules | attributes.users_callbacks()
        restored = {path: _restored_by(type(owner)) for path, owner in owners.items()}
        versions = {
            found.label: _version_of(_tensors_or_itself(found.value), ignored)
            for found in find_unsaved(attributes, modules.items())
            if found.name[0] != "_" and found.name not in restored.get(found.path, ())
        }
        return {label: version for label, version in versions.items() if version is not None}

    def _read_back_values(self, ignored: set[int]) -> dict[str, object]:
        """A version of each value, in any module, that the code reads before it sets it, such as a hidden state."""
        attributes = self._attributes
        owners = {path: m for path, m in attributes.submodules() if not attributes.is_excluded(path)}
        kinds: dict[str, Any] = {"": self._trainer}
        kinds |= {path: type(owner) for path, owner in (owners | attributes.users_callbacks()).items()}
        names = {path: read_before_set(kind) for path, kind in kinds.items()}
        return {
            found.label: version
            for found in find_unsaved(attributes, [pair for pair in owners.items() if names[pair[0]]])
            if found.name in names[found.path] and "cache" not in found.name
            if found.name not in _restored_by(kinds[found.path])
            if (version := _version_of(found.value, ignored)) is not None
        }

    def _optimizer_values(self) -> dict[str, object]:
        """A version of what optimizers of other libraries keep beside the state that torch's `state_dict` gives."""
        versions = {}
        for optimizer in self._attributes.managed:
            if isinstance(optimizer, Optimizer) and type(optimizer).state_dict is Optimizer.state_dict:
                saved = {id(optimizer.state), id(optimizer.param_groups)}
                values = {name: v for name, v in vars(optimizer).items() if name not in _OPTIMIZER_INTERNALS}
                values |= {name: inner.state for name, inner in inner_optimizers(optimizer).items()}
                for name, value in values.items():
                    versions[f"{type(optimizer).__name__}.{name}"] = _version_of(value, saved)
        return {label: version for label, version in versions.items() if version is not None}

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


def _restored_by(kind: type) -> set[str]:
    """A loading hook may put a value aside under another name, so with one, what the saving hook names counts too."""
    loaded = _names_in(kind, "on_load_checkpoint", "set_extra_state")
    return loaded | _names_in(kind, "on_save_checkpoint") if loaded else set()


def _version_of(value: Any, ignored: set[int], depth: int = 2) -> object:
    """Something cheap that changes when the value does, or None."""
    if id(value) in ignored:
        return None
    if isinstance(value, torch.Tensor):
        # A weak reference, since a new tensor often gets the identity of the one that it replaces.
        return None if value.is_inference() else (WeakIdRef(value), compat.version_of(value))
    if isinstance(value, _SCALARS):
        return value if value == value else None
    if depth and isinstance(value, list | tuple | deque | dict):
        items = islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
        return len(value), [_version_of(item, ignored, depth - 1) for item in items]
    if depth == 2 and not isinstance(value, nn.Module | Dataset | DataLoader):
        # In a helper object only tensors count, as in a moving average. A timer or a writer changes too.
        held = [item for item in getattr(value, "__dict__", {}).values() if _holds_tensors(item)]
        return [_version_of(item, ignored, 1) for item in held] or None
    return None


def _tensors_or_itself(value: Any) -> Any:
    """A module that is no part of the trainer's state, as in a callback, counts by its weights."""
    return [*value.parameters(), *value.buffers()] if isinstance(value, nn.Module) else value


def _holds_tensors(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return isinstance(next(iter(items), None), torch.Tensor)
