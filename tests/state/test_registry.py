"""The registry by itself, with no job and no checkpoint folder."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from hardy.errors import UsageError
from hardy.progress import Progress
from hardy.state import codec
from hardy.state.attributes import Attributes
from hardy.state.lock import StateLock
from hardy.state.registry import StateRegistry
from hardy.step.precision import Precision
from hardy.step.schedulers import Schedulers

CPU = torch.device("cpu")


class InMemory:
    """A `StateSource`."""

    def __init__(self, captured):
        self.replicated, *self.ranks = json.loads(json.dumps([captured.replicated, captured.own]))
        self._tensors = {
            k: t.clone() for k, t in (captured.replicated_tensors | captured.own_tensors).items()
        }

    def shape_of(self, key):
        return list(self._tensors[key].shape)

    def load(self, tree, into, device):
        def tensor(key):
            return into[key].detach().copy_(self._tensors[key]) if key in into else self._tensors[key].clone()

        return codec.decode(tree, tensor)


class Training:
    def __init__(self, seed, width=4):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width))
        self.state, self.rank_state, self.generator = {"seen": 0}, {"sums": []}, torch.Generator()
        self.generator.manual_seed(seed)
        self.optimizer, self.progress = torch.optim.AdamW(self.model.parameters()), Progress()
        context = SimpleNamespace(peers=SimpleNamespace(rank=0, size=1), device=CPU, progress=self.progress)
        self.registry = StateRegistry(
            context,
            Attributes(vars(self), managed=[self.optimizer]),
            StateLock(CPU),
            optimizers=[self.optimizer],
            schedulers=Schedulers([]),
            scaler=Precision("32-true", CPU, None),
            stream=None,
            is_data_sharded=False,
        )

    def forward(self):
        batch = torch.randn(5, 3, generator=self.generator)
        self.state["seen"] += len(batch)
        self.rank_state["sums"].append(batch.sum().item())
        return self.model(batch).pow(3).mean()

    def step(self):
        self.forward().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.progress.step += 1

    def restore(self, source):
        self.registry.apply(self.registry.read(source), config_changed=False)

    def outcome(self):
        """Everything, after two more steps."""
        self.step()
        self.step()
        weights = {name: tensor.tolist() for name, tensor in self.model.state_dict().items()}
        return weights, self.state, self.rank_state, self.progress.step


@pytest.fixture
def trained():
    training = Training(seed=0)
    training.step()
    return training


@pytest.fixture
def undisturbed():
    training = Training(seed=0)
    training.step()
    return training.outcome()


def test_a_state_is_restored_from_memory(trained, undisturbed):
    other = Training(seed=1)
    other.restore(InMemory(trained.registry.capture()))
    assert other.outcome() == undisturbed


def test_a_step_is_undone(trained, undisturbed):
    trained.registry.begin_step()
    trained.forward()
    trained.registry.undo_step()
    assert trained.outcome() == undisturbed


def test_a_capture_in_the_middle_of_a_step_leaves_that_step_out(trained, undisturbed):
    trained.registry.begin_step()
    trained.forward()
    other = Training(seed=1)
    other.restore(InMemory(trained.registry.capture(before_step=True)))
    assert other.outcome() == undisturbed


def test_a_source_that_does_not_fit_is_refused_by_name(trained):
    with pytest.raises(UsageError, match=r"model\.0\.weight has shape \[6, 3\], and had \[4, 3\]"):
        Training(seed=0, width=6).restore(InMemory(trained.registry.capture()))
