"""Checking, before a save, that all ranks hold the same state."""

import json
from collections import Counter
from dataclasses import dataclass

import torch
from xxhash import xxh3_64_hexdigest

from hardy.checkpoint.tensor_files import raw_bytes
from hardy.distributed.peers import Peers
from hardy.rundir.events import Event, EventKind
from hardy.state.registry import Captured
from hardy.text import abbreviate
from hardy.transfers import Download

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ELEMENTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Divergence:
    ranks: list[int]
    names: list[str]
    trusted_rank: int
    """The first of the largest group that agrees."""

    def as_event(self, step: int) -> Event:
        message = (
            f"At step {step}, rank {abbreviate(self.ranks)} differs from rank {self.trusted_rank} in "
            f"{abbreviate(self.names, 4)}. All ranks continue from rank {self.trusted_rank}'s state. Suspect "
            "that rank's hardware, or state that changes per rank and belongs in self.rank_state."
        )
        cause = f"Replicas differ in {self.names[0]}"
        details = {"ranks": self.ranks, "tensors": self.names[:100]}
        return Event(EventKind.REPLICAS_DIFFER, message, rank=0, cause=cause, details=details)


def find_divergence(captured: Captured, peers: Peers) -> Divergence | None:
    if peers.size == 1:
        return None
    fingerprints = _fingerprints(captured)
    digests = peers.gather("replicas", xxh3_64_hexdigest(json.dumps(fingerprints, sort_keys=True).encode()))
    if len(set(digests)) == 1:
        return None
    trusted = digests.index(Counter(digests).most_common(1)[0][0])
    ranks = [rank for rank, digest in enumerate(digests) if digest != digests[trusted]]
    every = peers.gather("fingerprints", fingerprints if peers.rank in (trusted, ranks[0]) else {})
    good, bad = every[trusted], every[ranks[0]]
    return Divergence(ranks, [name for name in good | bad if good.get(name) != bad.get(name)], trusted)


def _fingerprints(captured: Captured) -> dict[str, object]:
    # A difference in an optimizer's tensors shows in the weights one update later.
    tensors = {
        key: tensor for key, tensor in captured.replicated_tensors.items() if key not in captured.stable
    }
    fingerprints: dict[str, object] = {
        key: xxh3_64_hexdigest(raw_bytes(tensor.resolve_neg().contiguous())) if tensor.is_cpu else None
        for key, tensor in tensors.items()
    }
    if on_device := [key for key, tensor in tensors.items() if not tensor.is_cpu]:
        [sums] = Download([torch.stack([_sum_of_bits(tensors[key]) for key in on_device])]).wait()
        fingerprints |= dict(zip(on_device, sums.tolist(), strict=True))
    apart = ("attributes", "state", "second_names")  # One rank alone may have an alias of a value.
    plain = {key: value for key, value in captured.replicated.items() if key not in apart}
    plain |= {f"self.{name}": value for name, value in captured.replicated["attributes"].items()}
    plain |= {f"self.state[{name!r}]": value for name, value in captured.replicated["state"].items()}
    return fingerprints | {
        name: xxh3_64_hexdigest(json.dumps(v, sort_keys=True).encode()) for name, v in plain.items()
    }


def _sum_of_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A checksum that any one flipped bit changes, and that takes no copy to the host."""
    words = tensor.reshape(-1).contiguous().view(_WORDS[tensor.element_size()])
    return torch.stack([part.sum(dtype=torch.int64) for part in words.split(_ELEMENTS_AT_ONCE)]).sum()
