"""The fault rows that touch the device. Each run ends in the bits of an undisturbed one."""

import math
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from gpu.tools import ASSERT, RARE_SAVES, OnGpu, crashes, emulator, occupy_gpu, on_gpu, resumed_at
from harness import Fault, hang, kill, raises, send

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_kills_signals_and_errors_change_nothing(gpu_job, calm, ranks, precision):
    faults = [
        kill(ranks - 1, step=5),
        raises(RuntimeError("once"), 0, "backward", step=9),
        send(signal.SIGTERM, 0, step=12),
    ]
    outcome = gpu_job(trainer__precision=precision).run(ranks, faults)
    assert outcome.state == calm(ranks, trainer__precision=precision)
    assert outcome.state["updates"] > 10  # fp16 passes over the first few, while it finds its scale.


@pytest.mark.emulated
@pytest.mark.parametrize(("ranks", "rank"), [(1, 0), (2, 1), (3, 0)])
def test_a_kill_in_any_phase_changes_nothing(gpu_job, calm, ranks, rank):
    epoch = math.ceil(50 / 4 / ranks)
    places = [("forward", 1), ("backward", 2), ("before update", 3), ("validation", epoch)]
    places += [("after update", epoch + 1), ("validation end", 2 * epoch), ("epoch start", 2 * epoch)]
    places += [("epoch end", 3 * epoch)]
    job = gpu_job(**RARE_SAVES)
    assert job.run(ranks, [kill(rank, place, step=step) for place, step in places]).state == calm(ranks)
    assert ranks == 1 or all(at >= step for (_, step), at in zip(places, resumed_at(job), strict=True))
    assert sorted(job.metric("train/loss")) == list(range(1, 3 * epoch + 1))


@pytest.mark.parametrize("ranks", [1, 2])
def test_running_out_of_gpu_memory_or_a_nan_is_retried(gpu_job, calm, ranks):
    faults = [
        Fault("forward", lambda loss: torch.empty(1 << 42, device=loss.device), 0, step=3),
        Fault("backward", lambda gradient: torch.empty(1 << 42, device=gradient.device), ranks - 1, step=4),
        Fault("forward", lambda loss: loss * math.nan, 0, step=6),
    ]
    job = gpu_job()
    outcome = job.run(ranks, faults)
    assert (outcome.state, outcome.attempts) == (calm(ranks), 1)
    assert ["out of memory" in event["message"] for event in job.events("step_retried")] == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_sample_that_holds_a_nan_is_dropped_alone(gpu_job, precision):
    def run(change):
        job = gpu_job(trainer__precision=precision, trainer__max_epochs=2)
        state = job.run(2, [Fault("sample", change, index=17, times=None)]).state
        assert job.status["skipped_samples"] == 2  # Once in each epoch, also from a batch that is pinned.
        return state

    assert run(lambda sample: sample | {"x": sample["x"] * math.nan}) == run(lambda _: None)


def test_a_batch_that_never_fits_is_split(gpu_job):
    class Greedy(OnGpu):
        def training_step(self, batch):
            if (self.step, self.rank) == (3, 1) and len(batch["x"]) > 2:
                torch.empty(1 << 42, device=self.device)
            return super().training_step(batch)

    job = gpu_job(Greedy, trainer__faults__split_on_oom=True)
    outcome = job.run(2)
    assert (outcome.state["updates"], outcome.result["inexact_from"], len(job.events("step_split"))) == (
        21,
        3,
        1,
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_device_side_assert_restarts_and_blames_no_gpu(gpu_job, calm, ranks):
    def trip(loss):
        if "fakecuda" in sys.modules:  # Its CPU kernel would raise an ordinary IndexError.
            emulator().sticky = ASSERT
        return loss + torch.zeros(1, device=loss.device)[torch.tensor([5], device=loss.device)].sum()

    job = gpu_job(**RARE_SAVES)
    outcome = job.run(ranks, [Fault("forward", trip, 0, step=6)])
    assert (outcome.state, resumed_at(job)) == (calm(ranks), [6 if ranks > 1 else 0])
    assert crashes(job, "culprit", "blameless") == [(None, False)]


def test_a_rank_whose_python_hangs_is_named_and_no_gpu_is(gpu_job, calm, tmp_path):
    job, note = gpu_job(trainer__faults__step_timeout=3, **RARE_SAVES), tmp_path / "job.run"
    outcome = job.run(2, [hang(1, step=5)], env={"HARDY_RUN_DIR_FILE": str(note), "FAKE_NCCL_PATIENCE": "2"})
    assert (outcome.state, resumed_at(job)) == (calm(2), [5])
    assert crashes(job, "cause", "culprit") == [("Rank 1 hung in phase 'forward' for 3s.", 1)]
    assert not note.with_suffix(".run.faulty").exists()


@pytest.mark.parametrize("env", [{}, pytest.param({"FAKE_NCCL_PATIENCE": "2"}, marks=pytest.mark.emulated)])
def test_a_collective_that_one_rank_alone_calls_is_told_from_a_hung_gpu(gpu_job, calm, env):
    def call():
        dist.all_reduce(torch.zeros(1, device="cuda"))

    # All ranks call it once, because NCCL connects at a group's first collective, and waits on the host for that.
    faults = [on_gpu(call, step=1, times=2), on_gpu(call, 1, step=5)]
    job = gpu_job(trainer__faults__step_timeout=4, **RARE_SAVES)
    outcome = job.run(2, faults, env=env)
    assert (outcome.state, resumed_at(job)) == (calm(2), [5])
    cause = "Rank 1 has waited for 4s in a collective that rank 0 never called."
    assert crashes(job, "cause", "culprit") == [(cause, None)]


def test_an_error_in_a_step_that_keeps_the_gpu_busy_for_long_is_retried_in_place(gpu_job, calm):
    """The rank that raised waits for the others for 5 s and five usual steps. Launching takes no time at all."""
    faults = [on_gpu(lambda: occupy_gpu(1.5), step=1, times=2), on_gpu(lambda: occupy_gpu(7), 0, step=2)]
    outcome = gpu_job().run(2, [*faults, raises(RuntimeError("once"), 1, step=2)])
    assert (outcome.state, outcome.attempts) == (calm(2), 1)


@pytest.mark.emulated
def test_a_network_error_is_reported_without_waiting_for_the_deadline(gpu_job, calm):
    job = gpu_job(**RARE_SAVES)  # The default step_timeout is longer than the test waits.
    outcome = job.run(2, [on_gpu(lambda: setattr(emulator(), "network_down", 1), 1, step=5)])
    assert (outcome.state, resumed_at(job)) == (calm(2), [5])
    [(cause, culprit, blameless)] = crashes(job, "cause", "culprit", "blameless")
    assert "NCCL has reported COMM_ERROR on rank 1" in cause and (culprit, blameless) == (None, True)


def test_a_rollback_reads_the_optimizers_state_into_the_memory_that_it_has(gpu_job):
    class Watched(OnGpu):
        def training_step(self, batch):
            held = [value for state in self.optimizers[0].state.values() for value in state.values()]
            self._first = getattr(self, "_first", None) or held
            assert {t.data_ptr() for t in held} == {t.data_ptr() for t in self._first}
            return super().training_step(batch)

    def spoil(trainer):
        trainer.model.last.weight.data[0, 0] = math.inf

    job = gpu_job(Watched)
    outcome = job.run(1, [Fault("after update", spoil, step=6, times=None)])
    assert [(event["step"], event["to_step"]) for event in job.events("rollback")] == [(7, 4)]
    assert outcome.state == gpu_job().run(1, [raises(RuntimeError("skip"), step=6, times=None)]).state
