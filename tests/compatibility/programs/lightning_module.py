"""A LightningModule and a LightningDataModule, each with state of its own that changes the weights."""

import lightning as L
import torch
from common import Samples, config, network, report, signal_at
from torch.utils.data import DataLoader
from torchmetrics import MeanAbsoluteError

from hardy.integrations.lightning import LightningTrainer


class Regressor(L.LightningModule):
    def __init__(self, lr=0.01):
        super().__init__()
        self.save_hyperparameters()
        self.net = network()
        self.train_error, self.val_error = MeanAbsoluteError(), MeanAbsoluteError()
        self.loss_scale = 1.0

    def training_step(self, batch, batch_idx):
        signal_at(self.global_step)
        x, y = batch
        predicted = self.net(x)
        loss = self.loss_scale * (predicted - y).square().mean()
        self.train_error(predicted, y)
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        self.log("train_error", self.train_error, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.val_error(self.net(batch[0]), batch[1])
        self.log("val_error", self.val_error)

    def on_train_epoch_end(self):
        self.loss_scale *= 0.5

    def on_save_checkpoint(self, checkpoint):
        checkpoint["loss_scale"] = self.loss_scale

    def on_load_checkpoint(self, checkpoint):
        self.loss_scale = checkpoint["loss_scale"]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


class Curriculum(L.LightningDataModule):
    """Its inputs grow with the number of batches that it has served."""

    def __init__(self, batch_size=4):
        super().__init__()
        self.save_hyperparameters()
        self.served = 0

    def setup(self, stage):
        self.train_set, self.val_set = Samples(48), Samples(12)

    def train_dataloader(self):
        return DataLoader(self.train_set, self.hparams.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, 3)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.served += self.trainer.training
        return batch[0] * (1 + 0.1 * self.served), batch[1]

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


if __name__ == "__main__":
    data = Curriculum()
    cfg = config(max_epochs=3, checkpoint={"every_steps": 8, "monitor": "val_error"})
    trainer = LightningTrainer(cfg, Regressor, data)
    report(trainer, trainer.fit(), data=data, loss_scale=trainer.model.loss_scale)
