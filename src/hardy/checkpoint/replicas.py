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
    compared_with: int
    """The rank from which the first of them differs in those names."""
    trusted_rank: int
    """The first of the largest group that agrees."""
    trusted_for_shards: list[int]
    """The same among each shard's replicas."""

    def as_event(self, step: int) -> Event:
        message = (
            f"At step {step}, rank {abbreviate(self.ranks)} differs from rank {self.compared_with} in "
            f"{abbreviate(self.names, 4)}. All ranks continue from rank {self.compared_with}'s state. Suspect "
            "that rank's hardware, or state that changes per rank and belongs in self.rank_state."
        )
        cause = f"Replicas differ in {self.names[0]}"
        details = {"ranks": self.ranks, "tensors": self.names[:100]}
        return Event(EventKind.REPLICAS_DIFFER, message, rank=0, cause=cause, details=details)


def find_divergence(captured: Captured, peers: Peers, shards: int) -> Divergence | None:
    """Compare what all ranks share, and each shard with its replicas."""
    if peers.size == 1:
        return None
    own = [
        _fingerprints(captured),
        _of_tensors(captured.shard_tensors, captured.stable) if peers.size > shards else {},
    ]
    digests = peers.gather(
        "replicas", [xxh3_64_hexdigest(json.dumps(part, sort_keys=True).encode()) for part in own]
    )

    def most_common(part: int, ranks: range) -> int:
        digest = Counter(digests[rank][part] for rank in ranks).most_common(1)[0][0]
        return next(rank for rank in ranks if digests[rank][part] == digest)

    trusted = most_common(0, range(peers.size))
    for_shards = [most_common(1, range(shard, peers.size, shards)) for shard in range(shards)]
    odd = [
        (rank, part, reference)
        for rank in range(peers.size)
        for part, reference in enumerate((trusted, for_shards[rank % shards]))
        if digests[rank][part] != digests[reference][part]
    ]
    if not odd:
        return None
    first, part, reference = odd[0]
    every = peers.gather("fingerprints", own[part] if peers.rank in (reference, first) else {})
    good, bad = every[reference], every[first]
    names = [name for name in good | bad if good.get(name) != bad.get(name)]
    return Divergence(sorted({rank for rank, *_ in odd}), names, reference, trusted, for_shards)


def _of_tensors(every: dict[str, torch.Tensor], stable: set[str]) -> dict[str, object]:
    # A difference in an optimizer's tensors shows in the weights one update later.
    tensors = {key: tensor for key, tensor in every.items() if key not in stable}
    fingerprints: dict[str, object] = {
        key: xxh3_64_hexdigest(raw_bytes(tensor.resolve_neg().contiguous())) if tensor.is_cpu else None
        for key, tensor in tensors.items()
    }
    if on_device := [key for key, tensor in tensors.items() if not tensor.is_cpu]:
        [sums] = Download([torch.stack([_sum_of_bits(tensors[key]) for key in on_device])]).wait()
        fingerprints |= dict(zip(on_device, sums.tolist(), strict=True))
    return fingerprints


def _fingerprints(captured: Captured) -> dict[str, object]:
    fingerprints = _of_tensors(captured.replicated_tensors, captured.stable)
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
