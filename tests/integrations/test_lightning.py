"""An existing LightningModule under hardy: as under Lightning's own Trainer, and exact after faults."""

import json
import signal
from importlib import import_module
from pathlib import Path

import pytest
import torch
from harness import at, kill, raises, send
from harness.rank import fit

CFG = {"trainer": {"max_epochs": 3, "checkpoint": {"every_steps": 4}}}


def rich(cfg):
    return import_module("integrations.modules").under_hardy(cfg)


def as_given(cfg):
    return cfg


def by_both(cfg):
    modules = import_module("integrations.modules")
    trainer = modules.under_hardy(cfg)
    pairs = (trainer.model, trainer.fit().metrics), modules.under_lightning(cfg)
    return [{"weights": m.state_dict(), "calls": m.calls, "metrics": metrics} for m, metrics in pairs]


@pytest.mark.parametrize(
    "changes",
    [
        {"module.ranking": True},
        {"module.schedule": "bare", "data.val_loaders": 2, "trainer.gradient_clip_val": 0.3},
        {"module.schedule": "val_loss", "trainer.precision": "bf16-mixed"},
        {"module.schedule": "doubled", "trainer.accumulate_grad_batches": 2},
    ],
    ids=["step schedule", "bare schedule, two loaders, clipping", "plateau, bf16", "accumulation"],
)
def test_the_same_batches_give_the_same_weights_hooks_and_metrics_as_lightning(warm_jobs, changes):
    outcome = warm_jobs(as_given, CFG, **changes).run(action=by_both)
    assert outcome.code == 0, outcome.log
    ours, theirs = outcome.returned[0]
    torch.testing.assert_close(ours["weights"], theirs["weights"], rtol=0, atol=0)
    assert ours["calls"] == theirs["calls"]
    if "trainer.accumulate_grad_batches" in changes:  # A step's value covers all its micro-batches.
        del theirs["metrics"]["train_loss_step"], theirs["metrics"]["train_acc_step"]
    assert {name: ours["metrics"].get(name) for name in theirs["metrics"]} == pytest.approx(
        theirs["metrics"], 1e-5
    )


@pytest.mark.parametrize("size", [48, 49], ids=["even", "a rank idle in the last step"])
def test_two_ranks_report_what_lightning_does_for_the_whole_batch(warm_jobs, size):
    cfg = CFG | {"module": {"ranking": True}}
    shared = warm_jobs(rich, cfg, data={"size": size}).run(2)
    alone = warm_jobs(as_given, cfg, data={"size": size, "batch_size": 8}).run(action=by_both).returned[0][1]
    torch.testing.assert_close(shared.tensors, alone["weights"])
    assert shared.states[0] == shared.states[1]
    for name in alone["metrics"].keys() - {"by_zeros", "worst"}:  # Those depend on how batches are cut.
        assert shared.result["metrics"][name] == pytest.approx(alone["metrics"][name], 1e-4), name


@pytest.mark.parametrize("ranking", [False, True], ids=["pooled metrics", "a metric that keeps lists"])
def test_kills_and_retries_change_no_weight_and_no_metric(warm_jobs, ranking):
    calm, job = (warm_jobs(rich, CFG, module={"ranking": ranking, "schedule": "val_loss"}) for _ in range(2))
    faults = [
        raises(OSError("once"), 1, "forward", step=1),
        raises(OSError("once"), 0, "backward", step=2),
        raises(OSError("once"), 1, "validation", step=6),
        kill(0, step=9),
        kill(1, "validation", step=12, skip=1),
        kill(1, step=15),
    ]
    assert job.run(2, faults).states == calm.run(2).states
    for name in (
        "train_loss_step",
        "train_loss_epoch",
        "train_acc_epoch",
        "train_p",
        "val_r",
        "best",
        "seen",
    ):
        assert job.metric(name) == calm.metric(name) != {}
    assert set(job.metric("seen").values()) == {48}
    resumed_at = [event["step"] for event in job.events("start")]
    assert resumed_at[1] < 9 if ranking else resumed_at == [0, 9, 12, 15]  # Only pooled state can be rescued.
    assert ("'train_auc' stays with each rank" in job.log) == ranking


def test_an_epochs_metrics_survive_another_world_size(warm_jobs):
    calm, job = warm_jobs(rich, CFG), warm_jobs(rich, CFG)
    calm.run(2)
    job.attempt(2, [kill(1, step=9)])
    assert job.run(1).code == 0, job.log
    for name in ("train_loss_epoch", "train_acc_epoch", "train_p", "seen"):
        assert job.metric(name) == pytest.approx(calm.metric(name), 1e-4)


def test_a_changed_hyperparameter_is_refused_until_allowed_and_no_key_is_stored(warm_jobs):
    def with_rate(lr):
        def make(cfg):
            modules = import_module("integrations.modules")
            return modules.LightningTrainer(cfg, lambda: modules.Rich(lr, "bare"), modules.Points())

        return make

    job = warm_jobs(with_rate(0.05), CFG)
    job.attempt(1, [send(signal.SIGTERM, step=3)])
    job.trainer = with_rate(0.01)
    assert job.run().code == 2 and "hparams.lr: 0.05 -> 0.01" in job.log
    assert job.run(trainer__allow_changes=["hparams.lr"]).code == 0, job.log
    assert (
        job.run(trainer__allow_changes=["hparams.lr"]).state["optimizers"][0]["param_groups"][0]["lr"]
        == 0.01 / 8
    )
    stored = json.loads(Path(job.run_dir, "config.json").read_text())
    assert stored["hparams.schedule"] == "bare" and "hunter2" not in str(stored)


def test_all_that_is_unsupported_is_named_at_start_up(warm_jobs):
    def make(cfg):
        import pytorch_lightning as pl

        from hardy.integrations.lightning import LightningTrainer

        class Stopper(pl.Callback):
            def on_before_zero_grad(self, trainer, module, optimizer): ...
            def on_train_batch_end(self, trainer, *_):
                trainer.save_checkpoint("last.ckpt")

        class Demanding(pl.LightningModule):
            def training_step(self, dataloader_iter): ...
            def optimizer_step(self): ...
            def configure_callbacks(self):
                return [pl.callbacks.EarlyStopping("loss"), pl.callbacks.Timer(), Stopper()]

            def on_train_epoch_end(self):
                self.give_up()
                if hasattr(self.trainer, "profiler"):
                    print(self.trainer.profiler)

            def give_up(self):
                self.trainer.should_stop = True

            def test_step(self):
                return self.trainer.test_loop

        return LightningTrainer(cfg, Demanding())

    job = warm_jobs(make, CFG)
    assert job.run().code == 2, job.log
    for name in (
        "Timer",
        "Stopper.on_before_zero_grad",
        "trainer.save_checkpoint in Stopper.on_train_batch_end",
        "optimizer_step",
        "EarlyStopping",
        "dataloader_iter",
        "should_stop in give_up",
    ):
        assert name in job.log
    assert "test_loop" not in job.log and "profiler" not in job.log and "Traceback" not in job.log
    assert not Path(job.run_dir).exists()


def test_a_monitored_metric_that_is_never_logged_is_named(warm_jobs):
    job = warm_jobs(rich, CFG, module={"schedule": "val_los"})
    assert job.run().code == 1
    assert "'val_los' is monitored" in job.log and "val_loss" in job.log


def test_validate_gives_the_modules_own_names_and_max_steps_closes_the_epoch(warm_jobs):
    job = warm_jobs(rich, CFG, trainer__max_steps=15)
    metrics = job.run(2).result["metrics"]
    assert job.metric("seen") == {6: 48, 12: 48, 15: 24}
    again = job.run(action=lambda trainer: trainer.validate()).returned[0]
    assert again == pytest.approx(
        {name: metrics[name] for name in ("val_loss", "val_p", "val_r", "val_auc", "best")}
    )


def the_example(cfg):
    from lightning_digits import CONFIG, Classifier, DigitData, LightningTrainer, hardy

    class Mortal(Classifier):
        def on_before_backward(self, loss):
            at("forward", step=self.global_step)

    cfg = hardy.load_config(
        CONFIG, args=[f"trainer.run_dir={cfg['trainer']['run_dir']}", "trainer.max_epochs=3"]
    )
    return LightningTrainer(cfg, lambda: Mortal(cfg.width, cfg.lr), DigitData(cfg.batch_size))


def test_the_example_learns_and_ends_in_the_same_bits_after_a_kill(warm_jobs):
    killed = warm_jobs(the_example, {}).run(2, [kill(1, step=30)], action=fit)
    assert killed.attempts == 2
    assert killed.state == warm_jobs(the_example, {}).run(2).state
    assert killed.result["metrics"]["val_acc"] > 0.9


def stacking(cfg):
    import lightning
    from torch.utils.data import DataLoader

    from hardy.integrations.lightning import LightningTrainer

    class Stacking(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self._outputs = torch.nn.Linear(1, 1), []

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def training_step(self, batch, _):
            return self.net(batch).mean()

        def validation_step(self, batch, _):
            self._outputs.append(batch.sum())

        def on_validation_epoch_end(self):
            self.log("total", self.trainer.strategy.reduce(torch.stack(self._outputs).sum(), reduce_op="sum"))

    class Gathering(Stacking):
        def on_validation_epoch_end(self):
            self.log("total", self.all_gather(torch.stack(self._outputs)).sum())

    x, module = torch.arange(11.0)[:, None], Gathering if cfg["gathers"] else Stacking
    loaders = {
        "train_dataloaders": DataLoader(x, 8),
        "val_dataloaders": DataLoader(x, 4 if cfg["gathers"] else 16),
    }
    return LightningTrainer(cfg, module, **loaders)


@pytest.mark.parametrize("gathers", [False, True], ids=["one batch", "three batches, gathered"])
def test_a_module_that_stacks_its_validation_outputs_gets_each_sample_once_on_two_ranks(warm_jobs, gathers):
    outcome = warm_jobs(stacking, {"trainer": {"max_epochs": 1}}, gathers=gathers).run(2, most_attempts=1)
    assert outcome.result["metrics"]["total"] == 55
