"""The device mesh: runs of neighbouring ranks that share one copy of the model."""

from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from hardy.distributed.control import NO_TIMEOUT


def get_mesh(device: torch.device, backend: str, shards: int) -> DeviceMesh:
    """The mesh, on groups of its own. They stay open after `fit`, since the model is of no use without them."""
    return _make_mesh(dist.group.WORLD, device.type, backend, shards)


@cache
def _make_mesh(world: dist.ProcessGroup, device_type: str, backend: str, shards: int) -> DeviceMesh:
    def own_group(rows: torch.Tensor) -> dist.ProcessGroup:
        groups = [(row, dist.new_group(row, backend=backend, timeout=NO_TIMEOUT)) for row in rows.tolist()]
        own: dist.ProcessGroup = next(group for row, group in groups if world.rank() in row)
        return own

    ranks = torch.arange(world.size(), device="cpu").view(-1, shards)
    if len(ranks) == 1:
        return DeviceMesh.from_group(own_group(ranks), device_type, mesh_dim_names=("shard",))
    groups = [own_group(ranks.T), own_group(ranks)]
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=("replicate", "shard"))
