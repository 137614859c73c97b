"""What a plain trainer measures is counted once, over all ranks, or is said not to be."""

import pytest
import torch
from contracts.test_model import Plain, X
from contracts.tools import config, preempt
from harness import at, kill, raises
from torch.utils.data import DataLoader

LABELS = (X[:, 1] > 0).long()


class Measuring(Plain):
    def configure_model(self):
        import torchmetrics

        self.total = torchmetrics.SumMetric()
        self.total.persistent(self.cfg.get("persistent", False))
        self.seen = torchmetrics.CatMetric()
        self.scores = torchmetrics.MetricCollection(
            [torchmetrics.AUROC("binary"), torchmetrics.Accuracy("binary")]
        )
        self.retrieval = torchmetrics.retrieval.RetrievalMAP()  # Its lists are gathered item by item.
        return super().configure_model()

    def val_dataloader(self):
        return DataLoader(list(zip(X[:, 0].sigmoid(), LABELS, strict=True)), self.cfg.val_batch)

    def on_fit_start(self):
        self.total.reset()

    def training_step(self, x):
        self.total.update(len(x))
        if self.cfg.get("keeps_lists"):
            self.seen.update(x[:, 0])
        return super().training_step(x)

    def validation_step(self, batch):
        self.scores.update(*batch)
        self.retrieval.update(*batch, indexes=torch.zeros_like(batch[1]))
        at("validation", step=self.step)

    def on_validation_end(self, metrics):
        metrics |= self.scores.compute() | {"map": self.retrieval.compute()}
        self.scores.reset(), self.retrieval.reset()

    def on_epoch_end(self):
        self.log("total", self.total.compute())
        if self.cfg.get("keeps_lists"):
            self.log("seen", len(self.seen.compute()))
        self.total.reset(), self.seen.reset()


def scores(trainer):
    import torchmetrics.functional as measure

    predictions = X[:, 0].sigmoid()
    return trainer.fit().metrics, {
        "BinaryAUROC": measure.auroc(predictions, LABELS, "binary").item(),
        "BinaryAccuracy": measure.accuracy(predictions, LABELS, "binary").item(),
        "map": measure.retrieval.retrieval_average_precision(predictions, LABELS).item(),
    }


@pytest.fixture
def measuring(jobs, preload):
    preload("torchmetrics")
    return lambda **cfg: jobs(Measuring, config(checkpoint={}) | cfg)


with_torchmetrics = pytest.mark.xdist_group("torchmetrics")


@with_torchmetrics
@pytest.mark.parametrize(
    ("ranks", "cfg", "resumed_at"),
    [
        (1, {"val_batch": 4, "keeps_lists": True, "persistent": True}, [0, 2, 2]),
        (2, {"val_batch": 4, "persistent": True}, [0, 2, 4]),
        (2, {"val_batch": 64, "keeps_lists": True}, [0, 2, 2]),
    ],
    ids=["one rank", "uneven batches, rescued", "a rank without a batch"],
)
def test_torchmetrics_count_every_sample_once_through_faults(measuring, ranks, cfg, resumed_at):
    once = ValueError("once")
    faults = [raises(once, 0, step=0), preempt(1), kill(ranks - 1, step=4), raises(once, 0, "validation")]
    job = measuring(**cfg)
    found, expected = job.run(ranks, faults, action=scores).returned[0]
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert list(job.metric("total").values()) == [19] * 3
    assert list(job.metric("seen").values()) == [19] * 3 * cfg.get("keeps_lists", 0)
    assert [start["step"] for start in job.events("start")] == resumed_at
    assert "WARNING" not in job.log and not job.events("replicas_differ")


@with_torchmetrics
@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
def test_counts_carry_over_to_another_world_size(measuring, before, after):
    job = measuring(val_batch=4, keeps_lists=before == 1)
    job.attempt(before, [preempt(1)])
    assert job.run(after).code == 0
    assert set(job.metric("total").values()) | set(job.metric("seen").values()) == {19}


class Wrapping(Plain):
    def configure_model(self):
        import torchmetrics

        self.running = torchmetrics.aggregation.RunningMean(window=3)
        self.extremes = torchmetrics.MinMaxMetric(torchmetrics.MeanMetric())
        return super().configure_model()

    def training_step(self, x):
        self.running.update(self.step), self.extremes.update(-self.step)
        return super().training_step(x)

    def on_epoch_end(self):
        self.log("running", self.running.compute()), self.log("max", self.extremes.compute()["max"])


@with_torchmetrics
def test_a_wrapper_keeps_what_it_holds_beside_its_states(jobs, preload):
    preload("torchmetrics")
    job = jobs(Wrapping, config())
    job.run(1, [raises(ValueError("once"), 0, step=3), preempt(6)])
    assert (job.metric("running"), job.metric("max")) == ({5: 3, 10: 8, 15: 13}, {5: -2, 10: -2, 15: -2})


def test_one_value_for_each_sample_is_averaged_and_any_other_shape_is_said(jobs):
    class Returning(Plain):
        def val_dataloader(self):
            return DataLoader(torch.arange(9.0), 4)

        def training_step(self, x):
            return {"loss": super().training_step(x), "each": x[:, 0], "task": {"weight": 2}, "text": "words"}

        def validation_step(self, x):
            forms = {
                "tensor": x,
                "column": x[:, None],
                "array": x.numpy(),
                "list": x.tolist(),
                "flags": x > 7,
            }
            return forms | {"by class": torch.ones(4), "nothing": None}

        def on_validation_end(self, metrics):
            return {"score": 1.0}

    outcome = jobs(Returning, config()).run(2)
    metrics = outcome.result["metrics"]
    means = {f"val/{name}": 4 for name in ("tensor", "column", "array", "list")} | {"val/flags": 1 / 9}
    assert {name: value for name, value in metrics.items() if name.startswith("val/")} == means
    assert (metrics["train/each"], metrics["train/task/weight"]) == (
        pytest.approx(X[16:, 0].mean().item()),
        2,
    )
    for said in ("val/by class (shape [4])", "train/text (str)", "what on_validation_end returns is ignored"):
        assert outcome.log.count(said) == 1
    assert outcome.log.count("WARNING") == 3


def test_a_metric_that_is_not_finite_is_said_and_a_monitored_one_each_time(jobs):
    class Undefined(Plain):
        def val_dataloader(self):
            return DataLoader(torch.tensor([1.0, 0.0]))

        def validation_step(self, x):
            return {"loss": x / x, "other": 1 / x}

    job = jobs(Undefined, config(checkpoint={"monitor": "val/loss"}, early_stopping={"patience": 2}))
    assert job.run().result["best_step"] is None
    assert (job.log.count("val/loss is nan"), job.log.count("val/other is inf")) == (2, 1)
