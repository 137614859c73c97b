"""What every job trains, and the log that it keeps for the benchmark.

Each `*_job.py` has `train(workload)`. To put a fault into all of them, subclass `Workload`.
"""

import argparse
import hashlib
import json
import os
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

FEATURES, CLASSES = 64, 10
DIGEST_EVERY = 50
_TINY = {"batch_size": 32, "samples": 4096, "widths": (256,)}


@dataclass
class Workload(torch.utils.data.Dataset):
    folder: Path
    steps: int
    checkpoint_every: int
    batch_size: int = 128
    samples: int = 50_000
    widths: tuple[int, ...] = (512, 512, 512, 512)

    @classmethod
    def from_command_line(cls) -> "Workload":
        parser = argparse.ArgumentParser()
        parser.add_argument("folder", type=Path)
        parser.add_argument("--steps", type=int, default=10**8)
        parser.add_argument("--checkpoint-every", type=int, default=50)
        parser.add_argument("--tiny", action="store_true")
        given = vars(parser.parse_args())
        return cls(**(_TINY if given.pop("tiny") else {}), **given)

    def __post_init__(self) -> None:
        self._inputs = torch.randn(self.samples, FEATURES, generator=torch.Generator().manual_seed(0))
        self._labels = self._inputs[:, :CLASSES].argmax(1)

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self._inputs[index], self._labels[index]

    def model(self) -> nn.Module:
        hidden = [
            layer for pair in pairwise((FEATURES, *self.widths)) for layer in (nn.Linear(*pair), nn.GELU())
        ]
        return nn.Sequential(*hidden, nn.Dropout(0.1), nn.Linear(self.widths[-1], CLASSES))

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=1e-3)

    def loss(self, model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        inputs, labels = batch
        return F.cross_entropy(model(inputs), labels)

    def finished(self, step: int, model: nn.Module) -> None:
        """After each update, on every rank. `step` counts that update."""
        rank = int(os.environ.get("RANK", 0))
        line = {"time": time.time(), "step": step, "rank": rank, "pid": os.getpid(), "weights": None}
        if rank == 0 and (step % DIGEST_EVERY == 0 or step == self.steps):
            weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
            line["weights"] = hashlib.sha256(weights).hexdigest()
        with open(self.folder / "steps.jsonl", "a") as log:
            log.write(json.dumps(line) + "\n")
