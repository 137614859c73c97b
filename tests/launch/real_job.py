"""A real trainer. FAULTS lists `action:rank:step`; each fires once, in that step's forward pass."""

import json
import os
import signal
import socket
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import hardy

STEPS = 24


def note(kind, **values):
    attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
    with open("notes.jsonl", "a") as notes:
        notes.write(
            json.dumps({"kind": kind, "attempt": attempt, "host": socket.gethostname()} | values) + "\n"
        )


class Points(Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        return torch.arange(4.0).add(index).sin() + torch.randn(4) / 10, index % 3


class Job(hardy.Trainer):
    has_paused = False

    def configure_model(self):
        return nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 3))

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)

    def train_dataloader(self):
        method = os.environ.get("WORKERS")
        return DataLoader(
            Points(), 4, shuffle=True, num_workers=int(bool(method)), multiprocessing_context=method
        )

    def on_fit_start(self):
        note("fit", rank=self.rank, size=self.world_size, step=self.step)

    def training_step(self, batch):
        for fault in os.environ.get("FAULTS", "").split():
            action, rank, step = fault.split(":")
            if (int(rank), int(step)) == (self.rank, self.step) and not Path(f"fired-{fault}").exists():
                Path(f"fired-{fault}").touch()
                note("fault", rank=self.rank, step=self.step)
                getattr(self, action)()
        if self.has_paused or self.world_size == 1:
            time.sleep(1)  # Or it might finish before the signal or the node that the test has sent.
        return nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def kill(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def pause(self):
        self.has_paused = True
        while not Path("go").exists():
            time.sleep(0.01)


if __name__ == "__main__":
    settings = {
        "run_dir": os.environ.get("RUN", "run"),
        "max_steps": STEPS,
        "checkpoint": {"every_steps": 1000},
    }
    job = Job({"trainer": settings | {"accelerator": "cpu", "global_batch_size": 8}})
    job.fit()
    note("end", rank=job.rank, weights=nn.utils.parameters_to_vector(job.model.parameters()).tolist())
