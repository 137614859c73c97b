"""The loop itself, against a plain PyTorch loop where one can give the answer."""

import copy
import math
import signal
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import Fault, Samples, Toy, at, kill, send
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, WeightedRandomSampler

import hardy


def problem():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(24, 5, generator=generator)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))
    for parameter in model.parameters():
        nn.init.normal_(parameter, generator=generator)
    return model, TensorDataset(inputs, inputs.sum(1, keepdim=True))


class Plain(hardy.Trainer):
    def configure_model(self):
        return problem()[0]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        by_step, by_epoch = lr_scheduler.ExponentialLR(optimizer, 0.9), lr_scheduler.StepLR(optimizer, 1, 0.5)
        return [optimizer], [
            {"scheduler": by_step, "interval": "step"},
            {"scheduler": by_epoch, "interval": "epoch"},
        ]

    def train_dataloader(self):
        return DataLoader(problem()[1], self.cfg.batch_size)

    def training_step(self, batch):
        return F.mse_loss(self.model(batch[0]), batch[1])


def by_hand(batch_size, accumulation, epochs=3):
    model, data = problem()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    by_step, by_epoch = lr_scheduler.ExponentialLR(optimizer, 0.9), lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(epochs):
        for number, (inputs, targets) in enumerate(DataLoader(data, batch_size), 1):
            (F.mse_loss(model(inputs), targets) / accumulation).backward()
            if number % accumulation == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 3.0)
                optimizer.step()
                optimizer.zero_grad()
                by_step.step()
        by_epoch.step()
    return model.state_dict()


@pytest.mark.parametrize(("ranks", "accumulation"), [(1, 1), (1, 2), (2, 1), (3, 2)])
def test_accumulation_clipping_and_schedules_match_a_plain_loop(jobs, ranks, accumulation):
    settings = {"max_epochs": 3, "gradient_clip_val": 3.0, "accumulate_grad_batches": accumulation}
    outcome = jobs(Plain, {"batch_size": 2, "trainer": settings}).run(ranks)
    tolerance = 0 if ranks == 1 else 1e-4
    torch.testing.assert_close(
        outcome.tensors, by_hand(2, ranks * accumulation), rtol=tolerance, atol=tolerance
    )


def test_a_step_budget_ends_mid_epoch_with_a_validation(job):
    state = job.run(2, trainer__max_steps=9, trainer__validation__every_steps=4).state
    calls = [
        "epoch start 0",
        "validation end 4",
        "epoch end 7",
        "epoch start 7",
        "validation end 8",
        "validation end 9",
    ]
    assert state["state"]["calls"] == [*calls, "fit end 9"]


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "bf16-true", "64-true"])
def test_every_precision_resumes_to_the_same_bits(jobs, preload, precision):
    preload("lightning.fabric")

    class Checked(Toy):
        def training_step(self, batch):
            assert batch["x"].dtype == {"bf16-true": torch.bfloat16, "64-true": torch.float64}.get(
                precision, torch.float32
            )
            return super().training_step(batch)

    options = {"trainer__precision": precision}
    job = jobs(Checked, **options)
    outcome = job.run(2, [kill(1, step=10)])
    assert outcome.state == jobs(Checked, **options).run(2).state
    assert job.metric("val/loss")[21] < job.metric("val/loss")[7]
    if precision == "16-mixed":  # The scale starts too high, and comes down at no cost to the budget.
        assert job.metric("train/loss_scale")[1] == 2**15
        assert outcome.state["updates"] < 21 and outcome.result["inexact_from"] is None


class Scripted(Toy):
    """Its validation loss follows a script."""

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.model.parameters(), lr=self.cfg.lr)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, factor=0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val/loss"}}

    def validation_step(self, batch):
        return {"loss": at("validation", [5, 3, 4, math.nan, 3.5, 3.2, 1, 1][self.epoch], step=self.step)}


def test_plateau_best_and_early_stopping_survive_kills(jobs):
    changes = {
        "size": 8,
        "trainer.max_epochs": 8,
        "trainer.early_stopping.patience": 4,
        "trainer.checkpoint.keep": 1,
    }
    job = jobs(Scripted, **changes)
    outcome = job.run(2, [kill(0, "validation", step=3), kill(1, "validation end", step=4), kill(0, step=5)])
    assert outcome.state == jobs(Scripted, **changes).run(2).state
    assert (outcome.result["step"], outcome.result["best_step"], outcome.result["best_value"]) == (6, 2, 3)
    assert list(job.metric("lr").values()) == [0.01] * 4 + [0.005] * 2
    assert [path.name[:13] + path.name[30:] for path in job.checkpoints] == [
        "step-00000002-best",
        "step-00000006",
    ]


def test_validate_takes_the_best_checkpoint_and_changes_nothing(job):
    job.run(1, [Fault("validation", lambda loss: loss + 100, step=39, times=None)])
    before = job.status
    best = job.attempt(2, [], action=lambda trainer: trainer.validate("best")).returned[0]
    assert (best["val/loss"], job.status) == (job.metric("val/loss")[26], before)


class Logs(Toy):
    def val_dataloader(self):
        return {"near": DataLoader(Samples(5), 2), "far": DataLoader(Samples(9), 2)}

    def training_step(self, batch):
        self.log("index", batch["index"].float().mean())
        return (
            None
            if self.step == 1
            else {"loss": super().training_step(batch), "inputs": batch["x"], "rank": self.rank}
        )

    def validation_step(self, batch):
        assert not self.model.training and not torch.is_grad_enabled()
        return {"index": batch["index"].float().mean(), "is_far": self.val_name == "far"}

    def on_after_update(self):
        self.log("seen", sum(len(output["inputs"]) for output in self.step_outputs))

    def on_validation_end(self, metrics):
        self.log("gap", metrics["val/far/index"] - metrics["val/near/index"])


def test_what_steps_return_and_log_is_averaged_by_samples(jobs):
    job = jobs(Logs, size=21, trainer__max_epochs=1, trainer__checkpoint__monitor="val/gap")
    outcome = job.run(2)
    assert outcome.state["updates"] == 2
    assert job.metric("train/rank") == {1: 0.5, 3: 0.4}
    assert job.metric("train/index")[3] == pytest.approx(sum(job.batches[2]) / 5)
    assert job.metric("seen") == {1: 4, 3: 3}
    expected = {
        "val/near/index": 2,
        "val/far/index": 4,
        "val/near/is_far": 0,
        "val/far/is_far": 1,
        "val/gap": 2,
    }
    assert expected.items() <= outcome.result["metrics"].items()


def test_max_batches_counts_batches_over_all_ranks(jobs):
    job = jobs(
        Logs, trainer__max_steps=1, trainer__validation__max_batches=3, trainer__checkpoint__monitor=None
    )
    assert job.run(2).result["metrics"]["val/far/index"] == 2.5


def loading_with(options):
    class Loading(Toy):
        def train_dataloader(self):
            data = Samples(50)
            return DataLoader(data, 4, **options(data))

    return Loading


def test_a_distributed_sampler_is_replaced(jobs, undisturbed):
    assert jobs(loading_with(lambda data: {"sampler": DistributedSampler(data)})).run(3).state == undisturbed(
        3
    )


def test_drop_last_drops_the_last_global_batch(jobs):
    job = jobs(loading_with(lambda _: {"drop_last": True, "shuffle": True}))
    job.run(3)
    assert [len(batch) for batch in job.batches.values()] == [12] * 12


@pytest.mark.parametrize("generator", [None, torch.Generator], ids=["global generator", "own generator"])
def test_any_other_sampler_is_one_global_stream(jobs, generator):
    weighted = loading_with(
        lambda _: {
            "sampler": WeightedRandomSampler([1] * 10 + [0] * 40, 30, generator=generator and generator())
        }
    )
    calm, disturbed, alone = jobs(weighted), jobs(weighted), jobs(weighted, trainer__global_batch_size=12)
    assert disturbed.run(3, [kill(1, step=4)]).state == calm.run(3).state
    alone.run(1)
    assert alone.batches == calm.batches and calm.batches[0] != calm.batches[3]
    assert set().union(*calm.batches.values()) == set(range(10))


def test_a_sparse_embedding_is_reduced_and_resumed(jobs):
    class Sparse(Toy):
        def configure_model(self):
            self.state["calls"] = []
            return nn.Embedding(50, 8, sparse=True)

        def configure_optimizers(self):
            return torch.optim.SparseAdam(list(self.model.parameters()), 0.1)

        def training_step(self, batch):
            return at(
                "forward", F.mse_loss(self.model(batch["index"]), batch["x"].flatten(1)), step=self.step
            )

        validation_step = training_step

        def on_after_update(self):
            pass

    job = jobs(Sparse, trainer__gradient_clip_val=0.1)
    assert job.run(3, [kill(1, step=6)]).state == jobs(Sparse, trainer__gradient_clip_val=0.1).run(3).state
    assert job.metric("train/loss")[12] < job.metric("train/loss")[2]


def test_reduction_overlaps_backward(jobs):
    class Deep(Plain):
        def configure_model(self):
            return nn.Sequential(
                nn.Linear(5, 600), nn.Linear(600, 600), nn.Linear(600, 600), nn.Linear(600, 1)
            )

        def training_step(self, batch):
            group = list(torch.distributed.distributed_c10d._world.pg_map)[-1]
            before, hidden = group._get_sequence_number_for_group(), self.model[0](batch[0])
            hidden.register_hook(
                lambda _: self.rank_state.update(started=group._get_sequence_number_for_group() - before)
            )
            return F.mse_loss(self.model[1:](hidden), batch[1])

    outcome = jobs(Deep, {"batch_size": 4, "trainer": {"max_steps": 1}}).run(2)
    assert outcome.state["rank_state"]["started"] >= 1


def test_state_made_in_on_fit_start_is_restored(jobs):
    class Late(Toy):
        def configure_model(self):
            model = super().configure_model()
            del self.ema
            return model

        def on_fit_start(self):
            self.ema = copy.deepcopy(self.model).requires_grad_(False)

    assert jobs(Late).run(2, [send(signal.SIGTERM, 0, step=9)]).state == jobs(Late).run(2).state


@pytest.mark.parametrize(
    ("method", "result", "words"),
    [
        ("configure_model", lambda _: "net", "must return a torch.nn.Module, not str"),
        ("configure_model", lambda _: nn.LazyLinear(1), "Call the model once"),
        ("train_dataloader", lambda _: lambda: torch.ones(4), "Set trainer.max_steps"),
        ("on_fit_start", lambda trainer: trainer.validate(), "cannot be called from a hook"),
        ("train_dataloader", lambda _: Samples(5), "must return a torch DataLoader, not Samples"),
        ("train_dataloader", lambda _: DataLoader(Samples(0)), "gave no batch"),
        ("configure_optimizers", lambda _: None, "where an optimizer belongs"),
        (
            "configure_optimizers",
            lambda s: ([o := torch.optim.SGD(s.model.parameters())], [lr_scheduler.StepLR(o, 1)]),
            "Say whether StepLR",
        ),
        (
            "configure_optimizers",
            lambda s: torch.optim.SGD([nn.Parameter(torch.ones(3))]),
            "shape [3] that would not be saved",
        ),
        ("validation_step", lambda *_: {"error": 1.0}, "'val/loss' is monitored, but no such metric exists"),
    ],
)
def test_a_mistake_in_the_trainer_is_named_once_with_exit_code_2(jobs, method, result, words):
    outcome = jobs(type("Mistaken", (Toy,), {method: result})).run(2)
    assert (outcome.code, outcome.log.count(words), "Traceback" in outcome.log) == (2, 1, False)


@pytest.mark.parametrize(
    ("method", "body", "code", "words"),
    [
        ("training_step", lambda *_: None, 2, "Is a return missing?"),
        ("training_step", lambda self, batch, batch_idx: batch, 2, "calls training_step(self, batch)"),
        ("on_validation_end", lambda self: 0, 2, "calls on_validation_end(self, metrics)"),
        ("on_epoch_end", lambda _: sys.exit(0), 1, "sys.exit() was called"),
    ],
)
def test_a_run_that_has_not_trained_never_exits_0(jobs, undisturbed, method, body, code, words):
    job = jobs(type("Mistaken", (Toy,), {method: body}))
    assert (job.run(2).code, words in job.status["reason"]) == (code, True)
    job.trainer = Toy
    assert job.run(2).state == undisturbed(2)


def test_steps_without_a_loss_may_be_a_warm_up_but_not_the_whole_run(jobs):
    class Warming(Toy):
        def training_step(self, batch):
            return super().training_step(batch) if self.step >= self.cfg.warm_up else None

    outcome = jobs(Warming, warm_up=110, trainer__max_epochs=9, trainer__checkpoint__every_steps=50).run()
    assert (outcome.state["updates"], outcome.log.count("none of the first 100 steps")) == (7, 1)
    never = jobs(Warming, warm_up=110)
    assert [never.run().code, never.run().code] == [1, 1]
    assert "nothing was trained" in never.status["reason"]


def test_a_hook_with_lightnings_name_is_warned_of(jobs):
    log = jobs(type("Habitual", (Toy,), {"on_train_epoch_end": lambda _: None})).run(2).log
    assert log.count("never calls on_train_epoch_end(). Its hook for that is on_epoch_end()") == 1


def test_an_entry_listed_twice_gets_two_turns_and_its_scheduler_one(jobs):
    class Twice(Toy):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
            halving = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}
            return [{"optimizer": optimizer, "lr_scheduler": halving, "step": self.training_step}] * 2

    state = jobs(Twice, trainer__max_steps=3).run().state
    assert (state["updates"], state["optimizers"][0]["param_groups"][0]["lr"]) == (6, 0.01 / 8)
