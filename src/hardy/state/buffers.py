"""The modules' buffers, which a forward pass changes, and their copy from before the step."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import nn

from hardy import compat
from hardy.state.attributes import Attributes
from hardy.state.large_buffers import WriteTracker, differs, is_large
from hardy.tensors import dtype_name

Form = tuple[list[int], str]
"""A tensor's shape and type."""


@dataclass(frozen=True)
class BufferBackup:
    slots: list[tuple[str, nn.Module, str]]
    originals: list[torch.Tensor | None]
    """The tensor in each slot. A module may rebind it."""
    copies: list[torch.Tensor]
    """Of those that are not None."""
    trackers: dict[int, WriteTracker]
    """Of the large ones on the CPU, by their places in `copies`."""

    def by_name(self) -> dict[str, torch.Tensor | None]:
        copies, pairs = iter(self.copies), zip(self.slots, self.originals, strict=True)
        return {slot[0]: None if original is None else next(copies) for slot, original in pairs}

    @torch.no_grad()
    def restore(self) -> None:
        copies = enumerate(self.copies)
        for (_, module, name), original in zip(self.slots, self.originals, strict=True):
            compat.buffers_of(module)[name] = original
            if original is not None:
                place, saved = next(copies)
                if place not in self.trackers or not self.trackers[place].is_unchanged(original):
                    (original if original.shape == saved.shape else original.resize_as_(saved)).copy_(saved)


_NO_BUFFERS = BufferBackup([], [], [], {})


class Buffers:
    def __init__(self, attributes: Attributes) -> None:
        self._attributes, self._slots = attributes, attributes.buffer_slots()
        self._copies: list[torch.Tensor] = []
        """Reused by every backup."""
        self._groups: list[list[int]] = []
        """Places in `_copies`, by type and device. Only such a group is copied by one kernel."""
        self.large: list[int] = []
        """The places of those that are worth checking for changes."""
        self._trackers: dict[int, WriteTracker] = {}
        """For the large ones on the CPU, which are in no group and are copied only after a write."""
        self.have_differed: dict[int, torch.Tensor] = {}
        """For the places given to `compare`: a flag on the GPU. Every backup compares them too."""

    def refresh(self) -> None:
        self._slots = self._attributes.buffer_slots()

    def live(self) -> list[torch.Tensor]:
        return [b for _, module, name in self._slots if (b := compat.buffers_of(module)[name]) is not None]

    def backup(self) -> BufferBackup:
        """Copy them. This overwrites the last backup."""
        if not self._slots and not self._copies:
            return _NO_BUFFERS
        originals = [compat.buffers_of(module)[name] for _, module, name in self._slots]
        live = [buffer for buffer in originals if buffer is not None]
        with torch.no_grad():
            if self.match_backup(live) and not any(buffer.is_sparse for buffer in live):
                for place in self.have_differed:
                    self.compare(place, live[place])
                for place, tracker in self._trackers.items():
                    if not tracker.is_unchanged(live[place]):
                        tracker.restart(live[place])
                        self._copies[place].copy_(live[place])
                for group in self._groups:
                    compat.foreach_copy_(
                        [self._copies[place] for place in group], [live[place] for place in group]
                    )
            else:
                self._make_copies(live)
        return BufferBackup(self._slots, originals, self._copies, self._trackers)

    def _make_copies(self, live: list[torch.Tensor]) -> None:
        self._copies = [buffer.detach().clone() for buffer in live]
        self.large = [place for place, buffer in enumerate(live) if is_large(buffer)]
        self._trackers = {place: WriteTracker() for place in self.large if live[place].is_cpu}
        self.have_differed = {}
        groups = defaultdict(list)
        for place, buffer in enumerate(live):
            if place not in self._trackers:
                groups[buffer.dtype, buffer.device].append(place)
        self._groups = list(groups.values())

    def compare(self, place: int, buffer: torch.Tensor) -> None:
        """Note in `have_differed` if a large buffer differs from its backup. It does not wait for the GPU."""
        flag = differs(buffer, self._copies[place])
        self.have_differed[place] = flag | self.have_differed[place] if place in self.have_differed else flag

    def match_backup(self, buffers: list[torch.Tensor]) -> bool:
        """Whether these have the shapes and types that the buffers had at the last backup."""
        return len(buffers) == len(self._copies) and all(
            a.shape == b.shape and a.dtype is b.dtype for a, b in zip(buffers, self._copies, strict=True)
        )

    def forms(self) -> list[Form | None]:
        buffers = (compat.buffers_of(module)[name] for _, module, name in self._slots)
        return [None if b is None else (list(b.shape), dtype_name(b)) for b in buffers]

    def take_forms(self, forms: list[Form | None], device: torch.device) -> None:
        """Give the buffers another rank's shapes and types, so that they can receive its values."""
        for (_, module, name), own, form in zip(self._slots, self.forms(), forms, strict=True):
            if form is None:
                compat.buffers_of(module)[name] = None
            elif own != tuple(form):
                dtype = getattr(torch, form[1])
                compat.buffers_of(module)[name] = torch.empty(form[0], dtype=dtype, device=device)

    def clone_backup(self) -> list[torch.Tensor]:
        return [buffer.clone() for buffer in self._copies]
