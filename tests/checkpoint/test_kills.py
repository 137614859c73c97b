"""Row R2: a real SIGKILL at every call by which a save changes the disk."""

import os
import shutil
import signal
import sys
import threading
from itertools import count
from pathlib import Path

import pytest
from checkpoint.tools import expose_storage, join_save, steps_of
from harness import Toy, at, kill

from hardy.checkpoint import writer
from hardy.checkpoint.catalog import Catalog
from hardy.checkpoint.integrity import Contents
from hardy.rundir.storage import open_folder

SHORT = {"trainer.max_steps": 3, "trainer.checkpoint": {"every_steps": 1, "keep": 1}}


def expose_disk_calls():
    """A place before each call, which is also after the call before."""
    calls = {"open", "write", "flush", "fsync", "mkdir", "replace", "unlink", "rmdir"}

    def watch(frame, event, function):
        is_ours = frame.f_code.co_filename.endswith(("storage/local.py", "tensor_files.py", "shutil.py"))
        if event == "c_call" and function.__name__ in calls and is_ours and Patient.saving:
            caller = frame.f_code.co_name
            if caller == "take" and Patient.entries.append(1) is None and len(Patient.entries) % 20:
                return  # One tensor's write is like the next one's.
            if function.__name__ != "open" or caller in ("create", "touch"):
                at("disk", function.__name__, step=Patient.saving)

    def start(*_):
        sys.setprofile(watch if threading.current_thread().name == "hardy-save" else None)

    threading.setprofile(start)


class Patient(Toy):
    """Waits for each save, so that the calls of one save can be counted."""

    saving, entries = 0, []

    def training_step(self, batch):
        join_save()
        Patient.saving, Patient.entries = self.step + 1, []
        return super().training_step(batch)

    def val_dataloader(self):
        return None

    def on_fit_end(self):
        join_save()


def leftovers(run):
    return [*Path(run).glob(".*"), *Path(run, "checkpoints").rglob(".*")]


def test_a_kill_at_any_call_of_a_save_leaves_a_whole_checkpoint(jobs):
    expected, job = jobs(Patient, **SHORT).run(1).state, jobs(Patient, **SHORT)
    resumed_from = []
    for turn in count():
        shutil.rmtree(job.run_dir, ignore_errors=True)
        outcome = job.start(1, [kill(place="disk", step=2, skip=turn)], before=expose_disk_calls).wait()
        if job.plan.unfired():
            break
        assert outcome.code == -signal.SIGKILL
        catalog = Catalog(open_folder(job.run_dir))
        for name in catalog.list().usable:
            Contents(catalog.folder(name)).verify()
        assert job.run(1).state == expected, f"killed at call {turn}"
        resumed_from.append(job.events("start")[-1]["step"])
        assert (steps_of(job), leftovers(job.run_dir)) == ([3], []), f"killed at call {turn}"
        assert not job.events("checkpoint_damaged")
    assert resumed_from == sorted(resumed_from)
    assert resumed_from.count(1) >= 15 and resumed_from.count(2) >= 8, "Some calls were not seen."


def test_everything_is_synced_before_the_manifest_appears_and_that_before_anything_goes(jobs):
    job = jobs(Patient, **SHORT)

    def trace():
        def traced(name, describe):
            original = getattr(os, name)

            def call(*args, **options):
                if Patient.saving == 2 and "checkpoints" in (path := describe(*args)):
                    print(f"\n@{name} {path.partition('checkpoints')[2]}", flush=True)
                return original(*args, **options)

            setattr(os, name, call)

        traced("fsync", lambda descriptor: os.readlink(f"/proc/self/fd/{descriptor}"))
        traced("replace", lambda _, target: target)
        traced("unlink", str)

    def shorten(line):
        call, _, path = line[1:].partition(" ")
        parts = [
            part.split("-0000000")[0] + part.partition("-0000000")[2][:1] for part in path.split("/")[1:]
        ]
        return f"{call} {'/'.join('draft' if part.endswith('.tmp') else part for part in parts) or '.'}"

    assert [shorten(line) for line in job.run(1, before=trace).log.splitlines() if line.startswith("@")] == [
        "fsync .", "fsync .",
        "fsync step2/draft", "replace step2/part-00000.safetensors", "fsync step2",
        "fsync step2/draft", "replace step2/manifest.json", "fsync step2", "unlink .unfinished-step2",
        "fsync .", "unlink step1/manifest.json", "unlink .unfinished-step1",
    ]  # fmt: skip


@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_killed_while_it_writes_its_share_changes_nothing(jobs, undisturbed, rank):
    def share_small_saves():
        writer._BYTES_PER_WRITER = 1
        expose_storage()

    job = jobs()
    assert job.run(3, [kill(rank, "create part", step=8)], before=share_small_saves).state == undisturbed(3)
    assert not leftovers(job.run_dir)
