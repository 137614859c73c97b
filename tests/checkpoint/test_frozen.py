"""`checkpoint.exclude: [frozen]` makes checkpoints small, and changes no result."""

import copy
import json
import math
import os
import signal

import pytest
import torch
from diagnosis.conftest import desk  # noqa: F401
from harness import Fault, Toy, at, kill, raises, send
from harness.job import configured
from harness.rank import plain
from harness.toy import DEFAULTS
from safetensors.torch import load_file, save_file
from sharded.tools import IMPORTS, Blocks, rescues, starts
from torch import nn

from hardy.cli import main
from hardy.distributed.peers import Peers
from hardy.state import frozen
from hardy.state.attributes import Attributes
from hardy.state.fingerprints import fingerprints_of

ON = {"trainer.checkpoint.exclude": ["frozen"]}
SHORT = {"trainer.max_epochs": 2, "trainer.checkpoint.monitor": None, "trainer.faults.outage_timeout": 1}


class Tuned(Toy):
    """A frozen base with tied weights and a BatchNorm, all in the optimizer."""

    def configure_model(self):
        with torch.device("meta" if self.cfg.get("meta") else "cpu"):
            model = Blocks().requires_grad_(False)
        model.last.requires_grad_()
        if "BASE" in os.environ:
            model.first.bias[3] += 1
        self.state.update(calls=[], noise=torch.zeros(()))
        return model

    def on_after_update(self):
        at("after update", self, step=self.step)


class Changing(Tuned):
    """Parameters that need no gradient change in every way that torch does not count."""

    def configure_model(self):
        model = super().configure_model()
        self.ema = copy.deepcopy(model.last).requires_grad_(False)
        return model

    def on_after_update(self):
        self.ema.weight.data.lerp_(self.model.last.weight.data, 0.1)
        if self.step == 5:  # Of a sharded model, only the second shard has this element.
            bias = self.model.blocks[0].down.bias.data
            if not hasattr(bias, "to_local") or self.rank % 2:
                getattr(bias, "to_local", lambda: bias)()[-1] += 1
        super().on_after_update()

    def on_epoch_start(self):
        self.model.blocks[1].requires_grad_(self.epoch == 1)


def state_in(checkpoint):
    return json.loads((checkpoint / "manifest.json").read_text())["state"]


def saved(job):
    return {
        f"{name}.{key}" for name, own in state_in(job.checkpoints[-1])["attributes"].items() for key in own
    }


TRAINED = {"model.last.weight", "model.last.bias"}
BUFFERS = {f"model.norm.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")}


@pytest.fixture(scope="module")
def calm(undisturbed):
    """Without the setting."""
    return lambda trainer, ranks=1, **changes: undisturbed(ranks, trainer=trainer, **SHORT | changes)


@pytest.fixture
def tuned(jobs):
    return lambda trainer=Tuned, **changes: jobs(trainer, **SHORT | ON | changes)


@pytest.mark.parametrize("meta", [False, True], ids=["built", "on the meta device"])
def test_only_trained_weights_and_buffers_are_saved_and_kills_change_nothing(tuned, calm, meta):
    job = tuned(meta=meta)
    outcome = job.run(faults=[kill(step=6), kill(step=17)])
    assert outcome.state == calm(Tuned, meta=meta) and "WARNING" not in outcome.log
    assert saved(job) == TRAINED | BUFFERS


@pytest.mark.parametrize(
    ("ranks", "changes", "rescued"),
    [(2, {}, [7, 15]), (4, {"trainer.strategy": "fsdp", "trainer.shard_size": 2}, [15])],
    ids=["ddp", "hsdp"],
)
def test_frozen_parameters_that_change_are_saved_from_then_on(tuned, calm, preload, ranks, changes, rescued):
    preload(*IMPORTS)
    changes = changes | {"trainer.max_epochs": 3, "batch_size": 8 // ranks}
    job = tuned(Changing, **changes)
    outcome = job.run(ranks, [kill(rank=0, step=7), kill(rank=1, step=15)])
    assert outcome.states == [calm(Changing, ranks, **changes)] * ranks
    block = {f"model.blocks.1.{name}" for name, _ in Blocks().blocks[1].named_parameters()}
    assert saved(job) == TRAINED | BUFFERS | block | {"ema.weight", "model.blocks.0.down.bias"}
    assert rescues(job) == rescued


def test_a_run_resumes_under_another_strategy_and_world_size(tuned, preload):
    preload(*IMPORTS)
    job = tuned(meta=True)
    assert job.run(1, **{"trainer.max_steps": 2}).code == 0
    left_out = state_in(job.checkpoints[-1])["left_out"]
    assert job.run(3, **{"trainer.max_steps": 4, "trainer.strategy": "fsdp"}).code == 0
    assert job.run(2, **{"trainer.max_steps": 6}).code == 0
    assert starts(job) == [0, 2, 4] and state_in(job.checkpoints[-1])["left_out"] == left_out


def spoil(trainer):
    trainer.model.last.bias.data.fill_(math.nan)


@pytest.mark.parametrize(("trainer", "attempts"), [(Tuned, 1), (Changing, 2)])
def test_a_rollback_restarts_only_if_it_needs_a_value_that_is_gone(jobs, tuned, trainer, attempts):
    outcome = tuned(trainer).run(faults=[Fault("after update", spoil, step=6, times=None)])
    skipped = jobs(trainer, **SHORT).run(faults=[raises(RuntimeError("skip"), step=6, times=None)])
    assert outcome.state == skipped.state and outcome.attempts == attempts


def test_a_damaged_checkpoint_leaves_nothing_behind_in_what_the_one_before_left_out(tuned, calm):
    job = tuned(Changing)
    job.attempt(faults=[send(signal.SIGTERM, step=6)])
    file = job.checkpoints[-1] / "part-00000.safetensors"
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert job.run().state == calm(Changing) and starts(job)[-1] == 4


def test_another_base_is_refused_and_nothing_is_lost(tuned, calm):
    job = tuned()
    job.attempt(faults=[send(signal.SIGTERM, step=6)])
    before, refused = job.checkpoints, job.run(env={"BASE": "other"})
    assert refused.code == 2 and "not as they were: self.model.first.bias.\n" in refused.log
    assert job.checkpoints == before and job.run().state == calm(Tuned)
    longer = {"trainer.max_epochs": 3, "trainer.allow_changes": ["frozen_weights"]}
    assert job.run(env={"BASE": "other"}, **longer).result["inexact_from"] == 26


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(3)
    save_file({name: t.clone() for name, t in Blocks().state_dict().items()}, tmp_path / "base.safetensors")
    return {"trainer.init_from": str(tmp_path / "base.safetensors"), "meta": True}


def test_the_setting_may_come_and_go_with_a_base_from_init_from(jobs, tuned, base):
    job, off = tuned(**base), {"trainer.checkpoint.exclude": []}
    for step, changes, is_small in [(6, off, False), (11, {}, True), (15, {}, True), (19, off, False)]:
        job.attempt(faults=[send(signal.SIGTERM, step=step)], **changes)
        assert (saved(job) == TRAINED | BUFFERS) is is_small
    assert job.run().state == jobs(Tuned, **SHORT | base).run().state and not job.events("config_changed")


def test_a_base_that_has_moved_is_missed_and_can_be_named_again(tuned, base, tmp_path):
    job, expected = tuned(**base), tuned(**base).run().state
    job.attempt(faults=[send(signal.SIGTERM, step=6)])
    os.rename(base["trainer.init_from"], moved := str(tmp_path / "moved.safetensors"))
    missed = job.run()
    assert missed.code == 2 and f"came from trainer.init_from={base['trainer.init_from']}" in missed.log
    assert job.run(**{"trainer.init_from": moved, "trainer.allow_changes": ["init_from"]}).state == expected


def test_other_runs_and_commands_take_such_a_checkpoint_only_with_its_base(
    jobs, tuned, base, tmp_path, capfd
):
    job = tuned(**base)
    done, run_dir = job.run(), job.run_dir

    def validate(trainer):
        return trainer.validate(run_dir)

    assert (
        jobs(Tuned, **base).run(action=validate).returned[0]["val/loss"] == done.result["metrics"]["val/loss"]
    )
    whole = jobs(Tuned, **SHORT | base | {"trainer.resume_from": job.run_dir})
    assert whole.run().state["model"] == done.state["model"] and "model.tied.weight" in saved(whole)
    for outcome in (
        jobs(Tuned).run(action=validate),
        jobs(Tuned, **{"trainer.resume_from": job.run_dir}).run(),
        jobs(Tuned, **{"trainer.init_from": job.run_dir}).run(),
    ):
        assert outcome.code == 2 and "not as they were" in outcome.log, outcome.log

    assert main(["export", job.run_dir, "-o", str(tmp_path / "tuned.safetensors")]) == 0
    assert "leaves out the frozen model.scale" in capfd.readouterr().err
    merged = load_file(base["trainer.init_from"]) | load_file(tmp_path / "tuned.safetensors")
    assert plain(merged) == done.state["model"]


def test_init_from_takes_such_a_checkpoint_if_the_script_builds_its_base(jobs, tuned):
    done = (job := tuned()).run()
    outcome = jobs(Tuned, **{"trainer.init_from": job.run_dir}).run(action=lambda trainer: trainer.validate())
    assert outcome.returned[0]["val/loss"] == done.result["metrics"]["val/loss"]


@pytest.mark.parametrize("hook", ["configure_model", "on_fit_start"])
def test_an_attribute_called_frozen_keeps_its_meaning(tuned, hook):
    def create(self):
        self.frozen = nn.Linear(2, 2)
        return getattr(Tuned, hook)(self)

    job = tuned(type("Released", (Tuned,), {hook: create}))
    assert job.run(faults=[kill(step=6)]).code == 0
    assert saved(job) == {f"model.{name}" for name in Blocks().state_dict()}


def test_a_step_of_a_run_on_two_ranks_is_replayed_on_one(desk):  # noqa: F811
    cfg = configured(DEFAULTS, ON | {"trainer.run_dir": "run", "trainer.max_steps": 5})
    (desk.folder / "flawed.py").write_text(
        f"from checkpoint.test_frozen import Tuned\nTuned.trace = lambda *_: None\nTuned({cfg}).fit()"
    )
    desk.train(ranks=2)
    assert "Weights: step-00000004" in desk.replay("--step", 4, expect=0).log


def fingerprint(tensor):
    return fingerprints_of({"": tensor}, Peers())[""]


def test_a_fingerprint_is_stable_ignores_the_layout_and_notices_any_change():
    tensor = torch.arange(24.0).reshape(1, 2, 3, 4)
    assert fingerprint(tensor) == "float32[1, 2, 3, 4] ec30112b19000000"
    assert fingerprint(tensor.to(memory_format=torch.channels_last)) == fingerprint(tensor)
    others = [tensor, tensor.flip(1), tensor.flip(3), -tensor, tensor.double(), -tensor.double(), tensor[0]]
    assert len(set(map(fingerprint, others))) == len(others)


def test_a_save_computes_no_fingerprint_and_still_notices_one_written_element(monkeypatch):
    model = nn.Linear(1024, 512).requires_grad_(False)
    parameters = frozen.FrozenParameters(Attributes({"model": model}, ("frozen",)), Peers())
    parameters.note_built(parameters.candidates())
    monkeypatch.delattr(frozen, "fingerprints_of")
    assert parameters.choose().keys() == parameters.choose().keys() == {"model.weight", "model.bias"}
    model.weight.data[300, 7] += 1
    assert parameters.choose().keys() == {"model.bias"}
