"""A GAN with manual optimization, and callbacks of its own. Imported in ranks only."""

import copy
import os

import lightning as L
import torch
import torch.nn.functional as F
from harness import at
from harness.toy import Tripwire
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from hardy.integrations.lightning import LightningTrainer


class GAN(L.LightningModule):
    """With `every`, the generator's gradients add up over so many batches."""

    def __init__(self, draws=True, every=1):
        super().__init__()
        self.automatic_optimization, self.draws, self.every = False, draws, every
        torch.manual_seed(0)
        self.generator = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
        self.critic = nn.Sequential(nn.Linear(3, 8), nn.LeakyReLU(0.2), nn.Linear(8, 1))
        self.target = copy.deepcopy(self.critic).requires_grad_(False)
        self.calls = []

    def forward(self, z):
        return self.generator(z)

    def training_step(self, batch, batch_idx):
        (real, index), step = batch, self.current_epoch * self.trainer.num_training_batches + batch_idx
        for_generator, for_critic = self.optimizers()
        self.calls.append(("step", self.current_epoch, batch_idx, self.global_step))
        z = torch.randn_like(real) if self.draws else real.flip(1).cos()

        self.toggle_optimizer(for_generator)
        fake = self(z)
        generator_loss = F.softplus(-self.critic(fake)).mean()
        self.manual_backward(at("forward", generator_loss, step=step))
        if (batch_idx + 1) % self.every == 0:
            self.clip_gradients(for_generator, 0.1, "norm")
            for_generator.step()
            for_generator.zero_grad()
        self.untoggle_optimizer(for_generator)

        def closure():
            for sample in index.tolist():
                at("sample in step", index=sample)
            scores = Tripwire.apply(self.critic(real), step)
            loss = F.softplus(-scores).mean() + F.softplus(self.critic(fake.detach())).mean()
            for_critic.zero_grad()
            self.manual_backward(at("critic", loss, step=step))
            self.log("critic_loss", loss, on_epoch=True)

        self.generator.eval()
        with for_critic.toggle_model():
            for_critic.step(closure=closure)
        with torch.no_grad():
            for slow, fast in zip(self.target.parameters(), self.critic.parameters(), strict=True):
                slow.lerp_(fast.clamp_(-0.4, 0.4), 0.1)
        self.lr_schedulers()[1].step()
        at("updated", step=step)
        self.generator.train()
        self.log("seen", float(len(real)), on_step=False, on_epoch=True, reduce_fx="sum")
        return generator_loss

    def validation_step(self, batch, batch_idx):
        self.log("distance", (self(batch[0].cos()) - batch[0]).abs().mean())

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters(), 0.02) for part in (self.generator, self.critic)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(o, 0.95) for o in optimizers]

    def on_after_backward(self):
        self.calls.append(("after backward", self.global_step))

    def on_before_optimizer_step(self, optimizer):
        self.calls.append(("before step", self.global_step, optimizer.param_groups[0]["lr"]))

    def on_train_epoch_end(self):
        self.lr_schedulers()[0].step()


class Tracker(L.Callback):
    """Averages the generator, and sums the losses of its own rank. It ends by putting both in the model."""

    def __init__(self):
        self.average, self.total, self.batches = None, 0.0, 0

    def state_dict(self):
        return {"average": self.average, "total": self.total, "batches": self.batches}

    def load_state_dict(self, state):
        vars(self).update(state)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batches += 1

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        module.calls.append(("batch end", trainer.global_step, batch_idx))
        weight = module.generator[0].weight.detach()
        self.average = weight.clone() if self.average is None else self.average.lerp(weight, 0.2)
        self.total += float(outputs["loss"])

    def on_validation_epoch_end(self, trainer, module):
        self.log("batches", float(self.batches))

    def on_train_end(self, trainer, module):
        module.generator[0].weight.data.copy_(self.average)


def real(size):
    return TensorDataset(torch.randn(size, 3, generator=torch.Generator().manual_seed(1)), torch.arange(size))


def under_hardy(cfg):
    return LightningTrainer(
        cfg,
        GAN(**cfg.get("module", {})),
        train_dataloaders=DataLoader(real(cfg.get("size", 40)), cfg.get("batch_size", 4)),
        val_dataloaders=DataLoader(real(8), 4),
        callbacks=[Tracker()],
    )


def under_lightning(cfg, *callbacks):
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    own = Subset(real(40), [index for index in range(40) if index // 4 % ranks == rank])
    trainer = L.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=DDPStrategy(find_unused_parameters=True) if ranks > 1 else "auto",
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        callbacks=[Tracker(), *callbacks],
        **{key: value for key, value in cfg["trainer"].items() if key in ("max_epochs", "precision")},
    )
    trainer.fit(GAN(**cfg.get("module", {})), DataLoader(own, 4), DataLoader(real(8), 4))
    return trainer


def summary(module):
    return {
        "weights": module.state_dict(),
        "calls": module.calls,
        "tracker": module.trainer.callbacks[0].state_dict(),
    }
