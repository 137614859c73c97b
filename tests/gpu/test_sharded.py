"""FSDP and HSDP on GPUs."""

import socket

import pytest
from gpu.test_steps import ONE_EPOCH, Fused, counted
from gpu.tools import ECC, RARE_SAVES, OnGpu, be_deterministic, crashes, hung_kernel, sticky
from harness import Toy, kill, raises
from sharded.tools import FSDP, HSDP, Sharded, assert_close, starts

pytestmark = pytest.mark.cuda


class ShardedOnGpu(Sharded):
    trace = OnGpu.trace

    def configure_model(self):
        be_deterministic()
        return super().configure_model()

    def training_step(self, batch):
        return Toy.training_step(self, batch)  # Without the wait for the samples' indices.


@pytest.fixture
def sharded(gpu_job):
    return lambda **changes: gpu_job(ShardedOnGpu, **(FSDP | changes))


@pytest.mark.parametrize("changes", [{"meta": True}, {"trainer.precision": "bf16-mixed"}], ids=str)
def test_it_trains_as_ddp_does_and_errors_and_kills_change_nothing(sharded, changes):
    calm = sharded(**changes).run(3)
    if "meta" in changes:
        assert_close(calm, sharded(trainer__strategy="ddp", **changes).run(3))
    faults = [
        raises(RuntimeError("forward"), 0, "between blocks", step=1),
        raises(RuntimeError("backward"), 2, "backward", step=2),
        kill(1, step=6),
    ]
    outcome = sharded(**changes).run(3, faults)
    assert (outcome.state, outcome.attempts) == (calm.state, 2)


@pytest.mark.emulated
def test_the_host_waits_once_a_step_except_when_the_root_is_checked(gpu_job):
    outcome = gpu_job(Fused, **(FSDP | ONE_EPOCH)).run(2, action=counted("syncs pageable_syncs"))
    # The fourth step compares the root's six parameters. Two have one row, so rank 1 has no part of them.
    assert outcome.returned == [{(1, 0), (1 + 6, 0)}, {(1, 0), (1 + 4, 0)}], outcome.log


def test_under_hsdp_the_replicas_save_for_a_dead_rank(sharded):
    job = sharded(**HSDP, **RARE_SAVES)
    assert job.run(4, [kill(1, "backward", step=2)]).state == sharded(**HSDP).run(4).state
    assert starts(job) == [0, 2]


@pytest.mark.emulated
def test_a_failing_gpu_is_named_and_its_replica_saves_for_it(sharded):
    job = sharded(trainer__faults__step_timeout=4, **HSDP, **RARE_SAVES)
    faults = [sticky(ECC, 2, "between blocks", step=2), hung_kernel(1, "between blocks", step=5)]
    assert job.run(4, faults).state == sharded(**HSDP).run(4).state
    assert (starts(job), crashes(job, "culprit", "blameless")) == ([0, 2, 5], [(2, True), (1, True)])
    assert f"The GPU of rank 1 on {socket.gethostname()} hung" in crashes(job, "cause")[1][0]
