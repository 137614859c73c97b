"""What tells a rank where it is: torchrun's variables and hardy's, its GPU and its cores."""

import os
from pathlib import Path

from torch.distributed.elastic.agent.server.api import WorkerGroup

from hardy import compat
from hardy.errors import UsageError
from hardy.launch import protocol
from hardy.launch.exchange import StoreAddress
from hardy.launch.flags import Flags, split_list

_NO_LIMIT = 2**31 - 1


def rank_environments(
    group: WorkerGroup, flags: Flags, store_address: StoreAddress, reports: Path, restarts: int
) -> dict[int, dict[str, str]]:
    """Each rank's variables, by local rank."""
    environments = {}
    for worker in group.workers:
        variables = {
            "RANK": worker.global_rank,
            "LOCAL_RANK": worker.local_rank,
            "GROUP_RANK": group.group_rank,
            "ROLE_RANK": worker.role_rank,
            "ROLE_NAME": flags.role,
            "WORLD_SIZE": worker.world_size,
            "LOCAL_WORLD_SIZE": flags.ranks,
            "GROUP_WORLD_SIZE": group.group_world_size,
            "ROLE_WORLD_SIZE": worker.role_world_size,
            "MASTER_ADDR": store_address.address,
            "MASTER_PORT": store_address.port,
            "TORCHELASTIC_RESTART_COUNT": restarts,
            "TORCHELASTIC_MAX_RESTARTS": _NO_LIMIT
            if flags.limits.restarts is None
            else flags.limits.restarts,
            "TORCHELASTIC_RUN_ID": flags.run_id,
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "HARDY_LAUNCH_ID": store_address.launch_id,
            protocol.VARIABLE: reports,
        }
        if flags.virtual_local_rank:
            variables |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": _own_gpu(worker.local_rank)}
        environments[worker.local_rank] = {name: str(value) for name, value in variables.items()}
    return environments


def cores_for(local_rank: int, flags: Flags) -> tuple[int, ...] | None:
    if flags.numa_binding is None:
        return None
    try:
        return tuple(sorted(compat.cores_near_gpu(local_rank, flags.numa_binding)))
    except (AssertionError, OSError, RuntimeError) as error:
        raise UsageError(
            f"--numa-binding cannot find the cores next to GPU {local_rank} ({error}). Leave it out."
        ) from None


def _own_gpu(local_rank: int) -> str:
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return str(local_rank)
    visible = split_list(os.environ["CUDA_VISIBLE_DEVICES"])
    if local_rank >= len(visible):
        raise UsageError(
            f"--virtual-local-rank needs a GPU for each rank, but CUDA_VISIBLE_DEVICES names {len(visible)}."
        )
    return visible[local_rank]
