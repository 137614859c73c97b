"""Ranks and devices, from what each launcher leaves in the environment."""

import os
import socket
from unittest.mock import patch

import pytest
import torch

from hardy.cluster import use_granted_gpus
from hardy.distributed import control
from hardy.distributed.placement import RankInfo, check_devices, choose_device, find_placement, first_host
from hardy.errors import UsageError

SRUN = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "11",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_STEP_NODELIST": "gpu[07-08],big1",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
}


def test_srun_gives_each_task_its_place():
    assert find_placement(SRUN) == RankInfo("srun", 9, 11, 1, 3, "gpu07", 22849)


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"},
        SRUN | {"SLURM_STEP_ID": "4294967290"},
    ],
)
def test_python_in_a_batch_script_or_an_interactive_shell_is_one_process(env):
    assert find_placement(env) == RankInfo()


OPEN_MPI = {f"OMPI_COMM_WORLD_{name}": value for name, value in (("RANK", "5"), ("SIZE", "8"))}
OPEN_MPI |= {"OMPI_COMM_WORLD_LOCAL_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "4"}
MPICH = {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "4"}


@pytest.mark.parametrize("mpi", [OPEN_MPI, MPICH])
def test_mpirun_inside_srun_decides_and_needs_the_first_host(mpi):
    assert find_placement(SRUN | mpi | {"MASTER_ADDR": "a", "MASTER_PORT": "1"}) == RankInfo(
        "mpirun", 5, 8, 1, 4, "a", 1
    )
    with pytest.raises(UsageError, match="-x MASTER_ADDR=HOST"):
        find_placement(mpi)


def test_srun_with_pmi_or_a_terminal_still_starts_every_rank():
    extra = {"PMI_RANK": "9", "PMI_SIZE": "11", "SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(os.getpid())}
    assert find_placement(SRUN | extra) == find_placement(SRUN)


@pytest.mark.parametrize(
    ("env", "seen", "visible"),
    [
        ({"SGE_HGR_gpu": "gpu2 gpu3"}, 4, "2,3"),
        ({"SGE_HGR_cuda": "GPU-0a1b2c3d-44", "HARDY_GPU_RESOURCE": "cuda"}, 4, "GPU-0a1b2c3d-44"),
        ({"SGE_HGR_gpu": "2 3"}, 2, None),  # A cgroup hides the others.
        ({"SGE_HGR_gpu": "2", "CUDA_VISIBLE_DEVICES": "1"}, 4, "1"),
    ],
)
def test_only_the_gpus_that_grid_engine_has_granted_are_used(env, seen, visible):
    with patch.dict(os.environ, env, clear=True):
        use_granted_gpus(lambda: seen)
        assert os.environ.get("CUDA_VISIBLE_DEVICES") == visible


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_says_whom_it_is_waiting_for(job, rank):
    def impatient():
        control._QUIET_SECONDS = 0.1

    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        env["MASTER_PORT"] = str(free.getsockname()[1])
    job.start(env=env | {"LOCAL_WORLD_SIZE": "2"}, before=impatient)
    job.wait_until(
        lambda: f"Rank {rank} of 2, started by torchrun, is waiting for rank {1 - rank}" in job.log
    )


def test_an_interface_that_does_not_exist_is_named(job):
    assert job.attempt(2, env={"GLOO_SOCKET_IFNAME": "eth99"}).code == 2
    assert "GLOO_SOCKET_IFNAME names 'eth99'" in job.log and "Traceback" not in job.log


def test_more_workers_than_granted_cores_are_warned_of(jobs):
    job = jobs(num_workers=1, trainer__max_steps=1)
    assert job.attempt(2, env={"SLURM_CPUS_ON_NODE": "1"}).code == 0
    assert job.log.count("2 loader workers share the 1 core(s)") == 1


def test_torchrun_inside_srun_decides():
    env = SRUN | {
        "RANK": "5",
        "WORLD_SIZE": "8",
        "LOCAL_RANK": "1",
        "LOCAL_WORLD_SIZE": "4",
        "MASTER_ADDR": "a",
        "MASTER_PORT": "1",
    }
    assert find_placement(env) == RankInfo("torchrun", 5, 8, 1, 4, "a", 1)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR is not set"),
        ({"RANK": "3", "WORLD_SIZE": "1"}, "rank 3 is not among 1"),
    ],
)
def test_half_an_environment_is_named(env, words):
    with pytest.raises(UsageError, match=words):
        find_placement(env)


@pytest.mark.parametrize(
    ("nodes", "first"), [("a,b", "a"), ("r[1-2]n[03,05],x", "r1n03"), ("127.0.0.[11-13]", "127.0.0.11")]
)
def test_the_first_host_of_a_node_list(nodes, first):
    assert first_host(nodes) == first


def test_each_rank_gets_its_own_gpu():
    assert choose_device("auto", RankInfo("torchrun", 5, 8, 1, 4), gpus=4) == torch.device("cuda", 1)
    assert choose_device("auto", RankInfo("srun", 5, 8, 1, 4), gpus=1) == torch.device("cuda", 0)
    assert choose_device("auto", RankInfo("torchrun", 5, 8, 1, 4), gpus=0) == torch.device("cpu")


def test_a_launch_that_does_not_fit_the_devices_is_refused():
    with pytest.raises(UsageError, match=r"4 process.* need a GPU each, but torch sees 2"):
        choose_device("auto", RankInfo("torchrun", 0, 4, 0, 4), gpus=2)
    with pytest.raises(UsageError, match="Ranks 0 and 2 share one GPU"):
        check_devices(["a", "b", "a"])
    with pytest.raises(UsageError, match="Rank 0 has a GPU and rank 1 sees none"):
        check_devices(["a", "cpu"])


def test_asking_for_cuda_without_a_gpu_exits_2_and_writes_nothing(job):
    outcome = job.attempt(2, trainer__accelerator="cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (outcome.code, "torch sees 0" in outcome.log, job.status) == (2, True, {})


def test_more_ranks_than_one_parent_takes_agree_through_the_tree(job, undisturbed):
    from harness import kill

    def narrow_tree():
        from hardy.distributed import links

        links._FAN_OUT = 2

    outcome = job.run(5, [kill(1, step=2), kill(4, step=5)], before=narrow_tree)
    assert outcome.tensors.keys() and outcome.state["model"] == undisturbed(5)["model"]
    assert [event["step"] for event in job.events("start")] == [0, 2, 5]
