"""Rows R3, R4 and R10, and state of every awkward kind through a real resume."""

import errno
import os
import shutil
import signal

import pytest
import torch
from checkpoint.tools import expose_storage, flip_bit, steps_of, tree_of
from harness import Job, Toy, at, kill, raises, send
from torch import nn

PART = "part-00000.safetensors"
DAMAGE = {
    "truncated": (lambda folder: os.truncate(folder / PART, 3000), "has 3000 bytes"),
    "flipped weight": (lambda folder: flip_bit(folder / PART, "model.last.weight"), "'model.last.weight' in"),
    "flipped manifest": (lambda folder: flip_bit(folder / "manifest.json"), "manifest.json does not match"),
    "missing file": (lambda folder: (folder / PART).unlink(), f"{PART} is missing"),
    "missing manifest": (lambda folder: (folder / "manifest.json").unlink(), "manifest.json is missing"),
}


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("stopped"))
    assert job.attempt(1, [send(signal.SIGTERM, step=9)]).code == 75
    assert steps_of(job) == [4, 8, 10]
    return job.run_dir


@pytest.fixture
def job(job, stopped):
    shutil.copytree(stopped, job.run_dir)
    return job


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(job, undisturbed, kind):
    (damage, told), newest = DAMAGE[kind], job.checkpoints[-1]
    damage(newest)
    evidence = tree_of(newest)
    assert job.run(1).state == undisturbed(1)
    [event] = job.events("checkpoint_damaged")
    assert told in event["cause"] and event["message"] in job.log
    assert min(job.batches) == 8
    assert tree_of(newest) == evidence


def test_damage_that_one_rank_alone_reads_sends_all_of_them_back(jobs):
    class Personal(Toy):
        def on_after_update(self):
            super().on_after_update()
            self.rank_state["seen"] = self.rank_state.get("seen", torch.zeros(64)) + self.rank

    job = jobs(Personal)
    job.attempt(3, [send(signal.SIGTERM, 0, step=6)])
    flip_bit(job.checkpoints[-1] / "part-00002.safetensors")
    assert job.run(3).states == jobs(Personal).run(3).states
    assert job.events("start")[-1]["step"] == 5


def test_a_passing_read_error_is_not_taken_for_damage(job, undisturbed):
    faults = [raises(OSError(errno.ESTALE, "Stale file handle"), place="open manifest", step=10)]
    faults += [raises(OSError(errno.EIO, "Input/output error"), place="open part", step=10, skip=1, times=2)]
    assert job.attempt(1, faults, before=expose_storage).state == undisturbed(1)
    assert min(job.batches) == 10
    assert not job.events("checkpoint_damaged")


def test_a_lasting_read_error_interrupts_and_sets_nothing_aside(job):
    fault = raises(OSError(errno.EIO, "Input/output error"), place="open part", times=None)
    before = tree_of(f"{job.run_dir}/checkpoints")
    assert job.attempt(1, [fault], before=expose_storage, trainer__faults__outage_timeout=0.2).code == 75
    assert tree_of(f"{job.run_dir}/checkpoints") == before


@pytest.mark.parametrize(
    "kinds", [["truncated", "missing manifest", "flipped weight"], ["flipped manifest"] * 3]
)
def test_when_every_checkpoint_is_damaged_the_run_stops_and_deletes_nothing(job, kinds):
    for folder, kind in zip(job.checkpoints, kinds, strict=True):
        DAMAGE[kind][0](folder)
    before = tree_of(f"{job.run_dir}/checkpoints")
    for _ in range(2):
        assert job.attempt(1).code == 1
        assert all(folder.name in job.status["reason"] for folder in job.checkpoints)
    assert "Nothing has been deleted" in job.log
    assert not job.trace
    assert tree_of(f"{job.run_dir}/checkpoints") == before


@pytest.mark.parametrize(
    ("ranks", "attribute", "is_resumed"), [(1, "state", False), (2, "rank_state", False), (1, "state", True)]
)
def test_state_that_cannot_be_saved_is_named_before_the_first_step(
    jobs, stopped, ranks, attribute, is_resumed
):
    class Careless(Toy):
        def on_fit_start(self):
            if self.rank == ranks - 1:
                getattr(self, attribute)["tools"] = [1, len]

    job = jobs(Careless)
    if is_resumed:  # Then there is no save at the start that would find it.
        shutil.copytree(stopped, job.run_dir)
    assert job.attempt(ranks).code == 2
    assert f"{attribute}.tools.1' cannot be saved: it is a builtin_function_or_method" in job.log
    assert not job.trace


class Historian(torch.optim.AdamW):
    """Keeps lists, dicts and integers for each parameter, as second-order optimizers do."""

    @torch.no_grad()
    def step(self):
        super().step()
        for parameter, state in self.state.items():
            past = state.setdefault("past", {"gradients": [], "count": 0})
            past["gradients"], past["count"] = (
                [*past["gradients"][-2:], parameter.grad.clone()],
                past["count"] + 1,
            )
            parameter.sub_(sum(past["gradients"]), alpha=0.01 / past["count"])


class Awkward(Toy):
    def configure_model(self):
        self.state.update(calls=[])
        model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.Flatten(), nn.Linear(2, 2), nn.Linear(2, 2))
        model[3].weight = model[2].weight
        return model.to(torch.bfloat16, memory_format=torch.channels_last)

    def configure_optimizers(self):
        return Historian(self.model.parameters(), 0.01)

    def training_step(self, batch):
        assert self.model[3].weight is self.model[2].weight
        assert self.model[0].weight.stride() == (8, 1, 4, 2)
        loss = self.validation_step(batch)["loss"]
        return at("forward", loss, step=self.step)

    def validation_step(self, batch):
        return {
            "loss": (self.model(batch["x"].view(-1, 2, 2, 2).bfloat16()).float().sum(1) - batch["y"])
            .square()
            .mean()
        }

    def on_after_update(self):
        pass


def test_tied_channels_last_bf16_weights_and_nested_optimizer_state_resume_exactly(jobs):
    job = jobs(Awkward)
    resumed = job.run(1, [kill(step=10), send(signal.SIGTERM, step=21)])
    assert resumed.state == jobs(Awkward).run(1).state
    assert job.events("start")[-1]["step"] == 22
