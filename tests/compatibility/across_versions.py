"""Trains with several optimizers and schedulers, and prints the weights.

python across_versions.py FOLDER [STEP]: with a step, each run is interrupted there.
"""

import json
import os
import signal
import sys
from contextlib import suppress

import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import hardy


def warm_up_then_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


RECIPES = {
    "adamw": (optim.AdamW, lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=13)),
    "adam": (optim.Adam, warm_up_then_cosine),
    "sgd": (lambda p, lr: optim.SGD(p, lr, 0.9), lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step)),
    "rmsprop": (optim.RMSprop, lambda optimizer: lr_scheduler.StepLR(optimizer, 4, 0.5)),
    "adagrad": (optim.Adagrad, lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9)),
}


class Program(hardy.Trainer):
    def configure_model(self):
        return nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))

    def configure_optimizers(self):
        make, schedule = RECIPES[self.cfg.recipe]
        optimizer = make(self.model.parameters(), lr=0.01)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": schedule(optimizer), "interval": "step"},
        }

    def train_dataloader(self):
        return DataLoader(torch.arange(60.0).reshape(20, 3).sin(), 5, shuffle=True)

    def training_step(self, batch):
        if sys.argv[2:] == [str(self.step)]:
            os.kill(os.getpid(), signal.SIGTERM)
        return (self.model(batch)[:, 0] - batch.sum(1)).square().mean()


if __name__ == "__main__":
    weights = {}
    for recipe in RECIPES:
        settings = {"run_dir": f"{sys.argv[1]}/{recipe}", "max_steps": 12, "accelerator": "cpu"}
        trainer = Program({"recipe": recipe, "trainer": settings})
        with suppress(SystemExit):
            trainer.fit()
        weights[recipe] = [trainer.step, *nn.utils.parameters_to_vector(trainer.model.parameters()).tolist()]
    print(json.dumps(weights))
