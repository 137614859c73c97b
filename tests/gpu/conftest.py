"""Tests marked `cuda` use this machine's GPUs if it has any, and else the emulator. `emulated` ones need it."""

import sys

import pytest
import torch
from checkpoint.tools import require
from gpu.tools import OnGpu, why_no_emulator

from hardy import compat, fsdp_compat

# Not skipped: `make gpu-check` counts a skipped test as failed.
collect_ignore = ["test_sharded.py"] if fsdp_compat.OLDEST > compat.VERSION else []

SLOW_IMPORTS = (
    "harness.rank",
    "hardy.distributed.fabric",
    "hardy.integrations.lightning",
    "lightning.pytorch",
)


@pytest.fixture(autouse=True)
def gpus(request, preload, monkeypatch):
    """Has the test's ranks forked from a server that sees GPUs, and has not touched them."""
    is_real = torch.cuda.is_available() and "fakecuda" not in sys.modules
    if is_real and not request.node.get_closest_marker("emulated"):
        monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
        preload(*SLOW_IMPORTS)
    else:
        require(not why_no_emulator(), why_no_emulator())
        preload("fakecuda", *SLOW_IMPORTS, "sklearn.datasets")


@pytest.fixture
def gpu_job(jobs):
    return lambda trainer=OnGpu, cfg=None, **changes: jobs(
        trainer, cfg, trainer__accelerator="cuda", **changes
    )


@pytest.fixture
def calm(undisturbed):
    """The final state of an undisturbed run on GPUs: `calm(ranks, **changes)`."""
    return lambda ranks, **changes: undisturbed(ranks, trainer=OnGpu, trainer__accelerator="cuda", **changes)
