"""The readers against what the trainer really writes."""

import json
import signal
import time

import pytest
from harness import hang, kill, raises, send, sleep

from hardy.cli import main
from hardy.reporting.html.causes import fault_events, group_by_cause
from hardy.reporting.html.page import render
from hardy.reporting.html.step_times import step_times_by_rank
from hardy.reporting.html.wall_time import attempt_spans, seconds_by_use
from hardy.rundir.events import read_events
from hardy.rundir.metrics import Metrics
from hardy.rundir.storage import open_folder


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


@pytest.mark.parametrize(
    "env, name",
    [
        ({"SLURM_JOB_ID": "81"}, "slurm job 81"),
        ({"SLURM_JOB_ID": "83", "SLURM_ARRAY_JOB_ID": "81", "SLURM_ARRAY_TASK_ID": "2"}, "slurm job 81_2"),
        ({"JOB_ID": "81", "SGE_ROOT": "/sge", "SGE_TASK_ID": "undefined"}, "sge job 81"),
    ],
)
def test_every_command_reads_a_schedulers_run(job, capsys, tmp_path, env, name):
    def shown(command, *options):
        capsys.readouterr()
        assert main([command, run, *options]) == 0
        return capsys.readouterr().out

    run = job.run_dir + "/task-2" * ("SLURM_ARRAY_TASK_ID" in env)
    env = env | {"HARDY_DEADLINE": str(time.time() + 3600)}
    assert job.attempt(1, [send(signal.SIGTERM, step=5)], env=env).code == 75
    assert name in shown("status")
    assert f"Job {name.split()[-1]} may have been requeued" in shown("status")
    assert "SIGTERM" in shown("events")

    attempt = job.start(1, [sleep(0.3, times=None)], env=env)
    job.wait_until(lambda: "running" in shown("status"))
    assert name in shown("status")
    shown("stop", "--wait")
    assert attempt.wait().code == 130
    shown("report", "-o", str(tmp_path / "report.html"))
    assert name in (tmp_path / "report.html").read_text()


def test_a_failed_run_names_its_cause(job, status):
    assert job.run(1, [raises(KeyError("<b>label</b>"), times=None)]).code == 1
    assert status()["state"] == "failed"
    assert "<b>label</b>" in status()["reason"]
    assert "&lt;b&gt;label" in render(open_folder(job.run_dir))


def test_the_report_accounts_for_a_run_with_faults(job, status):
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
    assert max(step_times_by_rank(events), key=lambda pace: pace.compute / pace.steps).rank == 1
    assert "truncated image" in render(run)


@pytest.mark.parametrize(
    "next_job",
    [{"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"}, {"SLURM_JOB_ID": "8", "HARDY_LAST_JOB": "7"}],
)
def test_a_stop_between_allocations_ends_the_job_but_not_a_new_one(job, next_job):
    env = {"HARDY_DEADLINE": "9e9"}
    assert job.attempt(1, [send(signal.SIGTERM, step=5)], env=env | {"SLURM_JOB_ID": "7"}).code == 75
    assert main(["stop", job.run_dir]) == 0
    assert job.attempt(env=env | next_job).code == 130 and len(job.events("start")) == 1
    assert job.attempt(env=env | {"SLURM_JOB_ID": "9"}).code == 0
