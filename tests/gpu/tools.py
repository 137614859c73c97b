"""A trainer for GPUs, and the faults that only a GPU has."""

import os
import shutil
import sys
from pathlib import Path

import torch
from harness import Fault, Samples, Toy, at
from torch.utils.data import DataLoader

EMULATE = Path(__file__).parents[1] / "fakecuda/run"
RARE_SAVES = {"trainer.checkpoint.every_steps": 1000}
ASSERT, ECC = 1, 2


def why_no_emulator():
    if torch.version.cuda or torch.version.hip:
        return "the emulated GPU needs a CPU build of torch"
    return (
        None
        if shutil.which("c++")
        else "the emulated GPU needs a C++ compiler, and there is no c++ on the PATH"
    )


def be_deterministic():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)


class OnGpu(Toy):
    def configure_model(self):
        be_deterministic()
        return super().configure_model()

    def train_dataloader(self):
        samples = Samples(self.cfg.size)
        return DataLoader(samples, self.cfg.batch_size, shuffle=True, num_workers=1, pin_memory=True)

    def trace(self, batch):
        """The toy's own would wait for the device."""

    def on_before_update(self):
        at("before update", self, step=self.step)


class Plain(OnGpu):
    """Without the hook that costs a second wait."""

    on_before_update = Toy.on_before_update


def emulator():
    """The emulator's counters and switches, in a rank."""
    return sys.modules["fakecuda"].state


def occupy_gpu(seconds):
    """A kernel that only spins, for about so long."""
    torch.cuda._sleep(int(seconds * 2e9))


def on_gpu(effect, rank=None, place="forward", **when):
    """A fault that calls `effect()`."""
    return Fault(place, lambda value: (effect(), value)[1], rank, **when)


def sticky(code, rank=None, place="forward", **when):
    return on_gpu(lambda: setattr(emulator(), "sticky", code), rank, place, **when)


def hung_kernel(rank=None, place="forward", **when):
    def hang():
        if "fakecuda" in sys.modules:
            emulator().stuck[0] = 1
        else:
            occupy_gpu(600)

    return on_gpu(hang, rank, place, **when)


def resumed_at(job):
    return [event["step"] for event in job.events("start")[1:]]


def crashes(job, *fields):
    return [tuple(event[field] for field in fields) for event in job.events("end") if event["crashed"]]
