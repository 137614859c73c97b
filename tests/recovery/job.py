"""A trainer that holds in chosen steps until the test has acted. JOB holds its options, as JSON.

It has no periodic checkpoints, so a start at any step but 0 shows a snapshot or a rescue.
"""

import hashlib
import json
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import hardy
from hardy.checkpoint.catalog import Catalog
from hardy.snapshot import schedule
from hardy.snapshot.slot import Slot

OPTIONS = json.loads(os.environ["JOB"])
RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
WIDTH = 1700 if OPTIONS.get("large") else 16  # With its optimizer's state, 33 MiB.


def note(kind, **values):
    own = {"kind": kind, "attempt": ATTEMPT, "rank": RANK, "pid": os.getpid()}
    with open("notes.jsonl", "a") as notes:
        notes.write(json.dumps(own | values) + "\n")


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)


def at(place, trainer=None):
    """Run the code that the test has for this place."""
    note(place)
    exec(OPTIONS.get(place, ""), globals(), {"self": trainer})


def before(owner, name, place):
    original = getattr(owner, name)
    setattr(
        owner, name, lambda *args: exec(OPTIONS.get(place, ""), globals(), {"args": args}) or original(*args)
    )


def once(name):
    is_first = not Path(name).exists()
    Path(name).touch()
    return is_first


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def points():
    inputs = torch.randn(64, 4) + float(np.random.rand()) + random.random()
    return TensorDataset(inputs, inputs.sum(1, keepdim=True))


class Shard(IterableDataset):
    def __init__(self):
        self.position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield torch.arange(4.0).add(self.position + 1000 * RANK).sin(), torch.ones(1)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def network():
    return nn.Sequential(nn.Linear(4, WIDTH), nn.Dropout(0.2), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1))


def hold(step):
    """Wait for the background work, so that the test knows what is saved, and then for the test."""
    for thread in threading.enumerate():
        if thread.name in OPTIONS.get("joins", ["hardy-snapshot", "hardy-save"]):
            thread.join()
    time.sleep(OPTIONS.get("seconds", 0))
    if step in OPTIONS.get("holds", ()) and not Path(f"passed-{step}").exists():
        note("holding", step=step)
        while not Path(f"go-{step}").exists():
            if Path(f"kill-{step}-{RANK}").exists():
                die()
            time.sleep(0.01)


class Job(hardy.Trainer):
    def configure_model(self):
        at("configure_model", self)
        return network()

    def train_dataloader(self):
        at("train_dataloader", self)
        if OPTIONS.get("stream"):
            return DataLoader(Shard(), 4)
        data = points()
        return DataLoader(data, 4, sampler=DistributedSampler(data))

    def val_dataloader(self):
        at("val_dataloader", self)
        return DataLoader(points(), 32)

    def configure_optimizers(self):
        at("configure_optimizers", self)
        if OPTIONS.get("zero"):
            from torch.distributed.optim import ZeroRedundancyOptimizer

            return ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.AdamW, lr=1e-3)
        return torch.optim.AdamW(self.model.parameters(), lr=1e-3)

    def configure_loggers(self):
        at("configure_loggers", self)

    def on_fit_start(self):
        at("on_fit_start", self)

    def training_step(self, batch):
        hold(self.step)
        exec(OPTIONS.get("training_step", ""), globals(), {"self": self})
        return self.validation_step(batch)["loss"]

    def validation_step(self, batch):
        return {"loss": nn.functional.mse_loss(self.model(batch[0]), batch[1])}

    def on_after_update(self):
        exec(OPTIONS.get("on_after_update", ""), globals(), {"self": self})


def lightning_job(cfg):
    import lightning

    from hardy.integrations.lightning import LightningTrainer

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters({"width": WIDTH})
            self.network = network()

        def prepare_data(self):
            at("prepare_data")

        def setup(self, stage):
            at("setup")
            self.data = points()
            self.hparams.samples = len(self.data)

        def on_fit_start(self):
            at("on_fit_start")

        def train_dataloader(self):
            return DataLoader(self.data, 4, shuffle=True)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-3)

        def training_step(self, batch):
            hold(self.global_step)
            return nn.functional.mse_loss(self.network(batch[0]), batch[1])

    return LightningTrainer(cfg, Module)


if __name__ == "__main__":
    if not OPTIONS.get("as_scheduled"):
        schedule._AIMED_SHARE = sys.float_info.max  # A snapshot after every step.
    before(Slot, "commit", "before_snapshot")
    before(Catalog, "commit", "before_checkpoint")
    at("script")
    settings = {"run_dir": "run", "max_steps": 20, "accelerator": "cpu", "checkpoint": {"every_steps": 1000}}
    job = (lightning_job if OPTIONS.get("lightning") else Job)(
        {"trainer": settings | OPTIONS.get("trainer", {})}
    )
    job.fit()
    weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in job.model.parameters()]
    weights = nn.utils.parameters_to_vector(weights).detach().cpu().numpy()
    note("end", weights=hashlib.sha256(weights.tobytes()).hexdigest())
    if OPTIONS.get("ends_group"):
        dist.destroy_process_group()
