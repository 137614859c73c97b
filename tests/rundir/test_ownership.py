"""Row C3: one live job for each run folder."""

import errno
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from checkpoint.tools import expose_storage, tree_of
from harness import Fault, hang, kill, sleep

from hardy.errors import Failed
from hardy.rundir import liveness, ownership, process_id
from hardy.rundir.status import Owner
from hardy.rundir.storage import open_folder


def elsewhere(lease):
    """For `before`: as if on another machine, from which the owner's process cannot be seen."""

    def move():
        process_id._machine = lambda: "another machine"
        liveness.LEASE_SECONDS = lease

    return move


@pytest.mark.parametrize("before", [None, elsewhere(lease=60)], ids=["same machine", "another machine"])
def test_a_second_live_job_is_refused_with_the_owner_named(jobs, before):
    first = jobs()
    attempt = first.start(1, [hang(step=1)])
    first.wait_until(lambda: first.status.get("checkpoint"))
    saved = tree_of(f"{first.run_dir}/checkpoints")
    second = jobs(trainer__run_dir=first.run_dir)
    assert second.attempt(2, before=before).code == 1
    assert f"is in use: Process {attempt.pids[0]} on " in second.log
    assert (first.status["state"], first.status["attempt"]) == ("running", 1)
    assert tree_of(f"{first.run_dir}/checkpoints") == saved


@pytest.mark.parametrize("is_provable", [True, False])
def test_a_dead_owner_is_replaced_unaided(job, undisturbed, is_provable):
    job.attempt(1, [kill(step=6)])
    assert job.run(1, before=None if is_provable else elsewhere(lease=0.5)).state == undisturbed(1)
    assert ("Watching for up to" in job.log) != is_provable


def test_a_replaced_owner_cannot_commit(jobs, undisturbed):
    def freeze(_):
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(0.1)  # A signal takes a moment to reach every thread.

    first = jobs()
    attempt = first.start(
        1, [Fault("create part", freeze, step=8), sleep(0.01, times=None)], before=expose_storage
    )
    first.wait_until(lambda: not first.plan.unfired())
    second = jobs(trainer__run_dir=first.run_dir)
    assert second.run(1, before=elsewhere(lease=0.5)).state == undisturbed(1)
    saved, status = tree_of(f"{first.run_dir}/checkpoints"), second.status
    attempt.signal(signal.SIGCONT)
    assert attempt.wait().code in (1, 75)
    assert "taken over" in first.log
    assert (tree_of(f"{first.run_dir}/checkpoints"), second.status) == (saved, status)


@pytest.mark.parametrize("has_links", [True, False])
def test_of_many_who_claim_at_once_one_wins(tmp_path, monkeypatch, has_links):
    def unsupported(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not has_links:
        monkeypatch.setattr(os, "link", unsupported)
    folder = open_folder(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        for name in map(str, range(20)):
            won = list(pool.map(folder.claim, [name] * 8, [b"%d" % number for number in range(8)]))
            assert won.count(True) == 1 and folder.read(name) == b"%d" % won.index(True)
    assert len(list(Path(tmp_path).iterdir())) == 20


def test_a_claim_whose_reply_was_lost_recognises_itself(tmp_path):
    run, me = open_folder(tmp_path), Owner.of_this_process("launch")
    assert ownership.claim(run, 0, me) == ownership.claim(run, 0, me)
    with pytest.raises(Failed, match="is in use"):
        ownership.claim(run, 0, replace(me, pid=1))
