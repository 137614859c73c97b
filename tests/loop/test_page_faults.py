"""A resumed run on the CPU must not fault its gradients' memory in again in every step."""

import os
import platform
import resource
import subprocess
import sys
from itertools import pairwise
from statistics import median

import pytest
import torch
from harness import at, kill
from torch import nn
from torch.utils.data import DataLoader

import hardy

LAYERS, WIDTH = 32, 1024  # glibc leaves up to 64 MiB untrimmed.
GRADIENT_PAGES = LAYERS * WIDTH * WIDTH * 4 // resource.getpagesize()
CFG = {"trainer": {"max_steps": 14, "accelerator": "cpu", "checkpoint": {"every_steps": 4}}}

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The trimming is glibc's.")


class Wide(hardy.Trainer):
    def configure_model(self):
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)

    def train_dataloader(self):
        return DataLoader(torch.ones(64, WIDTH), 2)

    def training_step(self, batch):
        self.note(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt)
        return at("forward", self.model(batch).square().mean(), step=self.step)


def page_faults_a_step(trainer):
    counts = []
    trainer.note = counts.append
    trainer.fit()
    return median(after - before for before, after in pairwise(counts))


def test_a_resumed_run_keeps_its_gradients_memory_between_steps(jobs):
    job = jobs(Wide, CFG)
    job.attempt(faults=[kill(step=7)], action=page_faults_a_step)
    resumed = job.attempt(action=page_faults_a_step, trainer__checkpoint__every_steps=100)
    assert resumed.returned[0] < GRADIENT_PAGES / 100


PROBE = """
import resource
from hardy.allocator import keeping_freed_memory

def is_kept():
    for _ in range(2):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        blocks = [b"x" * 2**20 for _ in range(128)]
        del blocks
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 10

with keeping_freed_memory():
    print(is_kept())
print(is_kept())
"""


@pytest.mark.parametrize(
    ("variables", "is_kept"),
    [
        ({}, True),
        ({"MALLOC_TRIM_THRESHOLD_": "131072"}, False),
        ({"GLIBC_TUNABLES": "glibc.malloc.trim_threshold=131072"}, False),
    ],
)
def test_memory_is_kept_only_while_training_and_not_against_the_users_settings(variables, is_kept):
    output = subprocess.check_output([sys.executable, "-c", PROBE], env=os.environ | variables, text=True)
    assert output.split() == [str(is_kept), "False"]
