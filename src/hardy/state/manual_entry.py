"""The state of a step that runs its own backward passes and updates: the weights before it, and the gradients."""

from typing import Any, NamedTuple

import torch
from torch import nn

from hardy.state.attributes import Attributes
from hardy.state.codec import Substitutes, substitutes_for
from hardy.state.entry import Encode, Entry, Targets, Undo
from hardy.state.source import Sections, StateSource


class _Backup(NamedTuple):
    parameters: dict[str, nn.Parameter]
    weights: list[torch.Tensor]
    gradients: dict[str, torch.Tensor]


class ManualEntry(Entry):
    """Such a step may add to the gradients that an earlier one has left, so they are saved."""

    undoes = (Undo.STEP,)

    def __init__(self, attributes: Attributes) -> None:
        super().__init__("gradients")
        self._attributes = attributes
        self.refresh()

    def refresh(self) -> None:
        # Frozen ones too, since a step may move a target network.
        every, is_excluded = self._attributes.parameters(), self._attributes.is_excluded
        self._parameters = {name: parameter for name, parameter in every.items() if not is_excluded(name)}

    def _gradients(self) -> dict[str, torch.Tensor]:
        return {name: p.grad for name, p in self._parameters.items() if p.grad is not None}

    @torch.no_grad()
    def backup(self, undo: Undo) -> _Backup:
        weights = [parameter.clone() for parameter in self._parameters.values()]
        return _Backup(self._parameters, weights, {name: g.clone() for name, g in self._gradients().items()})

    @torch.no_grad()
    def revert(self, backup: _Backup) -> None:
        for (name, parameter), weight in zip(backup.parameters.items(), backup.weights, strict=True):
            parameter.copy_(weight)
            parameter.grad = backup.gradients.get(name)

    def substitutes(self, backup: _Backup | None) -> Substitutes:
        return substitutes_for(zip(backup.parameters.values(), backup.weights, strict=True)) if backup else {}

    def encode(self, encode: Encode, backup: _Backup | None) -> Sections:
        return {"gradients": encode(backup.gradients if backup else self._gradients(), "gradients")}

    def select(self, saved: Sections, source: StateSource) -> tuple[Sections, Targets]:
        return {"gradients": saved.get("gradients", {})}, {}

    def load(self, loaded: Sections, config_changed: bool) -> list[str]:
        saved: dict[str, Any] = loaded["gradients"]
        for name, parameter in self._parameters.items():
            parameter.grad = saved[name].to(parameter) if name in saved else None
        return []
