"""A program written against the second release. Never edit it, or the folders that it wrote beside it.

    python program_v3.py                                                        # run_v3
    torchrun --nproc-per-node 2 program_v3.py trainer.strategy=fsdp trainer.run_dir=run_v3_sharded
    python program_v3.py predict=run_v3/predicted

Each of the three interrupts itself.
"""

import os
import signal
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

import hardy

CONFIG = {
    "trainer": {
        "run_dir": "run_v3",
        "max_epochs": 4,
        "accelerator": "cpu",
        "validation": {"every_epochs": 2},
        "checkpoint": {"monitor": "val/median", "keep": 1, "exclude": ["frozen"]},
        "early_stopping": {"monitor": "val/loss", "patience": 5},
    },
}


class Waves:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        x = torch.sin(torch.arange(4.0) * (index + 1))
        return x, x.sum()


class Epochs(hardy.Callback):
    def __init__(self):
        self.seen = []

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]

    def on_epoch_end(self, trainer):
        self.seen.append(trainer.epoch)


class Program(hardy.Trainer):
    def configure_model(self):
        base = nn.Linear(4, 4, bias=False).requires_grad_(False)
        base.weight.copy_(torch.arange(16.0).reshape(4, 4) % 5 / 8)  # The same bits on every machine.
        return nn.Sequential(base, nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0.05)

    def configure_callbacks(self):
        return [hardy.EMA(0.8), Epochs()]

    def train_dataloader(self):
        return DataLoader(Waves(), batch_size=3, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Waves(), batch_size=4)

    predict_dataloader = val_dataloader

    def training_step(self, batch):
        self.interrupt(self.step == 2 * self.steps_per_epoch + 1)
        return (self.model(batch[0])[:, 0] - batch[1]).square().mean()

    def validation_step(self, batch):
        self.collect("error", errors := (self.model(batch[0])[:, 0] - batch[1]).abs())
        return {"loss": errors}

    def on_validation_end(self, metrics):
        self.log("median", self.collected["error"].median())

    def predict_step(self, batch):
        self.interrupt(bool(batch[1][0] == Waves()[8][1]))
        return {"y": self.model(batch[0])[:, 0]}

    def interrupt(self, now):
        if now and __name__ == "__main__":
            os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    changes = dict(argument.removeprefix("trainer.").split("=") for argument in sys.argv[1:])
    output = changes.pop("predict", None)
    program = Program({"trainer": CONFIG["trainer"] | changes})
    program.predict(output) if output else program.fit()
