"""Rows P1 to P4 and P7: ranks that die, hang or drift. No launcher helps here."""

import ctypes
import signal
import time

import pytest
import torch
import torch.distributed as dist
from harness import Fault, Toy, at, hang, kill, raises, send, sleep

RARE_SAVES = {"trainer.checkpoint.every_steps": 1000}
IMPATIENT = {"trainer.faults.step_timeout": 2, **RARE_SAVES}


def resumed_at(job):
    return [event["step"] for event in job.events("start")[1:]]


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_killing_any_rank_in_any_phase_redoes_at_most_the_step_in_flight(job, undisturbed, rank):
    places = [
        ("forward", 1),
        ("backward", 3),
        ("validation", 5),
        ("after update", 7),
        ("validation end", 10),
        ("epoch end", 15),
    ]
    outcome = job.run(
        3, [kill(rank, place, step=step) for place, step in places], num_workers=1, **RARE_SAVES
    )
    assert outcome.state == undisturbed(3)
    assert all(step - resumed <= 0 for (_, step), resumed in zip(places, resumed_at(job), strict=True))
    assert [event["culprit"] for event in job.events("end")[:-1]] == [rank] * len(places)
    assert sorted(job.metric("train/loss")) == list(range(1, 16))
    assert job.status["restarts"] == {f"Rank {rank} died.": len(places)}


def test_survivors_exit_75_and_leave_no_process_behind(job):
    attempt = job.start(3, [kill(0, step=3)], num_workers=2, **RARE_SAVES)
    assert attempt.wait().codes == [-signal.SIGKILL, 75, 75]
    job.wait_until(lambda: not attempt.survivors())
    assert (job.status["state"], job.status["reason"], job.status["step"]) == (
        "interrupted",
        "Rank 0 died.",
        3,
    )


def test_state_of_each_ranks_own_is_never_rescued_and_start_up_says_so(jobs):
    class Counting(Toy):
        def on_fit_start(self):
            self.rank_state.setdefault("samples", [])

        def training_step(self, batch):
            self.rank_state["samples"] += batch["index"].tolist()
            return super().training_step(batch)

    job = jobs(Counting)
    assert job.run(2, [kill(1, step=6)]).states == jobs(Counting).run(2).states
    assert resumed_at(job) == [4]
    assert "no rescue checkpoint" in job.log


class WithOptimizerPlace(Toy):
    def on_fit_start(self):
        self.optimizers[0].register_step_post_hook(lambda *_: at("optimizer", step=self.step))


def hold_the_gil(value):
    ctypes.PyDLL(None).sleep(3600)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (hang(1, step=7), "Rank 1 hung in phase 'forward'"),
        (hang(0, "backward", step=7), "Rank 0 hung in phase 'backward'"),
        (hang(2, "optimizer", step=6), "Rank 2 hung in phase 'update'"),
        (send(signal.SIGSTOP, 0, step=7), "Rank 0 has stopped responding"),
        (send(signal.SIGSTOP, 1, "after update", step=6), "Rank 1 has stopped responding"),
        (Fault("forward", hold_the_gil, 2, step=7), "Rank 2 has stopped responding"),
    ],
    ids=["forward", "backward", "update", "stopped", "stopped while dirty", "frozen"],
)
def test_a_rank_that_hangs_is_named_and_the_others_save(jobs, undisturbed, fault, words):
    job = jobs(WithOptimizerPlace)
    outcome = job.run(3, [fault], **IMPATIENT)
    assert (outcome.state, resumed_at(job)) == (undisturbed(3), [7])
    assert words in job.events("end")[0]["message"]
    assert all("training.py" in event["stacks"] for event in job.events("hang")) and job.events("hang")
    assert fault.action is not hold_the_gil or "hold_the_gil" in outcome.log


def test_a_rank_that_is_stopped_during_slow_work_is_noticed_as_soon(job, undisturbed):
    assert job.run(3, [send(signal.SIGSTOP, 2, "validation", step=5)], **IMPATIENT).state == undisturbed(3)


def test_a_lone_process_that_hangs_saves_itself(job, undisturbed):
    assert job.run(1, [hang(place="backward", step=7)], **IMPATIENT).state == undisturbed(1)
    assert resumed_at(job) == [7]


def test_a_collective_that_never_returns_is_rescued_by_the_watchdog(job, undisturbed):
    def never(value):
        dist.all_reduce(torch.zeros(1))  # No other rank calls it.

    assert job.run(3, [Fault("forward", never, 1, step=7)], **IMPATIENT).state == undisturbed(3)
    assert resumed_at(job) == [7]


def test_slow_work_raises_no_alarm(job, undisturbed):
    slow = [("configure", None), ("forward", 0), ("validation", 5), ("epoch end", 5), ("after update", 7)]
    faults = [sleep(2.5, 1, place, step=step) for place, step in slow] + [sleep(2.5, 2, "sample", skip=20)]
    faults.append(
        Fault("epoch start", lambda _: ctypes.PyDLL(None).sleep(3), 0, step=10)
    )  # It holds the GIL.
    outcome = job.run(3, faults, **IMPATIENT)
    assert (outcome.state, outcome.attempts) == (undisturbed(3), 1)


def test_compiling_in_the_middle_of_a_run_raises_no_alarm(job):
    def compile_slowly(loss):
        def backend(graph, _):
            time.sleep(3)
            return graph

        return torch.compile(lambda x: x * 1, backend=backend)(loss)

    assert job.run(2, [Fault("forward", compile_slowly, 1, step=4)], **IMPATIENT).attempts == 1


def test_a_suspended_job_raises_no_alarm(job, undisturbed):
    attempt = job.start(
        3, [sleep(0.5, step=4, times=3)], num_workers=1, trainer__faults__sample_timeout=2, **IMPATIENT
    )
    job.wait_until(lambda: not job.plan.unfired())
    attempt.signal(signal.SIGSTOP)
    time.sleep(5)
    attempt.signal(signal.SIGCONT)
    assert attempt.wait().state == undisturbed(3)
    assert not job.events("worker_replaced")


@pytest.mark.parametrize(
    ("ranks", "fault"),
    [
        (1, kill(step=6, times=None)),
        (3, kill(2, "backward", step=6, times=None)),
        (2, hang(1, step=6, times=None)),
        (2, raises(RuntimeError("CUDA error: device-side assert triggered"), 1, step=6, times=None)),
    ],
    ids=["alone", "among three", "by hanging", "by a CUDA assert"],
)
def test_a_batch_that_kills_every_time_is_skipped(jobs, ranks, fault):
    job = jobs(**IMPATIENT | {"trainer.faults.step_timeout": 1.5})
    outcome = job.run(ranks, [fault])
    assert outcome.attempts == 4
    [event] = job.events("step_skipped")
    assert (event["step"], len(event["indices"])) == (6, 2 if ranks == 2 else 4 * ranks)
    assert outcome.state == jobs().run(ranks, [raises(RuntimeError("skip"), 0, step=6, times=None)]).state


@pytest.mark.parametrize("place", ["configure", "forward"])
def test_restarts_without_progress_end_as_failed_with_the_first_cause(job, undisturbed, place):
    outcome = job.run(
        2,
        [
            raises(OSError("the first cause"), 0, "fit start"),
            kill(1, place, times=None, skip=place == "configure"),
        ],
    )
    assert (outcome.code, outcome.attempts) == (1, 8)
    assert "7 attempts in a row" in job.status["reason"] and "the first cause" in job.status["reason"]
    assert job.run(2).state == undisturbed(2)


def test_progress_renews_the_allowance(job, undisturbed):
    outcome = job.run(3, [kill(step % 3, step=step) for step in range(1, 14)], **RARE_SAVES)
    assert (outcome.state, outcome.attempts) == (undisturbed(3), 14)


def flip_a_bit(trainer):
    trainer.ema.last.weight.view(torch.int32)[0, 0] ^= 1 << 20


@pytest.mark.parametrize("rank", [0, 2])
def test_a_replica_that_differs_is_named_and_outvoted(job, undisturbed, rank):
    outcome = job.attempt(
        3, [Fault("epoch start", flip_a_bit, rank, step=10)], trainer__checkpoint__every_steps=1
    )
    [event] = job.events("replicas_differ")
    assert (event["ranks"], event["tensors"]) == ([rank], ["ema.last.weight"])
    assert outcome.state["ema"] == undisturbed(3)["ema"]
    assert outcome.result["inexact_from"] is not None


def test_state_that_is_not_synchronised_is_named(jobs):
    class Careless(Toy):
        def on_epoch_end(self):
            self.state["mine"] = at("mine", self.rank)

    job = jobs(Careless)
    assert job.run(2).state["state"]["mine"] == 0
    assert "self.state['mine']" in job.log and "self.rank_state" in job.log


def test_a_persistent_straggler_is_named_during_the_run(job):
    job.attempt(2, [sleep(0.02, 1, times=None)], size=8 * 160, trainer__max_epochs=1, **RARE_SAVES)
    assert [event["straggler"] for event in job.events("straggler")] == [1]


def test_a_validation_that_segfaults_every_time_loses_no_step_and_leaves_its_stack(job, undisturbed):
    fault = send(signal.SIGSEGV, place="validation", times=None)
    assert job.run(1, [fault], trainer__checkpoint__every_steps=100).code == 1
    assert "Segmentation fault" in job.status["reason"] and "in validation_step" in job.status["reason"]
    assert list(job.status["restarts"]) == ["Segmentation fault."]
    assert job.run(1).state == undisturbed(1)
    assert job.events("start")[-1]["step"] == 13
