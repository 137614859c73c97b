"""Real trainers under `hardy run` and torchrun, against an undisturbed run.

The job never saves on a schedule, so a start at any step but 0 proves a rescue or a last save.
"""

import signal

import pytest
from launch.launching import HERE, Site

JOB = HERE / "real_job.py"
TORCHRUN = ("-m", "torch.distributed.run")


@pytest.fixture(autouse=True)
def preload_as_usual(site):
    del site.env["HARDY_PRELOAD"]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, starter):
    site = Site(tmp_path_factory.mktemp("undisturbed"), starter)
    del site.env["HARDY_PRELOAD"]
    site.start("--nproc-per-node=2", JOB).expect(0)
    return weights(site)


def weights(site):
    [end] = site.notes("end", rank=0)
    return end["weights"]


def starts(site):
    return [note["step"] for note in site.notes("fit", rank=0)]


def test_killing_ranks_and_then_the_launcher_changes_nothing(site, undisturbed):
    faults = {"FAULTS": "kill:1:3 kill:0:10 kill:1:11 pause:0:15"}
    launch = site.start_python("-m", "hardy", "run", "--nproc-per-node=2", JOB, env=faults)
    site.await_notes(4, "fault")
    launch.signal(signal.SIGKILL)
    launch.expect(-signal.SIGKILL)
    site.tell("go")
    site.assert_nothing_is_left()
    assert launch.output.count("Restarting.") == 3
    assert "Traceback" not in launch.output and "not safe" not in launch.output
    site.start("--nproc-per-node=2", JOB).expect(0)
    assert starts(site)[:4] == [0, 3, 10, 11] and starts(site)[4] > 15
    assert weights(site) == undisturbed


def test_loader_workers_start_afresh_from_a_forked_rank(site, undisturbed):
    site.start("--nproc-per-node=2", JOB, env={"WORKERS": "forkserver"}).expect(0)
    assert weights(site) == undisturbed
    site.assert_nothing_is_left()


def test_a_wrong_setting_is_explained_once(site):
    site.write("train.py", "import hardy\nhardy.load_config()")
    launch = site.start("--nproc-per-node=2", "train.py", "trainer.max_stepz=1", env={"HARDY_PRELOAD": ""})
    assert launch.expect(2).output.count("is not a setting") == 1


def test_torchrun_rescues_and_restarts_again_and_again(site, undisturbed):
    flags = "--nproc-per-node=2", "--max-restarts=2"
    site.start_python(*TORCHRUN, *flags, JOB, env={"FAULTS": "kill:0:5 kill:1:12"}).expect(0)
    assert starts(site) == [0, 5, 12]
    assert weights(site) == undisturbed


@pytest.mark.service
def test_torchrun_does_so_on_two_nodes(site, network, undisturbed):
    flags = "--nnodes=2", "--max-restarts=4", "--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400"
    faults = {"FAULTS": "kill:1:5 kill:0:12"}
    hosts = [network.prefix(host) for host in ("node1", "node2")]
    for launch in [site.start_python(*TORCHRUN, *flags, JOB, env=faults, on=host) for host in hosts]:
        launch.expect(0)
    assert starts(site) == [0, 5, 12]
    assert weights(site) == undisturbed


@pytest.mark.service
def test_a_run_goes_on_without_a_node_and_takes_it_back(site, network, undisturbed):
    conf = "keep_alive_interval=0.5,keep_alive_max_attempt=8,last_call_timeout=2"
    flags = "--nnodes=1:2", "--rdzv-endpoint=node1:29400", f"--rdzv-conf={conf}"
    faults = {"FAULTS": "kill:1:2 pause:1:4"}
    hosts = ("node1", "node2")
    stays, cut_off = (site.start(*flags, JOB, env=faults, host=network.pid(host)) for host in hosts)
    site.await_notes(2, "fault")
    network.cut("node2")
    site.await_notes(1, "fit", size=1)
    site.tell("go")
    network.mend("node2")
    stays.expect(0), cut_off.expect(0)
    assert [note["size"] for note in site.notes("fit", rank=0)] == [2, 2, 1, 2]
    assert starts(site)[:3] == [0, 2, 4]
    assert weights(site) == pytest.approx(undisturbed, abs=1e-5)


def test_the_other_nodes_go_on_when_a_launcher_is_killed(site, network, undisturbed):
    conf = "keep_alive_interval=0.5,keep_alive_max_attempt=8,last_call_timeout=2"
    flags = "--nnodes=1:2", "--rdzv-endpoint=node1:29400", f"--rdzv-conf={conf}"
    hosts, faults = ("node1", "node2"), {"FAULTS": "pause:1:4"}
    stays, killed = (site.start(*flags, JOB, env=faults, host=network.pid(host)) for host in hosts)
    site.await_notes(1, "fault")
    killed.signal(signal.SIGKILL)
    killed.expect(-signal.SIGKILL)
    site.tell("go")
    stays.expect(0)
    assert [note["size"] for note in site.notes("fit", rank=0)] == [2, 1]
    assert weights(site) == pytest.approx(undisturbed, abs=1e-5)
