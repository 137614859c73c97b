"""A plain PyTorch script that saves as well-known ones do, and its port."""

import argparse
import copy
from types import SimpleNamespace

import numpy as np
import torch
from harness import at
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

import hardy

PER_EPOCH = 5
CFG = {"batch_size": 4, "optimizer": "AdamW", "schedule": "cosine", "trainer": {"max_epochs": 4}}


def data(batch_size=4):
    x = torch.sin(torch.arange(20 * 6.0)).reshape(20, 6)
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True).cos()), batch_size)


def net(width=7):
    return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 1))


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def optimization(model, kind, schedule, total_steps):
    """The optimizer, the scheduler and its interval."""
    groups = [{"params": [p for p in model.parameters() if p.dim() == dim]} for dim in (2, 1)]
    if kind == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.02)
    else:
        optimizer = getattr(torch.optim, kind)(groups, 0.02, **({"momentum": 0.9} if kind == "SGD" else {}))
    make, interval = {
        None: (lambda: None, None),
        "cosine": (lambda: lr_scheduler.CosineAnnealingLR(optimizer, total_steps), "step"),
        "cycle": (lambda: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps), "step"),
        "numpy": (lambda: lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 20)), "step"),
        "steps": (lambda: lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5), "epoch"),
        "plateau": (lambda: lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=1), "validation"),
    }[schedule]
    return optimizer, make(), interval


def average(teacher, model):
    with torch.no_grad():
        for mean, weight in zip(teacher.parameters(), model.parameters(), strict=True):
            mean.lerp_(weight, 0.1)


def script(stop, kind="AdamW", schedule="cosine", epochs=4):
    """Returns the state after `stop` steps, and the final weights."""
    torch.manual_seed(5)
    model, step = net(), 0
    teacher = copy.deepcopy(model)
    optimizer, scheduler, interval = optimization(model, kind, schedule, epochs * PER_EPOCH)
    for epoch in range(epochs):
        for batch in data():
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
            average(teacher, model)
            step += 1
            if interval == "step" or (interval and step % PER_EPOCH == 0):
                scheduler.step(*([-step] if schedule == "plateau" else []))
            if step == stop:
                parts = {"model": model, "teacher": teacher, "optimizer": optimizer, "scheduler": scheduler}
                states = {name: part and copy.deepcopy(part.state_dict()) for name, part in parts.items()}
                saved = SimpleNamespace(**states, epoch=epoch, step=step)
    return saved, model.state_dict()


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def nanogpt(s):
    model = prefixed("_orig_mod.", s.model)
    return {"model": model, "optimizer": s.optimizer, "iter_num": s.step, "best_val_loss": torch.tensor(0.5)}


def tutorial(s):
    loss = torch.tensor(0.1, requires_grad=True)
    return {"epoch": s.epoch, "model_state_dict": s.model, "optimizer_state_dict": s.optimizer, "loss": loss}


def torchvision(s):
    saved = {"model": s.model, "optimizer": s.optimizer, "lr_scheduler": s.scheduler, "epoch": s.epoch}
    return saved | {"args": argparse.Namespace(lr=0.02), "scaler": torch.amp.GradScaler("cpu").state_dict()}


def imagenet(s):
    saved = {"epoch": s.epoch + 1, "arch": "mlp", "state_dict": prefixed("module.", s.model)}
    return saved | {"best_acc1": np.float64(0.5), "optimizer": s.optimizer, "scheduler": s.scheduler}


def timm(s):
    saved = {"epoch": s.epoch, "arch": "mlp", "state_dict": s.model, "optimizer": s.optimizer, "version": 2}
    return saved | {"args": argparse.Namespace(), "state_dict_ema": s.teacher, "metric": 0.5}


def dino(s):
    saved = {"student": prefixed("module.", s.model), "teacher": s.teacher, "optimizer": s.optimizer}
    return saved | {"epoch": s.epoch + 1, "args": argparse.Namespace()}


class Ported(hardy.Trainer):
    def configure_model(self):
        self.state["best_val_loss"] = 1e9
        self.head = nn.Linear(3, 3) if self.cfg.get("has_head") else None
        with torch.device("meta" if self.cfg.get("meta") else "cpu"):
            return net(self.cfg.get("width", 7))

    def configure_optimizers(self):
        optimizer, scheduler, interval = optimization(
            nn.ModuleList([self.model, vars(self).get("head")]),
            self.cfg.optimizer,
            self.cfg.schedule,
            self.total_steps,
        )
        scheduled = {"scheduler": scheduler, "interval": interval, "monitor": "val/score"}
        return {"optimizer": optimizer, "lr_scheduler": scheduled if scheduler else None}

    def train_dataloader(self):
        return data(self.cfg.batch_size)

    def val_dataloader(self):
        return data()

    def training_step(self, batch):
        return at("forward", loss_of(self.model, batch), step=self.step)

    def validation_step(self, batch):
        return {"loss": loss_of(self.model, batch), "score": -self.step}


class WithTeacher(Ported):
    def configure_model(self):
        self.teacher = net().requires_grad_(False)
        return net()

    def on_after_update(self):
        average(self.teacher, self.model)
