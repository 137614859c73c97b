"""Row C1: a full disk, a quota, no permission."""

import errno
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from checkpoint.tools import expose_storage, join_save, require, steps_of
from harness import Fault, raises, send

from hardy.checkpoint.integrity import Contents
from hardy.rundir.storage import open_folder


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mounting = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], capture_output=True)
    require(mounting.returncode == 0, "mounting a tmpfs needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk, step, spare=0):
    def action(loss):
        join_save()
        with suppress(OSError), open(disk / "ballast", "wb", buffering=0) as file:
            while file.write(bytes(1 << 20)):
                pass
        os.truncate(disk / "ballast", (disk / "ballast").stat().st_size - spare)
        return loss

    return Fault("forward", action, 0, step=step)


def assert_only_whole_checkpoints(job):
    assert sorted(Path(job.run_dir, "checkpoints").iterdir()) == job.checkpoints
    for folder in job.checkpoints:
        Contents(open_folder(folder)).verify()


@pytest.mark.service
def test_training_goes_on_over_a_disk_that_is_full_for_a_while(jobs, undisturbed, small_disk):
    def free(loss):
        join_save()
        assert len(os.listdir(small_disk / "run/checkpoints")) == 2
        (small_disk / "ballast").unlink()
        return loss

    # Wide enough for the uncached write, which the disk then cuts short.
    job = jobs(trainer__run_dir=str(small_disk / "run"), width=6000)
    faults = [fill(small_disk, step=5, spare=1 << 19), Fault("forward", free, step=10)]
    assert job.attempt(1, faults).state == undisturbed(1, width=6000)
    [failure] = job.events("checkpoint_failed")
    assert "Could not save step 8" in job.log and "No space left" in failure["message"]
    assert not job.events("step_retried")
    assert_only_whole_checkpoints(job)


@pytest.mark.service
def test_a_disk_that_stays_full_stops_all_ranks_and_the_run_resumes_later(jobs, undisturbed, small_disk):
    job = jobs(trainer__run_dir=str(small_disk / "run"), trainer__checkpoint__every_steps=2)
    assert job.attempt(2, [fill(small_disk, step=2)]).code == 1
    assert "3 checkpoints in a row could not be saved" in job.log and "Free some space" in job.log
    assert steps_of(job) == [0, 2]
    assert_only_whole_checkpoints(job)
    assert job.attempt(1).code == 1
    (small_disk / "ballast").unlink()
    assert job.run(2).state == undisturbed(2)
    assert "Watching" not in job.log, "The start that failed has left a claim behind."


@pytest.mark.parametrize(
    ("number", "place"), [(errno.EDQUOT, "create part"), (errno.EACCES, "write manifest")]
)
def test_a_failed_last_save_is_never_exit_0(jobs, undisturbed, number, place):
    unmonitored = {"trainer.checkpoint.monitor": None}  # Or three saves would fail, which stops the run too.
    job = jobs(**unmonitored)
    fault = raises(OSError(number, os.strerror(number)), place=place, step=39, times=None)
    assert job.attempt(1, [fault], before=expose_storage).code == 1
    assert job.status["state"] == "failed" and os.strerror(number) in job.status["reason"]
    assert "3 checkpoints in a row" not in job.status["reason"]
    assert_only_whole_checkpoints(job)
    assert job.run(1).state == undisturbed(1, **unmonitored)


def test_failed_saves_that_are_not_in_a_row_only_warn(job, undisturbed):
    quota = OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
    faults = [raises(quota, place="create part", step=step, times=None) for step in (4, 12, 20, 28)]
    assert job.attempt(1, faults, before=expose_storage).state == undisturbed(1)
    assert len(job.events("checkpoint_failed")) == 4


def test_what_a_killed_save_left_is_removed_before_the_next_needs_the_space(job):
    def count_folders(_):
        print(f"folders: {len(os.listdir('run/checkpoints'))}")

    job.attempt(1, [send(signal.SIGKILL, place="write manifest", step=0)], before=expose_storage)
    outcome = job.run(1, [Fault("write manifest", count_folders, step=0)], before=expose_storage)
    assert "folders: 2" in outcome.log  # The new one and its marker.
