"""What every job trains, and the log that it keeps for the benchmark.

Each `*_job.py` has `train(workload)`. To put a fault into all of them, subclass `Workload`.
"""

import argparse
import json
import os
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from xxhash import xxh3_128

FEATURES, CLASSES = 64, 10


class Block(nn.Sequential):
    """A transformer's MLP block. Without the skip connection, a deep model's gradients become slow denormals."""

    def __init__(self, width: int) -> None:
        super().__init__(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs + super().forward(inputs)


@dataclass(frozen=True)
class Size:
    batch_size: int
    samples: int
    widths: tuple[int, ...]
    blocks: int = 0
    learning_rate: float = 1e-3


SIZES = {
    "tiny": Size(32, 4096, (256,)),
    "small": Size(128, 50_000, (512, 512, 512, 512)),  # 0.8M parameters.
    "big": Size(
        8, 50_000, (512,), blocks=43, learning_rate=1e-5
    ),  # 90M parameters: 1 GiB with AdamW's state.
}


@dataclass
class Workload(torch.utils.data.Dataset):
    folder: Path
    size: Size
    steps: int
    checkpoint_every: int
    digest_every: int
    startup: float
    step_seconds: float
    zero: bool

    @classmethod
    def from_command_line(cls) -> "Workload":
        parser = argparse.ArgumentParser()
        parser.add_argument("folder", type=Path)
        parser.add_argument("--size", choices=SIZES, default="small")
        parser.add_argument("--steps", type=int, default=10**8)
        parser.add_argument("--checkpoint-every", type=int, default=50, help="steps; 0 lets hardy choose")
        parser.add_argument("--digest-every", type=int, default=0, help="steps between hashes of the weights")
        parser.add_argument("--startup", type=float, default=10, help="seconds to build the dataset")
        parser.add_argument("--step-seconds", type=float, default=0, help="the least time that a step takes")
        parser.add_argument("--zero", action="store_true", help="shard the optimizer's state; for hardy")
        given = vars(parser.parse_args())
        return cls(size=SIZES[given.pop("size")], **given)

    def __post_init__(self) -> None:
        self.batch_size = self.size.batch_size
        self.rank = int(
            os.environ.get("REPLICA_GROUP_ID") or os.environ.get("RANK", 0)
        )  # The first is torchft's.
        self._inputs = torch.randn(len(self), FEATURES, generator=torch.Generator().manual_seed(0))
        self._labels = self._inputs[:, :CLASSES].argmax(1)

    def __len__(self) -> int:
        return self.size.samples

    def __getitem__(self, index: int | torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self._inputs[index], self._labels[index]

    def dataset(self) -> "Workload":
        """Build the dataset. The wait stands for listing its files on shared storage."""
        time.sleep(self.startup)
        return self

    def model(self) -> nn.Module:
        widths = self.size.widths
        hidden = [layer for pair in pairwise((FEATURES, *widths)) for layer in (nn.Linear(*pair), nn.GELU())]
        blocks = [Block(widths[-1]) for _ in range(self.size.blocks)]
        return nn.Sequential(*hidden, *blocks, nn.Dropout(0.1), nn.Linear(widths[-1], CLASSES))

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        if self.zero:
            from torch.distributed.optim import ZeroRedundancyOptimizer  # Slow to import.

            return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=self.size.learning_rate)
        return torch.optim.AdamW(model.parameters(), lr=self.size.learning_rate)

    def loss(self, model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        began = time.time()
        inputs, labels = batch
        loss = F.cross_entropy(model(inputs), labels)
        # Only the forward pass is padded, so that whatever else the framework does still adds to the step.
        if (rest := began + self.step_seconds - time.time()) > 0:
            time.sleep(rest)
        return loss

    def finished(self, step: int, model: nn.Module) -> None:
        """After each update, on every rank. `step` counts that update."""
        line = {"time": time.time(), "step": step, "rank": self.rank, "pid": os.getpid()}
        if self.rank == 0 and self.digest_every and step % self.digest_every == 0:
            digest = xxh3_128()  # With no copy, the big model takes a few hundredths of a step.
            for parameter in model.parameters():
                digest.update(parameter.detach().numpy())
            line["weights"] = digest.hexdigest()
        with open(self.folder / "steps.jsonl", "a") as log:
            log.write(json.dumps(line) + "\n")
