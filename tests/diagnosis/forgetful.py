"""A script that forgets what its first argument names. It builds its config without hardy's help."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.distributed.elastic.multiprocessing.errors import record
from torch.utils.data import DataLoader, Dataset

import hardy

FLAW = sys.argv[1]


class Jitter:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, x):
        return x + float((self.rng if FLAW == "generator" else np.random).random())


class Points(Dataset):
    def __init__(self):
        self.transforms = [Jitter()]

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return {"x": self.transforms[0](torch.arange(4.0).add(index).sin()), "index": index}


class Forgetful(hardy.Trainer):
    def configure_model(self):
        self.born = time.time()
        self.state["seen"] = 0
        if "counter" in FLAW:
            self.seen = 0
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))

    def configure_optimizers(self):
        return torch.optim.Adam(self.model.parameters())

    def configure_loggers(self):
        Path("tracked").touch()

    def train_dataloader(self):
        return DataLoader(Points(), 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Points(), 4)

    def training_step(self, batch):
        self.state["seen"] += 1
        if "counter" in FLAW:
            self.seen += 1
        self.log("clock", time.time())
        scale = self.seen if FLAW == "counter" else self.state["seen"]
        if FLAW == "unseeded" or (FLAW == "unseeded later" and self.step >= 9):
            scale += np.random.default_rng().random()
        if FLAW == "typo":
            return self.modle(batch["x"])
        self.last_loss = self.model(batch["x"]).square().mean() * scale
        return self.last_loss

    def validation_step(self, batch):
        return {"loss": self.model(batch["x"]).square().mean()}

    def on_validation_end(self, metrics):
        Path("run" if FLAW == "spelt out" else self.run_dir, "notes.txt").write_text(str(metrics))


@record
def main():
    start = os.environ["HARDY_LAUNCH_STARTED"] if FLAW == "timestamp" else ""
    settings = {"run_dir": f"run{start}", "max_epochs": 1000, "accelerator": "cpu"}
    settings["strategy"] = "fsdp" if FLAW == "sharded" else "ddp"
    trainer = Forgetful({"trainer": settings | {"max_steps": 3 if FLAW == "short" else None}})
    # Neither the end of a drill's run, nor a preemption or an error in it, may lead past fit().
    with suppress(BaseException):
        trainer.fit()
    Path("published").touch()


if __name__ == "__main__":
    main()
