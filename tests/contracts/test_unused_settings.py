"""A setting that does nothing is said to."""

import pytest
import torch
from contracts.tools import Noting, config, on
from torch.utils.data import DataLoader


@pytest.mark.parametrize(
    ("name", "advice"),
    [("*tea*", "List the names: teacher."), ("taecher", "The trainer has: model, teacher.")],
)
def test_a_name_to_exclude_that_matches_nothing_is_warned_of(jobs, name, advice):
    class Taught(Noting):
        def on_fit_start(self):
            self.teacher = torch.nn.Sequential(torch.nn.Linear(1, 1))

    trainer = on(lambda _: DataLoader(torch.arange(4), 4), Taught)
    log = jobs(trainer, config(checkpoint={"exclude": [name, "teacher.0"]})).run().log
    assert log.count("WARNING") == log.count(f"'{name}' in trainer.checkpoint.exclude matches nothing") == 1
    assert advice in log


def test_settings_that_need_something_else_are_warned_of(jobs):
    settings = {
        "validation": {"every_steps": 2},
        "checkpoint": {"mode": "max"},
        "early_stopping": {"min_delta": 0.1},
        "faults": {"split_on_oom": True},
    }
    log = jobs(on(lambda _: [torch.ones(1)]), config(**settings)).run().log
    assert [name for name in settings if log.count(f"WARNING: trainer.{name}") == 1] == list(settings)
    both = config(accumulate_grad_batches=2, global_batch_size=4)
    assert "beside global_batch_size" in jobs(on(lambda _: DataLoader(torch.ones(4))), both).run().log
