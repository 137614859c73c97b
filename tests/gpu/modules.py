"""A LightningModule that logs in every way that its step can. Imported in ranks only."""

import lightning as L
import torch
from harness import at
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanSquaredError

from hardy.integrations.lightning import LightningTrainer


class Logging(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        self.error = MeanSquaredError()

    def training_step(self, batch, batch_idx):
        predicted = self.net(batch[0])
        loss = nn.functional.mse_loss(predicted, batch[1])
        self.error(predicted, batch[1])
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.log("rate", 0.01)
        self.log("total", self.error, on_epoch=True)
        return at("forward", loss, step=self.global_step)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def logging_trainer(cfg):
    x = torch.randn(cfg["size"], 4, generator=torch.Generator().manual_seed(0))
    loader = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), 4)
    return LightningTrainer(cfg, Logging, train_dataloaders=loader)
