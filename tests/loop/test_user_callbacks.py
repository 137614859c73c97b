"""Callbacks: their order, their state through faults, and the two that come with hardy."""

import gzip
import json
import signal
from pathlib import Path

import pytest
import torch
from harness import at, kill, raises, send
from harness.rank import fit, whole
from harness.toy import Net, Samples, Toy
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

import hardy
from hardy import compat, fsdp_compat
from hardy.cli import main

STRATEGIES = [
    "ddp",
    pytest.param(
        "fsdp",
        marks=pytest.mark.skipif(fsdp_compat.OLDEST > compat.VERSION, reason="FSDP needs a newer torch"),
    ),
]


class Noting(hardy.Callback):
    def __init__(self):
        self.noise, self.calls = 0.0, []

    def state_dict(self):
        return {"noise": self.noise, "calls": self.calls}

    def load_state_dict(self, state):
        vars(self).update(state)

    def on_before_update(self, trainer):
        self.noise += float(torch.rand(()))
        at("callback", step=trainer.step)

    def on_validation_end(self, trainer, metrics):
        self.calls.append(trainer.state["calls"][-1])
        trainer.log("doubled", 2 * metrics["val/loss"])


class Other(Noting):
    pass


def with_callbacks(make):
    class WithCallbacks(Toy):
        def configure_callbacks(self):
            self.mine = make()
            return self.mine

    return WithCallbacks


def test_callbacks_follow_the_trainer_and_their_state_is_undone_and_saved(jobs):
    calm, job = (jobs(with_callbacks(lambda: [Noting()])) for _ in range(2))
    faults = [raises(OSError("once"), 1, "callback", step=2), kill(0, "callback", step=5), kill(1, step=10)]
    state = job.run(2, faults).state
    assert state == calm.run(2).state
    assert state["callbacks.Noting"]["calls"] == [f"validation end {step}" for step in (7, 14, 21)]
    assert state["result"]["metrics"]["val/doubled"] == 2 * state["result"]["metrics"]["val/loss"]


def test_adding_a_callback_disturbs_no_other_and_removing_one_is_not_silent(jobs):
    job = jobs(with_callbacks(lambda: [Noting()]), trainer__max_epochs=1)
    first = job.run().state["callbacks.Noting"]
    job.trainer = with_callbacks(lambda: [Other(), Noting()])
    state = job.run(trainer__max_epochs=2).state
    assert state["callbacks.Noting"]["calls"] == first["calls"] + state["callbacks.Other"]["calls"]
    assert "self.callbacks.Other is not in the checkpoint" in job.log
    job.trainer = with_callbacks(lambda: [Noting()])
    assert job.run(trainer__max_epochs=3).code == 2 and "holds self.callbacks.Other" in job.log
    changes = {
        "trainer.checkpoint.exclude": ["callbacks.Other"],
        "trainer.allow_changes": ["trainer.checkpoint"],
    }
    assert job.run(**changes, trainer__max_epochs=3).code == 0, job.log


class Forgetful(hardy.Callback):
    def __init__(self):
        self.updates = 0

    def on_after_update(self, trainer):
        self.updates += 1

    def on_train_epoch_end(self, trainer): ...


class Unbound(hardy.Callback):
    def on_epoch_end(self): ...


@pytest.mark.parametrize(
    ("make", "code", "said"),
    [
        (Forgetful, 0, ["self.callbacks.Forgetful.updates has changed", "never calls on_train_epoch_end"]),
        (lambda: [Noting(), Noting()], 2, ["Two callbacks would be saved as 'Noting'"]),
        (lambda: [Noting], 2, ["Return Noting()"]),
        (Unbound, 2, ["Unbound.on_epoch_end(self, trainer)"]),
        (lambda: [hardy.EMA(), hardy.EMA(0.9, name="Fast")], 2, ["Set validate=False"]),
        (lambda: [hardy.EMA(999)], 2, ["between 0 and 1"]),
        (lambda: hardy.Profiler(with_stak=True), 2, ["no option 'with_stak'"]),
    ],
)
def test_mistakes_with_callbacks_are_named(jobs, make, code, said):
    job = jobs(with_callbacks(make), trainer__max_epochs=1)
    assert job.run().code == code and all(text in job.log for text in said), job.log


def test_a_trainer_that_already_uses_the_new_names_trains_as_before(jobs, undisturbed):
    class Older(Toy):
        def __init__(self, cfg):
            super().__init__(cfg)
            self.global_batch_size, self.loggers, self.collected = 64, "mine", []
            self.callbacks = self.configure_callbacks()

        def configure_callbacks(self):
            return [print]

        def test_step(self, batch, batch_idx): ...
        def predict(self): ...

    job = jobs(Older)
    assert job.run().state == undisturbed() and "which hardy never calls" in job.log


class Averaged(Toy):
    def configure_callbacks(self):
        return hardy.EMA(0.8, average_buffers=self.cfg.get("buffers", False))


@pytest.mark.parametrize("buffers", [False, True])
def test_the_ema_is_torchs_and_validation_alone_sees_it(jobs, undisturbed, buffers):
    class Compared(Averaged):
        def on_fit_start(self):
            self.held = [[AveragedModel(self.model, None, None, get_ema_multi_avg_fn(0.8), buffers)]]

        def on_after_update(self):
            super().on_after_update()
            self.held[0][0].update_parameters(self.model)

        def on_validation_end(self, metrics):
            super().on_validation_end(metrics)
            ours, theirs = self.model.state_dict(), self.held[0][0].module.state_dict()
            floats = [name for name in ours if ours[name].is_floating_point()]
            assert all(torch.equal(ours[name], theirs[name]) for name in floats)

    state = jobs(Compared, buffers=buffers).run().state
    assert state["model"] == undisturbed()["model"] and state["optimizers"] == undisturbed()["optimizers"]
    assert state["result"]["metrics"]["val/loss"] != undisturbed()["result"]["metrics"]["val/loss"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_faults_while_the_average_is_in_the_model_lose_nothing(jobs, strategy):
    ranks, changes = (2, {}) if strategy == "ddp" else (4, {"trainer.shard_size": 2})
    calm, job = (jobs(Averaged, buffers=True, trainer__strategy=strategy, **changes) for _ in range(2))
    epoch = 7 if strategy == "ddp" else 4
    faults = [kill(1, "validation", step=epoch), send(signal.SIGTERM, 0, "validation", step=2 * epoch)]
    changes = {"val_size": 30, "trainer.checkpoint.every_steps": 100}
    assert job.run(ranks, faults, **changes).state == calm.run(ranks, **changes).state
    assert [event["step"] for event in job.events("start")] == [0, epoch, 2 * epoch]
    again = job.run(
        action=lambda trainer: trainer.validate(),
        trainer__strategy="ddp",
        trainer__shard_size=None,
        **changes,
    )
    assert again.returned[0]["val/loss"] == pytest.approx(job.metric("val/loss")[3 * epoch], 1e-6)


@pytest.mark.skipif(fsdp_compat.OLDEST > compat.VERSION, reason="FSDP needs a newer torch")
def test_an_average_from_ddp_goes_on_sharded(jobs):
    def average(trainer):
        trainer.fit()
        return {name: whole(tensor) for name, tensor in trainer.mine.state_dict().items()}

    calm, job = (jobs(with_callbacks(lambda: hardy.EMA(0.9))) for _ in range(2))
    job.attempt(2, [kill(1, step=9)])
    moved, expected = job.run(2, action=average, trainer__strategy="fsdp"), calm.run(2, action=average)
    assert moved.code == 0, job.log
    del (
        moved.returned[0]["first.0.bias"],
        expected.returned[0]["first.0.bias"],
    )  # Its gradient is all rounding.
    del moved.returned[0]["first.1.running_mean"], expected.returned[0]["first.1.running_mean"]
    torch.testing.assert_close(moved.returned[0], expected.returned[0])


def test_the_average_of_16_bit_weights_moves_and_each_update_of_a_batch_moves_only_its_own(jobs):
    class TwoUpdates(hardy.Trainer):
        def configure_model(self):
            return {"one": Net(4), "two": Net(4), "frozen": Net(4).requires_grad_(False)}

        def configure_optimizers(self):
            return [
                {"optimizer": torch.optim.SGD(self.model[name].parameters(), 0.1), "step": self.step_of(name)}
                for name in ("one", "two")
            ]

        def step_of(self, name):
            return lambda batch: self.model[name].last.bias.sum()

        def train_dataloader(self):
            return DataLoader(Samples(8), 4)

        def configure_callbacks(self):
            self.ema = hardy.EMA(0.999)
            return self.ema

    def action(trainer):
        fit(trainer)
        return trainer.ema.state_dict(), trainer.model.state_dict()

    cfg = {"trainer": {"max_epochs": 1, "precision": "bf16-true"}}
    average, weights = jobs(TwoUpdates, cfg).run(action=action).returned[0]
    for name in ("one.last.bias", "two.last.bias"):
        # The first update is copied, and the second moves the average by a thousandth of its 0.1.
        assert float(average[name]) - float(average[name].bfloat16()) == pytest.approx(-1e-4, rel=0.05)
        assert float(average[name] - weights[name]) == pytest.approx(0.1, rel=0.05)
    assert "frozen.last.bias" not in average


def test_a_profile_is_written_once_though_its_window_is_interrupted(jobs, undisturbed):
    job = jobs(with_callbacks(lambda: hardy.Profiler(start=3, steps=4, ranks=[0, 1])))
    faults = [kill(1, step=5), send(signal.SIGTERM, 0, step=7), kill(0, step=18)]
    assert job.run(2, faults).state == undisturbed(2)
    files = sorted(Path(job.run_dir, "profiles").iterdir())
    assert [file.name for file in files] == [f"step-3-rank-{rank}.pt.trace.json.gz" for rank in (0, 1)]
    events = json.loads(gzip.decompress(files[1].read_bytes()))["traceEvents"]
    assert sum(event.get("name") == "Optimizer.step#AdamW.step" for event in events) == 4
    assert job.log.count("Profiled 4 step(s)") == 2


def test_a_test_serves_hooks_that_read_validations_names_and_an_unused_average_is_mentioned(jobs, capfd):
    class Tested(with_callbacks(lambda: [Noting(), hardy.EMA(0.5)])):
        test_dataloader = Toy.val_dataloader

    job = jobs(Tested, trainer__max_epochs=1)
    metrics = job.run(action=lambda trainer: trainer.fit() and trainer.test()).returned[0]
    assert metrics["test/doubled"] == 2 * metrics["test/loss"]
    job.trainer = Toy
    assert job.run(action=lambda trainer: trainer.validate()).code == 0 and "lacks callbacks.EMA" in job.log
    assert main(["export", job.run_dir, "-o", str(job.folder / "model.pt")]) == 0
    assert "--attribute callbacks.EMA" in capfd.readouterr().err


def test_a_crash_that_has_unwound_the_validation_still_saves_the_trained_weights(jobs):
    """The swap is undone on the way out, before the rescue looks at the weights."""
    broken = RuntimeError("Connection closed by peer [127.0.0.1]")
    job = jobs(Averaged, trainer__checkpoint__every_steps=100)
    assert job.run(1, [raises(broken, place="validation", step=13)]).state == jobs(Averaged).run().state
    assert [event["step"] for event in job.events("start")] == [0, 13]
