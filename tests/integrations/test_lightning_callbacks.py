"""Lightning's callbacks, `test` and `predict`, against Lightning's own Trainer."""

import copy
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch
from harness import kill, raises

CFG = {"trainer": {"max_epochs": 3}}


def as_given(cfg):
    return cfg


def parts():
    return import_module("integrations.modules"), import_module("lightning").pytorch.callbacks


def recorder(callbacks, calls):
    """Notes every hook that hardy supports."""
    left_out = (
        "on_exception",
        "on_before_zero_grad",
        "on_save_checkpoint",
        "on_load_checkpoint",
        "on_sanity",
    )
    names = [name for name in vars(callbacks.Callback) if name.startswith(("on_", "setup", "teardown"))]

    def hook(name):
        def note(trainer, module, *args, **stage):
            index = [arg for arg in args if type(arg) is int]
            calls.append(
                (name, trainer.current_epoch, trainer.global_step, *index, *map(str, stage.values()))
            )

        return note

    return callbacks.LambdaCallback(
        **{n: hook(n) for n in names if not n.startswith((*left_out, "on_predict"))}
    )


def test_callbacks_get_lightnings_calls_and_its_weight_averaging_gives_its_weights(warm_jobs):
    def by_both(cfg):
        modules, callbacks = parts()
        calls = [], []
        ours, theirs = ([recorder(callbacks, own), callbacks.EMAWeightAveraging(decay=0.8)] for own in calls)
        trainer = modules.LightningTrainer(cfg, modules.Rich(), modules.Points(), callbacks=ours)
        pairs = (trainer.model, trainer.fit().metrics), modules.under_lightning(cfg, callbacks=theirs)
        return [(module.state_dict(), metrics["val_loss"]) for module, metrics in pairs], calls

    outcome = warm_jobs(as_given, CFG).run(action=by_both)
    assert outcome.code == 0, outcome.log
    (ours, theirs), calls = outcome.returned[0]
    torch.testing.assert_close(ours[0], theirs[0], rtol=0, atol=0)
    assert ours[1] == pytest.approx(theirs[1])
    assert [call[:3] for call in calls[0]] == [call[:3] for call in calls[1]] and len(calls[0]) > 200
    assert calls[0][1:-1] == calls[1][1:-1]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_callbacks_state_survives_kills_and_a_rank_without_a_batch(warm_jobs, strategy):
    def make(cfg):
        modules, callbacks = parts()

        class Counter(callbacks.Callback):
            batches = validated = 0

            def state_dict(self):
                return {"batches": self.batches, "validated": self.validated}

            def load_state_dict(self, state):
                vars(self).update(state)

            def on_train_batch_start(self, *_):
                self.batches += 1

            def on_validation_batch_end(self, *_):
                self.validated += 1

            def on_train_epoch_end(self, trainer, module):
                self.log("counted", float(self.batches + self.validated), reduce_fx="sum")

        averaging = [callbacks.EMAWeightAveraging(decay=0.8)] * (strategy == "ddp")
        return modules.LightningTrainer(
            cfg, modules.Rich(), modules.Points(49), callbacks=[Counter(), *averaging]
        )

    calm, job = (
        warm_jobs(make, CFG, trainer__strategy=strategy, trainer__checkpoint__every_steps=4) for _ in "12"
    )
    faults = [
        raises(OSError("once"), 1, step=1),
        kill(0, step=8),
        kill(1, "validation", step=14),
        kill(1, step=17),
    ]
    assert job.run(2, faults).states == calm.run(2).states
    assert job.metric("counted") == {7: 18, 14: 36, 21: 54} and not job.events("replicas_differ")


def test_checkpointing_and_early_stopping_become_settings_and_stop_where_lightning_does(warm_jobs):
    def by_both(cfg):
        modules, callbacks = parts()

        def given():
            best = callbacks.ModelCheckpoint("ckpt", monitor="val_auc", mode="max", save_top_k=2)
            return [best, callbacks.EarlyStopping("val_loss", min_delta=0.05, patience=2)]

        shown = [callbacks.TQDMProgressBar(), callbacks.LearningRateMonitor()]
        ours = modules.LightningTrainer(
            cfg, modules.Rich(), modules.Points(), callbacks=given() + shown
        ).fit()
        module, _ = modules.under_lightning(cfg, callbacks=(theirs := given()), enable_checkpointing=True)
        return vars(ours), theirs[1].stopped_epoch + 1, float(theirs[0].best_model_score), module.epochs_seen

    job = warm_jobs(as_given, CFG, trainer__max_epochs=30)
    outcome = job.run(action=by_both)
    assert outcome.code == 0, outcome.log
    ours, stopped, best, epochs = outcome.returned[0]
    assert ours["epoch"] == stopped == epochs < 30 and ours["best_value"] == pytest.approx(best)
    for said in ("TQDMProgressBar is ignored", "LearningRateMonitor is ignored", "ignores save_top_k=2"):
        assert said in job.log
    assert any(path.name.endswith("-best") for path in Path(job.run_dir, "checkpoints").iterdir())


def evaluated():
    modules, _ = parts()

    class Evaluated(modules.Rich):
        stages = ()

        def setup(self, stage):
            self.stages += (str(getattr(stage, "value", stage)),)

        def test_step(self, batch, batch_idx):
            assert self.trainer.testing and not self.training
            self.val_auc.update(self(batch[0]).softmax(1), batch[1])
            self.log("test_loss", modules.F.cross_entropy(self(batch[0]), batch[1]))

        def on_test_epoch_end(self):
            self.log("test_auc", self.val_auc)

        def predict_step(self, batch, batch_idx):
            return self(batch[0]), torch.full([len(batch[0])], batch_idx)

    class Data(modules.Points):
        def setup(self, stage):
            if stage == "fit":
                super().setup(stage)
            else:
                self.held_out = modules.points(31, 9)

        def test_dataloader(self):
            return modules.DataLoader(self.held_out, batch_size=4)

        predict_dataloader = test_dataloader

    return Evaluated(), Data()


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_test_and_predict_give_lightnings_values(warm_jobs, strategy):
    def make(cfg):
        return parts()[0].LightningTrainer(cfg, *evaluated())

    def after_fit(trainer):
        trainer.fit()
        return trainer.test(), trainer.full_state_dict(), trainer.model.stages

    def afresh(trainer):
        trainer.predict("predicted")
        return trainer.test(), trainer.model.stages

    job = warm_jobs(make, CFG, trainer__strategy=strategy)
    trained = job.run(2, action=after_fit)
    assert trained.code == 0, job.log
    metrics, weights, stages = trained.returned[0]

    def by_lightning(_):
        module, data = evaluated()
        module.load_state_dict(weights)
        trainer = import_module("lightning").Trainer(
            accelerator="cpu", logger=False, enable_progress_bar=False
        )
        columns = zip(*trainer.predict(module, data), strict=True)
        return trainer.test(module, data, verbose=False)[0], [torch.cat(column) for column in columns]

    expected, (logits, numbers) = warm_jobs(as_given, CFG).run(action=by_lightning).returned[0]
    assert metrics == pytest.approx(expected) and stages == ("fit", "test")
    again = job.run(3, action=afresh)
    assert again.code == 0, job.log
    assert again.returned[0] == (pytest.approx(expected), ("predict", "test"))
    table = import_module("pyarrow.parquet").read_table(job.folder / "predicted").to_pydict()
    torch.testing.assert_close(torch.tensor(table["prediction_0"]), logits)
    assert table["prediction_1"] == numbers.tolist() and table["index"] == list(range(31))


def test_lightnings_checkpoint_goes_on_with_its_average_its_patience_and_what_the_module_added(warm_jobs):
    def by_both(cfg):
        modules, callbacks = parts()

        def given():
            return [
                callbacks.EMAWeightAveraging(decay=0.8),
                callbacks.EarlyStopping("val_loss", 10.0, patience=3),
            ]

        saving = callbacks.ModelCheckpoint("ckpt", "{epoch}", save_top_k=-1)
        theirs, _ = modules.under_lightning(cfg, callbacks=[*given(), saving], enable_checkpointing=True)
        cfg["trainer"]["resume_from"] = "ckpt/epoch=1.ckpt"
        ours = modules.LightningTrainer(cfg, modules.Rich(), modules.Points(), callbacks=given())
        ours.fit()
        return [(module.state_dict(), module.epochs_seen) for module in (ours.model, theirs)]

    job = warm_jobs(as_given, CFG, trainer__max_epochs=9)
    outcome = job.run(action=by_both)
    assert outcome.code == 0, job.log
    torch.testing.assert_close(*outcome.returned[0], rtol=0, atol=0)
    assert outcome.returned[0][0][1] == 4


def averaging(restores):
    """A callback in the style of timm's: it makes its copy in `on_fit_start`."""

    def make(cfg):
        modules, callbacks = parts()

        class Average(callbacks.Callback):
            def on_fit_start(self, trainer, module):
                self.copy = copy.deepcopy(module.last)
                if hasattr(self, "loaded"):
                    self.copy.load_state_dict(self.loaded)

            def on_train_batch_end(self, trainer, module, *_):
                self.copy.weight.detach().lerp_(module.last.weight.detach(), 0.1)

            def on_train_end(self, trainer, module):
                module.last.load_state_dict(self.copy.state_dict())

            def on_save_checkpoint(self, trainer, module, checkpoint):
                checkpoint["copy"] = self.copy.state_dict()

        class Restoring(Average):
            def on_load_checkpoint(self, trainer, module, checkpoint):
                self.loaded = checkpoint["copy"]

        callback = Restoring() if restores else Average()
        return modules.LightningTrainer(
            cfg, modules.Rich(schedule="bare"), modules.Points(), callbacks=callback
        )

    return make


def test_a_callback_may_restore_what_it_makes_in_on_fit_start_and_is_warned_of_if_it_does_not(warm_jobs):
    calm, job, forgetful = (
        warm_jobs(averaging(restores), CFG, trainer__checkpoint__every_steps=4) for restores in (1, 1, 0)
    )
    assert job.run(1, [kill(step=9)]).state == calm.run().state and "Restoring.copy" not in job.log
    assert forgetful.run().code == 0 and re.search(
        r"Average\.copy.* has changed during training", forgetful.log
    )
    assert job.run(trainer__max_epochs=4).result["inexact_from"] == 36
    assert "a hook changed the weights when this run finished" in job.log


@pytest.mark.parametrize("monitor", ["train_loss", "train_loss_epoch", "train_acc"])
def test_a_monitored_training_metric_has_the_epochs_value(warm_jobs, monitor):
    def by_both(cfg):
        modules, callbacks = parts()
        ours, theirs = (callbacks.ModelCheckpoint("ckpt", monitor=monitor, mode="max") for _ in range(2))
        result = modules.LightningTrainer(cfg, modules.Rich(), modules.Points(), callbacks=ours).fit()
        modules.under_lightning(cfg, callbacks=[theirs], enable_checkpointing=True)
        return result.best_value, float(theirs.best_model_score)

    outcome = warm_jobs(as_given, CFG).run(action=by_both)
    assert outcome.code == 0, outcome.log
    assert outcome.returned[0][0] == pytest.approx(outcome.returned[0][1])
