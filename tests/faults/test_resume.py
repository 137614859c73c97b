"""Rows R1 and R5 to R7: a run that is killed, stopped or resized goes on as if it had not been."""

import signal
import subprocess
import sys
import time
from collections import Counter

import pytest
import torch
from harness import Fault, Toy, kill, send, sleep


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_job_killed_whole_in_every_phase_ends_in_the_same_bits(job, undisturbed, ranks):
    epoch = {1: 13, 3: 5}[ranks]
    places = [
        ("forward", 2), ("backward", epoch - 1), ("validation", epoch), ("validation end", epoch),
        ("after update", epoch + 1), ("epoch end", 2 * epoch), ("epoch start", 2 * epoch), ("fit end", 3 * epoch),
    ]  # fmt: skip
    for place, step in places:
        attempt = job.start(ranks, [send(signal.SIGSTOP, place=place, step=step, times=None)])
        job.wait_until(lambda: not job.plan.unfired())
        attempt.signal(signal.SIGSTOP)
        attempt.signal(signal.SIGKILL)
        assert attempt.wait().code == -signal.SIGKILL
    state = job.run(ranks).state
    assert state == undisturbed(ranks)
    assert max(Counter(state["state"]["calls"]).values()) == 1


def test_a_finished_run_restores_its_state_and_trains_no_more(job):
    first = job.run(2)
    steps = len(job.trace)
    again = job.run(2)
    assert again.state == first.state
    assert len(job.trace) == steps
    assert "had already finished" in again.log


@pytest.mark.parametrize("workers", [1, 3])
def test_the_number_of_workers_changes_nothing(job, undisturbed, workers):
    job.attempt(1, [kill(step=6)], num_workers=workers)
    assert job.run(1, num_workers=3 - workers).state == undisturbed(1)


@pytest.mark.parametrize(
    ("number", "rank", "place", "step"),
    [
        (signal.SIGTERM, 0, "forward", 7),
        (signal.SIGUSR1, 2, "backward", 3),
        (signal.SIGUSR2, 1, "validation", 5),
        (signal.SIGHUP, 1, "epoch end", 5),
        (signal.SIGUSR1, 1, "configure", None),
    ],
)
def test_a_signal_to_one_rank_stops_all_at_one_step_and_none_is_redone(
    job, undisturbed, number, rank, place, step
):
    stopped = job.attempt(3, [send(number, rank, place, step=step)])
    assert stopped.code == 75
    assert (job.status["state"], job.status["reason"]) == ("interrupted", f"Received {number.name}.")
    assert job.status["step"] == {"forward": 8, "backward": 4, "configure": 0}.get(place, 5)
    assert job.run(3).state == undisturbed(3)
    assert sum(len(row["indices"]) for row in job.trace) == 150


def test_a_signal_to_every_process_spares_the_loader_workers(job, undisturbed):
    stopped = job.attempt(2, [send(signal.SIGTERM, step=3, times=2, to_group=True)], num_workers=2)
    assert stopped.code == 75
    assert not job.events("worker_replaced")
    assert job.run(2).state == undisturbed(2)


def test_ctrl_c_saves_and_exits_130(job, undisturbed):
    assert job.attempt(2, [send(signal.SIGINT, 1, step=2)]).code == 130
    assert (job.status["state"], job.status["checkpoint_step"]) == ("stopped", 3)
    assert job.run(2).state == undisturbed(2)


def test_a_second_ctrl_c_exits_at_once(job):
    faults = [
        send(signal.SIGINT, step=2),
        sleep(0.5, step=2),
        send(signal.SIGINT, step=2),
        sleep(3600, step=2),
    ]
    assert job.start(1, faults).wait().code == 130
    assert job.plan.unfired() == faults[-1:]


def test_the_time_limit_saves_and_exits_75(job, undisturbed):
    outcome = job.attempt(2, [sleep(0.4, times=None)], trainer__time_limit="3s")
    assert outcome.code == 75
    assert "time limit" in job.status["reason"]
    assert job.run(2).state == undisturbed(2)
    assert sum(len(row["indices"]) for row in job.trace) == 150


def test_hardy_stop_saves_and_the_same_command_resumes(job, undisturbed):
    attempt = job.start(2, [sleep(1, times=None)])
    job.wait_until(lambda: job.trace)
    subprocess.run([sys.executable, "-m", "hardy", "stop", job.run_dir], check=True)
    assert attempt.wait().code == 130
    assert job.status["state"] == "stopped"
    assert job.run(2).state == undisturbed(2)


def test_another_world_size_keeps_the_global_batches_and_their_augmentation(jobs):
    steady, resized = jobs(), jobs()
    steady.run(3)
    for ranks, step in ((3, 2), (1, 6), (4, 8), (2, 11)):
        assert resized.attempt(ranks, [send(signal.SIGTERM, 0, step=step)]).code == 75
    assert resized.run(5).result["step"] == 15

    def seen(job):
        return sorted(
            (row["step"], *pair) for row in job.trace for pair in zip(row["indices"], row["x"], strict=True)
        )

    assert seen(resized) == seen(steady)


def test_a_run_killed_before_its_first_step_keeps_its_global_batch(job):
    job.attempt(
        3, [kill(0, "backward", step=1), sleep(0.5, 0, step=0), Fault("forward", lambda loss: loss, 1)]
    )
    job.run(2)
    assert len(job.batches[2]) == 12


class Independent(Toy):
    """With no batch statistics or dropout, a gradient does not depend on how the batch is divided."""

    def configure_model(self):
        model = super().configure_model()
        model.first[1] = model.first[3] = torch.nn.Identity()
        self.ema.first[1] = torch.nn.Identity()
        return model.double()

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), self.cfg.lr)


@pytest.mark.parametrize(("size", "batch_size", "worlds"), [(9375, 512, (3, 8)), (2, 4, (3,))])
def test_sizes_that_do_not_divide_use_every_sample_once(jobs, size, batch_size, worlds):
    changes = {"size": size, "batch_size": batch_size, "val_size": 7, "trainer.global_batch_size": 1000}
    changes |= {"trainer.max_epochs": 1, "trainer.precision": "32-true"}

    class Doubles(Independent):
        def training_step(self, batch):
            return super().training_step(batch | {"x": batch["x"].double()})

        def validation_step(self, batch):
            return super().validation_step(batch | {"x": batch["x"].double()})

        def on_after_update(self):
            pass

    alone = jobs(Doubles, **changes).run(1)
    for ranks in worlds:
        job = jobs(Doubles, **changes)
        outcome = job.run(ranks)
        assert sorted(index for row in job.trace for index in row["indices"]) == list(range(size))
        torch.testing.assert_close(outcome.tensors, alone.tensors, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(("val_size", "ranks"), [(11, 3), (2, 4)])
def test_validation_means_equal_those_of_one_process(jobs, val_size, ranks):
    job = jobs(val_size=val_size)
    trained = job.run(1).result["metrics"]["val/loss"]
    evaluated = job.attempt(ranks, action=lambda trainer: trainer.validate()).returned
    assert evaluated == [{"val/loss": trained}] * ranks


def test_resuming_loads_no_consumed_sample(job):
    job.attempt(1, [send(signal.SIGTERM, step=5)], trainer__max_epochs=1)
    consumed = set().union(*job.batches.values())
    job.arm([Fault("sample", lambda _: time.sleep(3600), index=index) for index in consumed])
    assert job.attempt(1, trainer__max_epochs=1).code == 0
    assert len(job.plan.unfired()) == len(consumed) == 24
