"""Checkpoints that Lightning itself writes, from each of its hooks."""

import argparse
from pathlib import Path

import lightning
import torch
from harness.job import configured
from lightning.pytorch.callbacks import ModelCheckpoint
from loop.moving import data, loss_of, net
from loop.test_move_in import Gan
from torch.optim import lr_scheduler

from hardy.integrations.lightning import LightningTrainer


class Module(lightning.LightningModule):
    def __init__(self, args=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = net()

    def training_step(self, batch):
        return loss_of(self.net, batch)

    def validation_step(self, batch):
        self.log("val_loss", loss_of(self.net, batch))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        by_step = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}
        return [optimizer], [by_step, lr_scheduler.StepLR(optimizer, 1, 0.5)]


class ManualGan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.automatic_optimization = torch.nn.ModuleDict(Gan.configure_model(None)), False

    def training_step(self, batch):
        for optimizer, loss in zip(self.optimizers(), (Gan.critic_step, Gan.generator_step), strict=True):
            optimizer.zero_grad()
            self.manual_backward(loss(self, batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.model.critic, self.model.generator)]


def continue_each_checkpoint(cfg):
    """Lightning's final weights, and hardy's from each of its checkpoints."""
    manual, accumulation = cfg["manual"], 1 if cfg["manual"] else 2
    moments = {
        "steps": {"every_n_train_steps": 14 if manual else 7},
        "last_batch": {"every_n_train_steps": 20 if manual else 10},
        "epoch": {"save_on_train_epoch_end": True, "every_n_epochs": 2},
        "validation": {"save_on_train_epoch_end": False, "every_n_epochs": 2},
    }
    module = ManualGan() if manual else Module(argparse.Namespace())
    trainer = lightning.Trainer(
        max_epochs=3,
        accumulate_grad_batches=accumulation,
        callbacks=[
            type(name, (ModelCheckpoint,), {})(f"ckpt/{name}", save_top_k=-1, **options)
            for name, options in moments.items()
        ],
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(module, *([data()] if manual else [data(2), data()]))
    continued = []
    for number, file in enumerate(sorted(Path("ckpt").glob("*/*.ckpt"))):
        changes = {"run_dir": f"run{number}", "resume_from": str(file), "max_epochs": 3}
        changes["accumulate_grad_batches"] = accumulation
        own = configured(cfg, {f"trainer.{key}": value for key, value in changes.items()})
        if not manual:
            ported = LightningTrainer(own, Module(), train_dataloaders=data(2))
        else:  # In turn as it is, and as a hardy.Trainer.
            ported = Gan(own) if number % 2 else LightningTrainer(own, ManualGan(), train_dataloaders=data())
        ported.fit()
        continued.append(dict(getattr(ported.model, "model", ported.model).state_dict()))
    return dict((module.model if manual else module).state_dict()), continued
