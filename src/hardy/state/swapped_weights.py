"""Evaluating with other weights, such as a moving average, while a rescue can still save the trained ones."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from hardy.errors import UsageError
from hardy.fsdp_compat import local_of
from hardy.state.attributes import Attributes, plain_name, state_of
from hardy.state.codec import Substitutes, identity_of, substitutes_for
from hardy.state.lock import StateLock


class SwappedWeights:
    def __init__(self, attributes: Attributes, lock: StateLock) -> None:
        self._attributes, self._lock = attributes, lock
        self._originals: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}
        """Each live tensor and a copy of its trained values, by its identity."""

    def substitutes(self) -> Substitutes:
        return substitutes_for(self._originals.values())

    def original_of(self, live: torch.Tensor) -> torch.Tensor:
        is_swapped = self._originals and live.layout is torch.strided and identity_of(live) in self._originals
        return self._originals[identity_of(live)][1] if is_swapped else live

    @contextmanager
    def use(self, weights: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """The copy of the trained weights takes the memory that the gradients have left free."""
        with self._lock:
            self._swap_in(weights)
        try:
            yield
        finally:
            with self._lock:
                for live, original in self._originals.values():
                    live.copy_(original)
                self._originals = {}

    @torch.no_grad()
    def _swap_in(self, weights: Mapping[str, torch.Tensor]) -> None:
        live = {
            plain_name(key): value for key, value in state_of(self._attributes.namespace["model"]).items()
        }
        for name, weight in weights.items():
            if name not in live or local_of(live[name]).shape != local_of(weight).shape:
                raise UsageError(
                    f"evaluation_weights() gave '{name}', but the model has no such tensor of its shape."
                )
        pairs = [(local_of(live[name]).detach(), local_of(weight)) for name, weight in weights.items()]
        unique = {identity_of(target): target for target, _ in pairs}
        self._originals = {key: (target, target.clone()) for key, target in unique.items()}
        for target, weight in pairs:
            target.copy_(weight)
