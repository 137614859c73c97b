"""A dict of losses, unused heads and ZeroRedundancyOptimizer."""

import signal

import multi_task
import pytest
import torch
from harness import at, kill, raises, send


@pytest.fixture(autouse=True)
def scikit_learn(preload):
    preload("sklearn.datasets", "torch.distributed.optim")


class Watched(multi_task.MultiTask):
    def training_step(self, batch):
        return at("forward", super().training_step(batch), step=self.step)


def test_it_learns_every_task_and_a_kill_changes_nothing(example):
    changes = {"trainer.max_epochs": 3, "trainer.checkpoint.every_steps": 10}
    calm, killed = (example(Watched, "multi_task", **changes) for _ in range(2))
    expected = calm.run(2)
    metrics = expected.result["metrics"]
    assert min(metrics["val/digit_acc"], metrics["val/parity_acc"]) > 0.85
    assert metrics["val/pixel_error"] < 0.08
    assert list(calm.metric("train/parity"))[:2] == [2, 4]
    shards = [len(state["optimizers"][0]["state"]) for state in expected.states]
    assert sum(shards) == 8
    assert max(shards) < 8

    assert killed.run(2, [kill(0, step=27), kill(1, step=58)]).states == expected.states
    assert all(event["step"] for event in killed.events("start")[1:])


class Doubles(Watched):
    """In double precision, the order of summation hardly shows. A third head joins on the way."""

    def configure_model(self):
        return torch.nn.ModuleDict(super().configure_model()).double()

    def configure_optimizers(self):
        early = [p for name, p in self.model.named_parameters() if not name.startswith("pixels")]
        return multi_task.ZeroRedundancyOptimizer(early, torch.optim.AdamW, lr=self.cfg.lr)

    def training_step(self, batch):
        return super().training_step((batch[0].double(), batch[1]))

    def on_after_update(self):
        if self.step == 3:
            self.optimizers[0].add_param_group({"params": self.model.pixels.parameters(), "lr": 0.02})

    def val_dataloader(self):
        return None


def test_zero_goes_on_at_other_world_sizes_with_all_its_state(example):
    changes = {"trainer.max_steps": 12, "trainer.global_batch_size": 64}
    steady, resized = (example(Doubles, "multi_task", **changes) for _ in range(2))
    for ranks, step in ((2, 2), (3, 5), (1, 8)):
        assert resized.attempt(ranks, [send(signal.SIGTERM, 0, step=step)]).code == 75
    torch.testing.assert_close(resized.run(2).tensors, steady.run(1).tensors, rtol=1e-7, atol=1e-9)


class Heads(Watched):
    """Only rank 0 ever uses `parity`, and only at step 1. Nobody uses `pixels`."""

    def training_step(self, batch):
        features = self.model.trunk(batch[0])
        loss = self.model.digit(features).square().mean()
        if (self.rank, self.step) == (0, 1):
            loss = loss + self.model.parity(features).square().mean()
        return at("forward", loss, step=self.step)

    def on_before_update(self):
        unused = [name for name, part in self.model.items() if next(part.parameters()).grad is None]
        self.state.setdefault("unused", []).append(unused)


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_a_head_that_no_rank_used_keeps_no_gradient(example, looks_ahead):
    changes = {"trainer.max_steps": 4, "trainer.accumulate_grad_batches": 2}
    job = example(Heads, "multi_task", trainer__find_unused_parameters=looks_ahead, **changes)
    first, second = job.run(2, [raises(RuntimeError("once"), 1, step=2, skip=1)]).states
    idle = ["parity", "pixels"]
    assert first["state"]["unused"] == second["state"]["unused"] == [idle, ["pixels"], idle, idle]
    assert first["model"] == second["model"]
    assert sum(len(state["optimizers"][0]["state"]) for state in (first, second)) == 6
