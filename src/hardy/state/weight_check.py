"""Noticing that a validation has changed the weights, as one does that swaps in a moving average.

They are too large to back up, so no checkpoint may be taken until they are back.
"""

import threading
from collections.abc import Callable

import torch
from torch import nn

from hardy.fsdp_compat import is_dtensor, local_of
from hardy.state.attributes import Attributes
from hardy.state.swapped_weights import SwappedWeights
from hardy.tensors import is_equal
from hardy.transfers import Download

_ELEMENTS = 64
_WAIT_SECONDS = 2.0


class WeightCheck:
    def __init__(self, attributes: Attributes, swapped: SwappedWeights) -> None:
        self._attributes, self._swapped = attributes, swapped
        self._before: list[torch.Tensor] = []
        self._is_validating = False
        self.in_step = threading.Lock()
        """Held during a validation step, which may swap weights in and out again."""

    def note_weights(self) -> None:
        self._before = [sample.clone() for sample in Download(self._samples()).wait()]

    def begin(self) -> None:
        self.note_weights()
        self._is_validating = True

    def end(self) -> None:
        self._is_validating = False

    def have_changed(self) -> bool:
        return not is_equal(self._before, Download(self._samples()).wait())

    def allow_rescue(self, fetch: Callable[[torch.Tensor], torch.Tensor]) -> bool:
        """Whether the weights are those from before any validation that is running. No further step of it starts."""
        if not self._is_validating:
            return True
        self.in_step.acquire(timeout=_WAIT_SECONDS)  # One that takes longer may hang.
        return is_equal(self._before, [fetch(sample) for sample in self._samples()])

    def _samples(self) -> list[torch.Tensor]:
        """A few elements from the middle of each parameter, as a checkpoint would hold it."""
        own = (
            (name, p, self._swapped.original_of(local_of(p)))
            for name, p in self._attributes.parameters().items()
        )
        return [
            p.detach().as_strided(
                [min(_ELEMENTS, (p.numel() + 1) // 2)], [1], p.storage_offset() + p.numel() // 2
            )
            for name, parameter, p in own
            if type(parameter) is nn.Parameter or is_dtensor(parameter)
            if p.layout is torch.strided and 0 not in p.stride() and not p.is_meta
            if not self._attributes.is_excluded(name)
        ]
