"""Several launchers, each on a test host of its own. The ranks are stand-ins."""

import signal
import time

import psutil
import pytest

pytestmark = pytest.mark.service

QUICK = "keep_alive_interval=0.5,keep_alive_max_attempt=8"


@pytest.fixture
def start(site, network):
    def start(host, nodes, *flags, conf="last_call_timeout=100"):
        meeting = [f"--nnodes={nodes}", f"--rdzv-conf={QUICK},{conf}"]
        meeting += flags or ["--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400"]
        return site.start(*meeting, "train.py", host=network.pid(host))

    return start


def static(node, *more):
    return "--master-addr=node2", f"--node-rank={node}", *more


def training(site, size, after=()):
    """Wait for a group of this size, of other processes than those in `after`."""

    def group():
        started = [note for note in site.notes("fit", size=size) if note not in after]
        return len({note["rank"] for note in started}) == size and site.notes("fit")

    return site.until(group)


def test_static_nodes_keep_their_ranks_restart_together_and_end_alike(site, start):
    site.script("""
        enter_fit()
        if attempt < 6:
            wait(lambda: rank == attempt % 3 or lost())
            end(75, "Lost.", crashed=True, step=attempt) if lost() else die()
        leave_fit()
        if rank == 2:
            raise ValueError("after fit")
    """)
    first, second = start("node2", 2, *static(0)), start("node1", 2, *static(1, "--nproc-per-node=2"))
    assert "ValueError: after fit" in first.expect(1).output and "Traceback" not in first.output
    assert second.expect(1).output.count("Traceback") == 1
    assert first.output.count("Restarting") == second.output.count("Restarting") == 6
    places = {(note["rank"], note["host"]) for note in site.notes("fit")}
    assert places == {(0, "node2"), (1, "node1"), (2, "node1")}
    assert len({note["launch"] for note in site.notes("fit")}) == 1


def test_two_nodes_with_one_node_rank_are_refused(site, start):
    site.script("train()")
    for launch in [start(f"node{host}", 3, *static(node)) for host, node in ((2, 0), (1, 1), (3, 1))]:
        assert "1 on node1, 1 on node3" in launch.expect(2).output


def test_a_culprit_on_another_node_is_killed_and_a_signal_to_one_node_ends_all(site, start):
    site.script("""
        if attempt == 0:
            enter_fit()
            wait(lambda: rank == 0)
            end(75, "Rank 1 hung.", crashed=True, culprit=1)
        train()
    """)
    launches = [start("node1", 2), start("node2", 2)]
    site.await_notes(2, "fit", attempt=1)
    launches.append(spare := start("node3", 2))
    site.until(lambda: "Waiting" in spare.output)
    [rank] = site.notes("fit", attempt=1, host="node2")
    psutil.Process(launches[1].pid).children()[0].send_signal(signal.SIGUSR1)
    for launch in launches:
        launch.expect(75)
    assert site.notes("saved", pid=rank["pid"], host="node2") and not site.notes("fit", host="node3")


def test_a_job_that_is_suspended_whole_saves_and_blames_no_node(site, start):
    site.script("train()")
    launches = [start("node1", 2), start("node2", 2)]
    before = training(site, 2)
    frozen = [child for launch in launches for child in psutil.Process(launch.pid).children(recursive=True)]
    for process in frozen:
        process.suspend()
    time.sleep(5)  # Longer than the heartbeats last.
    for process in frozen:
        process.resume()
    training(site, 2, after=before)
    site.tell("finish")
    for launch in launches:
        assert "Lost" not in launch.expect(0).output
    assert len(site.notes("saved")) == 2


def test_two_launchers_on_one_host_settle_who_hosts(site, start):
    site.script("note('start')")
    flags = "--rdzv-backend=c10d", "--rdzv-endpoint=localhost:29400"
    for launch in [start("node1", 2, *flags) for _ in range(2)]:
        launch.expect(0)
    assert sorted(note["rank"] for note in site.notes("start", size=2)) == [0, 1]


def test_the_job_shrinks_when_a_node_dies_and_grows_when_it_returns(site, network, start):
    site.script("train()")
    stays, _ = (start(host, "1:2", conf="last_call_timeout=2") for host in ("node1", "node2"))
    before = training(site, 2)
    network.power_off("node2")
    before = training(site, 1, after=before)
    assert site.notes("rescued", lost={"rank": None, "reason": "Lost node 1 (node2)."})
    network.boot()
    back = start("node2", "1:2", conf="last_call_timeout=2")
    training(site, 2, after=before)
    site.tell("finish")
    stays.expect(0), back.expect(0)
    assert site.notes("saved", size=1)


def test_a_node_that_was_cut_off_rejoins_by_itself(site, network, start):
    site.script("train()")
    launches = [start(f"node{n}", 2) for n in (1, 2)]
    before = training(site, 2)
    network.cut("node2")
    site.until(lambda: all("Restarting" in launch.output for launch in launches))
    assert len(site.notes("rescued")) == 2 and "Lost the rendezvous host" in launches[1].output
    network.mend("node2")
    training(site, 2, after=before)
    site.tell("finish")
    for launch in launches:
        launch.expect(0)


def test_nodes_wait_for_a_lost_rendezvous_host_but_not_for_ever(site, network, start):
    site.script("train()")
    start("node1", 2)
    patient = start("node2", 2)
    before = training(site, 2)
    network.power_off("node1")
    site.until(lambda: "Lost the rendezvous host at node1:29400" in patient.output)
    assert "does not answer" in start("node3", 2, conf="join_timeout=1").expect(75).output
    network.boot()
    back = start("node1", 2)
    training(site, 2, after=before)
    site.tell("finish")
    patient.expect(0), back.expect(0)
    assert site.notes("rescued", host="node2") and "frame #" not in patient.output


def test_a_heartbeat_that_is_in_flight_at_the_end_does_not_abort_the_launcher(site, start, network):
    site.script("pass")
    site.write(
        "slow_store.py",
        """
        import contextlib, datetime, pathlib, sys
        from torch.distributed import HashStore
        from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler
        from hardy.cli import main

        def keep_alive(handler, original=DynamicRendezvousHandler._keep_alive):
            original(handler)
            pathlib.Path("beaten").touch()
            with contextlib.suppress(RuntimeError):
                HashStore().wait(["never"], datetime.timedelta(seconds=0.1))

        DynamicRendezvousHandler._keep_alive = keep_alive
        sys.exit(main())
        """,
    )
    often = "--rdzv-conf=keep_alive_interval=0.001,keep_alive_max_attempt=30000"
    host = site.start("--nnodes=2", often, *static(0), "train.py", host=network.pid("node2"))
    other = site.start_python(
        "slow_store.py", "run", "--nnodes=2", often, *static(1), "train.py", on=network.prefix("node1")
    )
    host.expect(0), other.expect(0)
    assert (site.folder / "beaten").exists()
