"""`trainer.init_from`, and the names under which weights are saved."""

import argparse
import collections
import json
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import Toy, send
from harness.toy import Net
from omegaconf import OmegaConf
from safetensors.torch import load_file, save_file
from torch import nn

from hardy.checkpoint.weights import load_matching, read_weights
from hardy.errors import UsageError


def load(model, path):
    return load_matching(model, read_weights(str(path)), str(path)).account


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


def assert_equal(one, other):
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: weights,
        lambda weights: prefixed("module.", weights),
        lambda weights: prefixed("module._orig_mod.", weights),
        lambda weights: {
            "model": weights,
            "epoch": 3,
            "best": np.float64(0.5),
            "args": argparse.Namespace(a=1),
        },
        lambda weights: {"model_state_dict": weights, "history": collections.defaultdict(list, loss=[1.0])},
    ],
)
def test_a_pt_file_loads_whatever_wrapped_it(tmp_path, wrap):
    weights, model = Net(8).state_dict(), Net(8)
    torch.save(wrap(weights), tmp_path / "weights.pt")
    assert "\n" not in load(model, tmp_path / "weights.pt")
    assert_equal(model.state_dict(), weights)


def test_safetensors_load_as_a_file_a_folder_and_shards(tmp_path):
    weights = Net(8).state_dict()
    for folder in ("whole", "sharded"):
        (tmp_path / folder).mkdir()
    save_file(weights, tmp_path / "whole/model.safetensors")
    files = {name: f"{name.partition('.')[0]}.safetensors" for name in weights}
    for file in set(files.values()):
        save_file({name: weights[name] for name in files if files[name] == file}, tmp_path / "sharded" / file)
    (tmp_path / "sharded/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    for place in ("whole/model.safetensors", "whole", "sharded"):
        load(model := Net(8), tmp_path / place)
        assert_equal(model.state_dict(), weights)


def test_a_checkpoint_of_lightning_s_own_trainer_loads(tmp_path):
    import lightning
    from lightning.fabric.utilities.data import AttributeDict

    class Module(lightning.LightningModule):
        def __init__(self, **settings):
            super().__init__()
            self.save_hyperparameters()
            self.net = Net(8)

    module = Module(cfg=OmegaConf.create({"a": {"b": [1]}}), root=Path("data"), more=AttributeDict(a=1))
    trainer = lightning.Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.strategy.connect(module)
    trainer.save_checkpoint(tmp_path / "last.ckpt", weights_only=False)
    model = Net(8)
    assert "\n" not in load(model, tmp_path / "last.ckpt")
    assert_equal(model.state_dict(), module.net.state_dict())


class MakesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_no_code_in_the_file_is_run(tmp_path):
    torch.save({"state_dict": Net(8).state_dict(), "extra": MakesFile(tmp_path / "ran")}, tmp_path / "a.pt")
    load(Net(8), tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_a_tied_weight_saved_once_is_not_missed(tmp_path):
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4, bias=False))
    model[1].weight = model[0].weight
    save_file({"0.weight": torch.ones(4, 2)}, tmp_path / "tied.safetensors")
    assert "Not in the file" not in load(model, tmp_path / "tied.safetensors")
    assert model[1].weight.eq(1).all()


def test_what_is_no_weights_is_refused_by_cause(tmp_path):
    torch.save(Net(8), tmp_path / "module.pt")
    torch.save(Net(8).state_dict(), tmp_path / "whole.pt")
    for name in ("cut.pt", "cut.safetensors"):
        (tmp_path / name).write_bytes((tmp_path / "whole.pt").read_bytes()[:900])
    (tmp_path / "empty.ckpt").touch()
    causes = {"module.pt": "needs a state_dict", "missing.pt": "there is nothing at"}
    for name, cause in (
        causes | dict.fromkeys(("cut.pt", "cut.safetensors", "empty.ckpt"), "cannot be read")
    ).items():
        with pytest.raises(UsageError, match=cause):
            load(Net(8), tmp_path / name)


def test_a_run_lists_unmatched_keys_and_needs_the_file_only_once(jobs, tmp_path):
    weights = Net(8).state_dict() | {"last.weight": torch.zeros(5, 32), "old_head.weight": torch.zeros(1)}
    del weights["last.bias"]
    torch.save(weights, tmp_path / "start.pt")
    job = jobs(lr=0.0, trainer__init_from=str(tmp_path / "start.pt"), trainer__max_steps=3)
    assert job.attempt(2, [send(signal.SIGTERM, 0, step=0)]).code == 75
    for line in (
        "Not in the file: last.bias",
        "Of another shape: last.weight",
        "Not in the model: old_head.weight",
    ):
        assert job.log.count(line) == 1
    (tmp_path / "start.pt").unlink()
    assert torch.equal(job.run(2).tensors["first.0.weight"], weights["first.0.weight"])


def test_a_run_fails_when_no_key_matches(jobs, tmp_path):
    torch.save(nn.GRU(2, 2).state_dict(), tmp_path / "other.pt")
    job = jobs(trainer__init_from=str(tmp_path / "other.pt"))
    assert job.run(2).code == 2
    assert "weight_ih_l0" in job.status["reason"]
    assert "first.0.weight" in job.status["reason"]
    assert not job.trace


class Wrapped(Toy):
    def configure_model(self):
        model = super().configure_model()
        model.first = torch.compile(model.first, backend="eager")
        return model


def test_a_part_that_the_user_compiled_is_saved_under_its_plain_name(jobs):
    job = jobs(Wrapped, trainer__max_steps=2)
    assert "first._orig_mod.0.weight" in job.run(1).tensors
    assert "_orig_mod" not in (job.checkpoints[-1] / "manifest.json").read_text()
    job.trainer = Toy
    assert job.run(1, trainer__max_steps=3).result["step"] == 3


class Distilling(Toy):
    def configure_model(self):
        self.teacher = Net(8).requires_grad_(False).eval()
        return super().configure_model()

    def training_step(self, batch):
        return super().training_step(batch | {"y": self.teacher(batch["x"])})


def test_a_frozen_teacher_that_is_left_out_is_built_again(jobs):
    calm, stopped = (
        jobs(Distilling, trainer__checkpoint__exclude=["teacher"], trainer__max_steps=3) for _ in range(2)
    )
    assert stopped.run(1, [send(signal.SIGTERM, step=1)]).state == calm.run(1).state
    assert not any(
        "teacher" in name for name in load_file(next(stopped.checkpoints[-1].glob("*.safetensors")))
    )


class FrozenBackbone(Toy):
    def configure_model(self):
        model = super().configure_model()
        model.first[0].requires_grad_(False)
        return model

    def configure_optimizers(self):
        return torch.optim.AdamW(p for p in self.model.parameters() if p.requires_grad)


def test_a_frozen_part_that_is_left_out_comes_from_init_from_again(jobs, tmp_path):
    save_file(weights := Net(8).state_dict(), file := tmp_path / "pretrained.safetensors")
    changes = {"trainer.init_from": str(file), "trainer.checkpoint.exclude": ["model.first.0"]}
    calm, stopped = (jobs(FrozenBackbone, trainer__max_steps=3, **changes) for _ in range(2))
    outcome = stopped.run(2, [send(signal.SIGTERM, 0, step=1)])
    assert torch.equal(outcome.tensors["first.0.weight"], weights["first.0.weight"])
    assert outcome.state == calm.run(2).state and "WARNING" not in outcome.log
    file.unlink()
    outcome = stopped.run(2, trainer__max_steps=4)
    assert outcome.result["step"] == 4 and "has no weights any more" in outcome.log
