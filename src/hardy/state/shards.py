"""Tensors of which each rank holds one block: the DTensors of a sharded model."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch

from hardy.state.source import StateSource, tensor_keys, tensor_nodes


@dataclass(frozen=True)
class Block:
    """Which part of a tensor a rank holds. The parts are those of `torch.chunk`."""

    whole: list[int]
    dim: int
    index: int
    count: int


def block_of(tensor: Any) -> Block | None:
    """None for a DTensor that every rank holds whole. Raises ValueError for one that is neither."""
    split = [
        (axis, placement) for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()
    ]
    if not split:
        return None
    (axis, placement), mesh = split[0], tensor.device_mesh
    if len(split) > 1 or type(placement).__name__ != "Shard":
        raise ValueError(f"it is a DTensor with the placements {tensor.placements}")
    return Block(list(tensor.shape), placement.dim, mesh.get_local_rank(axis), mesh.size(axis))


def empty_for(source: StateSource, key: str, mesh: Any, dim: int | None) -> torch.Tensor:
    """A DTensor to read a stored tensor into, split over the mesh's last axis. Without `dim` it is whole."""
    from torch.distributed import tensor

    placements = [tensor.Replicate()] * (mesh.ndim - 1) + [
        tensor.Replicate() if dim is None else tensor.Shard(dim)
    ]
    return tensor.empty(
        source.shape_of(key), dtype=source.dtype_of(key), device_mesh=mesh, placements=placements
    )


def saved_dims(tree: Any) -> dict[str, int | None]:
    """For each tensor in the tree that was a DTensor, the dimension on which it was split."""
    return {node["is"]: node["dim"] for node in tensor_nodes(tree) if "dim" in node}


def optimizer_targets(
    tree: Any, parameter: Any, source: StateSource, apart_from: Container[str]
) -> dict[str, torch.Tensor]:
    """New DTensors for a sharded parameter's optimizer state, which may have been saved under DDP."""
    block, was_sharded, targets = block_of(parameter), bool(saved_dims(tree)), {}
    for key in tensor_keys(tree):
        is_like_parameter = (shape := source.shape_of(key)) == list(parameter.shape)
        if key not in apart_from and shape and (is_like_parameter or not was_sharded):
            dim = block.dim if block and is_like_parameter else None
            targets[key] = empty_for(source, key, parameter.device_mesh, dim)
    return targets
