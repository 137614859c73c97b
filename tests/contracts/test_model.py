"""Models, optimizers and schedulers do under hardy what they do in a plain loop."""

import copy
import signal

import pytest
import torch
from contracts.tools import assert_exact, config, preempt
from harness import at, kill, raises, send
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import hardy
from hardy.errors import UsageError
from hardy.step.optimization import read_optimization
from hardy.step.schedulers import Schedulers

X = torch.randn(19, 4, generator=torch.Generator().manual_seed(0))


class Plain(hardy.Trainer):
    def configure_model(self):
        return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), 0.05, momentum=0.9)

    def train_dataloader(self):
        return DataLoader(X, 4)

    def training_step(self, x):
        return at("forward", (self.model(x) - 1).square().mean(), step=self.step)


class Validated(Plain):
    def val_dataloader(self):
        return DataLoader(X, 4)

    def validation_step(self, x):
        return at("validation", self.model(x).mean(), step=self.step)


def in_eval(trainer):
    trainer.fit()
    return [name for name, module in trainer.model.named_modules() if not module.training]


class Pretrained(nn.Sequential):
    @classmethod
    def from_pretrained(cls, *layers):
        return cls(*layers or [nn.Linear(4, 4)]).eval()


def frozen(module):
    return module.requires_grad_(False).eval()


def probe():
    model = Pretrained.from_pretrained(frozen(Pretrained.from_pretrained()))
    return model.append(nn.Linear(4, 1))


@pytest.mark.parametrize(
    ("make", "expected", "is_warned"),
    [
        (lambda: nn.Sequential(Pretrained.from_pretrained(), nn.Linear(4, 1)), [], False),
        (lambda: nn.Sequential(frozen(Pretrained.from_pretrained()), nn.Linear(4, 1)), ["0", "0.0"], False),
        (probe, ["0", "0.0"], False),
        (
            lambda: nn.Sequential(nn.BatchNorm1d(4).eval(), nn.Dropout().eval(), nn.Linear(4, 1)),
            ["0", "1"],
            False,
        ),
        (lambda: nn.Sequential(nn.Sequential(nn.Linear(4, 4)).eval(), nn.Linear(4, 1)), ["0", "0.0"], True),
    ],
    ids=["wrapped", "frozen", "new head on a frozen body", "single layers", "put in eval mode by hand"],
)
def test_a_pretrained_part_trains_in_train_mode_unless_it_is_frozen(jobs, make, expected, is_warned):
    outcome = jobs(type("Own", (Validated,), {"configure_model": lambda _: make()}), config()).run(
        action=in_eval
    )
    assert outcome.returned == [expected]
    assert (
        outcome.log.count("self.model.0 is trained in eval mode") == outcome.log.count("WARNING") == is_warned
    )


def test_on_validation_end_runs_in_eval_mode_and_may_still_change_modes(jobs):
    class Sampling(Validated):
        def configure_model(self):
            layers = (
                nn.Linear(4, 4),
                nn.BatchNorm1d(4),
                nn.Dropout().eval(),
                nn.BatchNorm1d(4),
                nn.Linear(4, 1),
            )
            return nn.Sequential(*layers)

        def on_validation_end(self, metrics):
            assert not any(module.training for module in self.model.modules()) and torch.is_grad_enabled()
            was_training = self.model.training
            self.model.eval()(X + 100)
            self.model.train(was_training)
            frozen(self.model[0]), self.model[1].eval(), self.model[2].train()

    job = jobs(Sampling, config())
    assert job.run(1, [preempt(7)], action=in_eval).returned == [["0", "1"]]
    assert job.run().tensors["3.num_batches_tracked"] == 15


class Swapping(Validated):
    """It validates with averaged weights."""

    def configure_model(self):
        model = super().configure_model()
        self.average, self._is_swapped = copy.deepcopy(model).requires_grad_(False), False
        return model

    def swap(self):
        self._is_swapped = not self._is_swapped
        for one, other in zip(self.model.parameters(), self.average.parameters(), strict=True):
            one.data, other.data = other.data, one.data

    def on_after_update(self):
        for average, weight in zip(self.average.parameters(), self.model.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.1)

    def validation_step(self, x):
        if not self._is_swapped:
            self.swap()
        return super().validation_step(x)

    def on_validation_end(self, metrics):
        self.swap()


class SwappingInStep(Swapping):
    def validation_step(self, x):
        loss = super().validation_step(x)
        self.swap()
        return loss

    def on_validation_end(self, metrics):
        pass


@pytest.mark.parametrize(
    ("trainer", "fault", "resumed_at"),
    [
        (Swapping, send(signal.SIGTERM, 1, "validation", step=3), 3),
        (Swapping, send(signal.SIGTERM, 1, "validation", step=6), 6),
        (Swapping, kill(1, "validation", step=3, skip=1), 0),
        (Swapping, raises(NameError("a bug"), 1, "validation", step=3), 0),
        (SwappingInStep, kill(1, "validation", step=3, skip=1), 3),
    ],
    ids=["preempted in the first", "preempted later", "killed", "a bug", "swapped in each step"],
)
def test_weights_that_a_validation_swaps_in_are_never_saved_as_the_live_ones(
    jobs, trainer, fault, resumed_at
):
    job = jobs(trainer, config(checkpoint={}))
    assert any(job.attempt(2, [fault]).codes)
    assert job.run(2).state == jobs(trainer, config()).run(2).state
    assert job.events("start")[1]["step"] == resumed_at


def test_weights_that_a_failed_validation_step_has_left_swapped_are_reported(jobs):
    class Careless(Swapping):
        def validation_step(self, x):
            self.swap()
            loss = Validated.validation_step(self, x)
            self.swap()
            return loss

        def on_validation_end(self, metrics):
            pass

    outcome = jobs(Careless, config()).run(1, [raises(ValueError("once"), 0, "validation")])
    assert (outcome.result["inexact_from"], outcome.log.count("swap them back in a 'finally'")) == (5, 1)


def test_buffers_that_a_validation_changes_follow_rank_0(jobs):
    trainer = type("Own", (Validated,), {"configure_model": lambda _: Observing()})
    job = jobs(trainer, config(max_epochs=1))
    assert job.run(2).result["inexact_from"] is None and not job.events("replicas_differ")


def test_reentrant_checkpointing_trains_with_find_unused_parameters(jobs):
    class Checkpointed(Plain):
        def training_step(self, x):
            hidden = checkpoint(self.model[:2], x.requires_grad_(), use_reentrant=True)
            return (self.model[2](hidden) - 1).square().mean()

    ours = jobs(Checkpointed, config(find_unused_parameters=True)).run(2).tensors
    torch.testing.assert_close(ours, jobs(Plain, config()).run(2).tensors, rtol=0, atol=0)


class Observing(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("history", torch.zeros(1))
        self.register_buffer("first", None)

    def forward(self, x):
        self.history.resize_(len(self.history) + len(x))[-len(x) :] = x[:, 0]
        self.first = x[0].clone() if self.first is None else self.first
        return super().forward(x)


def test_buffers_that_grow_differently_on_each_rank_follow_rank_0(jobs):
    trainer = type("Own", (Plain,), {"configure_model": lambda _: Observing()})
    outcome = jobs(trainer, config(max_epochs=2)).run(2, [raises(ValueError("once"), 1, step=1), preempt(3)])
    own = torch.cat([X[0:4, 0], X[8:12, 0], X[16:18, 0]])
    assert outcome.state["model"] and torch.equal(outcome.tensors["history"][1:], own.repeat(2))


def test_batchnorm_gets_no_single_sample_of_hardy_s_making(jobs):
    class Normed(Plain):
        def configure_model(self):
            return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

        def train_dataloader(self):
            return DataLoader(X[:3], 2 * (3 - self.world_size))

    outcome = jobs(Normed, config()).run(2, [preempt(1)])
    assert outcome.result["inexact_from"] is None
    torch.testing.assert_close(outcome.tensors, jobs(Normed, config()).run().tensors)


class ByCount:
    """The interface of timm's schedulers."""

    def __init__(self, optimizer, t_in_epochs):
        self.optimizer, self.t_in_epochs, self.calls = optimizer, t_in_epochs, []

    def step(self, epoch, metric=None):
        self.calls.append(("epoch", epoch, metric))

    def step_update(self, num_updates, metric=None):
        self.calls.append(("update", num_updates, metric))

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class PlateauByCount(ByCount):
    pass


class ByMetric(ByCount):
    def step(self, metrics):
        self.calls.append(metrics)


class ByAnything(ByCount):
    def step(self, temperature):
        pass


def calls(kind, t_in_epochs, **entry):
    scheduler = kind(optimizer := torch.optim.SGD(nn.Linear(1, 1).parameters()), t_in_epochs)
    given = {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, **entry}}
    schedulers = Schedulers(read_optimization(given, print, validates=False).scheduled)
    for interval in ("step", "step", "epoch"):
        schedulers.tick(interval, {"val/loss": 0.5})
    return scheduler.calls


def test_a_scheduler_of_another_library_gets_what_its_step_asks_for():
    assert calls(ByCount, True, interval="epoch") == [("epoch", 1, None)]
    assert calls(ByCount, False, interval="step") == [("update", 1, None), ("update", 2, None)]
    assert calls(PlateauByCount, True, monitor="val/loss") == [("epoch", 1, 0.5)]
    assert calls(ByMetric, True, interval="epoch", monitor="val/loss") == [0.5]


@pytest.mark.parametrize(
    ("kind", "interval", "words"),
    [
        (ByCount, "step", "would never move"),
        (ByMetric, "epoch", "needs a metric"),
        (ByAnything, "epoch", "'temperature'"),
    ],
)
def test_a_scheduler_that_cannot_be_stepped_is_refused_by_name(kind, interval, words):
    with pytest.raises(UsageError, match=f"{kind.__name__}.*{words}"):
        calls(kind, True, interval=interval)


class AroundPlateau:
    """As timm's, it saves only part of the scheduler inside it."""

    def __init__(self, optimizer):
        self.inner = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.99)

    def step(self, metric):
        self.inner.step(abs(metric))

    def state_dict(self):
        return {"best": self.inner.best}

    def load_state_dict(self, state):
        self.inner.best = state["best"]


def scheduled(make, **entry):
    def configure_optimizers(trainer):
        optimizer = Plain.configure_optimizers(trainer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": make(optimizer), **entry}}

    return type("Own", (Validated,), {"configure_optimizers": configure_optimizers})


def test_a_torch_scheduler_inside_another_is_saved_whole(jobs):
    job = jobs(scheduled(AroundPlateau, monitor="val/loss"), config(max_epochs=4))
    job.run(1, [preempt(12)])
    assert job.metric("lr")[20] == pytest.approx(0.005)


def test_a_scheduler_that_is_made_with_other_numbers_on_resume_follows_the_new_ones(jobs):
    def decaying(gamma):
        return scheduled(
            lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma), interval="step"
        )

    job = jobs(decaying(0.9), config())
    job.attempt(1, [preempt(4)])
    job.trainer = decaying(0.5)
    assert "configured differently now" in job.run().log
    assert job.metric("lr")[7] == pytest.approx(0.05 * 0.5**6)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters, shares_state):
        super().__init__(parameters, {})
        self.inner = torch.optim.SGD(self.param_groups, 0.05, momentum=0.9)
        self.param_groups = self.inner.param_groups
        if shares_state:
            self.state = self.inner.state

    def step(self, closure=None):
        self.inner.step()


def wrapped(shares_state):
    def configure_optimizers(trainer):
        optimizer = Wrapper(trainer.model.parameters(), shares_state)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    return type("Own", (Plain,), {"configure_optimizers": configure_optimizers})


def test_an_optimizer_that_wraps_another_resumes_exactly_or_is_warned_of(jobs):
    assert_exact(jobs(wrapped(True), config()).run(1, [preempt(4)]), jobs(wrapped(True), config()).run())
    assert jobs(wrapped(False), config()).run().log.count("WARNING: Wrapper.inner has changed") == 1


class Recurrent(nn.LSTMCell):
    hidden = None

    def forward(self, x):
        self.attention = x.softmax(1)
        out, memory = super().forward(x[:1] * self.attention[:1], self.hidden)
        self.hidden = out.detach(), memory.detach()
        return out


def test_state_that_an_inner_module_carries_from_step_to_step_is_warned_of(jobs):
    trainer = type("Own", (Plain,), {"configure_model": lambda _: nn.Sequential(Recurrent(4, 4))})
    log = jobs(trainer, config(checkpoint={})).run().log
    assert log.count("WARNING") == log.count("WARNING: self.model.0.hidden has changed") == 1


class Rebinding(hardy.Trainer):
    def configure_model(self):
        return nn.Linear(2, 1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1)

    def train_dataloader(self):
        return DataLoader(torch.arange(32.0).sin().view(16, 2), 2)

    def training_step(self, batch):
        return self.model(batch).square().mean()

    def on_before_update(self):
        for parameter in self.model.parameters():
            parameter.grad.data = parameter.grad.data.clamp(-0.2, 0.2)


def test_a_gradient_whose_data_was_replaced_is_computed_anew_in_the_next_step(jobs):
    cfg = {"trainer": {"max_epochs": 2, "global_batch_size": 4}}
    torch.testing.assert_close(jobs(Rebinding, cfg).run(2).tensors, jobs(Rebinding, cfg).run(1).tensors)
