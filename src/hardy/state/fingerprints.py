"""A fingerprint of a tensor's bits that does not depend on its device, its layout or how it is sharded."""

from collections.abc import Mapping

import torch

from hardy.distributed.peers import Peers
from hardy.fsdp_compat import is_dtensor, local_of, own_block
from hardy.state.shards import block_of
from hardy.tensors import dtype_name

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ELEMENTS_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 22}


def fingerprints_of(tensors: Mapping[str, torch.Tensor], peers: Peers) -> dict[str, str]:
    """All ranks call this together, and get the same. Checkpoints hold the result, so it must never change."""
    own = [
        1,
        *map(weighted_sum, tensors.values()),
    ]  # The ranks are counted, since a replay has only one of them.
    ranks, *totals = peers.reduce(
        "fingerprints", own, lambda a, b: [x + y for x, y in zip(a, b, strict=True)]
    )
    found = {}
    for (name, tensor), total in zip(tensors.items(), totals, strict=True):
        block = block_of(tensor) if is_dtensor(tensor) else None
        copies = ranks // (block.count if block else 1)
        found[name] = f"{dtype_name(tensor)}{list(tensor.shape)} {total // copies % 2**64:016x}"
    return found


def weighted_sum(tensor: torch.Tensor) -> int:
    """This rank's elements as integers, each times an odd number that depends on its place, modulo 2 ** 64."""
    local = torch.atleast_1d(local_of(tensor).detach())
    if not local.numel():
        return 0
    offset = own_block(tensor)[0] or [0]
    first, *others = (_factors(dim, offset[dim], size, local.device) for dim, size in enumerate(local.shape))
    rows = max(1, _ELEMENTS_AT_ONCE[local.device.type] // local[0].numel())
    total = first.new_zeros(())
    for part, of_rows in zip(local.split(rows), first.split(rows), strict=True):
        words = part.view(_WORDS[part.element_size()]).long()
        if part.element_size() == 8:  # Or two flipped signs would cancel.
            words = words ^ (words >> 32)
        for factors in (*reversed(others), of_rows):
            words = (words * factors).sum(-1)
        total += words
    return int(total) % 2**64


def _factors(dim: int, start: int, count: int, device: torch.device) -> torch.Tensor:
    mixed = torch.arange(start + 1, start + count + 1, device=device) + (dim << 48)
    for multiplier in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        mixed = mixed * multiplier
        mixed = mixed ^ (mixed >> 31)
    return mixed | 1
