"""No rank ever holds the whole model."""

import ctypes
import resource

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader

import hardy

LAYERS, WIDTH = 48, 1024
MODEL_BYTES = 4 * LAYERS * WIDTH**2
CFG = {"trainer": {"max_steps": 1}}


class MallocInfo(ctypes.Structure):
    _fields_ = [("values", ctypes.c_size_t * 10)]


def allocated():
    """What malloc has handed out, from its heaps and by mmap."""
    (read := ctypes.CDLL(None).mallinfo2).restype = MallocInfo
    values = read().values
    return values[4] + values[7]


def peak_resident():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def network():
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS)))


class Large(hardy.Trainer):
    def configure_model(self):
        self._found = {"start": -peak_resident()}
        with torch.device("meta"):
            return network()

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), 0.1)

    def train_dataloader(self):
        return DataLoader(torch.ones(4, WIDTH), 1)

    def on_fit_start(self):
        self._found["start"] += peak_resident()

    def training_step(self, batch):
        before, loss = allocated(), self.model(batch).square().mean()
        self._found["forward"] = allocated() - before
        return loss


def shares_of_the_model(trainer):
    trainer.fit()
    return {name: size / MODEL_BYTES for name, size in trainer._found.items()}


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_neither_the_start_nor_a_forward_pass_under_autocast_takes_a_models_worth(
    sharded, tmp_path, is_pretrained
):
    changes = {"trainer.precision": "bf16-mixed"}
    if is_pretrained:
        save_file(network().state_dict(), tmp_path / "model.safetensors")
        changes = {"trainer.init_from": str(tmp_path / "model.safetensors")}
    for found in sharded(Large, CFG, **changes).run(4, action=shares_of_the_model).returned:
        assert found["start"] < 0.6  # A quarter for the shard, and the libraries' code as it is first run.
        assert found["forward"] < 0.25  # Autocast's copies of the weights would take a half.
