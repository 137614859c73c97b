"""A trainer that notes the numbers that it is trained on."""

import signal

import torch
from harness import at, send
from torch import nn

import hardy


class Noting(hardy.Trainer):
    def configure_model(self):
        self.rank_state["seen"] = []
        return nn.Linear(1, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), 1e-4)

    def numbers(self, batch):
        return batch[0] if isinstance(batch, list | tuple) else batch

    def training_step(self, batch):
        numbers = self.numbers(batch)
        self.rank_state["seen"].append([self.epoch, numbers.tolist()])
        return at("forward", self.model(numbers.float()[:, None]).abs().mean(), step=self.step)


def on(make_loader, base=Noting, **methods):
    """A trainer class with this training loader. `make_loader` gets the trainer."""
    return type("Trainer", (base,), {"train_dataloader": make_loader, **methods})


def config(**settings):
    return {"trainer": {"max_epochs": 3, "checkpoint": {"every_steps": 3}} | settings}


def epochs(outcome):
    """The numbers of each epoch, from all ranks."""
    found = {}
    for state in outcome.states:
        for epoch, numbers in state["rank_state"]["seen"]:
            found.setdefault(epoch, []).extend(numbers)
    return [found[epoch] for epoch in sorted(found)]


def preempt(step):
    return send(signal.SIGTERM, 0, step=step)


def assert_exact(outcome, undisturbed):
    assert outcome.states == undisturbed.states
    assert outcome.result["inexact_from"] is None
    assert "WARNING" not in outcome.log
