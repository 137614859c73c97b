"""A student, its moving average, and a loss with a buffer and a collective of its own."""

import pytest
import teacher
import torch
from harness import at, kill, raises


@pytest.fixture(autouse=True)
def scikit_learn(preload):
    preload("sklearn.datasets", "torch.distributed.optim")


class Watched(teacher.StudentAndTeacher):
    def training_step(self, batch):
        at("before all-reduce", step=self.step)
        return at("after all-reduce", super().training_step(batch), step=self.step)


def test_it_learns_and_kills_before_and_after_unfreezing_change_nothing(example):
    calm, killed = (example(Watched, "teacher", trainer__max_epochs=3) for _ in range(2))
    expected = calm.run(2).state
    assert expected["result"]["metrics"]["val/acc"] > 0.9
    assert {"model", "teacher", "agreement"} <= expected.keys()
    assert [len(group["params"]) for group in expected["optimizers"][0]["param_groups"]] == [2, 6]
    assert len(expected["optimizers"][0]["state"]) == 8

    faults = [
        kill(1, "before all-reduce", step=10),
        kill(0, "after all-reduce", step=23),  # The first step with the new group.
        raises(RuntimeError("once"), 1, "after all-reduce", step=30),
        kill(1, "after all-reduce", step=40),
    ]
    assert killed.run(2, faults).state == expected
    assert [event["step"] for event in killed.events("start")] == [0, 10, 23, 40]


def test_a_last_batch_smaller_than_the_world_still_reaches_every_all_reduce(example):
    job = example(Watched, "teacher", batch_size=359, width=2, trainer__max_epochs=1)
    assert job.run(2).state["updates"] == 3  # 1,437 images: 718, 718 and 1.
    assert len(job.events("start")) == 1


def test_frozen_layers_do_not_move_until_they_are_unfrozen(example):
    job = example(Watched, "teacher", batch_size=360, width=2, trainer__max_steps=1)
    weights = [job.run(2, trainer__max_steps=steps).tensors["0.weight"] for steps in (1, 2, 3)]
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[1], weights[2])
