"""A LightningModule needs only the setting."""

import copy

import pytest
import torch
from harness import Samples, at, kill, rank
from sharded.tools import IMPORTS, Blocks, assert_close
from torch.utils.data import DataLoader

CFG = {"trainer": {"checkpoint": {"every_steps": 4}}}


@pytest.fixture(autouse=True)
def warm(preload):
    preload(*IMPORTS, "hardy.integrations.lightning", "lightning.pytorch")


def make_trainer(cfg):
    import lightning
    from torchmetrics import MeanMetric

    from hardy.integrations.lightning import LightningTrainer

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.offset = Blocks(), torch.nn.Parameter(torch.zeros(1))
            self.ema, self.seen = copy.deepcopy(self.net).requires_grad_(False), MeanMetric()

        def training_step(self, batch):
            loss = (self.offset + self.net(batch["x"]) - batch["y"]).square().mean()
            return at("forward", loss, step=self.global_step)

        def on_train_batch_end(self, outputs, batch, index):
            self.seen.update(batch["y"])
            self.log("seen", self.seen, on_step=False, on_epoch=True)
            for average, weight in zip(self.ema.parameters(), self.net.parameters(), strict=True):
                average.data = 0.5 * average.data + 0.5 * weight.data

        def swap(self):
            for average, weight in zip(self.ema.parameters(), self.net.parameters(), strict=True):
                average.data, weight.data = weight.data, average.data

        on_validation_start = on_validation_end = swap

        def validation_step(self, batch):
            self.log("val_loss", (self.net(batch["x"]) - batch["y"]).square().mean())

        def configure_optimizers(self):
            return torch.optim.AdamW([self.offset, *self.net.parameters()], lr=0.01)

    # In the last step of an epoch, one rank has no batch, and so no call of on_train_batch_end.
    # Nor has it one in a validation.
    loaders = {"train_dataloaders": DataLoader(Samples(50), 4), "val_dataloaders": DataLoader(Samples(5), 3)}
    return LightningTrainer(cfg, Module, **loaders)


def validate_and_fit(trainer):
    trainer.validate()
    return rank.fit(trainer)


def test_it_trains_as_under_ddp_and_a_kill_changes_nothing(sharded):
    ours, theirs = (
        sharded(make_trainer, CFG).run(3),
        sharded(make_trainer, CFG, trainer__strategy="ddp").run(3),
    )
    assert_close(ours, theirs)
    assert ours.result["metrics"] == pytest.approx(theirs.result["metrics"], rel=1e-4)
    assert {"seen", "val_loss"} <= ours.result["metrics"].keys() and "WARNING" not in ours.log
    assert sharded(make_trainer, CFG).run(3, [kill(1, step=6)]).state == ours.state
    assert sharded(make_trainer, CFG).run(3, action=validate_and_fit).state["model"] == ours.state["model"]
