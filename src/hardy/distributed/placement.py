"""Which rank this process is, and which device is its own, from what the launcher left in the environment."""

import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

import torch

from hardy.cluster import node_name
from hardy.errors import Interrupted, UsageError
from hardy.launch import protocol
from hardy.launch.schedulers.job_files import faulty_nodes, give_up_node

_INTERACTIVE_STEP = 0xFFFFFFF0  # SLURM numbers its batch, extern and interactive steps from here.
_LOST_GPU = "There were enough before the restart, so a GPU has failed."


@dataclass(frozen=True)
class RankInfo:
    launcher: str = "python"
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_size: int = 1
    master_host: str = "localhost"
    master_port: int = 0

    @property
    def on_one_node(self) -> bool:
        return self.local_size == self.world_size


@dataclass(frozen=True)
class DataRank:
    """Which part of each global batch this process takes. Under DDP it is the global rank."""

    rank: int = 0
    ranks: int = 1


def find_placement(env: Mapping[str, str] = os.environ) -> RankInfo:
    try:
        if "RANK" in env and "WORLD_SIZE" in env:
            found = _from_torchrun(env)
        elif "SLURM_STEP_NUM_TASKS" in env and 0 <= int(env["SLURM_STEP_ID"]) < _INTERACTIVE_STEP:
            found = _from_srun(env)
        else:
            return RankInfo()
    except KeyError as error:
        problem = f"{error.args[0]} is not set"
    except ValueError as error:
        problem = f"one is not a number ({error})"
    else:
        if 0 <= found.rank < found.world_size:
            return found
        problem = f"rank {found.rank} is not among {found.world_size} ranks"
    raise UsageError(
        f"The launcher's environment variables are inconsistent: {problem}. Start the script with "
        "'hardy run', torchrun or srun, or unset RANK and WORLD_SIZE to run one process."
    )


def _from_torchrun(env: Mapping[str, str]) -> RankInfo:
    rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
    host, port = (env["MASTER_ADDR"], int(env["MASTER_PORT"])) if size > 1 else ("localhost", 0)
    local_rank = int(env.get("LOCAL_RANK", 0))
    return RankInfo("torchrun", rank, size, local_rank, int(env.get("LOCAL_WORLD_SIZE", 1)), host, port)


def _from_srun(env: Mapping[str, str]) -> RankInfo:
    tasks_by_node = []
    for part in env["SLURM_STEP_TASKS_PER_NODE"].split(","):  # Such as "4(x2),3".
        count, _, repeats = part.rstrip(")").partition("(x")
        tasks_by_node += [int(count)] * int(repeats or 1)
    # Below the ports that the kernel hands out, and different for jobs and steps that share a node.
    port = 20000 + (int(env["SLURM_JOB_ID"]) * 37 + int(env["SLURM_STEP_ID"])) % 9000
    return RankInfo(
        launcher="srun",
        rank=int(env["SLURM_PROCID"]),
        world_size=int(env["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(env["SLURM_LOCALID"]),
        local_size=tasks_by_node[int(env["SLURM_NODEID"])],
        master_host=env.get("MASTER_ADDR") or first_host(env["SLURM_STEP_NODELIST"]),
        master_port=int(env.get("MASTER_PORT", port)),
    )


def first_host(node_list: str) -> str:
    """The first of SLURM's list of nodes: `gpu[07-09,12],cpu3` gives `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def choose_device(accelerator: str, place: RankInfo, gpus: int) -> torch.device:
    if accelerator == "cpu" or (accelerator == "auto" and gpus == 0 and node_name() not in faulty_nodes()):
        return torch.device("cpu")
    if gpus == 1:
        return torch.device("cuda", 0)  # Each rank may see only its own. If not, check_devices says so.
    needed = max(place.local_size, place.local_rank + 1)
    if gpus < needed:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        problem = f"{needed} process(es) on {socket.gethostname()} need a GPU each, but torch sees {gpus}"
        problem += f" (CUDA_VISIBLE_DEVICES={visible})" if visible is not None else ""
        if _has_started_before():
            raise give_up_node(f"{problem}. {_LOST_GPU}")
        raise UsageError(
            f"{problem}. Ask for more GPUs, lower --nproc-per-node, or set trainer.accelerator=cpu."
        )
    return torch.device("cuda", place.local_rank)


def _has_started_before() -> bool:
    """Whether the job's settings have worked before. Unlike torchrun, `hardy run` never restarts after bad ones."""
    return protocol.VARIABLE in os.environ and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"


def check_devices(devices: list[str], own_rank: int = 0) -> None:
    """Refuse ranks that share a GPU or lack one. `devices` holds each rank's GPU id, or `cpu`."""
    for rank, device in enumerate(devices):
        if (device == "cpu") != (devices[0] == "cpu"):
            with_gpu, without = (0, rank) if device == "cpu" else (rank, 0)
            problem = f"Rank {with_gpu} has a GPU and rank {without} sees none."
            advice = "Check that node's driver and CUDA_VISIBLE_DEVICES"
        elif device != "cpu" and (first := devices.index(device)) != rank:
            problem, without = f"Ranks {first} and {rank} share one GPU.", rank
            advice = "Ask for a GPU for each rank, lower --nproc-per-node"
        else:
            continue
        if not _has_started_before():
            raise UsageError(f"{problem} {advice}, or set trainer.accelerator=cpu.")
        reason = f"{problem} {_LOST_GPU}"
        raise give_up_node(reason) if own_rank == without else Interrupted(reason)
