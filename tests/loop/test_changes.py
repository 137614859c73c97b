"""Row R8: what may change between two starts of a run."""

import math
import signal
from pathlib import Path

import pytest
import torch
from harness import Toy, send

STOP = [send(signal.SIGTERM, 0, step=9)]


def snapshot(job):
    return {path: path.read_bytes() for path in Path(job.run_dir).rglob("*") if path.is_file()}


def test_a_changed_config_is_refused_with_both_ways_on_and_nothing_is_written(job):
    job.attempt(2, STOP)
    before = snapshot(job)
    outcome = job.attempt(2, [], lr=0.02)
    assert (outcome.code, snapshot(job)) == (2, before)
    for words in ("lr", "0.01", "0.02", "trainer.run_dir", "trainer.allow_changes"):
        assert words in outcome.log.rpartition("resume.")[2]


def test_an_allowed_learning_rate_takes_effect_in_the_optimizer_and_its_schedule(job):
    job.attempt(2, STOP)
    job.run(2, lr=0.1, trainer__allow_changes=["lr"])
    expected = {
        step + 1: (0.01 if step < 10 else 0.1) * (1 + math.cos(math.pi * step / 21)) / 2 for step in range(21)
    }
    assert job.metric("lr") == pytest.approx(expected)
    assert "lr from 0.01 to 0.1" in job.events("config_changed")[0]["message"]


def test_a_finished_run_can_be_made_longer_and_its_schedule_stretches(job):
    job.run(2)
    assert job.run(2, trainer__max_epochs=6).result["step"] == 42
    assert job.metric("lr")[22] == pytest.approx(0.005)


def test_a_change_that_training_does_not_read_keeps_the_run_exact(job, undisturbed):
    job.attempt(2, STOP)
    assert job.run(2, note="second try", trainer__allow_changes=["note"]).state == undisturbed(2)


def test_an_allowed_batch_size_keeps_the_global_batch(job):
    job.attempt(2, STOP)
    job.run(2, batch_size=2, trainer__allow_changes=["batch_size"])
    assert (len(job.batches[10]), {len(row["indices"]) for row in job.trace if row["step"] == 10}) == (8, {2})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"width": 9}, "model.first.0.weight has shape [9, 2, 1], and had [8, 2, 1]"),
        ({"size": 60}, "has 60 samples, and had 50"),
    ],
)
def test_another_model_or_dataset_size_is_refused_by_name(job, undisturbed, change, words):
    job.attempt(2, STOP)
    outcome = job.attempt(2, [], trainer__allow_changes=list(change), **change)
    assert (outcome.code, outcome.log.count(words)) == (2, 1)
    assert job.run(2).state == undisturbed(2)


def test_an_allowed_dataset_size_starts_the_epoch_over(job):
    job.attempt(2, STOP)
    outcome = job.attempt(2, [], trainer__allow_changes=["size", "dataset_size"], size=60)
    assert "epoch 1 starts over" in outcome.log and outcome.result["inexact_from"] == 10
    seen = [index for row in job.trace if row["epoch"] == 1 and row["step"] >= 10 for index in row["indices"]]
    assert sorted(seen) == list(range(60))


def test_a_run_that_never_finished_a_step_may_change_freely(job, undisturbed):
    assert job.run(1, width=-1).code == 1
    assert job.attempt(1, [send(signal.SIGTERM, place="fit start")], lr=5.0).code == 75
    assert job.run(1).state == undisturbed(1)


def test_resume_from_is_applied_once_and_init_from_only_without_a_checkpoint(jobs, undisturbed):
    source = jobs()
    source.attempt(2, STOP)
    first_loss = source.metric("train/loss")[1]
    heir = jobs(trainer__resume_from=source.run_dir)
    heir.attempt(2, [send(signal.SIGTERM, 0, step=14)])
    student = jobs(trainer__init_from=source.run_dir)
    student.attempt(2, STOP)
    Path(source.run_dir).rename(source.folder / "moved")
    assert heir.run(2).state == undisturbed(2)
    assert [event["step"] for event in heir.events("start")] == [10, 15]
    assert student.run(2).result["step"] == 21
    assert student.metric("train/loss")[1] < first_loss


def test_a_new_starting_point_for_a_run_under_way_is_refused_or_said_to_be_ignored(jobs, undisturbed):
    job = jobs()
    job.attempt(1, STOP)
    refused = job.run(1, trainer__resume_from=str(job.checkpoints[0]))
    assert (refused.code, "use it with a new trainer.run_dir" in refused.log) == (2, True)
    allowed = job.run(1, trainer__resume_from="elsewhere", trainer__allow_changes=["resume_from"])
    assert (allowed.state, "has changed, and is ignored" in allowed.log) == (undisturbed(1), True)


def test_the_best_value_is_forgotten_when_another_metric_is_monitored(jobs):
    source = jobs()
    source.run()
    changes = {"trainer.resume_from": source.run_dir, "trainer.max_epochs": 4}
    heir = jobs(**changes, trainer__checkpoint__mode="max")
    assert heir.run().result["best_step"] == 52
    assert heir.checkpoints[-1].name.endswith("-best")


def test_an_heir_without_a_scheduler_trains_at_its_own_rate_or_says_that_nothing_is_left(jobs):
    class Constant(Toy):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.model.parameters(), lr=self.cfg.lr)

    source = jobs()
    source.run()
    heir = jobs(Constant, trainer__resume_from=source.run_dir, trainer__max_epochs=4, lr=0.03)
    assert "nothing is left to train" not in heir.run().log
    assert set(heir.metric("lr").values()) == {0.03}
    assert "nothing is left to train" in jobs(trainer__resume_from=source.run_dir).run().log


def test_an_heir_of_a_run_that_stopped_early_gets_its_own_patience(jobs):
    flat = type("Flat", (Toy,), {"validation_step": lambda *_: {"loss": 1.0}})
    changes = {"trainer.early_stopping.patience": 1, "trainer.max_epochs": 9}
    source = jobs(flat, **changes)
    assert source.run().result["epoch"] == 2
    assert jobs(flat, **changes, trainer__resume_from=source.run_dir).run().result["epoch"] == 3
