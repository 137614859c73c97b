"""Whole-set metrics, `test`, and when validation runs."""

import pytest
import torch
from harness import at, kill, raises, sleep
from harness.toy import Net, Samples, Toy
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader, IterableDataset

from hardy import compat, fsdp_compat

SHARDED = pytest.mark.skipif(fsdp_compat.OLDEST > compat.VERSION, reason="FSDP needs a newer torch")
HELD_OUT = [{"x": torch.full([2, 4], i / 9).sin(), "y": torch.tensor(i / 9), "index": i} for i in range(29)]


class Stream(IterableDataset):
    def __iter__(self):
        return map(Samples(23, "val sample").__getitem__, range(23))


LOADERS = {
    "plain": lambda: DataLoader(Samples(23, "val sample"), 3),
    "shuffled": lambda: DataLoader(Samples(23, "val sample"), 3, shuffle=True, num_workers=1),
    "repeats": lambda: DataLoader(Samples(23, "val sample"), 3, sampler=[*range(22, -1, -1), 4, 5]),
    "one batch": lambda: DataLoader(Samples(23, "val sample"), 64),
    "stream": lambda: DataLoader(Stream(), 3),
}


class Scored(Toy):
    def val_dataloader(self):
        return LOADERS["plain"]()

    def validation_step(self, batch):
        scores = self.model(batch["x"])
        self.collect("index", batch["index"])
        self.collect("score", scores)
        self.collect("words", [["word"] * index for index in batch["index"].tolist()])
        self.collect("padded", torch.ones(len(scores), int(batch["index"].max())))
        for index in batch["index"].tolist():
            at("scored", index=index, step=self.step)
        return {"loss": (scores - batch["y"]).square()}

    def on_validation_end(self, metrics):
        self.state["seen"] = dict(self.collected, padded=len(self.collected["padded"]))
        self.log("auc", roc_auc_score(self.collected["index"] % 2, self.collected["score"]))


def seen(trainer):
    return trainer.fit().metrics, trainer.state["seen"]


@pytest.mark.parametrize(
    "changes",
    [{}, {"trainer.faults.replace_dropped": True}, pytest.param({"trainer.strategy": "fsdp"}, marks=SHARDED)],
    ids=["ddp", "equal shapes", "fsdp"],
)
def test_every_rank_gets_each_sample_once_in_the_datasets_order(jobs, changes):
    class Several(Scored):
        def val_dataloader(self):
            return {name: make() for name, make in LOADERS.items()}

        def on_validation_end(self, metrics):
            self.state["seen"] = dict(self.collected)

    job = jobs(Several, trainer__max_epochs=1, trainer__checkpoint__monitor=None, **changes)
    outcome = job.run(3, [raises(OSError("twice"), place="scored", index=7, times=2)], action=seen)
    assert outcome.code == 0, job.log
    for _, collected in outcome.returned:
        for name in LOADERS:
            assert collected[f"{name}/index"].tolist() == list(range(23)), name
            assert list(map(len, collected[f"{name}/words"])) == list(range(23))
            assert collected[f"{name}/score"].shape == (23,) and len(collected[f"{name}/padded"]) == 23


def test_a_whole_set_metric_is_that_of_one_process_through_kills_and_can_be_monitored(jobs):
    changes = {"trainer.checkpoint.monitor": "val/auc", "trainer.checkpoint.mode": "max"}
    calm, job = jobs(Scored, **changes), jobs(Scored, **changes)
    state = job.run(2, [kill(1, "scored", index=10, step=7), kill(0, "scored", index=19, step=14)]).state
    assert state == calm.run(2).state and state["result"]["best_value"] == max(job.metric("val/auc").values())
    alone = job.run(action=lambda trainer: (trainer.validate(), trainer.collected)).returned[0]
    assert alone[0]["val/auc"] == state["result"]["metrics"]["val/auc"] and len(alone[1]["score"]) == 23


def test_samples_that_are_left_out_are_missing_from_every_column(jobs):
    job = jobs(Scored, trainer__max_epochs=1, trainer__faults__outage_timeout=5)
    faults = [
        raises(ValueError("bad"), place=place, index=i, times=None)
        for place, i in (("scored", 4), ("val sample", 9))
    ]
    metrics, collected = job.run(2, faults, action=seen).returned[0]
    kept = [index for index in range(23) if index not in (4, 9)]
    assert (
        collected["index"].tolist() == list(map(len, collected["words"])) == kept
        and metrics["val/skipped"] == 2
    )


@pytest.mark.parametrize(
    ("method", "body", "said"),
    [
        (
            "validation_step",
            lambda self, batch: self.collect("x", batch["y"][:1]),
            "1 values for a batch of 3",
        ),
        ("validation_step", lambda self, batch: self.collect("x", batch["y"].sum()), "not one number"),
        ("on_after_update", lambda self: self.collect("x", [1]), "only in validation_step and test_step"),
        ("on_epoch_end", lambda self: self.collected, "only in on_validation_end"),
    ],
)
def test_a_misuse_of_collect_is_named(jobs, method, body, said):
    job = jobs(type("Misuse", (Scored,), {method: body}))
    assert job.run().code == 1 and said in job.log, job.log


@pytest.mark.parametrize("strategy", ["ddp", pytest.param("fsdp", marks=SHARDED)])
def test_test_scores_the_whole_set_with_the_chosen_checkpoint_and_changes_nothing(jobs, strategy):
    class Tested(Scored):
        def test_dataloader(self):
            return DataLoader(HELD_OUT, 4)

    def action(trainer):
        trainer.fit()
        return trainer.test(), trainer.test("best"), trainer.full_state_dict()

    job = jobs(Tested, trainer__strategy=strategy, trainer__validation__max_batches=2)
    outcome = job.run(2, action=action)
    assert outcome.code == 0, job.log
    last, best, weights = outcome.returned[0]
    (model := Net(8)).load_state_dict(weights)
    every = torch.utils.data.default_collate(HELD_OUT)
    scores = model.eval()(every["x"]).detach()
    expected = {
        "test/loss": float((scores - every["y"]).square().mean()),
        "test/auc": roc_auc_score(every["index"] % 2, scores),
    }
    assert best == pytest.approx(expected, 1e-5) and last.keys() == best.keys()
    assert job.status["state"] == "finished" and not job.metric("test/loss")


def test_on_test_end_and_test_step_take_the_place_of_validations(jobs):
    class Tested(Scored):
        def test_dataloader(self):
            return {"near": DataLoader(HELD_OUT, 4)}

        def test_step(self, batch):
            self.collect("y", batch["y"])
            return {"val/size": len(batch["y"])}

        def on_test_end(self, metrics):
            self.log("count", len(self.collected["near/y"]))

    metrics = jobs(Tested).run(action=lambda trainer: trainer.test()).returned[0]
    assert metrics == {"test/near/size": pytest.approx(113 / 29), "test/count": 29}
    job = jobs()
    assert (
        job.run(action=lambda trainer: trainer.test()).code == 2
        and "test() needs test_dataloader()" in job.log
    )


def test_every_epochs_and_what_the_trainer_knows_of_its_batch_and_loggers(jobs):
    class Logger:
        def log_metrics(self, metrics, step=None): ...

    class Knowing(Toy):
        def configure_loggers(self):
            return Logger()

        def on_fit_start(self):
            assert (self.global_batch_size, len(self.loggers)) == (24, int(self.rank == 0))

    job = jobs(
        Knowing,
        trainer__max_epochs=5,
        trainer__accumulate_grad_batches=3,
        trainer__validation__every_epochs=2,
    )
    job.attempt(2, [kill(1, step=7)])
    assert job.run().code == 0, job.log
    assert list(job.metric("val/loss")) == [6, 12, 15]


def test_a_step_that_fails_in_another_mode_leaves_the_modes_and_frozen_layers_as_they_were(jobs):
    class Switching(Toy):
        def training_step(self, batch):
            loss = self.model(batch["x"]).square().mean()
            self.model.eval().last.requires_grad_(False)
            at("switched", step=self.step)
            self.model.train().last.requires_grad_(True)
            return loss

    faults = [
        raises(OSError("once"), 0, "switched", step=2),
        sleep(30, 0, "switched", step=5),
        sleep(0.5, 1, "switched", step=5),
        kill(1, "switched", step=5),
    ]
    assert jobs(Switching).run(2, faults).state == jobs(Switching).run(2).state


def test_early_stopping_watches_a_metric_of_its_own_and_says_so(jobs):
    class Falling(Toy):
        def on_validation_end(self, metrics):
            self.log("score", -self.epoch)

    stopping = {"monitor": "val/score", "mode": "max", "patience": 2}
    job = jobs(Falling, trainer__max_epochs=9, trainer__early_stopping=stopping)
    result = job.run().result
    assert result["step"] == 39 and result["best_value"] == min(job.metric("val/loss").values())
    assert "early: val/score has not risen in 2 validation(s)" in job.log
