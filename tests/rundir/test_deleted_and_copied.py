"""A run folder that is deleted under its job, copied, or given another run's checkpoints."""

import json
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest
from checkpoint.tools import expose_storage, steps_of, tree_of
from harness import Fault, Job, kill, raises, send, sleep

from hardy.checkpoint.catalog import Catalog, Name, locate
from hardy.checkpoint.retention import Retention
from hardy.cli import main
from hardy.errors import UsageError
from hardy.rundir import ownership
from hardy.rundir.ownership import ClaimLost
from hardy.rundir.status import Owner
from hardy.rundir.storage import Folder, open_folder

DELETED = "was deleted or moved while this job was training in it"


def wait_for(file):
    def action(value):
        while not file.exists():
            time.sleep(0.01)
        return value

    return action


def delete(job):
    """In one step. `rm -rf` can fail on a folder that is being written to."""
    Path(job.run_dir).rename(job.folder / "deleted")
    shutil.rmtree(job.folder / "deleted", ignore_errors=True)


def test_a_job_whose_folder_is_deleted_stops_without_a_save_to_tell_it(jobs):
    job = jobs(trainer__max_epochs=10_000, trainer__checkpoint={})
    attempt = job.start(1, [sleep(0.01, times=None)])
    job.wait_until(lambda: job.events("checkpoint"))
    delete(job)
    assert attempt.wait().code == 1
    assert job.log.count(DELETED) == 1
    assert not Path(job.run_dir, "checkpoints").exists() and not Path(job.run_dir, "attempts").exists()


@pytest.mark.parametrize("place", ["forward", "create part"])
def test_the_old_job_writes_nothing_into_a_new_run_in_its_place(jobs, undisturbed, place):
    old = jobs(lr=0.5)
    gate = Fault(place, wait_for(old.folder / "go"), 0, step=8)
    # The retry gives the old job an event to record.
    attempt = old.start(2, [gate, raises(ValueError("once"), 1, step=8)], before=expose_storage)
    old.wait_until(lambda: not old.plan.unfired())
    delete(old)
    new = jobs(trainer__run_dir=old.run_dir)
    assert new.attempt(1, [send(signal.SIGTERM, step=5)]).code == 75
    written = tree_of(new.run_dir)
    (old.folder / "go").touch()
    assert attempt.wait().code == 1 and DELETED in old.log
    assert tree_of(new.run_dir) == written
    assert new.run(1).state == undisturbed(1)


@pytest.mark.parametrize("scheme", ["", "memory://"], ids=["disk", "object store"])
def test_nothing_can_be_changed_through_a_lost_claim(tmp_path, scheme):
    run, me, told = open_folder(f"{scheme}{tmp_path}/run"), Owner.of_this_process("launch"), []
    old = replace(ownership.claim(run, 0, me), on_lost=told.append)
    old.confirm()
    assert not old.is_replaced() and not told
    with pytest.raises(OSError), (old.run / "checkpoints").create("under way"):
        run.remove_all()
    assert old.is_replaced() and DELETED in str(told[0])
    new = ownership.claim(run, 0, replace(me, pid=1))
    (new.run / "checkpoints").write("file", b"new")
    inner = old.run / "checkpoints"
    changes = [
        old.confirm,
        lambda: old.elect("end", 0),
        lambda: inner.write("file", b"old"),
        lambda: inner.touch("marker"),
        lambda: inner.remove("file"),
        inner.remove_all,
    ]
    for change in changes:
        with pytest.raises(ClaimLost, match=r"Process 1 on .* has started in its place"):
            change()
    assert (inner.names(), inner.read("file")) == (["file"], b"new")
    assert old.is_replaced() and not new.is_replaced()


def test_a_claim_that_nfs_remembers_as_missing_is_not_lost(tmp_path, monkeypatch):
    owned = ownership.claim(open_folder(tmp_path), 0, Owner.of_this_process("launch"))
    claim, names = tmp_path / "attempts/000001.json", Folder.names
    hidden = claim.rename(tmp_path / "hidden")
    monkeypatch.setattr(Folder, "names", lambda self: (hidden.rename(claim), names(self))[1])
    assert not owned.is_replaced()


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("stopped"))
    assert job.attempt(1, [send(signal.SIGTERM, step=9)]).code == 75
    return Path(job.run_dir)


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """The checkpoint of step 20 of another run with the same config, but other weights."""
    job = Job(tmp_path_factory.mktemp("stranger"))
    job.attempt(1, [Fault("forward", lambda loss: -loss), send(signal.SIGTERM, step=19)])
    return job.checkpoints[-1]


def as_a_release_wrote_them(job):
    for file in Path(job.run_dir).glob("attempts/*.json"):
        claim = json.loads(file.read_text())
        del claim["inherited"]
        file.write_text(json.dumps(claim))


@pytest.mark.parametrize("is_release", [False, True])
def test_another_runs_checkpoint_is_passed_over_and_kept(
    job, stopped, stranger, undisturbed, is_release, capsys
):
    shutil.copytree(stopped, job.run_dir)
    guest = shutil.copytree(stranger, Path(job.run_dir, "checkpoints", stranger.name))
    if is_release:
        as_a_release_wrote_them(job)
    before = tree_of(guest)
    assert job.run(1).state == undisturbed(1)
    assert job.events("start")[-1]["step"] == 10
    assert f"neither loaded nor deleted: {stranger.name}" in job.log
    assert tree_of(guest) == before
    assert main(["verify", job.run_dir, "--json"]) == 0
    assert {found["name"]: found["state"] for found in json.loads(capsys.readouterr().out)}[
        guest.name
    ] == "foreign"


def test_another_runs_checkpoints_are_not_swept_or_taken_for_the_latest(tmp_path):
    owned = ownership.claim(run := open_folder(tmp_path), 0, Owner.of_this_process("launch"))
    catalog, whole, cut_short = Catalog(run), Name(9, 1, 1, "abcdef"), Name(10, 0, 0, "abcdef")
    catalog.commit(whole, b"{}")
    catalog.mark(cut_short)
    catalog.folder(cut_short).write("part", b"")
    before = tree_of(tmp_path)
    Retention(catalog, owned, 1, print).sweep(5)
    assert tree_of(tmp_path) == before
    with pytest.raises(UsageError, match=f"no checkpoint of its own.*{whole}"):
        locate(str(tmp_path))
    assert [folder.name for folder in locate(str(catalog.folder(whole)))] == [str(whole)]


@pytest.mark.parametrize("left_out", ["status.json", "events", "[!c]*"])
def test_a_copy_resumes_without_some_of_its_files(job, stopped, undisturbed, left_out):
    shutil.copytree(stopped, job.run_dir)
    for path in list(Path(job.run_dir).glob(left_out)):
        (shutil.rmtree if path.is_dir() else Path.unlink)(path)
    # The first attempt dies before it has loaded or saved anything.
    assert job.run(1, [kill(place="configure")]).state == undisturbed(1)
    assert min(job.batches) == 10 and "WARNING" not in job.log


@pytest.mark.parametrize("is_release", [False, True])
def test_copied_checkpoints_still_count_once_the_run_has_newer_ones(job, stopped, undisturbed, is_release):
    shutil.copytree(stopped / "checkpoints", Path(job.run_dir, "checkpoints"))
    job.attempt(1, [send(signal.SIGTERM, step=10)])
    assert steps_of(job) == [4, 8, 10, 11]
    (job.checkpoints[-1] / "manifest.json").unlink()
    if is_release:
        as_a_release_wrote_them(job)
    assert job.run(1).state == undisturbed(1)
    assert [event["step"] for event in job.events("start")] == [10, 10]


def test_checkpoints_of_two_runs_with_nothing_to_tell_them_apart_are_warned_of(job, stopped, stranger):
    shutil.copytree(stopped / "checkpoints", Path(job.run_dir, "checkpoints"))
    shutil.copytree(stranger, Path(job.run_dir, "checkpoints", stranger.name))
    assert job.run(1).code == 0 and "nothing says which is this one" in job.log
