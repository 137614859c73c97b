"""`hardy run --standby` with real trainers, against a run that has none and is never disturbed."""

import json
import os
import signal
from pathlib import Path

import psutil
import pytest
from checkpoint.tools import require
from gpu.tools import EMULATE, why_no_emulator
from recovery.tools import Cgroup, Watched

STANDBY = "--nproc-per-node=2", "--standby"
READY = "A standby is ready."
AHEAD = ["script", "configure_model", "train_dataloader", "val_dataloader"]
LATER = ["configure_optimizers", "configure_loggers", "on_fit_start"]


def calls(job, pid):
    notes = map(json.loads, (job.site.folder / "notes.jsonl").read_text().splitlines())
    return [note["kind"] for note in notes if note["pid"] == pid and note["kind"] not in ("holding", "end")]


def standby(job, ready=1, ranks=2):
    """The process ids of the standby, once so many have been ready."""
    job.await_output(READY, ready)
    return [job.site.notes("script", rank=rank)[-1]["pid"] for rank in range(ranks)]


def priorities(pid):
    process = psutil.Process(pid)
    threads = {
        (os.getpriority(os.PRIO_PROCESS, t.id), os.sched_getscheduler(t.id)) for t in process.threads()
    }
    return threads, process.ionice(), Path(f"/proc/{pid}/oom_score_adj").read_text()


def test_a_standby_does_the_start_up_and_nothing_else_until_it_takes_over(run, calm):
    job = run(*STANDBY, zero=True, holds=[3, 6, 9], train_dataloader="print('building', ATTEMPT)")
    live, waiting = job.held(3), standby(job)
    assert calls(job, waiting[0]) == AHEAD and "building 1" not in job.output
    assert len(list(job.site.folder.glob("run/attempts/*.json"))) == 1
    assert not psutil.Process(waiting[1]).net_connections()
    assert not [file for file in psutil.Process(waiting[0]).open_files() if "/run/" in file.path]
    usual = priorities(live[0])
    assert os.sched_getscheduler(waiting[0]) == os.SCHED_BATCH and priorities(waiting[0])[2] == "1000\n"
    job.kill(3, 1)
    assert job.held(6) == waiting
    assert calls(job, waiting[0]) == AHEAD + LATER and job.output.count("building 1") == 2
    assert priorities(waiting[0]) == usual
    waiting = standby(job, 2)
    job.kill(6, 0)
    assert job.held(9) == waiting
    standby(job, 3)
    job.release(9)
    assert job.finish() == calm(2, zero=True)
    assert job.starts() == [(0, False), (3, True), (6, True)]


def test_a_standby_takes_over_a_sharded_model(run, calm):
    job = run(*STANDBY, holds=[3, 6], trainer={"strategy": "fsdp"})
    job.held(3)
    waiting = standby(job)
    job.kill(3, 1)
    assert job.held(6) == waiting
    job.release(6)
    assert job.finish() == calm(2, trainer={"strategy": "fsdp"})
    assert job.starts() == [(0, False), (3, True)]


def test_a_standby_that_is_dead_late_or_out_of_date_is_not_used(run, calm):
    late = "open('train.yaml').close(); ATTEMPT == 1 and Path('late').exists() and wait_for('never')"
    job = run(
        *STANDBY, holds=[3, 6, 9], val_dataloader=late, script="once('yaml') and Path('train.yaml').touch()"
    )
    job.held(3)
    victim = standby(job)[1]
    job.site.tell("late")
    os.kill(victim, signal.SIGKILL)
    job.await_output("was killed. Starting another.")
    job.site.await_notes(4, "val_dataloader", attempt=1)
    (job.site.folder / "late").unlink()
    job.kill(3, 1)
    job.await_output("is not ready, so the ranks start from the beginning.")
    for ready, (step, file) in enumerate([(6, "train.yaml"), (9, "train.py")], 2):
        job.held(step)
        stale = standby(job, ready)
        with (job.site.folder / file).open("a") as edited:
            edited.write("# An edit.\n")
        job.kill(step, 0)
        job.await_output(file)
        job.site.until(lambda: not any(map(psutil.pid_exists, stale)))  # noqa: B023
    assert job.finish() == calm(2)
    assert [step for step, _ in job.starts()] == [0, 3, 6, 9]


def test_a_crash_before_the_first_step_finds_no_standby(run):
    job = run("--standby", on_fit_start="once('died') and die()")
    job.finish()
    assert job.output.count("yet, so the ranks start from the beginning") == 1


def test_a_standby_comes_back_once_a_broken_script_is_mended(run):
    job = run("--standby", holds=[3], script="Path('args.txt').exists() and 1 / int(open('args.txt').read())")
    job.held(3, ranks=1)
    [first] = standby(job, ranks=1)
    (arguments := job.site.folder / "args.txt").write_text("0")
    os.kill(first, signal.SIGKILL)
    job.await_output("ZeroDivisionError: division by zero. Starting another in 10")
    arguments.write_text("1")
    job.await_output(READY, 2)
    arguments.write_text("22")
    job.await_output(READY, 3)
    assert "args.txt" in job.output
    job.release(3)
    job.finish()


@pytest.mark.parametrize(
    ("options", "done", "message"),
    [
        ({"train_dataloader": "dist.barrier()"}, 2, "train_dataloader() calls a collective (train.py, line"),
        ({"val_dataloader": "self.model(torch.ones(4))"}, 3, "val_dataloader() uses the model"),
        ({"val_dataloader": "self.steps_per_epoch"}, 3, "val_dataloader() raises Failed there"),
        (
            {
                "script": "dist.init_process_group('gloo', 'tcp://{MASTER_ADDR}:{MASTER_PORT}'.format(**os.environ), "
                "rank=RANK, world_size=2); dist.barrier()",
                "ends_group": True,
            },
            1,
            "The standby waits where the script joins a process group (train.py, line",
        ),
    ],
    ids=["collective", "model", "length", "own group"],
)
def test_a_standby_waits_before_what_only_a_real_rank_can_do(run, calm, options, done, message):
    job = run(*STANDBY, holds=[3, 6], **options)
    job.held(3)
    waiting = standby(job)
    assert calls(job, waiting[0]) == AHEAD[:done]
    job.kill(3, 1)
    assert job.held(6) == waiting
    standby(job, 2)
    job.release(6)
    assert job.finish() == calm(2)
    assert job.output.count(message) == 1


@pytest.mark.parametrize("flags", [[], ["--start-method=spawn"]], ids=["forked", "spawned"])
def test_a_standby_never_opens_the_gpu(site, flags):
    require(not why_no_emulator(), why_no_emulator())
    report = (
        "note('gpu', is_open=torch.cuda.is_initialized(), contexts=sys.modules['fakecuda'].state.contexts)"
    )
    uses = {"val_dataloader": f"{report}; torch.ones(1, device=self.device)"}
    if flags:
        uses = {"script": f"{report}; torch.ones(1, device='cuda')"}
    options = {"zero": not flags, "trainer": {"accelerator": "cuda"}, **uses}
    ranks = 1 if flags else 2
    flags = [*flags, f"--nproc-per-node={ranks}"]
    job = Watched(site, options | {"holds": [3, 6]}).start_under([EMULATE], "--standby", *flags)
    job.held(3, ranks)
    waiting = standby(job, ranks=ranks)
    assert {(note["is_open"], note["contexts"]) for note in site.notes("gpu", attempt=1)} == {(False, 0)}
    assert "uses the GPU (train.py, line" in job.output
    job.kill(3, 0, ranks)
    assert job.held(6, ranks) == waiting
    job.release(6)
    weights = job.finish()
    assert job.starts() == [(0, False), (3, True)]
    (site.folder / "run").rename(site.folder / "disturbed")
    assert Watched(site, options).start_under([EMULATE], "--no-snapshots", *flags).finish() == weights


@pytest.mark.service
def test_a_lightning_module_is_set_up_ahead_on_the_nodes_that_have_a_standby(site, network, calm):
    job = Watched(site, {"lightning": True, "holds": [3]})
    flags = "--nnodes=2", "--master-addr=node1", "--master-port=29400"
    job.start(*flags, "--node-rank=0", "--standby", host=network.pid("node1"))
    job.start(*flags, "--node-rank=1", host=network.pid("node2"))
    job.held(3)
    [waiting] = standby(job, ranks=1)
    assert calls(job, waiting) == ["script", "setup"]
    job.kill(3, 1)
    assert job.finish() == calm(2, lightning=True)
    assert [step for step, _ in job.starts()] == [0, 3]
    assert [note["pid"] for note in site.notes("end", rank=0)] == [waiting]


@pytest.mark.service
def test_a_standby_gives_way_when_memory_is_short(site, calm, tmp_path):
    cgroup = Cgroup(tmp_path / "cgroup")
    cgroup.leave_free(100 << 20)
    job = Watched(site, {"holds": [3, 6, 9]}).start_under(cgroup.prefix, *STANDBY)
    job.await_output("for now: it needs")
    cgroup.leave_free(1 << 40)
    job.kill(3, 1)
    for ready, (step, harm, message) in enumerate(
        [
            (6, lambda: cgroup.leave_free(1 << 20), "for now: memory has run short"),
            (9, lambda: cgroup.count_oom_kills(1), "There will be no standby"),
        ],
        1,
    ):
        waiting = standby(job, ready)
        harm()
        job.await_output(message)
        site.until(lambda: not any(map(psutil.pid_exists, waiting)))  # noqa: B023
        cgroup.leave_free(1 << 40)
        job.kill(step, 1)
    assert job.finish() == calm(2)
    assert job.output.count(READY) == 2


def test_nothing_outlives_a_launcher_that_is_killed(run):
    job = run(*STANDBY, zero=True, holds=[3], script="signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    job.held(3)
    standby(job)
    job.launches[0].signal(signal.SIGKILL)
    job.launches[0].expect(-signal.SIGKILL)
    job.release(3)
    job.site.assert_nothing_is_left()


def test_a_slow_start_up_gets_one_suggestion(run):
    job = run(holds=[3], train_dataloader="ATTEMPT or time.sleep(5.1)")
    job.await_output("pass --standby")
    job.kill(3, 0, ranks=1)
    job.finish()
    assert job.output.count("Each restart repeats") == 1
