"""What an output was begun with, so that no other weights or data continue it."""

from dataclasses import dataclass, field

import torch
from torch import nn
from xxhash import xxh3_128

from hardy.errors import UsageError
from hardy.parallel.strategy import Strategy
from hardy.state.attributes import plain_name, state_of
from hardy.tensors import dtype_name, tensors_in


@dataclass(frozen=True)
class Origin:
    """A field's name is its stored key."""

    weights: dict[str, str] = field(default_factory=dict)
    """A fingerprint of each of the trainer's modules."""
    source: str = ""
    """Where they came from, in words."""
    dataset_size: int = 0
    split: str | None = None
    """A checksum of the indices, where the dataset is a `Subset`."""


def fingerprint_weights(module: nn.Module, strategy: Strategy) -> str:
    """A hash of the whole tensors, however they are sharded. It gathers one at a time, on all ranks together."""
    gather, digest = strategy.whole_tensors(), xxh3_128()
    state = {plain_name(name): value for name, value in state_of(module).items()}
    for name in sorted(state):
        for tensor in tensors_in(state[name]):
            whole = gather.get(id(tensor), tensor.detach)()
            whole = (whole.dequantize() if whole.is_quantized else whole.to_dense()).cpu().contiguous()
            digest.update(f"{name} {dtype_name(whole)} {list(whole.shape)}".encode())
            digest.update(whole.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def require_same(first: Origin, now: Origin, output: str) -> None:
    # A module that only training creates is there after fit(), and not in a job that only predicts.
    if changed := [name for name, own in now.weights.items() if first.weights.get(name, own) != own]:
        raise UsageError(
            f"{output} was begun with other weights in self.{changed[0]}.\n"
            f"  Then: {first.source}\n  Now:  {now.source}\n"
            "  If training has moved on, go on with predict(output, checkpoint) and a checkpoint of that step; "
            "'hardy verify' lists them. To predict with the new weights, use another output folder."
        )
    if first.dataset_size != now.dataset_size:
        problem = f"has {now.dataset_size} samples, and had {first.dataset_size}"
    elif first.split != now.split:
        problem = "is a Subset of other samples than"
    else:
        return
    raise UsageError(
        f"The dataset {problem} when {output} was begun. Use the same data again, or another output folder."
    )
