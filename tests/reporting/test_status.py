import json
import os
import subprocess
import sys
import time
import uuid
from dataclasses import replace

import pytest
from reporting.synthetic import ELSEWHERE, HERE, HOSTILE, Run

from hardy.cli import main
from hardy.rundir.liveness import check_owner
from hardy.rundir.process_id import ProcessId, is_alive, this_process


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "runs/a[1]")


@pytest.fixture
def hardy(capsys):
    def hardy(*args, code=0):
        try:
            assert main(list(map(str, args))) == code
        except SystemExit as stop:
            assert stop.code == code
        output = capsys.readouterr()
        return output.err if code else output.out

    return hardy


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_a_process_is_dead_as_a_zombie_and_after_it():
    code = "import json, hardy.rundir.process_id as l; print(json.dumps(vars(l.this_process())), flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        owner = ProcessId(**json.loads(child.stdout.readline()))
        assert is_alive(owner) is True
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert is_alive(owner) is False
    assert is_alive(owner) is False


def test_a_reused_pid_is_dead_and_another_machine_is_unknown():
    assert is_alive(replace(this_process(), started=1)) is False
    assert is_alive(replace(this_process(), machine="another")) is None
    assert is_alive(ProcessId()) is None


def test_status_answers_at_a_glance(run, hardy):
    run.status(restarts={"Rank 1 was killed.": 2}, skipped_samples=3, inexact_from=0)
    text = hardy("status", run.location)
    for part in (
        "running",
        "40 of 100",
        "ETA 2m00s",
        "2 x Rank 1 was killed.",
        "3 samples",
        "no, from step 0",
    ):
        assert part in text


@pytest.mark.parametrize(
    ("owner", "age", "state"),
    [
        (replace(HERE, started=1), 0, "interrupted"),
        (ELSEWHERE, 0, "running"),
        (ELSEWHERE, 120, "interrupted"),
        (ELSEWHERE, 86400, "interrupted"),
        (ELSEWHERE, -3600, "interrupted"),
    ],
)
def test_a_killed_job_does_not_say_running(run, hardy, owner, age, state):
    status = strict(hardy("status", run.status(age, owner=owner).location, "--json"))
    assert status["state"] == state
    assert (
        (status["eta_seconds"] is None) == ("resumes from step 30" in status["next"]) == (state != "running")
    )


def test_a_suspended_owner_is_running_with_a_warning(run, hardy):
    assert "running\n  Reason      No heartbeat for 1h00m" in hardy("status", run.status(3600).location)


@pytest.mark.parametrize(("age", "clock_error"), [(300, 0), (-300, 0), (0, 86400)])
def test_a_heartbeat_outweighs_a_wrong_clock(run, age, clock_error):
    run.status(age, owner=ELSEWHERE, time=time.time() - age - clock_error)
    assert check_owner(
        run.folder, ELSEWHERE, 1, sleep=lambda _: run.status(age, owner=ELSEWHERE, beat=2)
    ).is_alive


def test_a_rescue_after_the_last_status_is_seen(run, hardy):
    run.status(86400, owner=ELSEWHERE)
    run.folder.write("checkpoints/step-00000044/manifest.json", b"{}")
    run.folder.write("checkpoints/step-00000050/0.safetensors", b"unfinished")
    assert "resumes from step 44" in hardy("status", run.location)


def test_a_damaged_status_is_said_and_breaks_nothing(run, hardy):
    run.folder.write("status.json", b'{"state": "run')
    status = strict(hardy("status", run.location, "--json"))
    assert (status["exact"], "damaged" in status["reason"]) == (None, True)
    assert "no status" in hardy("stop", run.location, code=1)


def test_json_is_valid_with_a_loss_that_is_not_finite(run, hardy):
    run.status(metrics={"a": float("nan"), "b": -float("inf")}).event("notice", 1, 0, loss=[float("inf")])
    assert strict(hardy("status", run.location, "--json"))["metrics"] == {"a": "NaN", "b": "-Infinity"}
    assert strict(hardy("events", run.location, "--json"))["loss"] == ["Infinity"]


def test_a_parent_folder_gives_a_table(run, hardy, tmp_path):
    run.status()
    Run(tmp_path / "runs/sweep/lr=1").status(state="failed", reason="KeyError: 'x'\nmore")
    (tmp_path / "runs/notes.txt").touch()
    _, first, second = hardy("status", tmp_path / "runs").splitlines()
    assert first.split()[:2] == ["a[1]", "running"]
    assert second.split()[:2] == ["sweep/lr=1", "failed"] and second.endswith("KeyError: 'x'")
    assert len(strict(hardy("status", tmp_path / "runs/sweep", "--json"))) == 1
    assert "several runs" in hardy("stop", tmp_path / "runs", code=2)
    assert "not a run" in hardy("stop", tmp_path / "runs/sweep", code=2)


@pytest.mark.parametrize("form", ["{}/", "file://{}", "{}/status.json", "{}/checkpoints/step-00000030"])
def test_any_name_for_the_run_will_do(run, hardy, form):
    assert strict(hardy("status", form.format(run.status().location), "--json"))["run"] == run.location


@pytest.mark.parametrize("command", ["status", "events", "stop", "report"])
def test_a_wrong_path_says_what_is_there(run, hardy, tmp_path, command):
    run.status()
    assert "holds a[1]" in hardy(command, tmp_path / "runs/b", code=2)
    assert not (tmp_path / "runs/b").exists()


def test_events_are_in_order_and_survive_a_cut(run, hardy):
    run.status().start(100, 101)
    run.event("checkpoint", 103, 8)
    run.event("sample_dropped", 102, 5, rank=1, indices=[7, 9], message="two\nlines", traceback="Traceback")
    run.event("timing", 104, 9)
    run.append("events", 0, [], tail='{"kind": "en')
    run.start(50, 51, step=8)  # On a host whose clock is behind.
    kinds = [strict(line)["kind"] for line in hardy("events", run.location, "--json").splitlines()]
    assert kinds == ["start", "sample_dropped", "checkpoint", "timing", "start"]
    assert len(hardy("events", run.location).splitlines()) == 4
    text = hardy("events", run.location, "--kind", "sample_dropped", "--tracebacks")
    assert text.endswith("two lines [samples 7, 9]\n    Traceback\n")


def test_recorded_text_cannot_drive_the_terminal(run, hardy):
    run.status(state="failed", reason=HOSTILE, metrics={HOSTILE: 1.0}, restarts={HOSTILE: 1})
    run.event("end", 1, 0, message=HOSTILE, traceback=HOSTILE)
    for args in (
        ["status", run.location],
        ["status", run.folder.parent],
        ["events", run.location, "--tracebacks"],
    ):
        text = hardy(*args)
        assert "\x1b" not in text and "<script>" in text


def test_stop_addresses_the_launch_and_leaves_an_ended_run_alone(run, hardy):
    assert "already finished" in hardy("stop", run.status(state="finished").location)
    assert run.folder.size("stop") is None
    hardy("stop", run.status().location)
    assert run.folder.read("stop") == b"launch-1"


def test_a_run_behind_a_url_is_read_and_stopped(hardy):
    parent = f"memory://{uuid.uuid4().hex}"
    run = Run(f"{parent}/a[1]").status(owner=ELSEWHERE)
    run.start(1, 2)
    assert strict(hardy("status", run.location, "--json"))["state"] == "running"
    assert hardy("status", parent).splitlines()[1].startswith("a[1]  running")
    assert strict(hardy("events", run.location, "--json"))["kind"] == "start"
    hardy("stop", run.location)
    assert run.folder.read("stop") == b"launch-1"


def test_no_reader_imports_torch_and_status_opens_no_journal(run, tmp_path):
    run.status().start(1, 2)
    run.steps(1, 3, began=2)
    code = f"""
import sys
from hardy.cli import main
opened = []
sys.addaudithook(lambda event, args: event == "open" and opened.append(str(args[0])))
main(["status", {run.location!r}])
assert not [path for path in opened if path.endswith(".jsonl")]
for command in ("events", "stop", "report"):
    main([command, {run.location!r}])
import hardy.config.loading
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
