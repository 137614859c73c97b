"""Noticing when a hook changes something that a resumed run would not have."""

from typing import Any

from hardy.attributes import Attributes, plain_name
from hardy.record.recorder import Recorder
from hardy.text import some

_SCALARS = (bool, int, float, str)


class UnsavedChanges:
    def __init__(self, attributes: Attributes, dataset: Any, recorder: Recorder) -> None:
        self._attributes, self._dataset, self._recorder = attributes, dataset, recorder
        self._told: set[str] = set()
        self._values: dict[str, object] = {}
        self._keys: set[str] = set()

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

    def _saved_keys(self) -> set[str]:
        keys = {*self._attributes.parameters(), *(name for name, _, _ in self._attributes.buffer_slots())}
        return {
            f"self.{plain_name(key)}"
            for key in keys | self._attributes.stateful().keys()
            if not self._attributes.is_excluded(key)
        }
