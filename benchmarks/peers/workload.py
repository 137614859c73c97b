"""What every job trains, and the log that it keeps for the benchmark.

Each `*_job.py` has `train(workload)`. To put a fault into all of them, subclass `Workload`.
"""

import argparse
import hashlib
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

FEATURES, WIDTH, CLASSES = 64, 512, 10
DIGEST_EVERY = 50


@dataclass
class Workload(torch.utils.data.Dataset):
    folder: Path
    steps: int
    checkpoint_every: int
    batch_size: int = 128
    samples: int = 50_000

    @classmethod
    def from_command_line(cls) -> "Workload":
        parser = argparse.ArgumentParser()
        parser.add_argument("folder", type=Path)
        parser.add_argument("--steps", type=int, default=10**8)
        parser.add_argument("--checkpoint-every", type=int, default=50)
        return cls(**vars(parser.parse_args()))

    def __post_init__(self) -> None:
        self._inputs = torch.randn(self.samples, FEATURES, generator=torch.Generator().manual_seed(0))
        self._labels = self._inputs[:, :CLASSES].argmax(1)

    def __len__(self) -> int:
        return self.samples

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self._inputs[index], self._labels[index]

    def model(self) -> nn.Module:
        hidden = [layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
        return nn.Sequential(nn.Linear(FEATURES, WIDTH), *hidden, nn.Dropout(0.1), nn.Linear(WIDTH, CLASSES))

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
