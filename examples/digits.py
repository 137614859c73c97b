"""A small convnet on scikit-learn's handwritten digits (E. Alpaydin and C. Kaynak, UCI, CC BY 4.0).

hardy run --nproc-per-node 2 examples/digits.py [key=value ...]
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset

import hardy

CONFIG = Path(__file__).parents[1] / "configs/digits.yaml"


class DigitImages(Dataset):
    """Every fifth image is held out. The others are turned, scaled and shifted a little."""

    def __init__(self, train):
        digits = load_digits()
        chosen = (torch.arange(len(digits.target)) % 5 != 0) == train
        self.images = torch.tensor(digits.images, dtype=torch.float32)[chosen, None] / 16
        self.labels = torch.tensor(digits.target)[chosen]
        self.train = train

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.read(index)
        return (augment(image) if self.train else image), self.labels[index]

    def read(self, index):
        return self.images[index]


def augment(image):
    warp = torch.eye(2, 3) + 0.06 * torch.randn(2, 3)
    grid = F.affine_grid(warp[None], [1, *image.shape], align_corners=False)
    return F.grid_sample(image[None], grid, align_corners=False)[0]


def convnet(width):
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(
        *block(1, width),
        *block(width, 2 * width),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(2 * width * 16, 10),
    )


class Digits(hardy.Trainer):
    def configure_model(self):
        return convnet(self.cfg.width)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=self.cfg.lr)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.cfg.lr, total_steps=self.total_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def train_dataloader(self):
        return DataLoader(
            DigitImages(train=True), self.cfg.batch_size, shuffle=True, num_workers=self.cfg.num_workers
        )

    def val_dataloader(self):
        return DataLoader(DigitImages(train=False), batch_size=128)

    def training_step(self, batch):
        images, labels = batch
        return F.cross_entropy(self.model(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        logits = self.model(images)
        return {"loss": F.cross_entropy(logits, labels), "acc": (logits.argmax(1) == labels).float().mean()}


if __name__ == "__main__":
    trainer = Digits(hardy.load_config(CONFIG))
    result = trainer.fit()
    if trainer.rank == 0:
        print(f"step {result.step}: validation accuracy {result.metrics['val/acc']:.2%}")
