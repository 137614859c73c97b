"""One trunk and three heads, of which a step leaves one unused. Each rank holds a part of Adam's state.

hardy run --nproc-per-node 2 examples/multi_task.py [key=value ...]
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from digits import DigitImages
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

import hardy

CONFIG = Path(__file__).parents[1] / "configs/multi_task.yaml"


class MultiTask(hardy.Trainer):
    def configure_model(self):
        width = self.cfg.width
        return {
            "trunk": nn.Sequential(nn.Flatten(), nn.Linear(64, width), nn.GELU()),
            "digit": nn.Linear(width, 10),
            "parity": nn.Linear(width, 2),
            "pixels": nn.Linear(width, 64),
        }

    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.AdamW, lr=self.cfg.lr)

    def train_dataloader(self):
        return DataLoader(DigitImages(train=True), self.cfg.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(DigitImages(train=False), batch_size=128)

    def training_step(self, batch):
        images, labels = batch
        features = self.model.trunk(images)
        losses = {"digit": F.cross_entropy(self.model.digit(features), labels)}
        if self.step % 2:
            losses["parity"] = F.cross_entropy(self.model.parity(features), labels % 2)
        else:
            losses["pixels"] = F.mse_loss(self.model.pixels(features), images.flatten(1))
        return {"loss": sum(losses.values()), **losses}

    def validation_step(self, batch):
        images, labels = batch
        features = self.model.trunk(images)
        return {
            "digit_acc": (self.model.digit(features).argmax(1) == labels).float().mean(),
            "parity_acc": (self.model.parity(features).argmax(1) == labels % 2).float().mean(),
            "pixel_error": F.mse_loss(self.model.pixels(features), images.flatten(1)),
        }


if __name__ == "__main__":
    trainer = MultiTask(hardy.load_config(CONFIG))
    result = trainer.fit()
    if trainer.rank == 0:
        print({name: round(value, 3) for name, value in result.metrics.items() if name.startswith("val/")})
