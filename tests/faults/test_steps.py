"""Rows S1 to S8: steps that raise, run out of memory, or stop being finite."""

import math
import signal

import pytest
import torch
import torch.distributed as dist
from harness import Fault, Toy, at, kill, raises

ACCUMULATE = {"trainer.accumulate_grad_batches": 2, "batch_size": 2}


def nan_loss(rank=None, **when):
    return Fault("forward", lambda loss: loss * math.nan, rank, **when)


class Hooked(Toy):
    def on_before_update(self):
        self.state["noise"] += torch.rand(())
        at("before update", self, step=self.step)


@pytest.mark.parametrize("changes", [{}, ACCUMULATE, {"trainer.find_unused_parameters": True}], ids=str)
def test_an_error_on_one_rank_in_any_phase_is_undone_and_retried(jobs, changes):
    faults = [
        raises(RuntimeError("first step"), 0, step=0),
        raises(RuntimeError("forward"), 1, step=2),
        raises(RuntimeError("backward"), 2, "backward", step=3),
        raises(ValueError("all ranks"), place="backward", step=6, times=3),
        raises(RuntimeError("hook"), 1, "before update", step=8),
        raises(RuntimeError("validation"), 2, "validation", step=5),
    ]
    if changes == ACCUMULATE:
        faults += [
            raises(OSError("midway"), 1, step=10, skip=1),
            raises(OSError("last"), 0, "backward", step=11, skip=1),
        ]
    job = jobs(Hooked, **changes)
    outcome = job.run(3, faults)
    assert outcome.state == jobs(Hooked, **changes).run(3).state
    assert outcome.attempts == 1
    assert {event["step"] for event in job.events("step_retried")} >= {0, 2, 3, 5, 6, 8}


class Messy(Toy):
    """Changes its batch, a rebound buffer, a generator and a small stateful object before it fails."""

    def configure_model(self):
        model = super().configure_model()
        model.register_buffer("seen", torch.zeros(1))
        self.generator, self.counter = torch.Generator().manual_seed(1), Counter()
        return model

    def training_step(self, batch):
        batch["x"] += torch.rand((), generator=self.generator)
        self.model.seen = self.model.seen + 1
        self.counter.count += 1
        self.state["calls"].append("step")
        self.rank_state["own"] = self.rank_state.get("own", 0) + 1
        return super().training_step(batch)


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_undo_puts_back_everything_that_a_step_changes(jobs):
    faults = [
        raises(RuntimeError("once"), step=2),
        raises(RuntimeError("once"), place="backward", step=5),
        kill(step=9),
    ]
    assert jobs(Messy).run(1, faults).state == jobs(Messy).run(1).state


def test_a_batch_that_always_raises_is_skipped_by_all_ranks(job):
    outcome = job.attempt(3, [raises(RuntimeError("bad label"), 1, step=6, times=None)])
    assert (outcome.state["updates"], outcome.result["step"], outcome.result["inexact_from"]) == (14, 15, 6)
    [event] = job.events("step_skipped")
    own = next(row for row in job.trace if row["step"] == 6 and row["indices"] == event["indices"])
    assert (event["step"], event["rank"], len(own["indices"])) == (6, 1, 4)
    assert "bad label" in event["traceback"]
    assert job.metric("lr")[8] == pytest.approx(0.005 * (1 + math.cos(math.pi * 7 / 15)))


def test_too_many_skipped_steps_stop_the_run_though_none_are_in_a_row(job):
    faults = [raises(RuntimeError("bad label"), step=step, times=None) for step in range(1, 23, 2)]
    assert job.attempt(1, faults).code == 1
    assert "Stopped at step 21: too many train steps were skipped" in job.status["reason"]
    assert len(job.events("step_skipped")) == 10


def test_a_skip_is_replayed_after_a_crash(jobs):
    job, failing = (
        jobs(trainer__checkpoint__every_steps=100),
        raises(RuntimeError("always"), step=5, times=None),
    )
    assert job.attempt(1, [failing, kill(step=7)]).code == -signal.SIGKILL
    assert job.run(1).state == jobs().run(1, [failing]).state  # Step 5 would work now.
    assert job.events("start")[1]["step"] == 0


def out_of_memory(_):
    torch.empty(1 << 50)


class Greedy(Toy):
    """Out of memory with more than two samples, at step 3. Its samples are independent."""

    def configure_model(self):
        model = super().configure_model()
        model.first[1] = model.first[3] = self.ema.first[1] = torch.nn.Identity()
        return model

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), self.cfg.lr)

    def training_step(self, batch):
        at("allocate", step=self.step, index=int(len(batch["x"]) > 2))
        return super().training_step(batch)


def test_out_of_memory_frees_the_failed_step_and_retries(jobs, undisturbed):
    class Watched(Toy):
        def training_step(self, batch):
            import weakref

            assert getattr(self, "last", lambda: None)() is None, "The failed step's tensors are still alive."
            activation = torch.zeros(8)
            self.last = weakref.ref(activation)
            return super().training_step(batch)

    job = jobs(Watched)
    assert job.attempt(3, [Fault("forward", out_of_memory, 1, step=3)]).state == undisturbed(3)
    [retry] = job.events("step_retried")  # The assert in the step would cause another.
    assert "allocate memory" in retry["message"]


def test_a_batch_is_split_again_until_it_fits(jobs):
    job = jobs(Greedy, batch_size=16, trainer__faults__split_on_oom=True)
    split = job.attempt(1, [Fault("allocate", out_of_memory, step=1, index=1, times=None)])
    assert len(job.events("step_split")) == 3
    assert [len(row["indices"]) for row in job.trace if row["step"] == 1] == [2] * 8
    torch.testing.assert_close(split.tensors, jobs(Greedy, batch_size=16).run(1).tensors)


@pytest.mark.parametrize("splits", [False, True])
def test_running_out_of_memory_in_every_step_suggests_splitting_only_if_it_is_off(job, splits):
    outcome = job.attempt(
        1, [Fault("forward", out_of_memory, times=None)], trainer__faults__split_on_oom=splits
    )
    assert outcome.code == 1 and "Lower the batch size" in job.status["reason"]
    assert ("split_on_oom" in job.status["reason"]) is not splits


def test_a_batch_that_never_fits_is_skipped_or_split(jobs):
    too_big = [Fault("allocate", out_of_memory, 1, step=3, index=1, times=None)]
    skipping, splitting = jobs(Greedy), jobs(Greedy, trainer__faults__split_on_oom=True)
    assert skipping.attempt(2, too_big).state["updates"] == 20
    split = splitting.attempt(2, too_big)
    assert (split.state["updates"], split.result["inexact_from"]) == (21, 3)
    torch.testing.assert_close(split.tensors, jobs(Greedy).run(2).tensors)


def test_a_loss_or_gradient_that_is_not_finite_once_changes_nothing(job, undisturbed):
    faults = [nan_loss(1, step=2), Fault("backward", lambda gradient: gradient * math.inf, 2, step=7)]
    assert job.attempt(3, faults).state == undisturbed(3)


def test_a_batch_that_is_not_finite_is_skipped_and_leaves_the_buffers_as_before(jobs):
    poisoned = Fault("sample", lambda sample: sample | {"x": sample["x"] * math.nan}, index=17, times=None)
    whole = {"trainer.max_epochs": 1, "trainer.faults.replace_dropped": True}  # No sample can be left out.
    job = jobs(**whole)
    outcome = job.attempt(3, [poisoned])
    [event] = job.events("step_skipped")
    assert (event["indices"], len(job.events("step_retried"))) == ([17], 1)
    failing = raises(RuntimeError("the same step"), 0, step=event["step"], times=None)
    assert outcome.state == jobs(**whole).attempt(3, [failing]).state


def test_a_negative_weight_is_named(job):
    job.attempt(1, [Fault("forward", lambda loss: {"loss": loss, "weight": -1}, step=2, times=None)])
    assert ["'weight' is negative" in event["message"] for event in job.events("step_skipped")] == [True]


def spoil_weights(trainer):
    with torch.no_grad():
        trainer.model.last.weight[0, 0] = math.inf


def scale_weights(trainer):
    with torch.no_grad():
        trainer.model.last.bias += 100


@pytest.mark.parametrize(
    "step", [5, 7, 14], ids=["seen in the loss", "just before a save", "in the last step"]
)
def test_weights_that_stop_being_finite_are_rolled_back_and_never_saved(jobs, step):
    job = jobs(trainer__checkpoint__keep=1)
    outcome = job.run(3, [Fault("after update", spoil_weights, step=step, times=None)])
    assert outcome.attempts == 1
    assert [event["step"] for event in job.events("step_skipped")] == [step]
    skipped = jobs().run(3, [raises(RuntimeError("skip"), 0, step=step, times=None)])
    assert outcome.state == skipped.state


def test_weights_that_go_bad_on_one_rank_alone_cost_no_batch(job, undisturbed):
    assert job.attempt(3, [Fault("after update", spoil_weights, 1, step=5)]).state == undisturbed(3)
    assert job.events("rollback")


def test_rollbacks_are_bounded(job):
    outcome = job.run(1, [Fault("after update", spoil_weights, times=None, skip=5), kill(step=8)])
    assert outcome.code == 1 and "after 5 rollbacks" in job.status["reason"]
    attempts = [event["attempt"] for event in job.events("rollback")]
    assert len(attempts) == 5 and set(attempts) == {1, 2}
    restored = job.attempt(action=lambda trainer: trainer.validate()).returned[0]
    assert math.isfinite(restored["val/loss"])


def test_a_lasting_spike_is_rolled_back_only_when_asked(jobs):
    spike = [Fault("after update", scale_weights, step=30, times=None)]
    changes = {"trainer.max_epochs": 4, "trainer.checkpoint.keep": 1}
    assert jobs(**changes).run(1, spike).result["metrics"]["val/loss"] > 1000
    job = jobs(trainer__faults__spike_factor=20, **changes)
    assert job.run(1, spike).result["metrics"]["val/loss"] < 10
    assert [(event["step"], event["to_step"]) for event in job.events("rollback")] == [(41, 28)]
    assert [event["step"] for event in job.events("step_skipped")] == list(range(30, 41))


def test_one_high_loss_is_no_spike(job):
    high = Fault("forward", lambda loss: loss + 1e4, step=30)
    outcome = job.attempt(1, [high], trainer__faults__spike_factor=20, trainer__max_epochs=4)
    assert outcome.result["step"] > 40, "a spike from step 30 would be rolled back at step 40"
    assert not job.events("rollback", "step_skipped")
    assert job.metric("train/loss")[31] > 1e4


@pytest.mark.parametrize(
    "error", [NameError("name 'modle' is not defined"), RuntimeError("shapes cannot be multiplied")]
)
@pytest.mark.parametrize("first", [0, 6])
def test_a_bug_stops_the_run_once_and_loses_nothing(job, undisturbed, error, first):
    outcome = job.run(2, [raises(error, skip=2 * first, times=None)], size=200)
    assert (outcome.code, outcome.attempts) == (1, 1)
    assert outcome.log.count("Traceback") == 1
    assert "in training_step" in outcome.log and "src/hardy" not in outcome.log
    assert job.run(2, size=200).state == undisturbed(2, size=200)


def test_a_run_too_short_for_a_streak_does_not_pass_for_trained(job):
    assert job.attempt(1, [nan_loss(times=None)], trainer__max_steps=2).code == 1


@pytest.mark.parametrize("place", ["configure", "after update", "epoch end", "validation"])
def test_a_typo_outside_the_training_step_fails_once(job, place):
    outcome = job.run(3, [raises(AttributeError("no attribute 'modle'"), place=place, times=None)])
    assert (outcome.code, outcome.attempts, job.status["state"]) == (1, 1, "failed")
    assert outcome.log.count("Traceback") == 1


def test_an_error_after_the_update_restarts_and_one_that_recurs_fails(jobs, undisturbed):
    outcome = jobs().run(3, [raises(RuntimeError("once"), 1, "after update", step=6)])
    assert (outcome.state, outcome.attempts) == (undisturbed(3), 2)
    outcome = jobs().run(1, [raises(RuntimeError("always"), place="after update", step=6, times=None)])
    assert (outcome.code, outcome.attempts) == (1, 2)


@pytest.mark.parametrize(
    "text", ["CUDA error: device-side assert triggered", "CUDA error: uncorrectable ECC error"]
)
def test_a_broken_device_is_neither_retried_nor_saved_from(jobs, undisturbed, text):
    alone, job = jobs(), jobs()
    assert alone.attempt(1, [raises(RuntimeError(text), step=6)]).code == 75
    assert alone.status["checkpoint_step"] <= 4 and not alone.events("step_retried")
    assert job.run(3, [raises(RuntimeError(text), 0, "backward", step=6)]).state == undisturbed(3)
    assert [event["rank"] != 0 for event in job.events("checkpoint") if event["why"] == "rescue"] == [True]


class Gathers(Toy):
    def training_step(self, batch):
        at("before collective", step=self.step)
        mean = batch["y"].mean()
        dist.all_reduce(mean)
        return super().training_step(batch | {"y": batch["y"] - mean / self.world_size})


QUICK = {"size": 48, "trainer.faults.step_timeout": 2}


def test_an_error_before_the_steps_own_collective_restarts_and_changes_nothing(jobs):
    job = jobs(Gathers, **QUICK)
    outcome = job.run(
        3,
        [
            raises(RuntimeError("once"), 1, "before collective", step=6),
            raises(RuntimeError("after it"), 2, step=9),
        ],
    )
    assert (outcome.state, outcome.attempts) == (jobs(Gathers, size=48).run(3).state, 2)
    assert job.events("start")[1]["step"] == 6


def test_a_step_with_collectives_that_fails_again_is_skipped_in_unison(jobs):
    job = jobs(Gathers, **QUICK)
    outcome = job.run(3, [raises(RuntimeError("always"), 1, "before collective", step=6, times=None)])
    assert (outcome.state["updates"], outcome.attempts) == (11, 3)
    assert [event["step"] for event in job.events("step_skipped")] == [6]


def failing_from(first):
    return [raises(RuntimeError("bug"), step=step, times=None) for step in range(first, first + 6)]


def test_a_streak_across_an_epochs_end_says_which_skips_stand(job):
    assert job.run(1, failing_from(11)).code == 1
    assert "just before step 13 stay skipped" in job.status["reason"]
    assert (job.run(1).result["inexact_from"], job.status["skipped_steps"]) == (11, 2)


def test_a_run_that_ends_in_a_streak_warns_of_a_bug(job):
    assert "last 3 steps all failed" in job.run(1, failing_from(6)[:3], trainer__max_steps=9).log
