"""Noticing when a hook or a step changes something that a resumed run would not have."""

from typing import Any

import torch

from hardy.attributes import PLAIN, Attributes, plain_name
from hardy.record.recorder import Recorder
from hardy.text import some

_SCALARS = (bool, int, float, str)


class UnsavedChanges:
    def __init__(self, attributes: Attributes, dataset: Any, recorder: Recorder) -> None:
        self._attributes, self._dataset, self._recorder = attributes, dataset, recorder
        self._told: set[str] = set()
        self._values: dict[str, object] = {}
        self._keys: set[str] = set()
        self._own: dict[str, object] | None = None

    def after_steps(self) -> None:
        """At each save. What was absent or None at the first one is taken for scratch."""
        now = self._own_values()
        first = self._own = now if self._own is None else self._own
        self._warn(
            [name for name in first if now.get(name, first[name]) != first[name]],
            "{} has changed during training, and no checkpoint holds it. If it carries over from one step to "
            "the next, keep it in self.state.",
        )

    def before_hook(self) -> None:
        self._values, self._keys = self._plain_values(), self._saved_keys()

    def after_hook(self, hook: str) -> None:
        changed = [
            name for name, value in self._plain_values().items() if self._values.get(name, self) != value
        ]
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
        attributes = self._attributes
        second_names = {name for plain in PLAIN for name in attributes.second_names(plain)}
        saved = {id(t) for m in attributes.modules().values() for t in (*m.parameters(), *m.buffers())}
        found: dict[str, object] = {}
        for name, value in attributes.namespace.items():
            if name[0] == "_" or name in second_names or id(value) in saved:
                continue
            if isinstance(value, torch.Tensor) and not value.is_inference():
                found[f"self.{name}"] = id(value), value._version
            elif isinstance(value, _SCALARS) and value == value:
                found[f"self.{name}"] = value
        return found

    def _saved_keys(self) -> set[str]:
        keys = {*self._attributes.parameters(), *(name for name, _, _ in self._attributes.buffer_slots())}
        return {
            f"self.{plain_name(key)}"
            for key in keys | self._attributes.stateful().keys()
            if not self._attributes.is_excluded(key)
        }
