"""Periodic snapshots under a real `hardy run`, against a run that has none and is never disturbed."""

import json
import os
import signal

import pytest
from recovery.tools import Cgroup, Watched, flip_a_bit

from hardy.rundir.journal import read_all
from hardy.rundir.storage import open_folder
from hardy.snapshot.format import Part
from hardy.snapshot.schedule import MOST_SHARE, SnapshotSchedule
from hardy.snapshot.slot import Slot

TWO = "--nproc-per-node=2"
FSDP = {"trainer": {"strategy": "fsdp"}}
NODES = "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400"


@pytest.mark.parametrize(
    ("ranks", "kind"), [(2, {"zero": True}), (2, {"stream": True}), (1, {}), (3, FSDP)], ids=str
)
def test_a_kill_redoes_only_the_steps_since_the_last_snapshot(run, calm, ranks, kind):
    job = run(f"--nproc-per-node={ranks}", holds=[5, 8, 13], **kind)
    for step, rank in ((5, ranks - 1), (8, 0), (13, 0)):
        job.kill(step, rank, ranks)
    assert job.finish() == calm(ranks, **kind)
    assert job.starts() == [(0, False), (5, True), (8, True), (13, True)]
    assert job.saves("start") == [0, 5, 8, 13] and not job.saves("caution")
    logged = {row["step"] for row in read_all(open_folder(job.site.folder / "run/metrics"))}
    assert logged >= set(range(1, 21))
    assert json.loads((job.site.folder / "run/status.json").read_text())["inexact_from"] is None


def test_a_metric_that_stays_with_each_rank_is_in_the_snapshots(run):
    options = {
        "configure_optimizers": "import torchmetrics; self.seen = torchmetrics.CatMetric()",
        "training_step": "self.seen.update(float(100 * RANK + self.step))",
        "on_after_update": "self.updates == 20 and note('seen', values=self.seen.compute().tolist())",
    }
    job = run(TWO, holds=[10], seconds=0.15, **options)  # At step 0 the metric has no state yet.
    job.kill(10, 1)
    job.finish()
    assert job.starts() == [(0, False), (10, True)]
    assert sorted(job.site.notes("seen")[0]["values"]) == [*range(20), *range(100, 120)]


def test_snapshots_are_taken_on_the_default_schedule(run, calm):
    job = run(holds=[12], as_scheduled=True, seconds=0.1)
    job.kill(12, 0, ranks=1)
    assert job.finish() == calm(1)
    assert job.starts()[1][1]


def test_a_torn_snapshot_gives_way_to_the_one_before_and_a_damaged_one_to_storage(run, calm):
    torn = "if RANK == 1 and args[1].step == 4 and once('torn'): die()"
    job = run(TWO, zero=True, holds=[8, 12, 16], before_snapshot=torn)
    job.held(8)
    flip_a_bit(job.newest_slot(1).data, 5)
    job.kill(8, 0)
    job.held(12)
    flip_a_bit(job.newest_slot(0).manifest, 99)
    job.kill(12, 1)
    job.held(16)
    for files in job.slot_files().by_rank[1]:
        flip_a_bit(files.manifest, 99)
    job.kill(16, 1)
    assert job.finish() == calm(2, zero=True)
    assert job.starts() == [(0, False), (3, True), (3, False), (11, True), (11, False)]
    assert "The snapshot of step 8 cannot be used: 'rank1." in job.output
    assert "The last snapshot cannot be used: that of rank 1 is damaged" in job.output


def test_a_rollback_discards_the_snapshots_and_a_milestone_is_not_passed(run, calm):
    spoil = "if self.step == 8: self.model[0].weight.data.fill_(float('nan'))"
    options = {
        "on_after_update": spoil,
        "trainer": {"checkpoint": {"every_steps": 1000, "milestone_steps": 14}},
    }
    # The first dies as it loads the checkpoint to go back to, and the second while it saves the milestone.
    script = "from hardy.loop.rollback import Rollback; before(Rollback, '_load_newest', 'going_back')"
    stuck = "if args[1].is_milestone and once('stuck'): wait_for('never')"
    faults = {"script": script, "going_back": "once('back') and die()", "before_checkpoint": stuck}
    job = run(holds=[17], joins=["hardy-snapshot"], **options, **faults)
    job.site.until((job.site.folder / "stuck").exists)
    job.kill(17, 0, ranks=1)
    assert job.finish() == calm(1, **options)
    assert job.starts() == [(0, False), (0, False), (13, True)]
    assert list(job.site.folder.glob("run/checkpoints/step-00000014-*-milestone"))


def test_ranks_that_differ_take_no_snapshot(run):
    job = run(
        TWO, zero=True, on_after_update="if self.step == 3 and once(f'set{RANK}'): self.state['x'] = RANK"
    )
    job.finish()
    assert "No snapshots are taken, because the ranks differ in self.state['x']" in job.output


def test_each_run_of_a_script_resumes_from_its_own_state(run, calm):
    first = "Job({'trainer': {'run_dir': 'first', 'max_steps': 3, 'accelerator': 'cpu', 'seed': 5}}).fit()"
    job = run(holds=[9], script=first)
    job.kill(9, 0, ranks=1)
    assert job.finish() == calm(1)
    assert job.starts() == [(0, False), (9, True)]


@pytest.mark.service
def test_snapshots_give_way_when_memory_is_short(site, calm, tmp_path):
    cgroup = Cgroup(tmp_path / "cgroup")
    job = Watched(site, {"holds": [4, 8, 12, 16]}).start_under(cgroup.prefix)
    job.held(4, ranks=1)
    cgroup.leave_free(5000)
    job.release(4)
    job.held(8, ranks=1)
    assert "No snapshots are taken, because they need" in job.output
    assert [Slot(files).allocated() for files in job.slot_files().by_rank[0]] == [0, 0]
    cgroup.leave_free(1 << 40)
    job.kill(8, 0, ranks=1)
    job.held(12, ranks=1)
    files = job.newest_slot(0)
    assert Part.read(Slot(files)).info.name.step == 12
    cgroup.count_oom_kills(1)
    job.await_output("There will be no more snapshots")
    assert not os.path.exists(files.data.path) or "memfd" not in os.readlink(files.data.path)
    job.release(12)
    job.kill(16, 0, ranks=1)
    assert job.finish() == calm(1)
    assert job.starts() == [
        (0, False),
        (0, False),
        (8, False),
    ]  # It saved before the step that it had died in.


@pytest.mark.service
def test_two_nodes_resume_from_memory_until_one_is_lost_with_its_snapshots(site, network, calm):
    (lost := site.temp / "lost").mkdir()  # A node that crashes leaves its launcher's folder behind.
    flags = *NODES, "--rdzv-conf=keep_alive_interval=0.5,keep_alive_max_attempt=8"
    job = Watched(site, {"zero": True, "holds": [5, 12]})
    job.start(*flags, host=network.pid("node1"))
    job.start(*flags, host=network.pid("node2"), env={"TMPDIR": str(lost)})
    job.kill(5, 1)
    job.held(12)
    site.tell("passed-12")
    network.power_off("node2")
    job.launches.pop().expect(128 + signal.SIGKILL)
    network.boot()
    job.start(*flags, host=network.pid("node2"))
    assert job.finish() == calm(2, zero=True)
    assert job.starts() == [(0, False), (5, True), (5, False)]
    assert "The last snapshot cannot be used: rank 1 has none" in job.output


def test_the_schedule_keeps_to_its_share_and_forgives_a_slow_start():
    schedule, now, spent, gaps = SnapshotSchedule(0.0), 0.0, 0.0, []
    for cost in [0.05, 0.05, *[0.004] * 400, *[2.0] * 400]:
        gaps.append(schedule.due_at - now)
        now, spent = schedule.due_at, spent + cost
        schedule.note(now, cost, 1 << 20)
    assert max(gaps[:400]) < 1 and spent / now < MOST_SHARE
