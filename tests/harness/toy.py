"""A small trainer with every kind of state and randomness, and a place for a fault in every phase."""

import copy
import json
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import hardy
from harness import faults
from harness.faults import at

DEFAULTS = {
    "size": 50,
    "val_size": 11,
    "batch_size": 4,
    "num_workers": 0,
    "width": 8,
    "lr": 0.01,
    "trainer": {
        "max_epochs": 3,
        "checkpoint": {"every_steps": 4, "monitor": "val/loss"},
        "faults": {"outage_timeout": 30},  # The wait before a skip is a share of this.
    },
}


class Samples(Dataset):
    def __init__(self, size, place="sample"):
        self.size, self.place, self.plan = size, place, faults.active

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if not 0 <= index < self.size:
            raise IndexError(index)
        x = torch.sin(torch.arange(8.0) * (index + 1)).reshape(2, 4)
        noise = torch.randn(2, 4) + float(np.random.randn()) + random.random()
        return self.plan.at(self.place, {"x": x + 0.05 * noise, "y": x.sum(), "index": index}, index=index)


class Tripwire(torch.autograd.Function):
    """A place in the middle of backward, after the last layer's gradients and before the first's."""

    @staticmethod
    def forward(context, x, step):
        context.step = step
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return at("backward", gradient, step=context.step), None


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Sequential(nn.Conv1d(2, width, 1), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.1))
        self.last = nn.Linear(4 * width, 1)

    def forward(self, x, step=None):
        return self.last(Tripwire.apply(self.first(x), step).flatten(1)).squeeze(1)


class Toy(hardy.Trainer):
    def configure_model(self):
        model = at("configure", Net(self.cfg.width))
        self.ema = copy.deepcopy(model).requires_grad_(False)
        self.state.update(calls=[], noise=torch.zeros(()))
        return model

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=self.cfg.lr)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.total_steps or 100)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def train_dataloader(self):
        return DataLoader(
            Samples(self.cfg.size), self.cfg.batch_size, shuffle=True, num_workers=self.cfg.num_workers
        )

    def val_dataloader(self):
        return DataLoader(Samples(self.cfg.val_size, "val sample"), 3, num_workers=self.cfg.num_workers)

    def training_step(self, batch):
        self.trace(batch)
        loss = nn.functional.mse_loss(self.model(batch["x"], self.step), batch["y"].to(batch["x"].dtype))
        return at("forward", loss, step=self.step)

    def trace(self, batch):
        row = {
            "step": self.step,
            "epoch": self.epoch,
            "indices": batch["index"].tolist(),
            "x": batch["x"].sum((1, 2)).tolist(),
        }
        with open(faults.active.folder.parent / f"trace-{self.rank}.jsonl", "a") as file:
            file.write(json.dumps(row) + "\n")

    def validation_step(self, batch):
        loss = nn.functional.mse_loss(self.model(batch["x"]), batch["y"].to(batch["x"].dtype))
        return {"loss": at("validation", loss, step=self.step)}

    def on_after_update(self):
        self.state["noise"] += torch.rand(())
        at("after update", self, step=self.step)
        with torch.no_grad():
            for average, weight in zip(self.ema.parameters(), self.model.parameters(), strict=True):
                average.lerp_(weight, 0.1)

    def note(self, place):
        self.state["calls"].append(f"{place} {self.step}")
        at(place, self, step=self.step)

    def on_fit_start(self):
        at("fit start", self, step=self.step)

    def on_epoch_start(self):
        self.note("epoch start")

    def on_validation_end(self, metrics):
        self.note("validation end")

    def on_epoch_end(self):
        self.note("epoch end")

    def on_fit_end(self):
        self.note("fit end")
