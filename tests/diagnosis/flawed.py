"""A script whose flaws are chosen on its command line. It logs every micro-batch that its steps see."""

import ctypes
import json
import os
import random
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, get_worker_info

import hardy


def flawed(cfg, flaw, *indices):
    return any(index in cfg.get(flaw, ()) for index in indices) and not Path("mended").exists()


class Points(Dataset):
    def __init__(self, cfg, indices):
        self.cfg, self.indices, self.shift = cfg, indices, 0

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, place):
        index = self.indices[place]
        assert get_worker_info() is None or self.is_open
        if flawed(self.cfg, "unreadable", index):
            raise ValueError(f"file {index} is truncated")
        if flawed(self.cfg, "segfault", index):
            ctypes.string_at(0)
        if flawed(self.cfg, "hangs", index):
            time.sleep(3600)
        x = torch.randn(5 if flawed(self.cfg, "odd", index) else 4) + np.random.rand() + random.random()
        return {"x": x * torch.nan if flawed(self.cfg, "nan", index) else x + self.shift, "index": index}


class Stream(IterableDataset):
    def __init__(self, points):
        self.points = points

    def __iter__(self):
        worker = get_worker_info()
        for place in range(worker.id if worker else 0, len(self.points), worker.num_workers if worker else 1):
            yield None if flawed(self.points.cfg, "absent", place) else self.points[place]


class Buckets:
    """Batches of any size, and epochs of any length."""

    def __iter__(self):
        order = torch.randperm(24).tolist()
        while order:
            size = random.choice([2, 3, 4, 6]) if len(order) > 7 else len(order)
            yield [order.pop() for _ in range(size)]


def open_files(_):
    Points.is_open = True


def mix(samples):
    batch = default_collate(samples)
    return batch | {"x": batch["x"] + torch.rand(()) + random.random()}


class Flawed(hardy.Trainer):
    def configure_model(self):
        self.state["epochs"] = 0
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))

    def configure_optimizers(self):
        if not self.cfg.get("critic"):
            return torch.optim.SGD(self.model.parameters(), 0.01)
        steps = {0: self.training_step, 3: self.critic_step}
        return [{"optimizer": torch.optim.Adam(self.model[n].parameters()), "step": steps[n]} for n in steps]

    def train_dataloader(self):
        kind = self.cfg.get("loader")
        indices = range(24 - 8 * self.rank) if kind == "sharded" else range(24)
        self.points = Points(self.cfg, [index + 100 * self.rank * (kind == "sharded") for index in indices])
        options = {"num_workers": self.cfg.get("workers", 0), "collate_fn": mix, "worker_init_fn": open_files}
        if kind == "stream":
            return DataLoader(Stream(self.points), 4, **options)
        if kind == "buckets":
            return DataLoader(self.points, batch_sampler=Buckets(), **options)
        return DataLoader(self.points, self.cfg.get("batch_size", 4), shuffle=True, **options)

    def val_dataloader(self):
        return {"held": DataLoader(Points(self.cfg, range(50, 62)), 3)}

    def on_epoch_start(self):
        self.state["epochs"] += 1
        self.points.shift = self.epoch

    def loss(self, name, batch):
        indices, cfg = batch["index"].tolist(), self.cfg
        loss = self.model(batch["x"]).square().mean()
        row = {"in": name, "step": self.step, "rank": self.rank, "epoch": self.epoch, "indices": indices}
        row |= {"x": batch["x"].tolist(), "draw": torch.rand(()).item(), "loss": loss.item()}
        with open(os.environ["SEEN"], "a") as seen:
            seen.write(json.dumps(row | {"epochs": self.state["epochs"]}) + "\n")
        with open(f"{self.run_dir}/notes.txt", "a") as notes:
            notes.write("A script may keep files of its own in the run folder.\n")
        if flawed(cfg, "raises", *indices) and name == cfg.get("raises_in", name):
            raise RuntimeError(f"a label is out of range, in a batch of {len(indices)}")
        if cfg.get("pair") and set(cfg.pair) <= set(indices):
            raise KeyError("two of a kind")
        if flawed(cfg, "aborts", *indices):
            os.abort()
        if flawed(cfg, "asserts", *indices):
            raise RuntimeError("CUDA error: device-side assert triggered")
        return loss + (loss * 0).sqrt() if flawed(cfg, "steep", *indices) else loss

    def training_step(self, batch):
        return self.loss("train", batch)

    def critic_step(self, batch):
        return self.loss("critic", batch)

    def validation_step(self, batch):
        return {"loss": self.loss(self.val_name, batch)}


if __name__ == "__main__":
    cfg = hardy.load_config()
    Path(cfg.trainer.run_dir).mkdir(parents=True, exist_ok=True)
    Path(cfg.trainer.run_dir, "started.txt").write_text(str(time.time()))
    if cfg.get("validates_first"):
        print(Flawed(cfg).validate()["val/held/loss"])
    trainer = Flawed(cfg)
    try:
        trainer.fit()
    finally:  # A replay must not get here, even if it ends with an error.
        Path("published").write_text(str(time.time()))
