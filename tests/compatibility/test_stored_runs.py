"""A run folder that a release has written opens whole in every later one."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from compatibility import program_v3
from compatibility.program_v1 import CONFIG, Program

from hardy import compat, fsdp_compat
from hardy.cli import main


@pytest.fixture
def stored(jobs):
    job = jobs(Program, CONFIG)
    shutil.copytree(Path(__file__).with_name("run_v1"), job.run_dir)
    return job


def test_a_stored_run_resumes_as_if_it_had_never_stopped(stored, jobs):
    resumed, whole = stored.run(), jobs(Program, CONFIG).run()
    assert [event["step"] for event in stored.events("start")] == [0, 10]
    # Not bit for bit: another processor may round differently from the one that wrote the folder.
    torch.testing.assert_close(resumed.tensors, whole.tensors, rtol=1e-4, atol=1e-5)
    assert resumed.result["metrics"] == pytest.approx(whole.result["metrics"], rel=1e-3)
    assert (resumed.state["state"], stored.status["skipped_samples"]) == ({"epochs": [0, 1, 2, 3]}, 4)


def test_the_commands_read_a_stored_run(stored, capsys):
    assert main(["status", stored.run_dir, "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert (status["state"], status["step"]) == ("interrupted", 10)
    assert main(["verify", stored.run_dir]) == 0
    assert main(["export", stored.run_dir, "-o", f"{stored.folder}/ema.pt", "-a", "ema"]) == 0
    assert torch.load(stored.folder / "ema.pt")["0.weight"].shape == (4, 3)


@pytest.mark.skipif(fsdp_compat.OLDEST > compat.VERSION, reason="torch is too old")
def test_a_stored_sharded_run_resumes_as_if_it_had_never_stopped(jobs):
    """`run_v2` is the same program's, under `trainer.strategy=fsdp` on two ranks. Never edit it either."""
    stored, whole = (jobs(Program, CONFIG, trainer__strategy="fsdp") for _ in range(2))
    shutil.copytree(Path(__file__).with_name("run_v2"), stored.run_dir)
    assert main(["verify", stored.run_dir]) == 0
    torch.testing.assert_close(stored.run(2).tensors, whole.run(2).tensors, rtol=1e-4, atol=1e-5)
    assert [event["step"] for event in stored.events("start")] == [0, 4]


def copy_of(name, jobs, **changes):
    job = jobs(program_v3.Program, program_v3.CONFIG, **changes)
    shutil.copytree(Path(__file__).with_name(name), job.run_dir)
    return job


@pytest.mark.parametrize(
    ("name", "strategy", "ranks", "step"), [("run_v3", "ddp", 1, 18), ("run_v3_sharded", "fsdp", 2, 10)]
)
def test_a_stored_run_with_callbacks_and_a_frozen_base_resumes(jobs, name, strategy, ranks, step):
    if strategy == "fsdp" and fsdp_compat.OLDEST > compat.VERSION:
        strategy = "ddp"  # It opens there too.
    stored = copy_of(name, jobs, trainer__strategy=strategy)
    assert main(["verify", stored.run_dir]) == 0
    resumed = stored.run(ranks)
    whole = jobs(program_v3.Program, program_v3.CONFIG, trainer__strategy=strategy).run(ranks)
    assert [event["step"] for event in stored.events("start")] == [0, step]
    torch.testing.assert_close(resumed.tensors, whole.tensors, rtol=1e-4, atol=1e-5)
    assert resumed.result["metrics"] == pytest.approx(whole.result["metrics"], rel=1e-3)  # Of the average.
    assert resumed.state["callbacks.Epochs"] == {"seen": [0, 1, 2, 3]}


def test_a_stored_prediction_goes_on(jobs):
    job = copy_of("run_v3", jobs)
    outcome = job.run(
        action=lambda trainer: [trainer.predict(f"{job.run_dir}/{n}") for n in ("predicted", "anew")]
    )
    assert outcome.code == 0 and "from sample 12 of 24" in job.log, job.log
    resumed, anew = (pq.read_table(f"{job.run_dir}/{name}").to_pydict() for name in ("predicted", "anew"))
    assert resumed["index"] == list(range(24)) and resumed["y"] == pytest.approx(anew["y"], abs=1e-5)
