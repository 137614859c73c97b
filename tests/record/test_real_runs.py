"""The readers against what the trainer really writes."""

import json
import signal

import pytest
from harness import hang, kill, raises, sleep

from hardy.cli import main
from hardy.record.history import read_events
from hardy.record.report.causes import fault_events, group_by_cause
from hardy.record.report.curves import Metrics
from hardy.record.report.pace import paces
from hardy.record.report.page import render
from hardy.record.report.wall_time import attempt_spans, seconds_by_use
from hardy.storage import open_folder


@pytest.fixture
def status(job, capsys):
    def status():
        capsys.readouterr()
        assert main(["status", job.run_dir, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return status


def test_a_killed_job_stops_saying_running_at_once(job, status):
    attempt = job.start(1, [hang(step=6)])
    job.wait_until(lambda: job.status.get("step") == 6 and job.checkpoints)
    assert status()["state"] == "running"
    attempt.signal(signal.SIGKILL)
    attempt.wait()
    assert (status()["state"], status()["checkpoint_step"]) == ("interrupted", 4)
    assert job.run().code == 0
    after = status()
    assert (after["state"], after["exact"], sum(after["restarts"].values())) == ("finished", True, 1)
    run = open_folder(job.run_dir)
    assert sum(stretch.steps for stretch in Metrics(run, read_events(run)).redone) == 2


def test_stop_ends_every_rank_and_does_not_stop_the_next_launch(job, status):
    attempt = job.start(2, trainer__max_epochs=None, trainer__max_steps=10**6)
    job.wait_until(lambda: job.checkpoints)
    assert main(["stop", job.run_dir, "--wait"]) == 0
    assert attempt.wait().code == 130
    stopped = status()
    assert (stopped["state"], stopped["checkpoint_step"]) == ("stopped", stopped["step"])
    shorter = {"trainer.max_steps": stopped["step"] + 3, "trainer.allow_changes": ["max_steps"]}
    pause = sleep(1.2, 0, step=stopped["step"] + 1)  # Long enough for a heartbeat to look for a request.
    assert job.attempt(2, [pause], trainer__max_epochs=None, **shorter).code == 0


def test_a_failed_run_names_its_cause(job, status):
    assert job.run(1, [raises(KeyError("<b>label</b>"), times=None)]).code == 1
    assert status()["state"] == "failed"
    assert "<b>label</b>" in status()["reason"]
    assert "&lt;b&gt;label" in render(open_folder(job.run_dir))


def test_the_report_tells_the_story_of_a_run_with_faults(job, status):
    faults = [
        raises(OSError("truncated image"), place="sample", index=7, times=None),
        kill(0, step=9),
        sleep(0.05, rank=1, times=None),
    ]
    assert job.run(3, faults, size=72).code == 0
    assert (status()["skipped_samples"], status()["exact"]) == (3, False)
    run = open_folder(job.run_dir)
    events = read_events(run)
    metrics = Metrics(run, events)
    spans = attempt_spans(events, metrics, running=False)

    losses = metrics.curves["train/loss"]
    assert dict(zip(losses.steps, losses.values, strict=True)) == job.metric("train/loss")
    whole = job.events()[-1]["time"] - job.events("start")[0]["began"]
    assert sum(seconds_by_use(spans).values()) == pytest.approx(whole)
    (damaged,) = [
        cause for cause in group_by_cause(fault_events(events, spans)) if "truncated" in cause.title
    ]
    assert damaged.samples == {"train": [7]}
    assert "__getitem__" in damaged.traceback
    assert max(paces(events), key=lambda pace: pace.compute / pace.steps).rank == 1
    assert "truncated image" in render(run)
