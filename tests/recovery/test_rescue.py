"""A large rescue goes to memory first. The restart does not wait for storage, yet the rescue gets there."""

import psutil
import pytest
from checkpoint.tools import require
from gpu.tools import EMULATE, why_no_emulator
from recovery.tools import Watched, flip_a_bit

from hardy.checkpoint.catalog import locate
from hardy.checkpoint.integrity import Contents
from hardy.snapshot.transfer import _neighbours

TWO = "--nproc-per-node=2"
RESCUER_WAITS = (
    "if threading.current_thread().name == 'hardy-shutdown': note('rescuing'); wait_for('storage')"
)


def newest_step(job):
    contents = Contents(locate(str(job.site.folder / "run"))[0])
    contents.verify()
    return contents.manifest.step


def test_the_restart_does_not_wait_for_storage(run, calm):
    script = "os.write = lambda fd, data, write=os.write: note('write', size=len(data)) or write(fd, data)"
    job = run(TWO, large=True, holds=[3, 6], before_checkpoint=RESCUER_WAITS, script=script)
    job.kill(3, 1)
    job.held(6)
    # On slow storage, the restart's own writes would queue behind larger ones.
    assert max(note["size"] for note in job.site.notes("write", attempt=1)) == 2 << 20
    assert newest_step(job) == 3
    job.kill(6, 0)
    assert job.finish() == calm(2, large=True)
    assert job.starts() == [(0, False), (3, True), (6, True)]
    assert [(save["step"], save["attempt"]) for save in job.events("checkpoint")[1:3]] == [(3, 2), (6, 3)]
    assert job.saves("rescue") == [3, 6] and job.saves("start") == [0]


def test_a_rescuer_that_finishes_during_the_restart_gives_no_advice(run):
    job = run(
        TWO, large=True, holds=[3], before_checkpoint=RESCUER_WAITS, script="ATTEMPT and wait_for('left')"
    )
    rescuer = job.held(3)[0]
    job.kill(3, 1)
    job.site.await_notes(2, "script", attempt=1)
    job.site.tell("storage")
    job.site.until(lambda: not psutil.pid_exists(rescuer))
    job.site.tell("left")
    job.finish()
    assert "The state of step 3 is saved" in job.output and "Run the same command" not in job.output


@pytest.mark.parametrize(
    ("flags", "failing", "exit_code"),
    [(["--max-restarts=0"], "nothing", 75), ([], "script", 1), ([], "configure_model", 1)],
)
def test_the_rescue_reaches_storage_when_no_attempt_trains_on(run, flags, failing, exit_code):
    slow = f"{RESCUER_WAITS}\nif ATTEMPT: wait_for('storage')"
    job = run(TWO, *flags, large=True, holds=[3], before_checkpoint=slow, **{failing: "assert not ATTEMPT"})
    job.kill(3, 1)
    job.site.await_notes(1, *(["rescuing"] if flags else [failing]), **({} if flags else {"attempt": 1}))
    job.site.tell("storage")
    job.launches[0].expect(exit_code)
    job.site.assert_nothing_is_left()
    assert newest_step(job) == 3


def test_a_damaged_rescue_is_neither_loaded_nor_saved(run, calm):
    job = run(
        TWO, large=True, holds=[3], before_checkpoint=RESCUER_WAITS, script="ATTEMPT and wait_for('damaged')"
    )
    job.held(3)
    files = job.slot_files().rescue
    job.kill(3, 1)
    job.site.await_notes(1, "rescuing")
    flip_a_bit(files.data, 1 << 20)
    job.site.tell("damaged")
    assert job.finish() == calm(2, large=True)
    assert job.starts() == [(0, False), (0, False)] and not job.saves("rescue")
    assert "The snapshot of step 3 cannot be used" in job.output


def test_the_rescuer_has_left_its_gpu_before_the_next_ranks_open_theirs(site):
    require(not why_no_emulator(), why_no_emulator())
    is_gone = "ATTEMPT and note('rescuer', is_there=os.path.exists('/proc/' + Path('rescuer').read_text()))"
    options = {"large": True, "trainer": {"accelerator": "cuda", "max_steps": 5}}
    script = "from hardy.distributed import groups; before(groups, 'open_gpu', 'opening')"
    faults = {"holds": [3], "before_checkpoint": RESCUER_WAITS, "script": script, "opening": is_gone}
    job = Watched(site, options | faults).start_under([EMULATE], TWO)
    (site.folder / "rescuer").write_text(str(job.held(3)[0]))
    job.kill(3, 1)
    weights = job.finish()
    assert job.starts() == [(0, False), (3, True)]
    assert [note["is_there"] for note in site.notes("rescuer")] == [False, False]
    (site.folder / "run").rename(site.folder / "disturbed")
    assert Watched(site, options).start_under([EMULATE], TWO, "--no-snapshots").finish() == weights


@pytest.mark.service
def test_a_rescue_is_sent_to_the_other_node_or_else_read_from_storage(site, network, calm):
    no_room = (
        "if ATTEMPT == 3: from hardy.snapshot import transfer; transfer.lacks_room = lambda *_: 'no room'"
    )
    job = Watched(
        site, {"large": True, "before_checkpoint": RESCUER_WAITS, "script": no_room, "holds": [4, 7, 10]}
    )
    for host in ("node1", "node2"):
        job.start("--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400", host=network.pid(host))
    for step, rank in ((4, 1), (7, 0), (10, 1)):
        job.kill(step, rank)
    assert job.finish() == calm(2, large=True)
    assert job.starts() == [(0, False), (4, True), (7, True), (10, False)]
    assert "cannot be used: no room" in job.output


@pytest.mark.parametrize("nodes", [2, 3, 8])
def test_every_node_gets_the_rescue_from_one_other(nodes):
    ranks = [16, *range(nodes - 1)]
    links = {rank: _neighbours(ranks, rank) for rank in ranks}
    sent = sorted((target, rank) for rank, (_, targets) in links.items() for target in targets)
    assert sent == [(rank, links[rank][0]) for rank in ranks[1:]]
