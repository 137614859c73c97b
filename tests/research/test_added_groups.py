"""Parameter groups added mid-run, under torch's schedulers and across changes of the config (row R8)."""

import signal

import pytest
import torch
from harness import Toy, kill, send
from torch.optim import lr_scheduler

from hardy.errors import UsageError
from hardy.step.optimization import read_optimization

SCHEDULERS = {
    "none": None,
    "cosine": lr_scheduler.CosineAnnealingLR,
    "lambda": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps),
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, optimizer.defaults["lr"], steps),
    "sequence": lambda optimizer, steps: lr_scheduler.SequentialLR(
        optimizer,
        [
            lr_scheduler.LinearLR(optimizer, total_iters=6),
            lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps),
        ],
        [6],
    ),
}
SMALL = {"size": 16, "val_size": 2}  # Four steps an epoch.


class Growing(Toy):
    def configure_optimizers(self):
        self.model.first.requires_grad_(False)
        optimizer = torch.optim.AdamW(self.model.last.parameters(), self.cfg.lr)
        if (make := SCHEDULERS[self.cfg.scheduler]) is None:
            return optimizer
        scheduler = make(optimizer, self.total_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def on_epoch_start(self):
        if self.epoch == 1:
            group = {"params": self.model.first.requires_grad_().parameters(), "weight_decay": 0.3}
            self.optimizers[0].add_param_group(group | {"lr": self.cfg.lr / 10})

    def on_before_update(self):
        groups = self.optimizers[0].param_groups
        self.state[f"at {self.step}"] = [[g["lr"], g["weight_decay"], g["betas"][0]] for g in groups]


def settings_from(outcome, step):
    values = outcome.state["state"]
    return torch.tensor([values[f"at {n}"] for n in range(step, outcome.result["step"])], dtype=torch.double)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_an_added_group_follows_the_schedule_through_kills_and_changes(jobs, scheduler):
    def job(**changes):
        return jobs(Growing, scheduler=scheduler, **SMALL | changes)

    calm, killed = job().run(1), job()
    assert killed.run(1, [send(signal.SIGTERM, place="epoch end", step=4), kill(step=9)]).state == calm.state
    rates = settings_from(calm, 7)[:, :, 0]
    torch.testing.assert_close(rates[:, 1] / rates[:, 0], (rates[0, 1] / rates[0, 0]).expand(5))

    changes = {"lr": 0.03, "trainer.max_epochs": 5}
    continued = killed.run(1, trainer__allow_changes=["lr"], **changes)
    torch.testing.assert_close(
        settings_from(continued, 12), settings_from(job(**changes).run(1), 12), rtol=1e-12, atol=0
    )


def test_a_group_saved_before_its_first_step_takes_a_new_rate_too(jobs):
    job, fresh = (jobs(Growing, scheduler="cosine", **SMALL) for _ in range(2))
    job.attempt(2, [kill(1, step=4)])
    continued = job.run(2, lr=0.03, trainer__allow_changes=["lr"])
    assert job.events("start")[-1]["step"] == 4
    torch.testing.assert_close(
        settings_from(continued, 4), settings_from(fresh.run(2, lr=0.03), 4), rtol=1e-12, atol=0
    )


def test_optimizers_that_cannot_work_are_refused_by_cause():
    def sgd():
        return torch.optim.SGD(parameters, 0.1)

    parameters = list(torch.nn.Linear(1, 1).parameters())
    stray = {"scheduler": lr_scheduler.StepLR(sgd(), 1), "interval": "step"}
    for given, cause in [
        ([sgd(), sgd()], "same parameters"),
        ({"optimizer": sgd(), "lr_scheduler": stray}, "did not return"),
        ({"optimizer": sgd(), "step": "generator_step"}, "must be a method"),
        (torch.optim.LBFGS(parameters), "closure"),
    ]:
        with pytest.raises(UsageError, match=cause):
            read_optimization(given, print, validates=False)
