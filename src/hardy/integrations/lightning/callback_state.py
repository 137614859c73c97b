"""Lightning's callbacks as state. Their authors may let it differ by rank, since Lightning saves rank 0's alone."""

import json
from typing import Any

import torch
from xxhash import xxh3_64_hexdigest

from hardy.batches import map_batch
from hardy.callbacks import Callback
from hardy.integrations.lightning.inspection import implements
from hardy.parallel.strategy import Strategy
from hardy.state.attribute_entries import is_small
from hardy.state.codec import Encoder
from hardy.tensors import deep_copy

_BY_RANK = "hardy.by_rank"


class Registered(Callback):
    """Lists a callback among the trainer's, for the checks of what no checkpoint holds. It calls no hook."""

    def __init__(self, callback: Any) -> None:
        self._hardy_wrapped, self.name = callback, callback.state_key


class Saved(Registered):
    """Where a small state differs between the ranks, each holds that of all. So any one of them can save the run."""

    def __init__(self, callback: Any, rank: int, device: torch.device) -> None:
        super().__init__(callback)
        self._rank, self._device = rank, device
        self._by_rank: list[Any] = []

    def state_dict(self) -> dict[str, Any]:
        return {_BY_RANK: self._by_rank} if self._by_rank else dict(self._hardy_wrapped.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._by_rank = state.get(_BY_RANK, [])
        if self._by_rank:
            own, was_on_gpu = self._by_rank[self._rank if self._rank < len(self._by_rank) else 0]
            places = iter(was_on_gpu)
            state = map_batch(
                deep_copy(own), torch.is_tensor, lambda t: t.to(self._device) if next(places) else t
            )
        self._hardy_wrapped.load_state_dict(state)

    def digest(self) -> str | None:
        """None for a large state, which must be the same on all ranks."""
        if not is_small(state := self._hardy_wrapped.state_dict()):
            return None
        encoder = Encoder()
        tree = encoder.encode(state, f"callbacks.{self.name}")
        return xxh3_64_hexdigest(json.dumps([tree, [t.tolist() for t in encoder.tensors.values()]]).encode())

    def share(self, digests: list[str | None], strategy: Strategy) -> None:
        """All ranks call this together, with all their digests, whenever hooks have run."""
        self._by_rank = []
        if len(set(digests)) > 1:
            was_on_gpu: list[bool] = []

            def to_host(tensor: torch.Tensor) -> torch.Tensor:
                was_on_gpu.append(tensor.is_cuda)
                return tensor.detach().cpu()

            own = map_batch(self._hardy_wrapped.state_dict(), torch.is_tensor, to_host)
            self._by_rank = strategy.gather_objects([own, was_on_gpu])


def register(callback: Any, rank: int, device: torch.device) -> Registered:
    return Saved(callback, rank, device) if implements(callback, "state_dict") else Registered(callback)
