"""Putting back what a failed step has changed besides gradients."""

import copy
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hardy import compat
from hardy.attributes import PLAIN, Attributes, Before
from hardy.data.batch import tensors_in
from hardy.process.gate import Gate

_SMALL_ELEMENTS = 1 << 14
_IMMUTABLE = (int, float, str, bool, bytes, type(None))


def clone(value: Any) -> Any:
    """`deepcopy`, but quick for the usual things, and able to copy a tensor that has a gradient."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is dict:
        return {key: item if type(item) in _IMMUTABLE else clone(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind(item if type(item) in _IMMUTABLE else clone(item) for item in value)
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)


class Undo:
    def __init__(self, attributes: Attributes, gate: Gate) -> None:
        self._attributes, self._gate = attributes, gate
        self._before: Before | None = None
        self._originals: list[torch.Tensor | None] = []
        self._copies: list[torch.Tensor] = []
        self._groups: list[list[int]] = []
        """Places in `_copies`, by type and device. Only such a group is copied by one kernel."""
        self.refresh()

    def refresh(self) -> None:
        """Look at the trainer's attributes again, after something that may have added to them."""
        self._slots = self._attributes.buffer_slots()
        self.parameters = list(self._attributes.parameters().values())
        self._optimizers = [item for item in self._attributes.managed if isinstance(item, Optimizer)]
        self._small = {
            name: item
            for name, item in self._attributes.stateful().items()
            if not isinstance(item, nn.Module | Optimizer) and not self._attributes.is_excluded(name)
        }

    def buffers(self) -> list[torch.Tensor]:
        return [
            buffer
            for _, module, name in self._slots
            if (buffer := compat.buffers_of(module)[name]) is not None
        ]

    def take(self) -> None:
        with self._gate.held():
            before = Before()
            for name in PLAIN:
                held = self._attributes.namespace[name]
                before.values[name] = clone(held) if held else {}
                before.second_names[name] = self._attributes.second_names(name) if held else {}
            for name, item in list(self._small.items()):
                state = item.state_dict()
                if sum(tensor.numel() for tensor in tensors_in(state)) > _SMALL_ELEMENTS:
                    del self._small[name]  # An EMA, say, which changes only after the update.
                else:
                    before.values[name] = clone(state)
            for optimizer in self._optimizers:
                for group in optimizer.param_groups:
                    before.groups[id(group)] = group.copy()
            if self._slots or self._copies:
                self._copy_buffers()
            self._before = before

    @torch.no_grad()
    def _copy_buffers(self) -> None:
        self._originals = [compat.buffers_of(module)[name] for _, module, name in self._slots]
        live = [buffer for buffer in self._originals if buffer is not None]
        if not self.fits(live) or any(buffer.is_sparse for buffer in live):
            self._copies = [buffer.detach().clone() for buffer in live]
            groups = defaultdict(list)
            for place, buffer in enumerate(live):
                groups[buffer.dtype, buffer.device].append(place)
            self._groups = list(groups.values())
            return
        for group in self._groups:
            compat.foreach_copy_([self._copies[place] for place in group], [live[place] for place in group])

    def fits(self, buffers: list[torch.Tensor]) -> bool:
        """Whether these have the shapes and types that the buffers had at the last `take`."""
        return len(buffers) == len(self._copies) and all(
            a.shape == b.shape and a.dtype is b.dtype for a, b in zip(buffers, self._copies, strict=True)
        )

    def earlier_buffers(self) -> list[torch.Tensor]:
        """New copies of the buffers as they were at the last `take`."""
        return [buffer.clone() for buffer in self._copies]

    def discard(self) -> None:
        self._before = None

    def restore(self) -> None:
        if self._before is not None:
            with self._gate.held():  # Or a rescue could read buffers whose restoring is only queued.
                self._put_back(self._before)

    @torch.no_grad()
    def _put_back(self, before: Before) -> None:
        for name, value in clone(before.values).items():
            if name in PLAIN:
                self._attributes.refill(name, value, before.second_names[name])
            else:
                self._small[name].load_state_dict(value)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group.update(before.groups.get(id(group), ()))
        copies = iter(self._copies)
        for (_, module, name), original in zip(self._slots, self._originals, strict=True):
            compat.buffers_of(module)[name] = original
            if original is not None:
                saved = next(copies)
                (original if original.shape == saved.shape else original.resize_as_(saved)).copy_(saved)
        self.discard()

    def before(self) -> Before:
        """For a rescue, with the gate frozen. Empty if no step is in flight."""
        if (before := self._before) is None:
            return Before()
        copies, pairs = iter(self._copies), zip(self._slots, self._originals, strict=True)
        buffers = {slot[0]: None if original is None else next(copies) for slot, original in pairs}
        return replace(before, buffers=buffers)
