"""A run is called exact only after its data and its environment have been compared with the checkpoint's."""

import importlib
import random
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from contracts.tools import Noting, assert_exact, config, on, preempt
from harness import Fault, at, kill
from torch.utils.data import DataLoader, Dataset, IterableDataset

from hardy.cli import main


def status(job, capsys):
    main(["status", job.run_dir])
    return capsys.readouterr().out


class FromFile(Dataset):
    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index + int(self.file.read_text())


@pytest.mark.parametrize(
    ("ranks", "workers", "faults", "settings", "step"),
    [
        (1, 0, [preempt(3)], {}, 4),
        (2, 1, [preempt(3)], {}, 4),
        (1, 0, [kill(0, step=5)], {}, 3),
        (2, 0, [kill(0, "forward", step=4)], {"checkpoint": {}}, 4),
        (1, 0, [preempt(5)], {}, 6),
        (1, 0, [], {"max_steps": 4}, 4),
        (1, 0, [], {"max_epochs": 1}, 6),
    ],
    ids=[
        "preempted",
        "with workers",
        "periodic",
        "rescued",
        "at an epoch's end",
        "more steps",
        "more epochs",
    ],
)
def test_data_that_has_changed_is_reported_once_and_training_goes_on(
    jobs, tmp_path, capsys, ranks, workers, faults, settings, step
):
    class Reading(Noting):
        def train_dataloader(self):
            return DataLoader(FromFile(tmp_path / "offset"), 4 // ranks, shuffle=True, num_workers=workers)

        def configure_model(self):
            return torch.nn.Linear(1, 1)  # With no state of each rank's own, which would rule out a rescue.

        def training_step(self, batch):
            while (
                self.step == 5
                and not settings
                and not any(Path().glob("run/checkpoints/step-00000003*/manifest.json"))
            ):
                time.sleep(0.01)  # The save runs in the background.
            return at("forward", self.model(batch.float()[:, None]).mean(), step=self.step)

    (tmp_path / "offset").write_text("0")
    job = jobs(Reading, config(**settings))
    job.attempt(ranks, faults)
    (tmp_path / "offset").write_text("1")
    outcome = job.run(ranks, [preempt(8)], trainer__max_steps=None, trainer__max_epochs=3)
    assert (outcome.result["step"], outcome.result["inexact_from"]) == (18, step)
    assert outcome.log.count("WARNING") == outcome.log.count("The data has changed") == 1
    assert f"no, from step {step} on: the data was not the same" in status(job, capsys)


class Noisy(Dataset):
    def __init__(self):
        self.transforms = [{"noise": type("Noise", (), {})()}]
        self.transforms[0]["noise"].rng = np.random.default_rng(0)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.transforms[0]["noise"].rng.random()


class Unseeded(list):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(2400), 2400))


@pytest.mark.parametrize(
    ("loader", "cause"),
    [
        (
            lambda _: DataLoader(Noisy(), 4),
            "dataset.transforms[0]['noise'].rng, a generator that hardy does not seed",
        ),
        (lambda _: DataLoader(torch.arange(2400) / 2400, 4, sampler=Unseeded()), "The sampler's order"),
    ],
    ids=["dataset", "sampler"],
)
def test_randomness_that_hardy_does_not_control_is_reported_once_with_its_cause(jobs, loader, cause):
    outcome = jobs(on(loader), config(max_steps=9)).run(1, [preempt(1), preempt(3)])
    assert (outcome.result["inexact_from"], outcome.log.count("WARNING"), outcome.log.count(cause)) == (
        2,
        1,
        1,
    )


class UnseededStream(IterableDataset):
    def __iter__(self):
        return (at("sample", random.SystemRandom().random()) for _ in range(24))


def test_a_stream_that_differs_after_its_worker_s_death_is_not_called_exact(jobs):
    outcome = jobs(on(lambda _: DataLoader(UnseededStream(), 2, num_workers=1)), config(max_epochs=1)).run(
        1, [kill(0, "sample", skip=15)], most_attempts=1
    )
    assert outcome.result["inexact_from"] is not None
    assert "the stream came out differently" in outcome.log


def test_a_rollback_checks_the_data_too(jobs):
    class Spoiling(Noting):
        def on_after_update(self):
            at("after update", self.model.weight.data, step=self.step)

    spoil = Fault("after update", lambda weight: weight.fill_(torch.nan), step=4)
    job = jobs(on(lambda _: DataLoader(Noisy(), 4), Spoiling), config(max_epochs=1))
    assert job.run(1, [spoil], most_attempts=1).result["inexact_from"] == 3
    assert job.events("rollback") and "a generator that hardy does not seed" in job.log


class Adjustable(Dataset):
    scale = 1

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index * self.scale + random.random()


def test_a_dataset_that_hooks_adjust_as_the_manual_says_raises_no_false_alarm(jobs):
    class Adjusting(Noting):
        def train_dataloader(self):
            self.data = Adjustable()
            return DataLoader(self.data, 4)

        def on_fit_start(self):
            self.data.scale = 1 + self.epoch

        on_epoch_start = on_fit_start

    faults = [preempt(step) for step in range(5)]
    assert_exact(jobs(Adjusting, config()).run(1, faults), jobs(Adjusting, config()).run())


def test_a_hook_that_sets_what_the_class_has_already_raises_no_false_alarm(jobs):
    class Resetting(Noting):
        def train_dataloader(self):
            self.data = Adjustable()
            return DataLoader(self.data, 4)

        def on_epoch_start(self):
            self.data.scale = 1

    assert jobs(Resetting, config()).run(1, [preempt(0)]).result["inexact_from"] is None


def test_a_hook_s_change_to_the_data_that_a_restart_loses_is_reported(jobs):
    class Mining(Noting):
        def train_dataloader(self):
            self.data = torch.utils.data.Subset(torch.arange(100), range(8))
            return DataLoader(self.data, 4)

        def on_epoch_start(self):
            if self.epoch == 0:
                self.data.indices = list(range(8, 16))

    outcome = jobs(Mining, config()).run(1, [preempt(3)])
    assert (outcome.result["inexact_from"], outcome.log.count("A hook had changed dataset.indices")) == (4, 1)


def other_torch():
    torch.__version__ = type(torch.__version__)("2.99.0")


@pytest.mark.parametrize(
    ("resume", "reason"),
    [
        ({"ranks": 2}, "the world size changed from 1 to 2"),
        ({"before": lambda: torch.set_num_threads(2)}, "the number of threads changed from 1 to 2"),
        ({"before": other_torch}, f"the torch version changed from {torch.__version__} to 2.99.0"),
        (
            {"trainer__accumulate_grad_batches": 2, "trainer__allow_changes": ["accumulate_grad_batches"]},
            "the accumulation changed from 1 to 2",
        ),
    ],
    ids=["world size", "threads", "torch", "accumulation"],
)
def test_another_environment_is_said_with_its_step_unless_nothing_is_left_to_train(
    jobs, capsys, resume, reason
):
    job, finished = (
        jobs(on(lambda _: DataLoader(torch.arange(24), 4)), config(max_epochs=1)) for _ in range(2)
    )
    assert job.attempt(1, [preempt(3)]).code == 75
    outcome = job.run(**resume)
    assert (outcome.result["inexact_from"], outcome.log.count(reason)) == (4, 1)
    assert f"no, from step 4 on: {reason}" in status(job, capsys)
    finished.run()
    assert finished.run(**resume).result["inexact_from"] is None


def test_edited_source_files_are_named_and_the_run_goes_on(jobs, tmp_path, capsys):
    def import_losses():
        sys.path.append(str(tmp_path))
        importlib.import_module("lab.losses")

    (file := tmp_path / "lab/losses.py").parent.mkdir()
    file.write_bytes(b"scale = 1\n")
    job = jobs(on(lambda _: DataLoader(torch.arange(24), 4)), config(max_epochs=1))
    job.attempt(1, [preempt(1)], before=import_losses)
    file.write_bytes(b"scale = 1\r\n")
    assert "WARNING" not in job.attempt(1, [preempt(3)], before=import_losses).log

    file.write_bytes(b"scale = 2\n")
    outcome = job.run(before=import_losses)
    assert "lab/losses.py has changed since this run was saved. The new code runs from step 4" in outcome.log
    assert "Edited      lab/losses.py at step 4" in status(job, capsys)

    file.write_bytes(b"scale = 3\n")
    assert "To start a new run, set another trainer.run_dir" in job.run(before=import_losses).log
