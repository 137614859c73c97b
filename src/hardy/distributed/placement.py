"""Which rank this process is, and which device is its own, from what the launcher left in the environment."""

import os
import re
import socket
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil
import torch

from hardy.cluster import node_name
from hardy.errors import Interrupted, UsageError
from hardy.launch import protocol
from hardy.launch.schedulers.job_files import faulty_nodes, give_up_node
from hardy.system import is_interactive

_INTERACTIVE_STEP = 0xFFFFFFF0  # SLURM numbers its batch, extern and interactive steps from here.
_MPI_VARIABLES = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
_OPEN_MPI, _MVAPICH = ([f"{own}_COMM_WORLD_{name}" for name in _MPI_VARIABLES] for own in ("OMPI", "MV2"))
_PMI = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]
"""The last two are MPICH's and Intel MPI's. srun may set the first two as well."""
_SHELL = re.compile(r"(.*/|-)?(ba|da|z|k|t?c|fi)?sh( (-[il]+|--\w+))*")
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
        elif names := next((names for names in (_OPEN_MPI, _MVAPICH, _PMI) if names[2] in env), None):
            found = _from_mpirun(env, *names)  # Before srun, which starts mpirun's daemons.
        elif "SLURM_STEP_NUM_TASKS" in env:
            found = RankInfo() if _is_typed_in_allocation(env) else _from_srun(env)
        elif int(env.get("PMI_SIZE", 1)) > 1:
            found = _from_mpirun(env, *_PMI)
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
        "'hardy run', torchrun, srun or mpirun, or unset RANK and WORLD_SIZE to run one process."
    )


def _from_torchrun(env: Mapping[str, str]) -> RankInfo:
    rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
    host, port = (env["MASTER_ADDR"], int(env["MASTER_PORT"])) if size > 1 else ("localhost", 0)
    local_rank = int(env.get("LOCAL_RANK", 0))
    return RankInfo("torchrun", rank, size, local_rank, int(env.get("LOCAL_WORLD_SIZE", 1)), host, port)


def _from_mpirun(env: Mapping[str, str], rank: str, size: str, local_rank: str, local_size: str) -> RankInfo:
    """The arguments name the variables."""
    local = int(env.get(local_rank, 0)), int(env.get(local_size, 1))
    place = RankInfo("mpirun", int(env[rank]), int(env[size]), *local)
    if not place.on_one_node and "MASTER_ADDR" not in env:
        raise UsageError(
            "mpirun does not tell the ranks where rank 0 is. Name its host, the first in the list: "
            "add '-x MASTER_ADDR=HOST' for Open MPI, or '-genv MASTER_ADDR HOST' for MPICH or Intel MPI."
        )
    port = _port_for(zlib.crc32(env.get("PMIX_NAMESPACE", "").encode()))
    return replace(
        place, master_host=env.get("MASTER_ADDR", "localhost"), master_port=int(env.get("MASTER_PORT", port))
    )


def _port_for(job: int) -> int:
    """Below the ports that the kernel hands out, and different for jobs that share a node."""
    return 20000 + job % 9000


def _is_typed_in_allocation(env: Mapping[str, str]) -> bool:
    """Whether SLURM's variables are those of a batch script or a terminal, so that no other task runs this."""
    if not 0 <= int(env["SLURM_STEP_ID"]) < _INTERACTIVE_STEP:
        return True
    if "SLURM_PTY_PORT" not in env:
        return False
    with suppress(psutil.Error):  # `srun --pty python train.py` does start every rank.
        task = " ".join(psutil.Process(int(env["SLURM_TASK_PID"])).cmdline())
        return is_interactive() or bool(_SHELL.fullmatch(task))
    return False


def _from_srun(env: Mapping[str, str]) -> RankInfo:
    tasks_by_node = []
    for part in env["SLURM_STEP_TASKS_PER_NODE"].split(","):  # Such as "4(x2),3".
        count, _, repeats = part.rstrip(")").partition("(x")
        tasks_by_node += [int(count)] * int(repeats or 1)
    port = _port_for(int(env["SLURM_JOB_ID"]) * 37 + int(env["SLURM_STEP_ID"]))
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
