"""What every part of the training state implements. To add one, subclass `Entry` and list it in the registry."""

from collections.abc import Callable
from enum import Enum, IntEnum, auto
from typing import Any

import torch

from hardy.state.source import Sections, StateSource

Encode = Callable[[Any, str], Any]
"""Turns a value into a JSON tree. Its tensors get keys that begin with the given name."""
Targets = dict[str, torch.Tensor]
"""Live tensors to be filled in place, by their keys in a source."""

MISMATCH_ADVICE = "Use another trainer.run_dir, with trainer.init_from to start from the weights that fit."


class Placement(Enum):
    REPLICATED = auto()
    """The same on all ranks, so any one of them can save it."""
    PER_RANK = auto()
    """Each rank has its own, and gets that back."""
    SHARDED = auto()
    """Divided over the ranks, and divided anew for another world size."""


class Undo(IntEnum):
    """What a backup is for."""

    STEP = auto()
    """One try at a step, or a validation. Both run the user's code, and only a manual step updates."""
    SKIPPED_STEPS = auto()
    """A streak of skipped steps. They change no weight, but move counters, schedulers and streams."""


class Entry:
    """A named part of the state. It is stored as one or more sections, whose keys must never change."""

    sections: tuple[str, ...] = ()
    undoes: tuple[Undo, ...] = ()
    """When it needs a backup."""
    is_stable = False
    """Whether its tensors change only under the state lock, so that a save may copy them during the next step."""

    def __init__(self, name: str, placement: Placement = Placement.REPLICATED) -> None:
        self.name, self.placement = name, placement

    def is_empty(self) -> bool:
        return False

    def refresh(self) -> None:
        """Look at the trainer again, after something that may have added to it."""

    def backup(self, undo: Undo) -> Any:
        """Copy what may change. For `Undo.STEP` this runs in every step, so it must be quick."""

    def revert(self, backup: Any) -> None:
        """Put a backup back."""

    def encode(self, encode: Encode, backup: Any) -> Sections:
        """Give the sections to save. With the `backup` of a step in flight, give them as they were before it."""
        raise NotImplementedError

    def select(self, saved: Sections, source: StateSource) -> tuple[Sections, Targets]:
        """Choose what to read from `saved`, which is still encoded, and raise UsageError if it does not fit."""
        return {key: saved[key] for key in self.sections}, {}

    def load(self, loaded: Sections, config_changed: bool) -> list[str]:
        """Take on what was selected, and return remarks for the user. It is empty on a rank that is new."""
        raise NotImplementedError
