"""The small parts of the state: `self.state`, the run's progress, a stream's position and the loss scale."""

import copy
from array import array
from typing import Any, Protocol

import numpy as np

from hardy.progress import Progress
from hardy.sample_sets import SampleSet
from hardy.state.attributes import Aliases, Attributes
from hardy.state.entry import Encode, Entry, Placement, Undo
from hardy.state.source import Sections
from hardy.tensors import deep_copy


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class HasPosition(Protocol):
    position: Any


class PlainDictEntry(Entry):
    """`self.state` or `self.rank_state`, and the attributes that are aliases of something in it."""

    undoes = (Undo.STEP,)

    def __init__(self, name: str, placement: Placement, attributes: Attributes) -> None:
        super().__init__(name, placement)
        self._attributes, self.sections = attributes, (name, "second_names")

    def is_empty(self) -> bool:
        return not self._attributes.namespace[self.name]

    def backup(self, undo: Undo) -> tuple[dict[str, Any], Aliases]:
        held = self._attributes.namespace[self.name]
        return (deep_copy(held), self._attributes.aliases(self.name)) if held else ({}, {})

    def revert(self, backup: tuple[dict[str, Any], Aliases]) -> None:
        self._attributes.refill(self.name, deep_copy(backup[0]), backup[1])

    def encode(self, encode: Encode, backup: tuple[dict[str, Any], Aliases] | None) -> Sections:
        values, aliases = backup or (
            self._attributes.namespace[self.name],
            self._attributes.aliases(self.name),
        )
        label = "self.state" if self.placement is Placement.REPLICATED else self.name
        return {self.name: encode(values, label), "second_names": encode(aliases, "second_names")}

    def load(self, loaded: Sections, config_changed: bool) -> list[str]:
        if loaded:
            self._attributes.refill(self.name, loaded[self.name], loaded["second_names"])
        return []


class ProgressEntry(Entry):
    sections = ("progress",)
    undoes = (Undo.SKIPPED_STEPS,)

    def __init__(self, progress: Progress) -> None:
        super().__init__("progress")
        self._values = vars(progress)

    def backup(self, undo: Undo) -> dict[str, Any]:
        return copy.deepcopy(self._values)

    def revert(self, backup: dict[str, Any]) -> None:
        self._values.update(backup)

    def encode(self, encode: Encode, backup: None) -> Sections:
        bad_samples = {
            loader: {"indices": np.array(known.indices, np.int64), "other_labels": known.other_labels}
            for loader, known in self._values["bad_samples"].items()
        }
        return {"progress": encode(self._values | {"bad_samples": bad_samples}, "progress")}

    def load(self, loaded: Sections, config_changed: bool) -> list[str]:
        self._values.update(
            {name: loaded["progress"].get(name, default) for name, default in vars(Progress()).items()}
        )
        self._values["bad_samples"] = _to_sample_sets(self._values["bad_samples"])
        return []


def _to_sample_sets(stored: dict[str, Any] | set[str]) -> dict[str, SampleSet]:
    if isinstance(stored, dict):
        return {
            loader: SampleSet(array("q", known["indices"].tobytes()), known["other_labels"])
            for loader, known in stored.items()
        }
    # Older checkpoints have one set of "LOADER:LABEL".
    names = [name.partition(":") for name in stored]
    found = {loader: SampleSet() for loader in sorted({loader for loader, _, _ in names})}
    for loader, known in found.items():
        known.update(label for owner, _, label in names if owner == loader)
    return found


class StreamEntry(Entry):
    """Where an iterable dataset stands. It is stored per rank if the data is sharded, and otherwise once.

    The format has the section in both places, so there is an entry for each, and one of them is not `in_use`.
    """

    sections = ("stream",)
    undoes = (Undo.SKIPPED_STEPS,)

    def __init__(self, placement: Placement, source: HasPosition | None, in_use: bool) -> None:
        super().__init__("stream", placement)
        self._source, self._in_use = source, in_use

    def _position(self) -> Any:
        return self._source.position if self._source is not None and self._in_use else None

    def is_empty(self) -> bool:
        return not self._position()

    def backup(self, undo: Undo) -> Any:
        return self._position()

    def revert(self, backup: Any) -> None:
        if self._source is not None and self._in_use:
            self._source.position = backup

    def encode(self, encode: Encode, backup: None) -> Sections:
        return {"stream": encode(self._position(), "stream")}

    def load(self, loaded: Sections, config_changed: bool) -> list[str]:
        if self._source is not None and (self.placement is Placement.REPLICATED or loaded.get("stream")):
            self._source.position = loaded["stream"]
        return []


class ScalerEntry(Entry):
    """The loss scale of fp16 training."""

    sections = ("scaler",)

    def __init__(self, scaler: Stateful, is_manual: bool) -> None:
        super().__init__("scaler")
        self._scaler, self.undoes = scaler, (Undo.STEP,) if is_manual else ()

    def backup(self, undo: Undo) -> dict[str, Any]:
        return self._scaler.state_dict()

    def revert(self, backup: dict[str, Any]) -> None:
        self._scaler.load_state_dict(backup)

    def encode(self, encode: Encode, backup: dict[str, Any] | None) -> Sections:
        return {"scaler": encode(backup or self._scaler.state_dict(), "scaler")}

    def load(self, loaded: Sections, config_changed: bool) -> list[str]:
        self._scaler.load_state_dict(loaded["scaler"])
        return []
