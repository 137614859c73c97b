"""Which checkpoints stay, and row C4."""

import errno
import random
import shutil
import signal

from checkpoint.tools import expose_storage, steps_of
from harness import raises, send

from hardy.checkpoint.catalog import Catalog, Name
from hardy.checkpoint.retention import Retention, surplus
from hardy.rundir.json_files import dump_record
from hardy.rundir.ownership import Claim, Ownership
from hardy.rundir.storage import open_folder


def test_the_newest_the_best_and_the_milestones_stay_across_restarts(jobs):
    job = jobs(
        trainer__checkpoint__keep=2, trainer__checkpoint__milestone_steps=15, trainer__checkpoint__mode="max"
    )
    assert job.run(1, [send(signal.SIGTERM, step=17)]).result["best_step"] == 13
    assert steps_of(job) == [13, 15, 30, 36, 39]
    assert [folder.name.rpartition("-")[2] for folder in job.checkpoints[:3]] == [
        "best",
        "milestone",
        "milestone",
    ]


def test_pruning_as_it_goes_keeps_what_the_whole_history_would():
    for seed in range(200):
        rng, history, kept, step = random.Random(seed), [], [], 0
        keep = rng.randint(1, 4)
        for serial in range(30):
            step += rng.choice([0, 1, 5])
            history.append(Name(step, 1, serial, "abcdef", rng.random() < 0.2, step % 10 == 0))
            assert Name.parse(str(history[-1])) == history[-1]
            kept.append(history[-1])
            kept = sorted(set(kept) - set(surplus(kept, keep, "abcdef")))
        best = [name for name in history if name.is_best][-1:]
        steps = sorted({name.step for name in history})
        wanted = {*steps[-keep:], *[name.step for name in best], *[step for step in steps if step % 10 == 0]}
        assert {name.step for name in kept} == wanted and {history[-1], *best} <= set(kept), f"seed {seed}"


def test_failed_pruning_only_warns_and_is_made_up_for(job, undisturbed):
    fault = raises(PermissionError(errno.EACCES, "Permission denied"), place="remove_all", times=4)
    assert job.attempt(1, [fault], before=expose_storage).state == undisturbed(1)
    assert len(job.events("prune_failed")) == 4 and "Could not remove step-00000000" in job.log
    assert steps_of(job) == [32, 36, 39]


def test_only_this_runs_checkpoints_are_pruned(jobs):
    other, job = jobs(), jobs(trainer__checkpoint__keep=1)
    other.run(1, trainer__max_steps=2)
    job.attempt(1, [send(signal.SIGTERM, step=5)])
    [own] = job.checkpoints
    guests = [
        shutil.copytree(other.checkpoints[-1], own.parent / name)
        for name in (other.checkpoints[-1].name, "step-00000001", "keep me")
    ]
    own.symlink_to(archived := own.rename(job.folder / "archived"))
    assert job.run(1).code == 0
    assert all((folder / "manifest.json").exists() for folder in [*guests, archived])
    assert steps_of(job) == [1, 2, 39]


def test_pruning_spares_a_rescue_under_way_and_trusts_no_later_step(tmp_path):
    catalog = Catalog(run := open_folder(tmp_path))
    unread, cut_short = Name(9, 1, 8, "abcdef"), Name(10, 1, 9, "abcdef")
    committed, rescue = Name(4, 2, 1, "abcdef"), Name(5, 2, 2, "abcdef")
    for name in (unread, cut_short, committed, rescue):
        catalog.mark(name)
    for name in (unread, committed):
        catalog.commit(name, b"{}")
    run.write("attempts/000002.json", dump_record(claim := Claim(run_id="abcdef", inherited=())))
    Retention(catalog, Ownership(run, 2, claim), 1, print).prune(4, committed)
    assert (catalog.list().usable, catalog.list().unfinished) == ([committed, unread], [rescue])
