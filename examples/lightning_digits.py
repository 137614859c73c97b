"""A LightningModule and a LightningDataModule that know nothing of hardy, which trains them in one line.

hardy run --nproc-per-node 2 examples/lightning_digits.py [key=value ...]
"""

from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from digits import DigitImages, convnet
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

import hardy
from hardy.integrations.lightning import LightningTrainer

CONFIG = Path(__file__).parents[1] / "configs/lightning_digits.yaml"


class Classifier(L.LightningModule):
    def __init__(self, width, lr):
        super().__init__()
        self.save_hyperparameters()
        self.net = convnet(width)
        self.train_acc, self.val_acc = MulticlassAccuracy(10), MulticlassAccuracy(10)

    def training_step(self, batch, batch_idx):
        images, labels = batch
        logits = self.net(images)
        loss = F.cross_entropy(logits, labels)
        self.train_acc(logits, labels)
        self.log_dict({"train_loss": loss, "train_acc": self.train_acc}, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        logits = self.net(images)
        self.val_acc(logits, labels)
        self.log_dict({"val_loss": F.cross_entropy(logits, labels), "val_acc": self.val_acc})

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class DigitData(L.LightningDataModule):
    def __init__(self, batch_size):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        self.train_set, self.val_set = DigitImages(train=True), DigitImages(train=False)

    def train_dataloader(self):
        return DataLoader(self.train_set, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=128)


if __name__ == "__main__":
    cfg = hardy.load_config(CONFIG)
    L.seed_everything(cfg.trainer.seed, verbose=False)
    module, data = Classifier(cfg.width, cfg.lr), DigitData(cfg.batch_size)
    result = LightningTrainer(cfg, module, data, logger=CSVLogger(cfg.trainer.run_dir)).fit()
    module.print(f"step {result.step}: validation accuracy {result.metrics['val_acc']:.2%}")
