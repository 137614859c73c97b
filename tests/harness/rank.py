"""What runs in a forked rank. The fork server imports this module, and so everything heavy."""

import gc
import multiprocessing
import os
import pickle
import sys

import numpy as np
import pytest  # noqa: F401  A rank imports its test's module.
import torch
import torch._dynamo  # Every optimizer imports it.

import hardy.trainer  # noqa: F401
from hardy.state.attributes import Attributes
from harness import faults

gc.freeze()


def whole(tensor):
    """On the CPU. For a sharded one, all ranks must call this."""
    return (tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()).cpu()


def plain(value):
    """State in a form that `==` compares bit for bit."""
    if isinstance(value, torch.Tensor):
        tensor = whole(value).to_dense().contiguous()
        return str(tensor.dtype), tuple(tensor.shape), tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return value.tolist()
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def fit(trainer):
    result = trainer.fit()
    attributes = Attributes(vars(trainer), managed=trainer.optimizers)
    state = {name: item.state_dict() for name, item in attributes.stateful().items()}
    state["optimizers"] = [
        getattr(optimizer, "optim", optimizer).state_dict() for optimizer in trainer.optimizers
    ]
    state |= {"state": trainer.state, "rank_state": trainer.rank_state, "updates": trainer.updates}
    state |= {"result": vars(result) | {"run_dir": None}}
    return {
        "state": plain(state),
        "tensors": {k: whole(v).clone() for k, v in trainer.model.state_dict().items()},
    }


def main(payload, environment, folder, rank):
    os.setpgid(0, 0)
    log = os.open(f"{folder}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    sys.argv = ["train.py"]
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    faults.active, kind, cfg, before, action = pickle.loads(payload)
    if before is not None:
        before()
    returned = action(kind(cfg))
    with open(f"{folder}/returned-{rank}", "wb") as file:
        pickle.dump(returned, file)
