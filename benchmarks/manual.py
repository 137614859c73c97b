"""A step of a GAN with manual optimization, against Lightning's Trainer: python benchmarks/manual.py [ROUNDS]

The two take turns in the same process, and each ratio is the median over the rounds.
"""

import contextlib
import io
import logging
import sys
import time
import warnings

import lightning as L
import torch
import torch.nn.functional as F
from overhead import Vectors, mlp, on_ranks, pace, report
from torch import nn
from torch.utils.data import DataLoader

from hardy.integrations.lightning import LightningTrainer

STEPS = 60
WIDTH = 1024


class GAN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.marks = False, []
        self.generator, self.critic = nn.Sequential(mlp(WIDTH, WIDTH), nn.Linear(10, 64)), mlp(WIDTH, WIDTH)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters(), 1e-4) for part in (self.generator, self.critic)]

    def training_step(self, batch):
        self.marks.append(time.perf_counter())
        real, (for_generator, for_critic) = batch[0], self.optimizers()
        fake = self.generator(torch.randn_like(real))
        self.update(for_critic, F.softplus(self.critic(fake.detach()) - self.critic(real)).mean())
        self.update(for_generator, F.softplus(-self.critic(fake)).mean())

    def update(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()


def by_hardy(folder, module, loader):
    settings = {"run_dir": folder, "max_epochs": 1, "accelerator": "cpu"}
    with contextlib.redirect_stderr(io.StringIO()):
        LightningTrainer({"trainer": settings}, module, train_dataloaders=loader).fit()


def by_lightning(folder, module, loader):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    L.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(module, loader)


def time_steps(folder, ranks, batch_size, rounds):
    def seconds(train, turn):
        train(f"{folder}/{turn}", module := GAN(), DataLoader(Vectors(batch_size * STEPS), batch_size))
        return pace(module.marks)

    return [[seconds(train, turn) for train in (by_hardy, by_lightning)] for turn in range(rounds)]


def main():
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 7
    print("| Time a step | hardy | Lightning | Ratio | Target |\n|---|---|---|---|---|")
    for batch_size in (32, 256):
        pairs = on_ranks(1, time_steps, batch_size, rounds)
        report(f"Batches of {batch_size}", pairs, "none", lambda seconds: f"{seconds * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
