"""`resume_from` with another program's file: the run goes on as that program would have."""

import copy
import json
import os
import shutil
from dataclasses import replace
from importlib import import_module

import pytest
import torch
from diagnosis.conftest import desk  # noqa: F401
from diagnosis.test_drill import drill  # noqa: F401
from harness import kill
from harness.rank import plain
from integrations.warm import warm_jobs  # noqa: F401
from loop import moving
from loop.moving import CFG, Ported, WithTeacher, data, loss_of, net, script
from sharded.tools import IMPORTS
from torch import nn

import hardy
from hardy import compat, fsdp_compat
from hardy.errors import UsageError
from hardy.loop.move_in.modules import match_modules
from hardy.loop.move_in.optimizers import Origin, Parameters, why_unfit
from hardy.loop.move_in.position import Counters, plain_position


@pytest.fixture
def moved(jobs, tmp_path):
    """Makes a job that resumes from a file with this content."""

    def make(saved, trainer=Ported, **changes):
        file = tmp_path / f"last{len(list(tmp_path.glob('*.pt')))}.pt"
        torch.save(saved, file)
        job = jobs(trainer, CFG, **{"trainer.resume_from": str(file)} | changes)
        job.file = file
        return job

    return make


def assert_same(tensors, expected):
    torch.testing.assert_close(tensors, dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("style", "stop", "kind", "schedule", "said"),
    [
        (moving.nanogpt, 7, "AdamW", "numpy", "best_val_loss (as self.state['best_val_loss'])"),
        (moving.tutorial, 10, "Adam", None, "Not taken: loss"),
        (moving.torchvision, 10, "SGD", "cycle", "Not taken: args, scaler"),
        (moving.imagenet, 10, "AdamW", "steps", "epoch=2 is the next one"),
        (moving.timm, 5, "AdamW", "cosine", "Not taken: arch, version, args, state_dict_ema, metric"),
    ],
)
def test_a_scripts_run_goes_on_to_the_same_weights(moved, style, stop, kind, schedule, said):
    saved, final = script(stop, kind, schedule)
    job = moved(style(saved), optimizer=kind, schedule=schedule)
    outcome = job.run()
    assert_same(outcome.tensors, final)
    assert job.events("start")[0]["step"] == job.events("checkpoint")[0]["step"] == stop
    assert said in outcome.log and "WARNING" not in outcome.log, outcome.log


def test_a_teacher_is_taken_by_its_name_and_the_student_is_the_model(moved):
    saved, final = script(10)
    job = moved(moving.dino(saved), WithTeacher, **{"trainer.checkpoint.exclude": ["frozen"]})
    state = job.run(faults=[kill(step=12)]).state
    assert state["model"] == plain(final) and state["teacher"] == plain(script(20)[0].teacher)


class Averaged(Ported):
    def configure_callbacks(self):
        self.average = hardy.EMA(0.9)
        return self.average


def test_the_ema_callback_takes_the_files_average(moved):
    job = moved(moving.timm(script(10)[0]), Averaged)
    outcome = job.run(action=lambda trainer: trainer.fit() and trainer.average.state_dict())
    torch.testing.assert_close(outcome.returned[0], dict(script(20)[0].teacher))


def test_kills_change_nothing_and_the_file_is_not_needed_again(moved):
    saved, final = script(7)
    job = moved(moving.nanogpt(saved), **{"trainer.checkpoint.every_steps": 4})
    assert job.attempt(faults=[kill(step=10)]).code == -9
    job.file.unlink()
    assert_same(job.run(faults=[kill(step=13), kill(step=18)]).tensors, final)


@pytest.mark.parametrize("schedule", ["steps", "plateau"])
def test_a_longer_run_keeps_the_schedule(moved, schedule):
    saved, final = script(20, schedule=schedule, epochs=8)
    assert saved.optimizer["param_groups"][0]["lr"] < 0.02
    job = moved(moving.torchvision(saved), schedule=schedule, **{"trainer.max_epochs": 5})
    assert job.run().code == 0 and job.run(**{"trainer.max_epochs": 6}).code == 0
    assert_same(job.run(**{"trainer.max_epochs": 8}).tensors, final)


def test_a_schedule_that_is_configured_differently_applies_and_is_reported(moved):
    job = moved(moving.torchvision(script(20)[0]), **{"trainer.max_epochs": 8})
    outcome = job.run(
        **{"trainer.max_steps": 40}, action=lambda t: (t.fit(), t.optimizers[0].param_groups[0]["lr"])
    )
    assert outcome.returned[0][1] == pytest.approx(0) and job.events("start")[0]["step"] == 20
    assert (
        "T_max is 40.0 and was 20.0" in outcome.log and "lr is 0.01 by the schedule, and 0 in" in outcome.log
    )


def test_the_loss_scale_is_taken(moved, preload):
    preload(*IMPORTS)
    saved = moving.torchvision(script(10)[0])
    saved["scaler"]["scale"] = 64.0

    job = moved(saved, **{"trainer.precision": "16-mixed"})
    assert job.run().code == 0, job.log
    assert json.loads((job.checkpoints[-1] / "manifest.json").read_text())["state"]["scaler"]["scale"] == 64


@pytest.mark.parametrize(
    "changes",
    [{"optimizer": "zero"}, {"trainer.strategy": "fsdp", "meta": True}],
    ids=["ddp with ZeRO", "fsdp from the meta device"],
)
def test_two_ranks_go_on_as_one_would_and_survive_a_kill(moved, preload, changes):
    if "trainer.strategy" in changes and fsdp_compat.OLDEST > compat.VERSION:
        pytest.skip("This torch is too old for fsdp.")
    preload(*IMPORTS)
    saved, final = script(7)
    in_parts = {"optimizer": saved.optimizer, "step": saved.step, "best_val_loss": 0.5}
    for name, layer in (("encoder", 0), ("head", 2)):
        in_parts[name] = {key: saved.model[f"{layer}.{key}"] for key in ("weight", "bias")}
    calm, killed = (moved(content, batch_size=2, **changes) for content in (moving.nanogpt(saved), in_parts))
    outcome = calm.run(2)
    torch.testing.assert_close(outcome.tensors, dict(final))
    assert killed.run(2, [kill(rank=1, step=12)]).states == outcome.states


def test_validate_uses_the_files_weights(moved):
    saved = script(10)[0]
    (model := net()).load_state_dict(saved.model)
    outcome = moved(moving.imagenet(saved)).run(action=lambda trainer: trainer.validate())
    assert outcome.returned[0]["val/loss"] == pytest.approx(loss_of(model, data().dataset.tensors).item())


def test_adopt_gets_the_whole_file_once_after_the_rest_and_its_keys_count_as_taken(moved):
    class Adopting(Ported):
        def _hardy_spec(self, *args):
            def adopt(saved):
                self.state.setdefault("seen", []).append(
                    (saved["arch"], self.step, len(self.optimizers[0].state))
                )
                return ["arch"]

            return replace(super()._hardy_spec(*args), adopt=adopt)

    outcome = moved(moving.imagenet(script(10)[0]), Adopting).run(faults=[kill(step=15)])
    assert outcome.state["state"]["seen"] == [["mlp", 10, 4]] and "Not taken: best_acc1\n" in outcome.log


class Gan(hardy.Trainer):
    def configure_model(self):
        return {"generator": nn.Linear(6, 6), "critic": net()}

    def configure_optimizers(self):
        turns = (self.model.critic, self.critic_step), (self.model.generator, self.generator_step)
        return [{"optimizer": torch.optim.Adam(part.parameters()), "step": step} for part, step in turns]

    def train_dataloader(self):
        return data()

    def critic_step(self, batch):
        return (
            self.model.critic(self.model.generator(batch[0]).detach()) - self.model.critic(batch[0])
        ).mean()

    def generator_step(self, batch):
        return -self.model.critic(self.model.generator(batch[0])).mean()


def test_a_gans_parts_and_optimizers_are_found_in_any_order(moved):
    gan = moving.SimpleNamespace(model=nn.ModuleDict(Gan.configure_model(None)))
    of_g, of_d = (torch.optim.Adam(part.parameters()) for part in gan.model.values())
    for step, batch in enumerate([*data()] * 4):
        if step == 10:
            parts = {"netG": gan.model.generator, "netD": gan.model.critic, "optG": of_g, "optD": of_d}
            saved = copy.deepcopy({name: part.state_dict() for name, part in parts.items()}) | {"epoch": 1}
        for optimizer, loss in ((of_d, Gan.critic_step), (of_g, Gan.generator_step)):
            optimizer.zero_grad()
            loss(gan, batch).backward()
            optimizer.step()
    assert_same(moved(saved, Gan).run().tensors, gan.model.state_dict())


@pytest.mark.parametrize(
    ("content", "changes", "said"),
    [
        (moving.tutorial, {"width": 9}, "0.weight has shape [9, 6], and [7, 6] in the file"),
        (moving.tutorial, {"optimizer": "SGD"}, "it is of another kind"),
        (moving.tutorial, {"has_head": True}, "no weights for self.head, which is trained"),
        (lambda s: s.model, {}, "It holds no state_dict under any key"),
        (lambda s: {"model": s.model}, {}, "Nothing in it says how far"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_with_the_fix(moved, content, changes, said):
    job = moved(content(script(10)[0]), **changes)
    outcome = job.run()
    assert outcome.code == 2 and said in outcome.log and "trainer.init_from" in outcome.log, outcome.log
    assert not job.checkpoints


class Runs:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize(("function", "code"), [(shutil.copy, 0), (os.link, 2)], ids=["ignored", "refused"])
def test_a_pickles_code_is_not_run(moved, tmp_path, function, code):
    proof = tmp_path / "proof"
    (tmp_path / "source").touch()
    job = moved(
        moving.tutorial(script(15)[0]) | {"args": Runs(function, str(tmp_path / "source"), str(proof))}
    )
    assert job.run().code == code and not proof.exists()
    torch.load(job.file, weights_only=False)
    assert proof.exists()


def test_init_from_says_that_it_leaves_an_optimizer_behind(moved):
    saved = script(10)[0]
    for content, is_said in ((moving.tutorial(saved), True), (saved.model, False)):
        job = moved(content, **{"trainer.resume_from": None, "trainer.max_steps": 1})
        outcome = job.run(**{"trainer.init_from": str(job.file)})
        assert outcome.code == 0 and ("optimizer state is left behind" in outcome.log) is is_said


@pytest.mark.parametrize(
    ("counters", "per_epoch", "expected"),
    [
        (Counters(epoch=2, updates=300), 100, (300, 3, 0, False)),
        (Counters(epoch=2, updates=200), 100, (200, 2, 0, False)),
        (Counters(epoch=2, updates=296, may_overflow=True), 100, (300, 3, 0, False)),
        (Counters(epoch=2, step=299, updates=300), 100, (300, 3, 0, False)),
        (Counters(epoch=2, step=50, updates=250), 100, (250, 2, 50, False)),
        (Counters(epoch=3, step=250), 100, (250, 2, 50, False)),
        (Counters(step=1000, updates=250), 100, (250, 2, 50, False)),
        (Counters(step=250, updates=247), None, (250, 0, 250, False)),
        (Counters(epoch=2, scheduled_epochs=3), 100, (300, 3, 0, False)),
        (Counters(epoch=2, scheduled_epochs=2), 100, (200, 2, 0, True)),
        (Counters(epoch=2, updates=98), 100, (98, 2, 0, True)),
        (Counters(epoch=2), 100, (300, 3, 0, True)),
    ],
)
def test_the_evidence_decides_what_epoch_means_and_a_guess_is_marked(counters, per_epoch, expected):
    found = plain_position(counters, per_epoch, accumulation=4)
    assert (found.step, found.epoch, found.into_epoch, found.is_guess) == expected


def matched(saved, **modules):
    matches, absent = match_modules(saved, modules, lambda name: False)
    return {target.path: source.label for target, source in matches} | dict.fromkeys(absent)


def test_modules_are_matched_by_name_or_as_the_only_fit_and_never_by_chance():
    state, other = net().state_dict(), net(9).state_dict()
    pair = nn.ModuleDict({"student": net(), "teacher": net()})
    both = {"teacher": state, "student": state}
    assert matched(both, model=pair) == {"model.student": "student", "model.teacher": "teacher"}
    assert matched({"state_dict": pair.state_dict()}, model=net(), teacher=net()) == {
        "model": "state_dict.student",
        "teacher": "state_dict.teacher",
    }
    gan = nn.ModuleDict({"g": net(), "d": net(9)})
    assert matched({"a": other, "b": state}, model=gan, ema=net()) == {
        "model.g": "b",
        "model.d": "a",
        "ema": None,
    }
    averaged = {"state_dict": state, "current_model_state": state}
    assert matched(averaged, model=net()) == {"model": "current_model_state"}
    assert matched({"net": state}, model=net(), ema=net()) == {"model": "net", "ema": None}
    for saved, modules, said in [
        (both, {"model": net()}, "Each of teacher, student would fit"),
        ({"student": state}, {"model": pair}, "does not fit self.model"),
        ({"model": other, "model_ema": state}, {"model": net()}, "'model' does not fit"),
        ({"model": state, "ema": other}, {"model": net(), "ema": net()}, "'ema' does not fit self.ema"),
        (
            {"model": moving.prefixed("net.", state) | {"head.weight": torch.ones(1)}},
            {"model": net()},
            "head.weight",
        ),
    ]:
        with pytest.raises(UsageError, match=said):
            matched(saved, **modules)


def test_optimizer_state_is_not_given_to_other_parameters():
    model = nn.ModuleDict({"q": nn.Linear(3, 3), "k": nn.Linear(3, 3), "v": nn.Linear(3, 2)})
    q, k, v = (list(part.parameters()) for part in model.values())
    names = {id(parameter): f"model.{name}" for name, parameter in model.named_parameters()}

    def why(theirs, own, kind=torch.optim.Adam, weights=q + k + v):
        optimizer = torch.optim.Adam(theirs)
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        origins = {id(p): Origin("model", place, p.dtype) for place, p in enumerate(weights)}
        return why_unfit(kind(own), optimizer.state_dict(), Parameters(names, origins))

    assert why(q + k + v, q + k + v) is None and why(k + q + v, k + q + v, weights=k + q + v) is None
    assert "groups have [4] parameters" in why(q + k, q + k + v)
    assert "in the place of model.q.weight" in why(v + q + k, q + k + v)
    assert "earlier among its parameters" in why(k + q + v, q + k + v, weights=k + q + v)
    assert "it has q.weight in the place of model.k.weight" in why(model.named_parameters(), k + q + v)
    for kind in (torch.optim.RAdam, torch.optim.RMSprop):
        assert "of another kind" in why(q, q, kind)


def test_a_drill_starts_where_the_file_ends(drill, desk, tmp_path):  # noqa: F811
    torch.save(moving.nanogpt(script(7)[0]), file := tmp_path / "last.pt")
    settings = {"resume_from": str(file), "max_epochs": 4, "checkpoint": {"exclude": ["frozen"]}}
    (desk.folder / "ported.py").write_text(
        f"from loop.moving import WithTeacher\nWithTeacher({CFG | {'trainer': settings}}).fit()"
    )
    assert "killed in a step: at step 10, resumed from 9" in drill("ported.py", is_identical=True)


def as_given(cfg):
    return cfg


def lightning_then_hardy(cfg):
    return import_module("loop.moving_lightning").continue_each_checkpoint(cfg)


@pytest.mark.parametrize("manual", [False, True], ids=["accumulation", "two optimizers"])
def test_every_kind_of_lightning_checkpoint_goes_on_to_lightnings_weights(warm_jobs, manual):  # noqa: F811
    outcome = warm_jobs(as_given, CFG, manual=manual).run(action=lightning_then_hardy)
    assert outcome.code == 0, outcome.log
    expected, continued = outcome.returned[0]
    assert len(continued) >= 3 and "WARNING" not in outcome.log, outcome.log
    for weights in continued:
        assert_same(weights, expected)


class Head(Ported):
    def configure_model(self):
        model = net()
        model[0].requires_grad_(False)
        return model

    def configure_optimizers(self):
        return torch.optim.SGD(self.model[2].parameters(), 0.1)


def test_a_part_that_checkpoints_leave_out_must_not_come_from_the_file_alone(moved):
    weights = net().state_dict()
    job = moved({"model": weights, "step": 5}, Head, **{"trainer.checkpoint.exclude": ["model.0"]})
    assert job.run().code == 2 and "other values for self.model.0.weight" in job.log
    outcome = job.run(faults=[kill(step=8)], **{"trainer.init_from": str(job.file)})
    assert torch.equal(outcome.tensors["0.weight"], weights["0.weight"])
    assert "'step' is taken as the number of finished steps" in job.log


def test_a_file_may_lack_frozen_parameters_that_checkpoints_leave_out_too(moved):
    head = {name: tensor for name, tensor in net().state_dict().items() if name.startswith("2.")}
    job = moved({"model": head, "step": 20}, Head)
    assert job.run().code == 2 and "0.weight is not in the file" in job.log
    outcome = job.run(**{"trainer.checkpoint.exclude": ["frozen"]})
    assert (
        torch.equal(outcome.tensors["2.weight"], head["2.weight"])
        and "lacks the frozen model.0.weight" in job.log
    )
