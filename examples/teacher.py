"""A student that learns from labels and from its own moving average, with a centred loss as in DINO.

hardy run --nproc-per-node 2 examples/teacher.py [key=value ...]
"""

import copy
import math
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from digits import DigitImages, convnet
from torch import nn
from torch.utils.data import DataLoader

import hardy

CONFIG = Path(__file__).parents[1] / "configs/teacher.yaml"


class CentredLoss(nn.Module):
    """Takes the teacher's running mean over all ranks out of its answers, so that no class takes over."""

    def __init__(self, classes):
        super().__init__()
        self.register_buffer("centre", torch.zeros(classes))

    def forward(self, student, teacher):
        loss = F.cross_entropy(student, (teacher - self.centre).softmax(1))
        mean = teacher.mean(0)
        dist.all_reduce(mean)
        self.centre.lerp_(mean / dist.get_world_size(), 0.1)
        return loss


class StudentAndTeacher(hardy.Trainer):
    def configure_model(self):
        student = convnet(self.cfg.width)
        student[:-1].requires_grad_(False)
        self.teacher = copy.deepcopy(student).requires_grad_(False).eval()
        self.agreement = CentredLoss(10)
        return student

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model[-1].parameters(), self.cfg.lr)

    def train_dataloader(self):
        return DataLoader(DigitImages(train=True), self.cfg.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(DigitImages(train=False), batch_size=128)

    def on_epoch_start(self):
        if self.epoch == self.cfg.unfreeze_epoch:
            backbone = self.model[:-1].requires_grad_(True)
            self.optimizers[0].add_param_group({"params": backbone.parameters(), "scale": 0.5})

    def training_step(self, batch):
        images, labels = batch
        logits = self.model(images + 0.1 * torch.randn_like(images))
        agreement = self.agreement(logits, self.teacher(images))
        return {"loss": F.cross_entropy(logits, labels) + 0.1 * agreement, "agreement": agreement}

    def cosine(self):
        return (1 + math.cos(math.pi * self.step / self.total_steps)) / 2

    def on_before_update(self):
        for group in self.optimizers[0].param_groups:
            group["lr"] = self.cfg.lr * group.get("scale", 1) * self.cosine()

    @torch.no_grad()
    def on_after_update(self):
        pace = 0.02 + 0.1 * self.cosine()
        for average, latest in zip(self.teacher.parameters(), self.model.parameters(), strict=True):
            average.lerp_(latest, pace)
        for average, latest in zip(self.teacher.buffers(), self.model.buffers(), strict=True):
            average.copy_(latest)

    def validation_step(self, batch):
        images, labels = batch
        return {"acc": (self.teacher(images).argmax(1) == labels).float().mean()}


if __name__ == "__main__":
    trainer = StudentAndTeacher(hardy.load_config(CONFIG))
    result = trainer.fit()
    if trainer.rank == 0:
        print(f"step {result.step}: the teacher's accuracy is {result.metrics['val/acc']:.2%}")
