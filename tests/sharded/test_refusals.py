"""What cannot be sharded, or not like that, is refused with its cause and the way on."""

import copy

import pytest
import torch
import torch.distributed as dist
from sharded.tools import Sharded
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import hardy
from hardy import compat


def tensor_parallel(model):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    return parallelize_module(
        model, init_device_mesh("cpu", (dist.get_world_size(),)), {"last": ColwiseParallel()}
    )


def with_method(name, method):
    return type("Changed", (Sharded,), {name: method})


def returning(change):
    return with_method("configure_model", lambda self: change(Sharded.configure_model(self)))


def with_pipeline(self):
    from torch.distributed.pipelining import PipelineStage

    self.stage = PipelineStage(model := Sharded.configure_model(self), self.rank, 2, torch.device("cpu"))
    return model


def with_zero(self):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.AdamW)


def clamping(self, batch):
    with torch.no_grad():
        self.model.last.weight.clamp_(-0.1, 0.1)
    return Sharded.training_step(self, batch)


def clamping_data(self, batch):
    self.model.first.weight.data.clamp_(-0.01, 0.01)
    return Sharded.training_step(self, batch)


@torch.no_grad()
def zeroing_a_row(self):
    self.model.first.weight[0].zero_()


def printing_on_one_rank(self):
    if self.rank == 0:
        print(self.model.first.weight.norm().item())


def sampling_first(self):
    if self.rank == 0:
        self.ema(torch.ones(2, 2, 4))
    Sharded.on_after_update(self)


def sharding(choose, **options):
    return with_method(
        "shard_model", lambda self, mesh: fully_shard(choose(self.model), mesh=mesh, **options)
    )


def on_cpu(model):
    fully_shard(model.last, mesh=init_device_mesh("cpu", (2,)))
    return model


CASES = {
    "a row changed in place": (with_method("on_after_update", zeroing_a_row), "fsdp", "Assign to it instead"),
    "item on one rank": (with_method("on_after_update", printing_on_one_rank), "fsdp", "call item() on all"),
    "data changed while gathered": (
        with_method("training_step", clamping_data),
        "fsdp",
        "while it was gathered",
    ),
    "torn weights": (with_method("on_after_update", sampling_first), "fsdp", "change the weights first"),
    "sharded without the setting": (returning(on_cpu), "ddp", "set trainer.strategy=fsdp"),
    "sharded too early": (returning(on_cpu), "fsdp", "in shard_model(self, mesh)"),
    "tensor parallel": (
        returning(tensor_parallel),
        "fsdp",
        "self.model.last.weight is split for tensor parallelism",
    ),
    "pipeline": (
        with_method("configure_model", with_pipeline),
        "ddp",
        "self.stage is for pipeline parallelism",
    ),
    "ZeRO": (with_method("configure_optimizers", with_zero), "fsdp", "shards the optimizer's state already"),
    "untied": (sharding(lambda model: model.tied), "fsdp", "has untied self.model.tied.weight"),
    "offloaded": (
        sharding(lambda model: model.last, offload_policy=CPUOffloadPolicy(False)),
        "fsdp",
        "CPUOffloadPolicy",
    ),
    "sparse": (
        returning(lambda _: nn.Embedding(4, 4, sparse=True)),
        "fsdp",
        "self.model has sparse gradients",
    ),
    "two types": (
        returning(lambda model: (model.last.double(), model)[1]),
        "fsdp",
        "float32 and torch.float64",
    ),
    "changed while gathered": (
        with_method("training_step", clamping),
        "fsdp",
        "changed in place while it was gathered",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_refused_by_name(sharded, case):
    trainer, strategy, message = CASES[case]
    outcome = sharded(trainer, trainer__strategy=strategy).attempt(2)
    assert outcome.code == 2 and message in outcome.log, outcome.log


def test_a_late_copy_of_the_model_gets_advice(sharded):
    outcome = sharded(with_method("on_fit_start", lambda self: copy.deepcopy(self.model))).attempt(2)
    assert outcome.code == 1 and "Make the copy in configure_model()" in outcome.log


def test_a_shard_size_must_divide_the_ranks(sharded):
    outcome = sharded(trainer__shard_size=2).attempt(3)
    assert outcome.code == 2 and "does not divide the job's 3 ranks. Set it to one of 3" in outcome.log


@pytest.mark.parametrize(
    "settings", [{"strategy": "tp"}, {"strategy": "pipeline"}, {"tensor_parallel_size": 2}]
)
def test_the_settings_of_other_parallelism_are_refused(settings, capfd):
    with pytest.raises(SystemExit, match="2"):
        hardy.Trainer({"trainer": settings})
    assert "Tensor and pipeline parallelism are not supported" in capfd.readouterr().err


def test_an_old_torch_is_refused_at_the_start(monkeypatch, capfd):
    monkeypatch.setattr(compat, "VERSION", (2, 8))
    with pytest.raises(SystemExit, match="2"):
        hardy.Trainer({"trainer": {"strategy": "fsdp"}})
    assert "trainer.strategy=fsdp needs torch 2.9 or later" in capfd.readouterr().err
