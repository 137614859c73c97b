import os
import re
import runpy
import shutil
import sys
import time
from functools import partial

import pytest
from diagnosis.desk import HERE, contents

from hardy.diagnosis.drill.runner import Drill
from hardy.errors import Failed, UsageError
from hardy.launch.flags import Program


@pytest.fixture
def desk(desk):
    """With a run folder that no drill may change, and nothing else may appear beside it."""
    for script in ("forgetful.py", "seasonal.py"):
        shutil.copy(HERE / script, desk.folder)
    desk.run.mkdir()
    (desk.run / "status.json").write_text("{}")
    before = contents(desk.run)
    yield desk
    assert contents(desk.run) == before
    assert not [*desk.folder.glob("run?*"), *desk.folder.glob("published"), *desk.folder.glob("tracked")]


def be_a_rank(cwd, folder):
    os.chdir(cwd)
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 2)
    sys.argv = ["rank", str(folder)]
    sys.path.insert(0, str(cwd))
    runpy.run_module("hardy.diagnosis.drill.rank", run_name="__main__")


@pytest.fixture
def drill(desk, job):
    """The drill on one rank, started warm and restarted as `hardy run` would. Returns what it said."""

    def launch(plan):
        place = {"RANK": "0", "WORLD_SIZE": "1", "HARDY_LAUNCH_STARTED": str(time.time())}
        while (code := job.attempt(before=partial(be_a_rank, desk.folder, plan.folder), env=place).code) < 0:
            pass
        return code

    def run(*command, is_identical=False, launch=launch):
        said, program = [], Program(str(desk.folder / command[0]), command[1:])
        assert (
            Drill(program, 1, 12, desk.folder / "scratch", False, launch, said.append).run() == is_identical
        ), said
        return "\n".join(said)

    run.launch = launch
    return run


@pytest.mark.parametrize("flaw", ["nothing", "sharded"])
def test_a_sound_script_is_identical_on_three_ranks_under_hardy_run(desk, flaw):
    log = desk.hardy("drill", "--nproc-per-node=3", "--scratch=scratch", "forgetful.py", flaw, expect=0).log
    assert re.search(r"IDENTICAL: .* up to step 12", log)
    assert "WARNING" not in log
    assert "not tested" not in log
    assert len(re.findall(r"at step \d+, resumed from \d+", log)) == 4
    assert "TERM, and launched again: at step 6, resumed from 7" in log
    assert not list((desk.folder / "scratch").iterdir())


def test_a_counter_that_is_not_saved_is_named(drill):
    said = drill("forgetful.py", "counter")
    assert "DOES NOT RESUME: the script is repeatable" in said
    assert "killed in a step: at step 4, resumed from 3" in said
    assert "The first difference is after step 3: train/loss" in said
    assert "self.seen (0 instead of 3)" in said
    assert "born" not in said


def test_a_counter_that_matters_only_later_gets_a_warning(drill):
    said = drill("forgetful.py", "idle counter", is_identical=True)
    assert re.search(
        r"WARNING: not saved, and wrong after a restart: self.seen \(\d+ instead of 12\)\.", said
    )
    assert "not tested" not in said


def test_a_dataset_with_its_own_generator_is_named(drill):
    said = drill("forgetful.py", "generator")
    assert re.search(r"DOES NOT RESUME.*\n.*in the batch of step \d: batch\['x'\]\.", said)
    assert "dataset.transforms[0].rng (numpy's Generator)" in said


@pytest.mark.parametrize(("flaw", "step"), [("unseeded", 0), ("unseeded later", 9)])
def test_chance_is_not_blamed_on_the_faults(drill, flaw, step):
    said = drill("forgetful.py", flaw)
    assert re.search(f"NOT REPEATABLE.*\n  The first difference is after step {step}:", said)
    assert "DOES NOT RESUME" not in said


def test_state_that_matters_only_after_a_long_epoch_is_named(drill):
    said = drill("seasonal.py", "stream", "unsaved", "2")
    assert re.search(r"DOES NOT RESUME(.|\n)*self.scale \(1.0 instead of 0.9\)", said)


@pytest.mark.parametrize("data", ["sampler", "stream", "tape"])
def test_data_that_keeps_state_across_epochs_raises_no_false_alarm(drill, data):
    said = drill("seasonal.py", data, "nothing", "9", is_identical=True)
    assert "WARNING" not in said
    assert "not tested" not in said


@pytest.mark.parametrize(("data", "flaw"), [("tape", "moves on"), ("stream", "shifts data")])
def test_data_that_a_restart_takes_back_to_the_first_epoch_is_noticed(drill, data, flaw):
    assert "The same samples came out differently" in drill("seasonal.py", data, flaw, "9")


@pytest.mark.parametrize(
    ("data", "flaw", "told"),
    [
        ("endless", "nothing", "the batches differ"),
        ("stream", "needs whole epochs", "Not every sample was seen"),
    ],
)
def test_a_script_that_short_epochs_may_break_is_drilled_with_whole_ones(drill, data, flaw, told):
    said = drill("seasonal.py", data, flaw, "9", is_identical=True)
    assert re.search(f"(?s)WARNING.*{told}.*whole epochs.*IDENTICAL.*not tested", said)


def test_a_run_folder_that_moves_is_noticed(drill):
    assert "trainer.run_dir changes from start to start" in drill("forgetful.py", "timestamp")


def test_a_run_folder_from_load_config_is_left_alone(drill, monkeypatch, tmp_path):
    monkeypatch.setenv("SEEN", str(tmp_path / "seen"))
    args = (
        "trainer.run_dir=run",
        "trainer.max_epochs=2",
        "trainer.accelerator=cpu",
        "loader=stream",
        "workers=1",
    )
    # Its on_epoch_start changes the dataset, which a run that resumes within the epoch never does.
    assert "The same samples came out differently" in drill("flawed.py", *args)


@pytest.mark.parametrize(
    ("flaw", "kind", "told"),
    [
        ("typo", Failed, "does not finish even without faults(.|\n)*modle"),
        ("spelt out", Failed, "never changes the real run folder"),
        ("short", UsageError, "trains for 3 step"),
    ],
)
def test_a_script_that_cannot_be_drilled_is_told_why(drill, flaw, kind, told):
    with pytest.raises(kind, match=told):
        drill("forgetful.py", flaw)


def test_a_fault_that_does_not_fire_is_no_pass(drill):
    def launch_without_the_last_fault(plan):
        file = plan.folder / "plan.json"
        file.write_text(re.sub(r'("kill in save", "step": )\d+', r"\g<1>99", file.read_text()))
        return drill.launch(plan)

    with pytest.raises(Failed, match="proves nothing"):
        drill("forgetful.py", "nothing", launch=launch_without_the_last_fault)


def test_wrong_usage(desk):
    assert "at least 6" in desk.hardy("drill", "--steps=2", "forgetful.py", expect=2).log
    assert "There is no script" in desk.hardy("drill", "missing.py", expect=2).log
    assert "not a URL" in desk.hardy("drill", "--scratch=memory://x", "forgetful.py", expect=2).log
