"""A program written against the first release, which wrote the run folder `run_v1` beside it. Never edit either."""

import copy
import os
import signal

import torch
from torch import nn
from torch.utils.data import DataLoader

import hardy

CONFIG = {
    "lr": 0.05,
    "trainer": {
        "run_dir": "run_v1",
        "max_epochs": 4,
        "accelerator": "cpu",
        "gradient_clip_val": 5.0,
        "checkpoint": {"monitor": "val/loss", "keep": 1},
    },
}


class Waves:
    def __len__(self):
        return 20

    def __getitem__(self, index):
        if index == 13:
            raise OSError("damaged")
        x = torch.sin(torch.arange(3.0) * (index + 1))
        return x + 0.01 * torch.rand(3), x.sum()


class Program(hardy.Trainer):
    def configure_model(self):
        model = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
        self.ema = copy.deepcopy(model).requires_grad_(False)
        self.state["epochs"] = []
        return model

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=self.cfg.lr)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.total_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def train_dataloader(self):
        return DataLoader(Waves(), batch_size=5, shuffle=True)

    def val_dataloader(self):
        return DataLoader([Waves()[index] for index in range(6)], batch_size=4)

    def training_step(self, batch):
        return (self.model(batch[0])[:, 0] - batch[1]).square().mean()

    def validation_step(self, batch):
        return {"loss": self.training_step(batch)}

    @torch.no_grad()
    def on_after_update(self):
        for average, weight in zip(self.ema.parameters(), self.model.parameters(), strict=True):
            average.lerp_(weight, 0.2)
        if __name__ == "__main__" and self.step == 8:
            os.kill(os.getpid(), signal.SIGTERM)

    def on_epoch_end(self):
        self.state["epochs"].append(self.epoch)


if __name__ == "__main__":
    Program(CONFIG).fit()
