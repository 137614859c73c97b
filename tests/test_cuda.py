"""The CUDA and NCCL path. Each test skips without the GPUs that it needs."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
from harness import Fault, Samples, Toy, kill, raises, send
from torch.utils.data import DataLoader


def needs(gpus):
    return pytest.param(
        gpus, marks=pytest.mark.skipif(torch.cuda.device_count() < gpus, reason=f"needs {gpus} GPU(s)")
    )


pytestmark = pytest.mark.cuda


class OnGpu(Toy):
    def configure_model(self):
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        return super().configure_model()

    def train_dataloader(self):
        return DataLoader(Samples(self.cfg.size), 4, shuffle=True, num_workers=1, pin_memory=True)


@pytest.fixture
def gpu_job(jobs):
    return lambda **changes: jobs(OnGpu, trainer__accelerator="cuda", **changes)


@pytest.mark.parametrize("ranks", [needs(1), needs(2)])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_kills_signals_and_errors_change_nothing(gpu_job, ranks, precision):
    faults = [
        kill(ranks - 1, step=5),
        raises(RuntimeError("once"), 0, "backward", step=9),
        send(signal.SIGTERM, 0, step=12),
    ]
    disturbed = gpu_job(trainer__precision=precision).run(ranks, faults)
    assert disturbed.state == gpu_job(trainer__precision=precision).run(ranks).state


@pytest.mark.parametrize("ranks", [needs(2)])
def test_the_watchdog_rescues_while_a_collective_blocks_the_stream(gpu_job, ranks):
    def never(loss):
        dist.all_reduce(torch.zeros(1, device=loss.device))
        return loss

    job = gpu_job(trainer__faults__step_timeout=5, trainer__checkpoint__every_steps=1000)
    assert job.run(ranks, [Fault("forward", never, 1, step=5)]).state == gpu_job().run(ranks).state
    assert job.events("start")[1]["step"] == 5


@pytest.mark.parametrize("ranks", [needs(1), needs(2)])
def test_a_device_side_assert_restarts(gpu_job, ranks):
    def trip(loss):
        return loss + torch.zeros(1, device=loss.device)[torch.tensor([5], device=loss.device)].sum()

    outcome = gpu_job().run(ranks, [Fault("forward", trip, 0, step=6)])
    assert (outcome.state, outcome.attempts) == (gpu_job().run(ranks).state, 2)


@pytest.mark.parametrize("ranks", [needs(1), needs(2)])
def test_running_out_of_gpu_memory_is_retried(gpu_job, ranks):
    outcome = gpu_job().run(
        ranks, [Fault("forward", lambda loss: torch.empty(1 << 42, device=loss.device), 0, step=3)]
    )
    assert (outcome.state, outcome.attempts) == (gpu_job().run(ranks).state, 1)
