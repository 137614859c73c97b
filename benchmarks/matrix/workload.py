"""The job that every framework trains, with its fault, and the log from which it is judged."""

import hashlib
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from matrix.faults import Fault
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset, TensorDataset

RANKS, GLOBAL_BATCH, STEPS_PER_EPOCH, EPOCHS = 2, 32, 16, 3
SAMPLES = GLOBAL_BATCH * STEPS_PER_EPOCH
CHECKPOINT_EVERY = 10
FAULTY_STEP = 25
"""Steps finished when a fault strikes: halfway between two checkpoints, inside an epoch."""
STEP_SECONDS = 0.05
"""A sleep that stands for the device's work."""


@dataclass
class Workload(Dataset):
    folder: Path
    fault: Fault
    timeout: float
    victim: int | None = None
    """The sample that a fault in the data strikes."""

    def __post_init__(self) -> None:
        inputs = torch.randn(SAMPLES + self.fault.val_samples, 64, generator=torch.Generator().manual_seed(0))
        labels = inputs[:, :10].argmax(1)
        self._inputs, self._labels = inputs[:SAMPLES], labels[:SAMPLES]
        self.validation_set = TensorDataset(inputs[SAMPLES:], labels[SAMPLES:])
        self.run_dir = self.folder / "run"

    @property
    def rank(self) -> int:
        return int(os.environ["RANK"])

    @property
    def batch_size(self) -> int:
        return GLOBAL_BATCH // int(os.environ["WORLD_SIZE"])

    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor, int]:
        inputs, fault = self._inputs[index], self.fault
        if index == self.victim and fault.in_sample and (fault.always or self._is_due_once()):
            self.note("fired")
            inputs = fault.in_sample(inputs)
        return inputs, self._labels[index], index

    def _is_due_once(self) -> bool:
        """The sample is spared in the first epoch, so that it fails near the faulty step."""
        return not self.notes("fired") and any(n["step"] >= STEPS_PER_EPOCH for n in self.notes("update"))

    def model(self) -> nn.Module:
        hidden = [nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Dropout(0.1)]
        return nn.Sequential(*hidden, nn.Linear(256, 10))

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=1e-3)

    def loss(self, model: nn.Module, batch: list[torch.Tensor], step: int) -> torch.Tensor:
        """`step` is the number of steps before this one."""
        inputs, labels, indices = batch
        self._in_flight = {"step": step, "indices": indices.tolist(), "before": _digest(model)}
        time.sleep(STEP_SECONDS)
        is_due = step == FAULTY_STEP and self.rank in self.fault.ranks and self.fault.in_step
        if is_due and not any(note["rank"] == self.rank for note in self.notes("fired")):
            self.note("fired")
            self.fault.in_step()
        return F.cross_entropy(model(inputs), labels)

    def validation_losses(self, model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        return F.cross_entropy(model(batch[0]), batch[1], reduction="none")

    def updated(self, model: nn.Module) -> None:
        # A few of the weights, by which to find them in a checkpoint of any format.
        mark = next(model.parameters()).detach().numpy().tobytes()[:32].hex()
        self.note("update", **self._in_flight, after=_digest(model), mark=mark)

    @torch.no_grad()
    def finished(self, model: nn.Module, reported_loss: float) -> None:
        true_loss = self.validation_losses(model.eval(), self.validation_set.tensors).mean().item()
        self.note(
            "end",
            weights=_digest(model),
            is_finite=all(parameter.isfinite().all() for parameter in model.parameters()),
            validation_error=abs(reported_loss / true_loss - 1),
        )

    def note(self, kind: str, **values: object) -> None:
        where = {"rank": self.rank, "attempt": int(os.environ["TORCHELASTIC_RESTART_COUNT"])}
        with open(self.folder / f"{kind}.jsonl", "ab", buffering=0) as log:
            log.write(json.dumps(where | values).encode() + b"\n")

    def notes(self, kind: str) -> list[dict]:
        log = self.folder / f"{kind}.jsonl"
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def _digest(model: nn.Module) -> str:
    return hashlib.sha1(b"".join(p.detach().numpy().tobytes() for p in model.parameters())).hexdigest()
