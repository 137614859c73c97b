"""Rows S2, S4, P3 and D11: a sample that loads, and then spoils its step or kills the process.

The answer to compare with is a run whose dataset returns None for that sample.
"""

import math
import signal

import pytest
import torch
import torch.distributed as dist
from harness import Fault, Samples, Toy, at, hang, kill, raises, send
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

import hardy

IMPATIENT = {"trainer.faults.step_timeout": 1.5, "trainer.faults.sample_timeout": 1.5}


def missing(*indices, place="sample"):
    return [Fault(place, lambda _: None, index=index, times=None) for index in indices]


def holds_nan(*indices):
    def spoil(sample):
        return sample | {"x": sample["x"] * math.nan} if sample["index"] in indices else sample

    return [Fault("sample", spoil, times=None)]


def named(job, *kinds):
    return sorted({index for event in job.events(*kinds) for index in event["indices"]})


class Picky(Toy):
    """Has a place for a fault in each sample of a step."""

    @staticmethod
    def faults_in(batch, place, value=None):
        for index in set(batch["index"].tolist()):
            value = at(place, value, index=index)
        return value

    def training_step(self, batch):
        return self.faults_in(batch, "in step", super().training_step(batch))

    def validation_step(self, batch):
        self.faults_in(batch, "in validation")
        self.seen = [*getattr(self, "seen", []), *batch["index"].tolist()]
        return super().validation_step(batch)

    def on_validation_end(self, metrics):
        seen = self.__dict__.pop("seen", [])
        assert len(seen) == len(set(seen)), f"Samples were counted twice: {seen}"


def bad_label(index, place="in step"):
    return raises(RuntimeError("bad label"), place=place, index=index, times=None)


def nan_gradient(index):
    return Fault("in step", lambda loss: loss + (loss * 0).abs().sqrt(), index=index, times=None)


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [(1, {"batch_size": 16}), (3, {"num_workers": 1}), (2, {"trainer.accumulate_grad_batches": 3})],
    ids=["one rank", "workers", "accumulation"],
)
def test_only_the_samples_at_fault_are_lost_and_later_epochs_do_not_try_them(jobs, ranks, changes):
    job = jobs(Picky, size=48, **changes)
    outcome = job.run(ranks, [*holds_nan(17), bad_label(30), nan_gradient(41), kill(0, step=5)])
    assert outcome.state == jobs(Picky, size=48, **changes).run(ranks, missing(17, 30, 41)).state
    assert named(job, "sample_quarantined") == [17, 30, 41] and not job.events("step_skipped")
    assert {event["epoch"] for event in job.events("sample_quarantined", "step_retried", "outage")} == {0}
    assert job.status["skipped_samples"] == 9
    assert "bad label" in next(
        e["traceback"] for e in job.events("sample_quarantined") if e["indices"] == [30]
    )


def test_a_sample_that_goes_bad_later_is_still_used_in_the_steps_that_are_redone(jobs):
    class Later(Picky):
        def training_step(self, batch):
            at("epoch", step=self.epoch, index=30 if 30 in batch["index"] else -1)
            return super().training_step(batch)

    fault = raises(ValueError("bad now"), place="epoch", step=1, index=30, times=None)
    crashed = jobs(Later, trainer__checkpoint__every_steps=100, trainer__checkpoint__monitor=None)
    assert (
        crashed.run(1, [fault, kill(step=30)]).state
        == jobs(Later, trainer__checkpoint__monitor=None).run(1, [fault]).state
    )
    assert crashed.events("start")[1]["step"] == 0


def test_an_unlucky_augmentation_costs_that_draw_and_not_the_sample(job):
    def now_and_then(sample):
        return sample | {"x": sample["x"] * math.nan} if torch.rand(()) < 0.03 else sample

    assert job.run(1, [Fault("sample", now_and_then, times=None)]).code == 0
    assert job.events("sample_dropped") and not job.events("sample_quarantined", "step_skipped")


def test_an_index_that_is_another_sample_in_each_epoch_is_not_quarantined(jobs):
    class Rotates(Samples):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return super().__getitem__((index + self.epoch) % self.size)

    class Rotated(Toy):
        def train_dataloader(self):
            return DataLoader(Rotates(48), 4, shuffle=True)

    job = jobs(Rotated)
    assert job.run(1, holds_nan(17)).code == 0
    assert [event["indices"] for event in job.events("sample_dropped", "sample_quarantined")] == [
        [17],
        [16],
        [15],
    ]


def test_the_quarantine_cannot_shrink_the_dataset_without_end(jobs):
    class Forgets(Picky):
        def training_step(self, batch):
            at("bad now", index=int(any(index // 2 == self.epoch for index in batch["index"].tolist())))
            return super().training_step(batch)

    job = jobs(Forgets, size=24, trainer__max_epochs=7, trainer__faults__max_skipped_fraction=0.2)
    assert job.run(1, [raises(KeyError("bad"), place="bad now", index=1, times=None)]).code == 0
    assert named(job, "sample_quarantined") == list(range(10))
    assert {10, 11} <= {index for row in job.trace if row["epoch"] == 6 for index in row["indices"]}


def test_a_repaired_sample_is_used_again_after_a_person_has_restarted_the_run(job):
    job.run(1, holds_nan(17), trainer__max_epochs=1)
    assert named(job, "sample_quarantined") == [17]
    job.run(1)
    assert job.status["skipped_samples"] == 1


def test_a_batch_of_one_sample_is_judged_against_other_samples(jobs):
    job = jobs(Picky, size=12, batch_size=1)
    assert job.run(2, [bad_label(5)]).state == jobs(Picky, size=12, batch_size=1).run(2, missing(5)).state
    assert named(job, "sample_quarantined") == [5]


@pytest.mark.parametrize("index", [0, 15])
def test_a_loss_that_needs_two_different_samples_blames_no_healthy_one(jobs, index):
    class Normalises(Picky):
        def train_dataloader(self):
            return DataLoader(Samples(16), 16)

        def training_step(self, batch):
            return super().training_step(batch | {"y": batch["y"] / batch["index"].float().std()})

    job = jobs(Normalises, trainer__max_epochs=1)
    job.run(1, [bad_label(index)])
    assert named(job, "sample_quarantined", "sample_dropped") == [index]


class Stream(IterableDataset):
    def __init__(self):
        self.samples = Samples(48)

    def __iter__(self):
        for index in range(48):
            sample = self.samples[index]
            yield sample and sample | {"name": f"sample {index}", "corner": [index, 1]}


class Streamed(Picky):
    def train_dataloader(self):
        return DataLoader(Stream(), 6)

    def training_step(self, batch):
        assert list(batch["name"]) == [f"sample {index}" for index in batch["corner"][0].tolist()]
        return super().training_step(batch)


def test_a_stream_loses_only_the_sample_at_fault(jobs):
    job = jobs(Streamed)
    outcome = job.run(2, [*holds_nan(17), bad_label(30), kill(1, step=3)])
    assert outcome.state == jobs(Streamed).run(2, missing(17, 30)).state
    assert named(job, "sample_dropped") == [17, 30] and not job.events("step_skipped")


def test_a_search_leaves_no_trace_in_what_loading_changes(jobs):
    class Counts(Toy):
        def train_dataloader(self):
            return self.get_batch

        def get_batch(self):
            self.state["read"] = self.state.get("read", 0) + 1
            return default_collate([Samples(50)[self.state["read"] + row] for row in range(4)])

    job = jobs(Counts, trainer__max_steps=8)
    fault = Fault("forward", lambda loss: loss * math.nan, step=3, times=2)
    assert job.run(1, [fault]).state == jobs(Counts, trainer__max_steps=8).run(1).state
    assert job.plan.matches(0) == 4, "two tries, the search's, and the last"


class TwoUpdates(Toy):
    def configure_optimizers(self):
        first = torch.optim.SGD(self.model.first.parameters(), 0.01)
        last = torch.optim.SGD(self.model.last.parameters(), 0.01)
        return [
            {"optimizer": first, "step": self.training_step},
            {"optimizer": last, "step": self.second_step},
        ]

    def second_step(self, batch):
        Picky.faults_in(batch, "in step")
        return self.training_step(batch)


def test_a_drop_in_a_batchs_second_update_is_repeated_exactly(jobs):
    calm, crashed = (jobs(TwoUpdates, trainer__checkpoint__every_steps=100) for _ in range(2))
    assert crashed.run(1, [bad_label(30), kill(step=12)]).state == calm.run(1, [bad_label(30)]).state
    assert [(event["indices"], event["part"]) for event in crashed.events("sample_quarantined")] == [
        ([30], 1)
    ]
    assert crashed.status["skipped_samples"] == 3


class Gathers(Picky):
    def training_step(self, batch):
        dist.all_reduce(batch["y"].mean())
        return super().training_step(batch)


def test_a_step_with_collectives_of_its_own_is_skipped_without_a_search(jobs):
    job = jobs(Gathers, size=48, trainer__max_epochs=1)
    assert job.run(2, holds_nan(17)).attempts == 1
    assert named(job, "step_skipped") == [17] and not job.events("sample_quarantined", "sample_dropped")


def test_a_bug_in_many_samples_stops_the_run_and_they_are_used_once_it_is_fixed(jobs):
    job = jobs(Picky, size=400, batch_size=8, trainer__max_epochs=2)
    job.arm([bad_label(index) for index in range(0, 400, 7)])
    assert job.attempt(1).code == 1 and "bad label" in job.status["reason"]
    assert 0 < len(named(job, "sample_quarantined")) <= 12
    assert job.run(1).code == 0
    assert {index for row in job.trace if row["epoch"] == 1 for index in row["indices"]} == set(range(400))


class InOrder(Picky):
    def train_dataloader(self):
        return DataLoader(Samples(100_000), 16)


@pytest.mark.parametrize("how", ["cannot be read", "holds NaN"])
def test_one_damaged_shard_of_an_unshuffled_dataset_does_not_stop_the_run(jobs, how):
    shard = range(20, 120)

    def unreadable(sample):
        if sample["index"] in shard:
            raise ValueError("bad checksum")
        return sample

    job = jobs(InOrder, trainer__max_steps=10)
    faults = holds_nan(*shard) if how == "holds NaN" else [Fault("sample", unreadable, times=None)]
    assert job.run(1, faults).code == 0
    assert named(job, "sample_dropped", "sample_quarantined") == list(shard)
    assert not job.events("step_skipped")


@pytest.mark.parametrize(
    ("ranks", "fault"),
    [
        (1, send(signal.SIGSEGV, place="sample", index=30, times=None)),
        (3, kill(place="in step", index=30, times=None)),
        (2, hang(place="in step", index=30, times=None)),
        (2, raises(RuntimeError("CUDA error: device-side assert"), place="in step", index=30, times=None)),
    ],
    ids=["while loading", "in the step", "by hanging", "by a CUDA assert"],
)
def test_a_sample_that_kills_the_process_is_found_in_three_deaths(jobs, ranks, fault):
    job = jobs(Picky, size=48, **IMPATIENT)
    outcome = job.run(ranks, [fault])
    assert (outcome.attempts, named(job, "sample_quarantined")) == (4, [30])
    assert outcome.state == jobs(Picky, size=48).run(ranks, missing(30)).state


def test_two_samples_that_kill_in_one_batch_are_both_found(jobs):
    job = jobs(Picky, size=200, batch_size=200, trainer__max_epochs=2)
    outcome = job.run(1, [kill(place="in step", index=index, times=None) for index in (30, 31)])
    assert (outcome.code, named(job, "sample_quarantined")) == (0, [30, 31])


def test_deaths_that_no_sample_causes_change_nothing(jobs):
    faults = [kill(1, step=6, times=2), kill(0, "validation", step=14, times=2)]
    job = jobs(Picky)
    assert job.run(2, faults).state == jobs(Picky).run(2).state
    assert sum("one at a time" in event["message"] for event in job.events("notice")) == 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_validation_loses_only_the_samples_that_raise_or_kill(jobs, ranks):
    job, expected = jobs(Picky), jobs(Picky)
    outcome = job.run(
        ranks, [bad_label(4, "in validation"), kill(place="in validation", index=7, times=None)]
    )
    assert (outcome.code, outcome.attempts) == (0, 4)
    assert [(event["loader"], event["indices"]) for event in job.events("sample_quarantined")] == [
        ("val", [7]),
        ("val", [4]),  # Once it has failed in a second validation.
    ]
    expected.run(ranks, missing(4, 7, place="val sample"))
    assert job.metric("val/loss") == expected.metric("val/loss")
    assert set(job.metric("val/skipped").values()) == {2}


class Collects(Toy):
    """Adds to plain attributes before the line that fails, and has a metric that needs its whole batch."""

    def on_fit_start(self):
        self.rows, self.by_name, self.count, self.total = [], {"rows": []}, 0, torch.zeros(())

    def collect(self, batch):
        self.rows += batch["index"].tolist()
        self.by_name["rows"].append(batch["index"])
        self.count += len(batch["index"])
        self.total += len(batch["index"])

    def training_step(self, batch):
        loss = Picky.faults_in(batch, "in step", super().training_step(batch))
        self.collect(batch)
        return loss

    def validation_step(self, batch):
        self.collect(batch)
        Picky.faults_in(batch, "in validation")
        return super().validation_step(batch) | {"spread": batch["y"].std()}

    def on_fit_end(self):
        by_name = torch.cat(self.by_name["rows"]).tolist()
        self.state["collected"] = self.rows, by_name, self.count, self.total.item()


def test_a_search_adds_nothing_to_collected_outputs_and_splits_no_validation_batch(jobs):
    job, expected = (jobs(Collects, size=48, val_size=12, trainer__max_epochs=1) for _ in range(2))
    outcome = job.run(1, [bad_label(30), bad_label(5, "in validation")])
    assert outcome.state == expected.run(1, [*missing(30), *missing(5, place="val sample")]).state
    assert job.metric("val/spread") == expected.metric("val/spread")


class Large(hardy.Trainer):
    """Its gradients overflow fp16 at any scale above 1/8."""

    def configure_model(self):
        return nn.Linear(8, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), 1e-9)

    def train_dataloader(self):
        return DataLoader(torch.arange(480.0).reshape(60, 8).sin() + 2, 2)

    def training_step(self, x):
        return (self.model(x).float() - 1e5).square().mean()


def test_the_fp16_scale_moves_as_grad_scalers_does_and_overflows_are_counted(jobs):
    job = jobs(Large, trainer__precision="16-mixed", trainer__max_epochs=1, trainer__checkpoint__monitor=None)
    assert job.run(1).result["inexact_from"] is None
    model, scaler, scales = nn.Linear(8, 1), torch.amp.GradScaler("cpu"), {}
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    for step, x in enumerate(Large.train_dataloader(None), 1):
        with torch.autocast("cpu", torch.float16):
            loss = (model(x).float() - 1e5).square().mean()
        before = scaler.get_scale()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if scaler.get_scale() < before:
            scales[step] = scaler.get_scale()
    assert job.metric("train/loss_scale") == scales and min(scales.values()) < 1
    assert max(job.metric("train/overflows").values()) == job.status["overflows"] == len(scales)


def test_an_fp16_gradient_that_is_not_finite_at_any_scale_is_a_fault(jobs):
    job, expected = (jobs(Picky, size=48, trainer__precision="16-mixed") for _ in range(2))
    assert job.run(2, [nan_gradient(41)]).state == expected.run(2, missing(41)).state
    assert named(job, "sample_quarantined") == [41]
