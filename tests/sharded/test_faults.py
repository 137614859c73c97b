"""The rows of the fault table in which a sharded model behaves differently from one under DDP."""

import math
import signal

import pytest
import torch
import torch.distributed as dist
from checkpoint.tools import expose_storage, flip_bit
from harness import Fault, at, hang, kill, raises, send
from sharded.tools import HSDP, RARE_SAVES, Sharded, assert_close, rescues, starts

from hardy.loop.sharded_rescue import choose_writers

ACCUMULATE = {"trainer.accumulate_grad_batches": 2, "batch_size": 2}


def missing(*indices, place="sample"):
    return [Fault(place, lambda _: None, index=index, times=None) for index in indices]


def named(job, *kinds):
    return sorted({index for event in job.events(*kinds) for index in event["indices"]})


@pytest.mark.parametrize(("ranks", "changes"), [(3, ACCUMULATE), (4, HSDP)], ids=["fsdp", "hsdp"])
def test_an_error_on_one_rank_in_any_phase_is_retried_without_a_restart(sharded, calm, ranks, changes):
    faults = [
        raises(RuntimeError("first step"), 0, "between blocks", step=0),
        raises(RuntimeError("after forward"), 1, step=1),
        raises(RuntimeError("backward"), 2, "backward", step=2),
        raises(ValueError("all ranks"), place="backward", step=4, times=ranks),
        raises(RuntimeError("hook"), 1, "before update", step=5),
        Fault("between blocks", lambda _: torch.empty(1 << 50), 1, step=6, skip=int(changes == ACCUMULATE)),
        raises(RuntimeError("validation"), 2, "validation"),
    ]
    job = sharded(**changes)
    outcome = job.run(ranks, faults)
    assert (outcome.state, outcome.attempts) == (calm(ranks, **changes), 1)
    assert {event["step"] for event in job.events("step_retried")} >= {0, 1, 2, 4, 5, 6}


def test_kills_and_signals_in_every_phase_change_nothing(sharded, calm):
    faults = [
        kill(1, "between blocks", step=1),
        kill(0, "backward", step=3),
        send(signal.SIGTERM, 1, step=4),
        kill(2, "validation", step=5),
        kill(1, "after update", step=6),
        kill(2, "create part", step=8),
    ]
    job = sharded()
    outcome = job.run(3, faults, before=expose_storage)
    assert outcome.state == calm(3)
    assert "with a smaller trainer.shard_size nothing is lost" in outcome.log and not rescues(job)


def test_under_hsdp_a_killed_rank_costs_no_step(sharded, calm):
    faults = [
        kill(1, "between blocks", step=1),
        kill(0, "backward", step=2),
        kill(3, "after update", step=4),
        kill(2, "before update", step=6),
        kill(1, "validation", step=8),
    ]
    job = sharded(**HSDP, **RARE_SAVES)
    assert job.run(4, faults).state == calm(4, **HSDP)
    assert (starts(job), rescues(job)) == ([0, 1, 2, 5, 6, 8], [1, 2, 5, 6, 8])


def test_when_all_replicas_of_a_shard_die_the_run_resumes_from_its_checkpoint(sharded, calm):
    job = sharded(**HSDP)
    # After the last collective of the step, so that neither death keeps the other from coming.
    assert job.run(4, [kill(1, "after update", step=6), kill(3, "after update", step=6)]).state == calm(
        4, **HSDP
    )
    assert starts(job) == [0, 4] and "do not hold every shard" in job.log


def test_when_a_whole_replica_dies_the_other_saves_and_goes_on_alone(sharded):
    job = sharded(quiet=True, **HSDP, **RARE_SAVES)
    job.attempt(4, [kill(2, "after update", step=6), kill(3, "after update", step=6)])
    assert not job.plan.unfired()
    assert_close(job.run(2), sharded(quiet=True, **HSDP).run(4))
    assert (starts(job), rescues(job)) == ([0, 7], [7])


def test_under_hsdp_an_error_after_the_update_costs_no_step(sharded, calm):
    job = sharded(**HSDP, **RARE_SAVES)
    assert job.run(4, [raises(RuntimeError("hook"), 1, "after update", step=6)]).state == calm(4, **HSDP)
    assert (starts(job), rescues(job)) == ([0, 7], [7])


def test_the_writers_of_a_rescue_are_at_one_position_and_spare_the_culprit():
    assert choose_writers({0: "a", 1: "b", 2: "b", 3: "a"}, 2, culprit=None) == [0, 3]
    assert choose_writers({0: "a", 1: "a", 2: "a", 3: "a"}, 2, culprit=1) == [0, 3]
    assert choose_writers({0: "a", 1: "b", 2: "a", 3: "nothing"}, 2, culprit=None) == []


@pytest.mark.parametrize("place", ["between blocks", "backward"])
def test_a_rank_that_hangs_is_named_and_still_saves_its_shard(sharded, calm, place):
    job = sharded(trainer__faults__step_timeout=3, **RARE_SAVES)
    assert job.run(3, [hang(1, place, step=6)]).state == calm(3)
    assert (starts(job), job.events("end")[0]["culprit"]) == ([0, 6], 1)


class Talking(Sharded):
    def training_step(self, batch):
        loss = super().training_step(batch)
        dist.all_reduce(torch.ones(1))
        return loss


def test_an_error_before_the_steps_own_collective_loses_no_step(sharded):
    changes = RARE_SAVES | {"trainer.faults.replace_dropped": True}
    job = sharded(Talking, **changes)
    assert (
        job.run(3, [raises(RuntimeError("once"), 1, step=3)]).state
        == sharded(Talking, **changes).run(3).state
    )
    assert (starts(job), job.events("end")[0]["alarm"]) == ([0, 3], "stuck")


def test_samples_that_spoil_their_step_are_found_and_dropped(sharded):
    def fail(_):
        raise RuntimeError("bad label")

    def spoil_gradient(loss):
        loss.register_hook(lambda gradient: gradient * math.inf)
        return loss

    faults = [
        Fault("in step", fail, index=5, times=None),
        Fault("in step", spoil_gradient, index=9, times=None),
        Fault("sample", lambda sample: sample | {"x": sample["x"] * math.nan}, index=17, times=None),
    ]
    job = sharded(trainer__faults__outage_timeout=1)
    outcome = job.run(3, faults)
    assert (named(job, "sample_quarantined"), job.events("step_skipped")) == ([5, 9, 17], [])
    assert outcome.attempts == 1
    expected = sharded(trainer__faults__outage_timeout=1).run(3, missing(5, 9, 17))
    assert outcome.state["model"] == expected.state["model"]


def test_a_sample_that_kills_its_rank_is_found(sharded):
    job = sharded(trainer__faults__outage_timeout=1)
    outcome = job.run(3, [kill(place="in step", index=5, times=None)])
    assert (named(job, "sample_quarantined"), job.events("step_skipped")) == ([5], [])
    expected = sharded(trainer__faults__outage_timeout=1).run(3, missing(5))
    assert outcome.state["model"] == expected.state["model"]


class Greedy(Sharded):
    def training_step(self, batch):
        at("allocate", step=self.step, index=int(len(batch["x"]) > 2))
        return super().training_step(batch)


def test_a_batch_that_does_not_fit_is_split(sharded):
    job = sharded(Greedy, quiet=True, trainer__faults__split_on_oom=True)
    fault = Fault("allocate", lambda _: torch.empty(1 << 50), 1, step=3, index=1, times=None)
    assert_close(job.run(3, [fault]), sharded(quiet=True).run(3))
    assert len(job.events("step_split")) == 1


def change_shard(value):
    def change(trainer):
        trainer.model.blocks[1].down.weight.to_local().detach()[0, 0] = value
        return trainer

    return change


def test_an_update_that_spoils_one_shard_is_rolled_back_and_skipped(sharded):
    job = sharded()
    outcome = job.run(3, [Fault("after update", change_shard(math.inf), 2, step=6, times=None)])
    assert [(event["step"], event["to_step"]) for event in job.events("rollback")] == [(7, 5)]
    assert [event["step"] for event in job.events("step_skipped")] == [6]
    assert all(tensor.isfinite().all() for tensor in outcome.tensors.values())


def test_replicas_of_a_shard_that_differ_are_noticed_and_made_equal(sharded):
    job = sharded(**HSDP)
    outcome = job.run(4, [Fault("epoch end", change_shard(9.0), 3, step=4)])
    [event] = job.events("replicas_differ")
    assert event["ranks"] == [3] and "from rank 1 in model.blocks.1.down.weight" in event["message"]
    assert outcome.result["inexact_from"] and outcome.tensors["blocks.1.down.weight"].abs().max() < 2


@pytest.mark.parametrize("file", ["part-00002.safetensors", "part-00001.json"])
def test_a_checkpoint_with_one_damaged_shard_gives_way_to_the_one_before(sharded, calm, file):
    job = sharded()
    job.attempt(3, [send(signal.SIGTERM, 0, step=6)])
    if file.endswith(".json"):
        flip_bit(job.checkpoints[-1] / file)
    else:
        data = (job.checkpoints[-1] / file).read_bytes()
        (job.checkpoints[-1] / file).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert job.run(3).state == calm(3)
    assert starts(job) == [0, 5] and file in job.events("checkpoint_damaged")[0]["message"]
