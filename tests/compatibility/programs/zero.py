"""A sharded optimizer and every kind of saved state, with a random draw wherever hardy sets a seed."""

import copy

import torch
from common import Samples, collate, config, draw, network, report, signal_at
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader

import hardy


class Zero(hardy.Trainer):
    def configure_model(self):
        model = network()
        self.ema = copy.deepcopy(model).requires_grad_(False)
        self.generator = torch.Generator().manual_seed(self.rank)
        self.shift = draw()  # Not saved, so a resumed run must draw it again.
        self.state.update(draws=[], noise=torch.zeros(()))
        self.rank_state["seen"] = torch.zeros(4)
        return model

    def configure_optimizers(self):
        self.scale = 1 + draw()
        optimizer = ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.AdamW, lr=0.01 * self.scale)
        self.cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.total_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self.cosine, "interval": "step"}}

    def train_dataloader(self):
        return DataLoader(Samples(44), 4, shuffle=True, collate_fn=collate)

    def val_dataloader(self):
        return DataLoader(Samples(11), 3, collate_fn=collate)

    def training_step(self, batch):
        signal_at(self.step)
        x, y = batch
        self.rank_state["seen"] += x.sum(0)
        x = x + 0.05 * torch.randn(x.shape, generator=self.generator)
        return self.scale * (self.model(x) - y + self.shift).square().mean()

    def validation_step(self, batch):
        x, y = batch
        return {"loss": (self.model(x) - y).square().mean(), "draw": draw()}

    def on_before_update(self):
        self.state["noise"] += draw()

    @torch.no_grad()
    def on_after_update(self):
        self.state["noise"] += draw()
        for average, weight in zip(self.ema.parameters(), self.model.parameters(), strict=True):
            average.lerp_(weight, 0.1)

    def note(self, hook):
        self.state["draws"].append((hook, self.step, draw()))

    def on_fit_start(self):
        if self.step == 0:  # It runs again at each resume.
            self.note("fit start")

    def on_epoch_start(self):
        self.note("epoch start")

    def on_validation_end(self, metrics):
        self.note("validation end")

    def on_epoch_end(self):
        self.note("epoch end")

    def on_fit_end(self):
        self.note("fit end")


if __name__ == "__main__":
    checkpoint = {"every_steps": 8, "monitor": "val/loss"}
    trainer = Zero(config(max_epochs=3, gradient_clip_val=0.5, checkpoint=checkpoint))
    result = trainer.fit()
    report(trainer, result, ema=trainer.ema, cosine=trainer.cosine, generator=trainer.generator.get_state())
