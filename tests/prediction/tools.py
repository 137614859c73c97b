"""A trainer that only predicts, and a job that runs it."""

from pathlib import Path

import pyarrow.parquet as pq
import torch
from harness import Job, at, faults
from torch import nn
from torch.utils.data import DataLoader, Dataset

import hardy
from hardy.rundir.events import read_event_rows
from hardy.rundir.json_files import read_json
from hardy.rundir.storage import open_folder

DEFAULTS = {
    "size": 200,
    "batch_size": 8,
    "num_workers": 0,
    "trainer": {"faults": {"outage_timeout": 5}, "checkpoint": {"every_steps": 5}},
}


class Points(Dataset):
    def __init__(self, size):
        self.size, self.plan = size, faults.active

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.plan.at("sample", index=index)
        return {"x": torch.tensor([index % 7, index % 11, index / 1000, 1.0]), "id": index}


def make_model():
    torch.manual_seed(1)
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh()) for _ in range(2)]
    return nn.Sequential(*blocks, nn.Linear(4, 3))


class Embedder(hardy.Trainer):
    def configure_model(self):
        return at("configure", make_model())

    def predict_dataloader(self):
        cfg = self.cfg
        return DataLoader(Points(cfg.size), cfg.batch_size, True, num_workers=cfg.num_workers, drop_last=True)

    def predict_step(self, batch):
        ids = batch["id"].tolist()
        at("step")
        for index in set(ids):
            at("predict", index=index)
        found = {
            "vector": self.model(batch["x"]),
            "name": [f"n{i}" for i in ids],
            "noise": torch.rand(len(ids)),
        }
        return at("returned", found, index=ids[0])


class Learner(Embedder):
    def train_dataloader(self):
        return at("train loader", DataLoader(Points(32), 4))

    def configure_optimizers(self):
        return at("optimizers", torch.optim.SGD(self.model.parameters(), lr=0.1))

    def training_step(self, batch):
        return at("forward", self.model(batch["x"]).square().mean(), step=self.step)


def plain_loop(model, size, batch_size):
    with torch.no_grad():
        return torch.cat(
            [model.eval()(batch["x"]) for batch in DataLoader(Points(size), batch_size)]
        ).tolist()


class Predicting(Job):
    def __init__(self, folder, trainer=Embedder, **changes):
        super().__init__(folder, trainer, DEFAULTS, **changes)
        self.output = str(self.folder / "out")

    def start(self, ranks=1, faults=None, *, checkpoint=None, **options):
        output = self.output
        options.setdefault("action", lambda trainer: trainer.predict(output, checkpoint))
        return super().start(ranks, faults, **options)

    @property
    def table(self):
        return pq.read_table(self.output)

    @property
    def indices(self):
        return self.table["index"].to_pylist()

    @property
    def parts(self):
        return sorted(Path(self.output).glob("*.parquet"))

    @property
    def files(self):
        return {file: file.read_bytes() for file in Path(self.output).rglob("*") if file.is_file()}

    @property
    def status(self):
        return read_json(open_folder(self.output) / "_hardy", "status.json")

    def events(self, *kinds):
        rows = sorted(read_event_rows(open_folder(self.output) / "_hardy"), key=lambda row: row["time"])
        return [row for row in rows if row["kind"] in kinds]


def without(size, *left_out):
    return [index for index in range(size) if index not in left_out]
