"""A GAN that draws digits: two models, two optimizers, and two updates for each batch.

hardy run --nproc-per-node 2 examples/gan.py [key=value ...]
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from digits import DigitImages
from torch import nn
from torch.utils.data import DataLoader

import hardy

CONFIG = Path(__file__).parents[1] / "configs/gan.yaml"


def generator(noise, width):
    return nn.Sequential(
        nn.Linear(noise, width),
        nn.BatchNorm1d(width),
        nn.ReLU(),
        nn.Linear(width, 64),
        nn.Sigmoid(),
        nn.Unflatten(1, (1, 8, 8)),
    )


def discriminator(width):
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, width), nn.BatchNorm1d(width), nn.LeakyReLU(0.2), nn.Linear(width, 1)
    )


class GAN(hardy.Trainer):
    def configure_model(self):
        return {
            "generator": generator(self.cfg.noise, self.cfg.width),
            "discriminator": discriminator(self.cfg.width),
        }

    def configure_optimizers(self):
        def adam(part):
            return torch.optim.Adam(part.parameters(), self.cfg.lr, betas=(0.5, 0.999))

        return [
            {"optimizer": adam(self.model.discriminator), "step": self.discriminator_step},
            {"optimizer": adam(self.model.generator), "step": self.generator_step},
        ]

    def train_dataloader(self):
        return DataLoader(DigitImages(train=True), self.cfg.batch_size, shuffle=True, drop_last=True)

    def val_dataloader(self):
        return DataLoader(DigitImages(train=False), batch_size=360)

    def draw(self, count):
        return self.model.generator(torch.randn(count, self.cfg.noise, device=self.device))

    def judge(self, real, fake):
        """In one batch, so that BatchNorm treats both kinds alike."""
        return self.model.discriminator(torch.cat([real, fake])).chunk(2)

    def discriminator_step(self, batch):
        real, _ = batch
        on_real, on_fake = self.judge(real, self.draw(len(real)).detach())
        return F.softplus(-on_real).mean() + F.softplus(on_fake).mean()

    def generator_step(self, batch):
        real, _ = batch
        _, on_fake = self.judge(real, self.draw(len(real)))
        return F.softplus(-on_fake).mean()

    def validation_step(self, batch):
        """How far a real digit is from the nearest drawn one. A collapsed generator scores badly."""
        real, _ = batch
        return {"distance": torch.cdist(real.flatten(1), self.draw(len(real)).flatten(1)).amin(1).mean()}


if __name__ == "__main__":
    trainer = GAN(hardy.load_config(CONFIG))
    result = trainer.fit()
    if trainer.rank == 0:
        print(f"step {result.step}: distance {result.metrics['val/distance']:.2f}")
        trainer.model.eval()
        for row in torch.cat(list(trainer.draw(8)[:, 0]), 1).tolist():
            print("".join(" .+#"[min(3, int(4 * ink))] for ink in row))
