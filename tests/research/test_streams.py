"""Streams: endless, uneven, sharded beforehand, with a state or replayed."""

import signal
from dataclasses import dataclass

import pytest
import streaming
import torch
from harness import Fault, Samples, Toy, at, hang, kill, raises, send
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info


class Stream(IterableDataset):
    def __init__(self, indices):
        self.indices, self.samples = indices, Samples(10**9)

    def own_indices(self):
        worker = get_worker_info()
        return self.indices[worker.id :: worker.num_workers] if worker else self.indices

    def __iter__(self):
        return (self.samples[index] for index in self.own_indices())


class Stateful(Stream):
    """Like many such datasets, it starts over by itself when it has ended."""

    done = 0

    def __iter__(self):
        for index in self.own_indices()[self.done :]:
            sample = self.samples[index]
            self.done += 1
            yield sample
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class OwnIterator(Stream):
    def __iter__(self):
        self.rest = super().__iter__()
        return self

    def __next__(self):
        return next(self.rest)


class Sized(Stream):
    def __len__(self):
        return len(self.indices)


KINDS = {kind.__name__: kind for kind in (Stream, Stateful, OwnIterator, Sized)}


class Streamed(Toy):
    """`shards` gives each rank's start and end. Without it, all have the same stream."""

    def train_dataloader(self):
        bounds = self.cfg.shards[self.rank] if "shards" in self.cfg else (0, self.cfg.size)
        stream = KINDS[self.cfg.kind](range(*bounds))
        return DataLoader(stream, self.cfg.batch_size, num_workers=self.cfg.num_workers)

    def val_dataloader(self):
        return DataLoader(KINDS[self.cfg.kind](range(1000, 1007)), 2)


def seen(job, epoch=0):
    """The epoch's samples. A step that was done again counts once."""
    steps = {row["step"] for row in job.trace if row["epoch"] == epoch}
    return sorted(index for step in steps for index in job.batches[step])


def notices(job):
    return " ".join(event["message"] for event in job.events("notice"))


class Watched(streaming.Streaming):
    def on_before_update(self):
        at("forward", step=self.step)


def test_the_example_learns_and_a_kill_changes_nothing(example):
    changes = {"model.width": 32, "model.layers": 1, "model.context": 16, "lr": 0.02, "warm_up": 3}
    calm, killed = (example(Watched, "streaming", trainer__max_steps=30, **changes) for _ in range(2))
    expected = calm.run(2).state
    assert expected["result"]["metrics"]["val/loss"] < 3.7  # Guessing scores 4.85.
    assert killed.run(2, [kill(1, step=13)]).state == expected


@pytest.mark.parametrize(
    ("kind", "workers"), [("Stream", 0), ("Stream", 2), ("Stateful", 0), ("Stateful", 2), ("OwnIterator", 0)]
)
def test_each_sample_comes_once_and_kills_change_nothing(jobs, kind, workers):
    calm, killed = (jobs(Streamed, kind=kind, num_workers=workers, size=46) for _ in range(2))
    expected = calm.run(2).state
    assert sorted(index for row in calm.trace for index in row["indices"]) == sorted(3 * list(range(46)))
    assert seen(calm, 1) == list(range(46))
    assert ("reads it again" in notices(calm)) == (kind != "Stateful")
    assert killed.run(2, [kill(1, step=3), kill(0, "validation", step=12)]).state == expected


@pytest.mark.parametrize(("kind", "reads"), [("Stateful", 1), ("Stream", 2)])
def test_only_a_stream_without_a_state_is_read_again(jobs, kind, reads):
    job = jobs(Streamed, kind=kind, size=10**9, trainer__max_steps=9)
    job.run(1, [Fault("sample", lambda sample: sample, index=2, times=None), send(signal.SIGTERM, step=4)])
    assert job.plan.matches(0) == reads
    assert seen(job) == list(range(36))


@pytest.mark.parametrize("kind", ["Stream", "Stateful"])
def test_other_numbers_of_ranks_and_workers_keep_the_epoch_s_batches(jobs, kind):
    steady, resized = (jobs(Streamed, kind=kind, num_workers=2, trainer__max_epochs=1) for _ in range(2))
    steady.run(2)
    assert resized.attempt(2, [send(signal.SIGTERM, 0, step=1)]).code == 75
    assert resized.attempt(1, [send(signal.SIGTERM, 0, step=3)], num_workers=0).code == 75
    assert resized.run(3, num_workers=1).code == 0
    assert sorted(resized.trace, key=str) == sorted(steady.trace, key=str)


@pytest.mark.parametrize(
    ("kind", "workers", "shards"),
    [
        ("Stream", 0, [[0, 30], [30, 39]]),
        ("Stateful", 2, [[0, 9], [9, 39]]),
        ("Stateful", 0, [[0, 0], [0, 39]]),
    ],
)
def test_uneven_shards_are_read_whole_and_not_sharded_again(jobs, kind, workers, shards):
    changes = {"kind": kind, "num_workers": workers, "shards": shards, "trainer.max_epochs": 2}
    calm, killed = (jobs(Streamed, **changes) for _ in range(2))
    expected = calm.run(2).state
    assert seen(calm) == seen(calm, 1) == list(range(39))
    assert "already sharded" in notices(calm)
    assert "no rescue checkpoint" in notices(calm)
    assert killed.run(2, [kill(1, "after update", step=6)]).state == expected


def test_a_sharded_stream_starts_its_epoch_over_at_another_world_size(jobs):
    job = jobs(Streamed, kind="Stateful", shards=[[0, 20], [20, 40]], trainer__max_epochs=1)
    assert job.attempt(2, [send(signal.SIGTERM, 0, step=1)]).code == 75
    outcome = job.run(1, shards=[[0, 40]], trainer__allow_changes=["shards"])
    assert "epoch 0 starts over" in notices(job)
    assert outcome.result["inexact_from"] == 2
    assert sorted(index for row in job.trace if row["step"] >= 2 for index in row["indices"]) == [*range(40)]


@dataclass
class Boxed:
    fields: dict


class Boxing(Streamed):
    def train_dataloader(self):
        stream = super().train_dataloader().dataset
        return DataLoader(stream, 4, collate_fn=lambda samples: Boxed(default_collate(samples)))

    def training_step(self, batch):
        return super().training_step(batch.fields)


def test_shards_are_recognised_in_a_batch_of_any_type(jobs):
    job = jobs(Boxing, kind="Stream", shards=[[0, 16], [16, 32]], trainer__max_epochs=1)
    assert job.run(2).code == 0
    assert seen(job) == list(range(32))


def test_streams_that_begin_alike_and_end_apart_name_the_setting(jobs):
    job = jobs(Streamed, kind="Stream", shards=[[0, 40], [0, 16]])
    assert job.run(2).code == 2
    assert "ends earlier on rank 1" in job.status["reason"]
    assert "sharded_by_rank=true" in job.status["reason"]


def test_with_equal_shapes_the_shortest_shard_ends_the_epoch(jobs):
    changes = {"trainer.faults.replace_dropped": True, "trainer.max_epochs": 1}
    job = jobs(Streamed, kind="Stream", shards=[[0, 30], [30, 40]], **changes)
    assert job.run(2).state["updates"] == 3
    assert [len(row["indices"]) for row in job.trace] == [4] * 6


def test_a_stream_s_length_is_never_too_short_for_its_schedule(jobs):
    job = jobs(Streamed, kind="Sized", size=18, num_workers=2, trainer__max_epochs=1)
    assert job.run(1).result["step"] == job.status["total_steps"] == 6


@pytest.mark.parametrize(("kind", "workers"), [("Stream", 2), ("Stateful", 2), ("Stateful", 0)])
def test_passing_errors_dead_workers_and_hangs_change_nothing(jobs, kind, workers):
    changes = {"kind": kind, "num_workers": workers, "trainer.max_epochs": 2}
    faults = [
        raises(ValueError("once"), 0, "sample", index=21),
        raises(OSError("down"), 1, "sample", index=44, times=4),
    ]
    if workers:
        faults += [kill(1, "sample", index=18), hang(0, "sample", index=35)]
    job = jobs(Streamed, trainer__faults__sample_timeout=1, **changes)
    outcome = job.run(2, faults)
    assert outcome.attempts == 1
    assert outcome.state == jobs(Streamed, **changes).run(2).state
    assert job.events("sample_retried")
    assert job.events("outage")
    assert len(job.events("worker_replaced")) >= workers


@pytest.mark.parametrize("workers", [0, 2])
def test_none_and_odd_samples_are_dropped_and_recorded_once(jobs, workers):
    def bad():
        odd = Fault("sample", lambda sample: sample | {"x": torch.zeros(3)}, index=30, times=None)
        return [Fault("sample", lambda _: None, index=13, times=None), odd]

    calm, killed = (
        jobs(Streamed, kind="Stateful", num_workers=workers, trainer__max_epochs=1) for _ in range(2)
    )
    assert killed.run(2, [*bad(), kill(1, step=3)]).state == calm.run(2, bad()).state
    assert seen(killed) == [index for index in range(50) if index not in (13, 30)]
    assert len(killed.events("sample_dropped")) == 2


@pytest.mark.parametrize(
    ("workers", "fault", "told"),
    [
        (0, raises(ValueError("torn record"), place="sample", index=22, times=None), "torn record"),
        (1, kill(place="sample", index=22, times=None), "SIGKILL"),
    ],
)
def test_a_lasting_error_saves_and_stops_and_the_mended_stream_goes_on(jobs, workers, fault, told):
    job, calm = (jobs(Streamed, kind="Stream", num_workers=workers, trainer__max_epochs=1) for _ in range(2))
    assert job.run(2, [fault]).code == 1
    assert told in job.status["reason"]
    assert "yield None" in job.status["reason"]
    assert job.status["checkpoint_step"] == 2
    assert job.run(2).state == calm.run(2).state
