import os
import shutil

import pytest

from hardy.cluster import Job, current_job, job_deadline, job_has_ended
from hardy.errors import RunState
from hardy.launch import requeue
from hardy.rundir.events import EndEvent, EventKind, StartEvent
from hardy.rundir.journal import Journal
from hardy.rundir.status import Owner, Status, write_status
from hardy.rundir.storage import open_folder


@pytest.fixture(autouse=True)
def no_scheduler(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM", "SGE_", "JOB_ID", "HARDY_DEADLINE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", "")


class Allocations:
    """Writes what ranks would, and then asks what a job script asks."""

    def __init__(self, root, monkeypatch):
        self.root, self._monkeypatch, self._clock = root, monkeypatch, 0
        self.note = root / "job.run"
        self.note.touch()
        monkeypatch.setenv("SLURM_JOB_ID", "7")
        monkeypatch.setenv("HARDY_RUN_DIR_FILE", str(self.note))

    def attempt(self, state, step, *, run="run", job="7", hosts=("a", "b"), culprit=None):
        self._clock += 1
        folder, now = open_folder(self.root / run), self._clock
        started_by, is_new = Job("slurm", job, False, None), not folder.names()
        events = [
            StartEvent(EventKind.START, attempt=now, time=now, job=started_by, hosts=hosts, fresh=is_new)
        ]
        if state != "running":
            events.append(
                EndEvent(EventKind.END, attempt=now, time=now, crashed=culprit is not None, culprit=culprit)
            )
        journal = Journal(folder / "events", f"{now:06}-rank0")
        for event in events:
            journal.add(event.to_row())
        journal.flush()
        write_status(folder, Status(RunState(state), checkpoint_step=step, time=now, owner=Owner(job=job)))
        self.note.write_text(f"{folder}\n")

    def end(self, code):
        verdict = requeue.main(["--max-idle=2", str(code)])
        self._monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
        self.note.write_text("")
        return verdict


@pytest.fixture
def job(tmp_path, monkeypatch):
    return Allocations(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("state", "code", "verdict"),
    [
        ("finished", 0, 0),
        ("interrupted", 75, 75),
        ("interrupted", 1, 75),  # Behind torchrun.
        ("running", 137, 75),
        ("failed", 1, 1),
        ("failed", 137, 1),
        ("stopped", 1, 130),
        ("finished", 1, 1),  # The code after fit() failed.
        ("finished", 75, 75),  # It was interrupted.
        ("interrupted", 2, 2),
        (None, 1, 1),
        (None, 100, 1),
        (None, 143, 75),
        (None, 130, 130),
    ],
)
def test_only_unfinished_work_is_requeued(job, state, code, verdict):
    if state:
        job.attempt(state, 10)
    assert job.end(code) == verdict


def test_a_job_that_never_reaches_fit_is_given_up(job, capsys):
    assert [job.end(75) for _ in range(3)] == [75, 75, 1]
    assert "did not get as far as training" in capsys.readouterr().err


def test_progress_renews_the_allowance(job):
    verdicts = []
    for step in (5, 5, 5, 6, 6, 6, 6):
        job.attempt("interrupted", step)
        verdicts.append(job.end(75))
    assert verdicts == [75] * 6 + [1]


def test_starting_over_on_a_local_disk_is_not_progress(job, capsys):
    verdicts = []
    for step in (5, 6, 7, 8):
        job.attempt("interrupted", step)
        verdicts.append(job.end(75))
        shutil.rmtree(job.root / "run")
    assert verdicts == [75, 75, 75, 1]
    assert "all nodes share" in capsys.readouterr().err


def test_a_script_may_train_several_runs_in_turn(job):
    for stage in range(5):
        job.attempt("interrupted", 50 - stage, run=f"stage{stage}")
        assert job.end(75) == 75
        job.attempt("finished", 100, run=f"stage{stage}")


def test_a_status_that_this_allocation_did_not_write_does_not_count(job):
    job.attempt("running", 10, job="8")
    assert job.end(1) == 1
    job.attempt("interrupted", 10)
    assert job.end(1) == 75
    job.note.write_text(f"{job.root / 'run'}\n")
    assert job.end(1) == 1


def test_the_exit_code_decides_when_the_status_is_unreadable(job, capsys):
    job.attempt("interrupted", 10)
    (job.root / "run" / "status.json").write_text("{")
    assert job.end(75) == 75
    assert "cannot be read" in capsys.readouterr().err


def test_only_a_node_with_repeated_crashes_in_this_job_is_named(job, capsys):
    job.attempt("interrupted", 1, culprit=0, job="6")
    job.attempt("interrupted", 2, culprit=0)
    job.attempt("running", 2)
    job.attempt("interrupted", 3, culprit=1)
    job.attempt("interrupted", 4, culprit=0, hosts=("b", "a"))
    assert job.end(75) == 75
    assert capsys.readouterr().out == "b\n"


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, None),
        ({"JOB_ID": "7"}, None),  # Jenkins and others set this too.
        ({"SLURM_JOB_ID": "9", "SLURM_RESTART_COUNT": "2"}, Job("slurm", "9", True, None)),
        (
            {"SLURM_JOB_ID": "9", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"},
            Job("slurm", "7_0", False, "0"),
        ),
        ({"JOB_ID": "7", "SGE_ROOT": "/sge", "SGE_TASK_ID": "undefined"}, Job("sge", "7", False, None)),
        (
            {"JOB_ID": "7", "SGE_ROOT": "/sge", "SGE_TASK_ID": "3", "RESTARTED": "1"},
            Job("sge", "7.3", True, "3"),
        ),
    ],
)
def test_a_job_is_recognised_without_the_schedulers_commands(env, expected, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert current_job() == expected
    assert job_deadline() is None
    assert not job_has_ended("slurm", "9")


@pytest.mark.parametrize(("given", "deadline"), [("100.5", 100.5), ("NONE", 200), ("", 200), ("nan", 200)])
def test_the_job_scripts_deadline_comes_first_if_it_is_a_time(given, deadline, monkeypatch):
    monkeypatch.setenv("HARDY_DEADLINE", given)
    monkeypatch.setenv("SLURM_JOB_END_TIME", "200")
    assert job_deadline() == deadline
