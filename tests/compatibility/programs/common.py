"""What the programs share: randomness, faults, and a report of their final state.

The programs run on every release and on today's code, so they use only hardy's documented interface.
"""

import hashlib
import json
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch

import hardy


def draw():
    """A number that depends on all three generators that hardy seeds."""
    return torch.rand(()).item() + float(np.random.rand()) + random.random()


def sample(index):
    x = torch.sin(torch.arange(4.0) * (index + 1))
    return x + 0.05 * draw(), x.sum()


def collate(samples):
    x, y = torch.utils.data.default_collate(samples)
    return x + 0.05 * draw(), y


class Samples(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size, self.shift = size, draw()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        x, y = sample(index)
        return x, y + self.shift


def network():
    nn = torch.nn
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 1), nn.Flatten(0)
    return nn.Sequential(*layers)


def config(**settings):
    return {"trainer": {"run_dir": "run", "accelerator": "cpu", "seed": 7} | settings}


def fires(fault, number):
    """Whether the variable `fault` names this step or sample. Faults stay out of the config, which must not change."""
    if os.environ.get(fault) != str(number):
        return False
    Path(f"fired-{fault}").touch()
    return True


def signal_at(step):
    """The last rank signals itself, at the step that the variable SIGTERM or SIGKILL names."""
    if torch.distributed.get_rank() != torch.distributed.get_world_size() - 1:
        return
    if fires("SIGTERM", step):
        os.kill(os.getpid(), signal.SIGTERM)
    if fires("SIGKILL", step):
        # Saves run in the background, and the tests count on the one of step 8.
        while not any(Path("run/checkpoints").glob("step-00000008-*/manifest.json")):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)


def bits(value):
    if hasattr(value, "state_dict"):
        return bits(value.state_dict())
    if isinstance(value, torch.Tensor):
        digest = hashlib.sha256(value.detach().numpy().tobytes()).hexdigest()[:16]
        return f"{value.dtype} {list(value.shape)} {digest}"
    if isinstance(value, dict):
        return {str(key): bits(item) for key, item in value.items()}
    return [bits(item) for item in value] if isinstance(value, list | tuple) else value


def report(trainer, result, **more):
    state = {
        "model": trainer.model,
        # Of a ZeroRedundancyOptimizer, this rank's shard.
        "optimizers": [getattr(optimizer, "optim", optimizer) for optimizer in trainer.optimizers],
        "state": trainer.state,
        "rank_state": trainer.rank_state,
        "updates": trainer.updates,
    }
    for name in ("step", "epoch", "metrics", "best_step", "best_value", "inexact_from"):
        state[name] = getattr(result, name)
    found = {"hardy": hardy.__file__, "bits": bits(state | more)}
    Path(f"report-{trainer.rank}.json").write_text(json.dumps(found))
