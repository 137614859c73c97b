"""Several models and optimizers, and several updates for each batch."""

import signal

import gan
import pytest
import torch
from harness import Toy, at, kill, raises, send
from torch import nn
from torch.utils.data import DataLoader

SHORT = {"trainer.max_steps": 6}


@pytest.fixture(autouse=True)
def scikit_learn(preload):
    preload("sklearn.datasets", "torch.distributed.optim")


class Watched(gan.GAN):
    def discriminator_step(self, batch):
        return at("discriminator", super().discriminator_step(batch), step=self.step)

    def generator_step(self, batch):
        return at("generator", super().generator_step(batch), step=self.step)

    def on_after_update(self):
        at("after update", step=self.step)


def test_it_learns_and_a_kill_between_its_updates_changes_nothing(example):
    calm, killed = (example(Watched, "gan", trainer__max_epochs=2) for _ in range(2))
    (untrained,) = calm.attempt(action=lambda trainer: trainer.validate()).returned
    expected = calm.run(2).state
    assert expected["result"]["metrics"]["val/distance"] < 0.85 * untrained["val/distance"]
    assert calm.metric("train/loss/generator").keys() == calm.metric("train/loss/discriminator").keys()
    assert expected["updates"] == 2 * expected["result"]["step"]

    assert killed.run(2, [kill(1, "generator", step=30), kill(0, "generator", step=43)]).state == expected
    assert [event["updates"] for event in killed.events("start")] == [0, 61, 87]
    assert killed.metric("train/loss/discriminator") == calm.metric("train/loss/discriminator")


def test_no_fault_around_the_updates_applies_one_twice(example):
    faults = [
        raises(RuntimeError("once"), 1, "generator", step=1),
        raises(RuntimeError("once"), 2, "discriminator", step=2),
        send(signal.SIGTERM, 0, "discriminator", step=3),
        raises(RuntimeError("in the hook"), 1, "after update", step=4),
        kill(2, "generator", step=5),
    ]
    assert (
        example(Watched, "gan", **SHORT).run(3, faults).state == example(Watched, "gan", **SHORT).run(3).state
    )


def test_skipping_one_update_leaves_the_other_applied_once(example):
    job = example(Watched, "gan", **SHORT)
    outcome = job.run(2, [raises(ValueError("always"), 1, "generator", step=2, times=None)])
    counts = [next(iter(state["state"].values()))["step"][2] for state in outcome.state["optimizers"]]
    assert counts == [torch.tensor(count).numpy().tobytes() for count in (6.0, 5.0)]
    assert [(event["step"], event["part"]) for event in job.events("step_skipped")] == [(2, 1)]


def two_layers():
    return nn.ModuleDict({"a": nn.Linear(8, 3), "b": nn.Linear(3, 1)}).double()


def losses(model, batch):
    def error():
        return model.b(model.a(batch["x"].double()).tanh()).squeeze(1) - batch["y"]

    return lambda: error().square().mean(), lambda: error().abs().mean()


class Alternating(Toy):
    """Both losses reach both layers, and the first optimizer takes two turns."""

    def configure_model(self):
        model = two_layers()
        self.state.update(calls=[], start={k: v.clone() for k, v in model.state_dict().items()})
        return model

    def configure_optimizers(self):
        a, b = (torch.optim.SGD(part.parameters(), 0.1, momentum=0.9) for part in self.model.values())
        first = {"optimizer": a, "step": lambda batch: losses(self.model, batch)[0]()}
        return [first, first, {"optimizer": b, "step": lambda batch: losses(self.model, batch)[1]()}]

    def train_dataloader(self):
        return DataLoader(fixed_samples(), 2)

    def val_dataloader(self):
        return None

    def on_after_update(self):
        pass


def fixed_samples():
    inputs = torch.randn(20, 8, generator=torch.Generator().manual_seed(0))
    return [{"x": x, "y": x.sum()} for x in inputs]


def test_the_updates_are_those_of_a_plain_loop(jobs):
    def fit(trainer):
        trainer.fit()
        return trainer.state["start"], trainer.model.state_dict()

    job = jobs(Alternating, {"trainer": {"max_epochs": 1, "global_batch_size": 8}})
    start, end = job.attempt(2, action=fit).returned[0]
    model = two_layers()
    model.load_state_dict(start)
    a, b = (torch.optim.SGD(part.parameters(), 0.1, momentum=0.9) for part in model.values())
    for batch in DataLoader(fixed_samples(), 8):
        squared, absolute = losses(model, batch)
        for optimizer, loss in ((a, squared), (a, squared), (b, absolute)):
            model.zero_grad()
            loss().backward()
            optimizer.step()
    torch.testing.assert_close(end, model.state_dict(), rtol=1e-10, atol=1e-12)
