"""Batches of so many tokens from a sampler with no length, and losses weighted by tokens."""

import json

import token_budget
import torch
import torch.nn.functional as F
from harness import at, faults, kill

SMALL = {"model.width": 32, "model.layers": 1, "train_module": "shlex.py", "val_module": "getopt.py"}


class Watched(token_budget.Lines):
    def training_step(self, batch):
        output = super().training_step(batch)
        return at("forward", output, step=self.step) if self.model.training else output


def test_it_learns_and_a_kill_changes_nothing(example):
    changes = SMALL | {"tokens": 500, "lr": 0.01, "trainer.max_epochs": 4}
    calm, killed = (example(Watched, "token_budget", **changes) for _ in range(2))
    expected = calm.run(2).state
    assert expected["result"]["metrics"]["val/loss"] < 3.7  # Guessing scores 4.85.
    assert killed.run(2, [kill(1, step=5), kill(0, step=17)]).state == expected


class Plain(Watched):
    def configure_model(self):
        model = super().configure_model().double()
        self.state["start"] = {name: value.clone() for name, value in model.state_dict().items()}
        return model

    def configure_optimizers(self):
        return torch.optim.SGD(self.model.parameters(), 0.1)

    def training_step(self, batch):
        if self.model.training:
            with open(faults.active.folder.parent / f"trace-{self.rank}", "a") as file:
                file.write(json.dumps({"step": self.step, "lines": batch.tolist()}) + "\n")
        return super().training_step(batch)


def test_every_token_counts_as_it_would_in_one_large_batch(example):
    def fit(trainer):
        return trainer.fit().metrics["val/loss"], trainer.state["start"], trainer.model.state_dict()

    changes = SMALL | {"model.dropout": 0.0, "tokens": 1200, "trainer.max_epochs": 1}
    changes |= {"trainer.accumulate_grad_batches": 2, "trainer.gradient_clip_val": None}
    job = example(Plain, "token_budget", **changes)
    validation_loss, start, end = job.attempt(3, action=fit).returned[0]
    assert len(job.trace) % 3, "The batches must not divide by the ranks."
    steps = {}
    for row in job.trace:
        steps.setdefault(row["step"], []).extend(bytes(line).rstrip(b"\0") for line in row["lines"])
    seen = [line for lines in steps.values() for line in lines]
    assert sorted(seen) == sorted(token_budget.read_lines("shlex.py", 80))

    def loss(lines):
        batch = token_budget.pad(lines)
        return F.cross_entropy(model(batch[:, :-1]).transpose(1, 2), batch[:, 1:], ignore_index=0)

    model = token_budget.GPT(**job.cfg["model"]).double()
    model.load_state_dict(start)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in sorted(steps):
        optimizer.zero_grad()
        loss(steps[step]).backward()
        optimizer.step()
    torch.testing.assert_close(end, model.state_dict(), rtol=1e-9, atol=1e-11)
    assert abs(validation_loss - loss(token_budget.read_lines("getopt.py", 80)).item()) < 1e-9
