"""A model that is built on the meta device: initialised in place, or filled from `init_from`."""

import json

import fsspec
import pytest
import torch
from harness import kill
from safetensors.torch import save_file
from sharded.tools import HSDP, WIDTH, Blocks, Sharded
from torch import nn

UNTRAINED = {"meta": True, "quiet": True, "lr": 0.0, "trainer.max_steps": 1}


def test_the_initial_weights_do_not_repeat_and_are_the_same_in_every_layout(sharded):
    outcomes = [
        sharded(**UNTRAINED, **changes).run(ranks) for ranks, changes in [(1, {}), (3, {}), (4, HSDP)]
    ]
    first = outcomes[0].tensors
    for outcome in outcomes:
        torch.testing.assert_close(outcome.tensors, first, rtol=0, atol=0)
        assert outcome.state["ema"] == outcome.state["model"]
    drawn = [t for name, t in first.items() if "norm" not in name and name not in ("scale", "tied.weight")]
    values = torch.cat([tensor.flatten() for tensor in drawn])
    assert len(values.unique()) == len(values)
    assert torch.equal(first["first.weight"], first["tied.weight"]) and first["scale"] == 1
    assert 0.8 < first["first.weight"].abs().max() * 8**0.5 <= 1  # nn.Linear's bound, for the whole shape.
    assert not torch.equal(
        sharded(**UNTRAINED, trainer__seed=1).run(1).tensors["last.weight"], first["last.weight"]
    )


class Masked(Blocks):
    def __init__(self, is_complete):
        super().__init__()
        self.is_complete, self.extra = is_complete, nn.Parameter(torch.ones(WIDTH))
        self.register_buffer("mask", torch.ones(4), persistent=False)
        self.register_buffer("floor", torch.ones(4))

    def reset_parameters(self):
        super().reset_parameters()
        if self.is_complete:
            self.mask, self.floor = torch.arange(4.0), torch.full([4], -torch.inf)
            nn.init.normal_(self.extra)
            for block in self.blocks:
                nn.init.normal_(block.down.weight, std=0.01)

    def forward(self, x, step=None):
        return super().forward(x.maximum(self.floor) * self.mask, step)


class Masking(Sharded):
    def make_model(self):
        return Masked(self.cfg.get("complete", True))


def test_what_no_checkpoint_holds_is_initialised_again_on_a_resume(sharded):
    job = sharded(Masking, meta=True)
    outcome = job.run(3, [kill(1, step=6)])
    assert outcome.state == sharded(Masking, meta=True).run(3).state and not job.events("rollback")


def test_a_parents_reset_reaches_its_blocks(sharded):
    weights = sharded(Masking, **UNTRAINED).run(3).tensors
    values = torch.cat([weights[f"blocks.{number}.down.weight"].flatten() for number in range(3)])
    assert values.abs().max() < 0.05 and len(values.unique()) == len(values)


def test_a_tensor_that_nothing_sets_is_named(sharded):
    outcome = sharded(Masking, complete=False, **UNTRAINED).attempt(2)
    assert outcome.code == 2
    assert "model.extra" in outcome.log and "ema.mask" in outcome.log and "reset_parameters()" in outcome.log


def as_hugging_face_folder(weights, folder):
    folder.mkdir()
    names = [name for name in weights if name != "tied.weight"]
    files = {name: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(names)}
    for file in set(files.values()):
        save_file({name: weights[name] for name in names if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


@pytest.mark.parametrize("kind", ["folder", "remote folder", "pt", "sharded run"])
def test_init_from_fills_the_shards_and_the_frozen_copy(sharded, tmp_path, kind):
    weights, source, before = Blocks(is_noisy=False).state_dict(), tmp_path / "weights.pt", None
    if kind == "pt":
        torch.save({name: tensor.double() for name, tensor in weights.items()}, source)
    elif kind == "sharded run":
        earlier = sharded(quiet=True, trainer__max_steps=2)
        weights, source = earlier.run(2).tensors, earlier.run_dir
    else:
        source = folder = as_hugging_face_folder(weights, tmp_path / "pretrained")
    if kind == "remote folder":
        source = "memory://pretrained"

        def before():
            fsspec.filesystem("memory").put(str(folder), "/pretrained", recursive=True)

    outcome = sharded(**UNTRAINED, trainer__init_from=str(source)).run(3, before=before)
    torch.testing.assert_close(outcome.tensors, dict(weights), rtol=0, atol=0)
    assert outcome.state["ema"] == outcome.state["model"] and "initialised anew" not in outcome.log


class Probing(Sharded):
    def configure_optimizers(self):
        self.model.blocks.requires_grad_(False)
        return torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], lr=0.01)


def test_a_part_that_checkpoints_leave_out_comes_from_init_from_on_a_resume_too(sharded, tmp_path):
    weights = {name: t for name, t in Blocks().state_dict().items() if name.startswith("blocks")}
    torch.save(weights, tmp_path / "blocks.pt")
    changes = {
        "trainer.init_from": str(tmp_path / "blocks.pt"),
        "trainer.checkpoint.exclude": ["model.blocks"],
    }
    outcome = sharded(Probing, meta=True, **changes).run(2, [kill(1, step=6)])
    torch.testing.assert_close({name: outcome.tensors[name] for name in weights}, weights, rtol=0, atol=0)
    assert outcome.state == sharded(Probing, meta=True, **changes).run(2).state
