"""A GPU that fails is named, never counts against the batch, and gets its node excluded."""

import os
import socket
import subprocess
import sys
from importlib import import_module

import pytest
from gpu.tools import (
    ASSERT,
    ECC,
    EMULATE,
    RARE_SAVES,
    OnGpu,
    crashes,
    emulator,
    hung_kernel,
    resumed_at,
    sticky,
)
from harness import Fault, Samples, raises
from torch.utils.data import DataLoader

pytestmark = pytest.mark.cuda

HOST = socket.gethostname()


@pytest.fixture
def in_job(tmp_path):
    """The variables of a batch job."""
    return {"HARDY_RUN_DIR_FILE": str(tmp_path / "job.run"), "SLURM_JOB_ID": "7", "SLURMD_NODENAME": HOST}


def nodes_to_avoid(env):
    """As a job script asks."""
    command = [sys.executable, "-m", "hardy.launch.requeue", "75"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 75, done.stderr
    return done.stdout.split()


@pytest.mark.emulated
@pytest.mark.parametrize(("ranks", "rank"), [(1, 0), (2, 0), (2, 1), (3, 2)])
def test_an_ecc_error_at_one_step_again_and_again_skips_nothing(gpu_job, calm, in_job, ranks, rank):
    job = gpu_job(**RARE_SAVES)
    outcome = job.run(ranks, [sticky(ECC, rank, step=3, times=4)], env=in_job)
    assert (outcome.state, outcome.attempts, job.events("step_skipped")) == (calm(ranks), 5, [])
    assert crashes(job, "culprit", "blameless") == [(rank, True)] * 4
    assert all(
        f"Rank {rank} on {HOST}" in cause and "ECC error" in cause for (cause,) in crashes(job, "cause")
    )
    assert ranks == 1 or resumed_at(job) == [3] * 4
    assert "Exception in thread" not in outcome.log


@pytest.mark.emulated
@pytest.mark.parametrize(
    "place",
    ["configure", "fit start", "backward", "before update", "after update", "validation", "epoch end"],
)
def test_one_ecc_error_anywhere_gets_the_node_avoided(gpu_job, calm, in_job, place):
    job = gpu_job()
    assert job.attempt(2, [sticky(ECC, 1, place)], env=in_job).codes == [75, 75]
    assert (crashes(job, "culprit", "blameless"), job.status["state"]) == ([(1, True)], "interrupted")
    assert (nodes_to_avoid(in_job), nodes_to_avoid(in_job)) == ([HOST], [])
    assert job.run(2).state == calm(2)


@pytest.mark.emulated
@pytest.mark.parametrize("place", ["forward", "validation"])
@pytest.mark.parametrize(
    "error", [RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"), ValueError("a library's own words")]
)
def test_the_gpu_is_asked_whatever_the_error_says(gpu_job, calm, place, error):
    class Skipping(OnGpu):
        def classify_error(self, error):
            return "skip"

    job = gpu_job(Skipping)
    assert job.run(2, [sticky(ECC, 1, place, step=7), raises(error, 1, place, step=7)]).state == calm(2)
    assert crashes(job, "culprit", "blameless") == [(1, True)]
    assert "ECC error" in (told := job.events("end")[0]["message"]) and str(error) in told


@pytest.mark.parametrize(
    ("text", "culprit", "blameless"),
    [
        ("CUDA error: unspecified launch failure", 1, True),
        ("CUDA error: uncorrectable NVLink error detected during the execution", 1, True),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", 1, True),
        ("Triton Error [CUDA]: unknown error", 1, True),
        ("CUDA error: an illegal memory access was encountered", 1, False),
        ("CUDA error: invalid configuration argument", None, False),
        ("NCCL error in: ProcessGroupNCCL.cpp, unhandled system error", None, True),
    ],
)
@pytest.mark.emulated
def test_other_errors_are_classed_by_their_text(gpu_job, in_job, text, culprit, blameless):
    job = gpu_job()
    job.attempt(2, [raises(RuntimeError(text), 1, step=1)], env=in_job)
    assert crashes(job, "culprit", "blameless") == [(culprit, blameless)]
    assert nodes_to_avoid(in_job) == [HOST] * (culprit == 1 and blameless)


@pytest.mark.emulated
def test_a_dataset_on_a_broken_gpu_loses_no_sample(gpu_job):
    class Resident(OnGpu):
        def train_dataloader(self):
            return DataLoader(Samples(self.cfg.size), 4)

        def classify_error(self, error):
            return "skip"

    def read_from_broken_gpu(sample):
        emulator().sticky = ECC
        return sample["x"].cuda()

    job = gpu_job(Resident)
    assert (
        job.run(1, [Fault("sample", read_from_broken_gpu, index=21)]).state == gpu_job(Resident).run(1).state
    )
    assert (crashes(job, "culprit"), job.events("sample_dropped")) == ([(0,)], [])


@pytest.mark.emulated
def test_a_batch_that_trips_an_assert_every_time_is_skipped_and_no_node_is_blamed(gpu_job, in_job):
    job = gpu_job()
    outcome = job.run(2, [sticky(ASSERT, 1, step=5, times=None)], env=in_job)
    assert outcome.state == gpu_job().run(2, [raises(RuntimeError("skip"), 0, step=5, times=None)]).state
    assert not os.path.exists(f"{in_job['HARDY_RUN_DIR_FILE']}.faulty")


@pytest.mark.parametrize(
    ("ranks", "rank", "place", "step", "patience"),
    [
        (1, 0, "forward", 5, ""),
        (2, 1, "forward", 5, "2"),
        pytest.param(2, 1, "forward", 5, "", marks=pytest.mark.emulated),
        pytest.param(3, 0, "backward", 5, "2", marks=pytest.mark.emulated),
        pytest.param(2, 0, "after update", 4, "2", marks=pytest.mark.emulated),
    ],
)
def test_a_hung_kernel_names_its_rank_and_host(gpu_job, calm, in_job, ranks, rank, place, step, patience):
    """With a patience, the sound ranks' hosts run ahead as under NCCL. Without, they wait in the collective."""
    job = gpu_job(trainer__faults__step_timeout=4, **RARE_SAVES)
    env = in_job | ({"FAKE_NCCL_PATIENCE": patience} if patience else {})
    job.attempt(ranks, [hung_kernel(rank, place, step=step)], env=env)
    cause = f"The GPU of rank {rank} on {HOST} hung for 4s: a kernel never ended."
    assert crashes(job, "cause", "culprit", "blameless") == [(cause, rank, True)]
    assert (job.status["reason"], job.status["checkpoint_step"], nodes_to_avoid(in_job)) == (cause, 5, [HOST])
    assert job.run(ranks).state == calm(ranks)


@pytest.mark.emulated
def test_a_kernel_that_hangs_at_one_step_again_and_again_skips_nothing(gpu_job, calm):
    job = gpu_job(trainer__faults__step_timeout=2)
    outcome = job.run(2, [hung_kernel(1, step=5, times=3)])
    assert (outcome.state, crashes(job, "culprit"), job.events("step_skipped")) == (calm(2), [(1,)] * 3, [])


@pytest.mark.emulated
def test_a_kernel_that_hangs_in_validation_is_named_too(gpu_job, calm):
    job = gpu_job(trainer__faults__step_timeout=2, trainer__faults__stall_timeout=6)
    assert job.run(2, [hung_kernel(1, "validation", step=7)]).state == calm(2)
    assert crashes(job, "cause") == [(f"The GPU of rank 1 on {HOST} hung for 6s: a kernel never ended.",)]


def build_module(cfg):
    lightning = import_module("hardy.integrations.lightning")
    modules = import_module("integrations.modules")
    return lightning.LightningTrainer(cfg, modules.Rich, modules.Points())


@pytest.mark.emulated
@pytest.mark.parametrize("trainer", [OnGpu, build_module])
def test_a_gpu_that_is_broken_from_the_start_gets_its_node_avoided(gpu_job, in_job, trainer):
    outcome = gpu_job(trainer).attempt(before=lambda: setattr(emulator(), "sticky", ECC), env=in_job)
    assert (outcome.code, nodes_to_avoid(in_job)) == (75, [HOST])
    assert f"ank 0 on {HOST}" in outcome.log and "ECC error" in outcome.log


@pytest.mark.emulated
def test_a_driver_that_fails_is_a_fault_but_using_a_gpu_that_the_job_lacks_is_a_bug(gpu_job, jobs, in_job):
    def count_one_anyway():  # The count comes from NVML, which still answers.
        import_module("torch").cuda.device_count = lambda: 1

    none = in_job | {"CUDA_VISIBLE_DEVICES": ""}
    assert (gpu_job().attempt(before=count_one_anyway, env=none).code, nodes_to_avoid(in_job)) == (75, [HOST])
    outcome = jobs().attempt(faults=[Fault("configure", lambda model: model.cuda())], env=none)
    assert (outcome.code, "No CUDA GPUs" in outcome.log) == (1, True)
    assert not os.path.exists(f"{in_job['HARDY_RUN_DIR_FILE']}.faulty")


@pytest.mark.emulated
@pytest.mark.parametrize("visible", ["0,1", "0"])
def test_a_gpu_that_is_gone_after_a_restart_is_no_mistake_of_the_users(gpu_job, in_job, tmp_path, visible):
    too_few = in_job | {"CUDA_VISIBLE_DEVICES": visible}
    assert (gpu_job().attempt(3, env=too_few).code, nodes_to_avoid(in_job)) == (2, [])
    restarted = too_few | {"HARDY_REPORT_DIR": str(tmp_path), "TORCHELASTIC_RESTART_COUNT": "1"}
    assert (gpu_job().attempt(3, env=restarted).code, nodes_to_avoid(in_job)) == (75, [HOST])


@pytest.mark.emulated
def test_a_run_does_not_crawl_on_with_the_cpu_when_its_gpus_have_vanished(jobs, in_job, tmp_path):
    job, launched = jobs(OnGpu, trainer__accelerator="auto"), in_job | {"HARDY_REPORT_DIR": str(tmp_path)}
    job.attempt(faults=[sticky(ECC, step=2)], env=launched)
    outcome = job.attempt(env=launched | {"CUDA_VISIBLE_DEVICES": "", "TORCHELASTIC_RESTART_COUNT": "1"})
    assert (outcome.code, len(job.events("start")), nodes_to_avoid(in_job)) == (75, 1, [HOST])


FAILING = """
import fakecuda, hardy
from gpu.tools import OnGpu
from harness.toy import DEFAULTS

class Failing(OnGpu):
    def training_step(self, batch):
        if self.rank == 1 and self.step >= 3:
            %s
        return super().training_step(batch)

Failing(DEFAULTS | {"trainer": {"max_epochs": 1, "run_dir": "run", "faults": {"step_timeout": 3}}}).fit()
"""


@pytest.mark.emulated
@pytest.mark.parametrize("fault", ["fakecuda.state.sticky = 2", "fakecuda.state.stuck[0] = 1"])
def test_the_launcher_gives_up_the_node_as_a_job_script_has_it(tmp_path, in_job, fault):
    """Each rank sees only its own GPU here, as under --gpus-per-task=1."""
    (tmp_path / "train.py").write_text(FAILING % fault)
    flags = ["--nproc-per-node=2", "--virtual-local-rank", "--max-crashes-per-host=2"]
    command = [EMULATE, sys.executable, "-m", "hardy", "run", *flags, "train.py"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | in_job, capture_output=True, text=True)
    assert done.returncode == 75 and f"ranks on {HOST} have caused 2 crashes" in done.stderr, done.stderr
    assert "at step 3, on 2 cuda rank(s)" in done.stderr and "not safe" not in done.stderr
    assert nodes_to_avoid(in_job) == [HOST]


def test_ranks_that_would_share_a_gpu_are_refused(gpu_job):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    job = gpu_job()
    outcome = job.attempt(2, env={"CUDA_VISIBLE_DEVICES": first, "NCCL_HOSTID": "one"})
    assert (outcome.code, "Ranks 0 and 1 share one GPU" in outcome.log, job.status) == (2, True, {})
