import re
from datetime import datetime

from schedulers.cluster import AWKWARD_ARGUMENTS, EXAMPLES
from schedulers.scenarios import scenario, undisturbed_weights


def reschedules(cluster):
    """How often jobs were rescheduled, by the master's own log."""
    return (cluster.root / "qmaster" / "messages").read_text().count("|rescheduling job ")


@scenario("sge", mostly_waits=True)
def test_two_hosts_pass_a_time_limit_and_a_suspension_exactly(cluster):
    cluster.switch_on("slow")
    cluster.admin("qmod", "-d", "all.q@node3")  # The job has to be let back onto the hosts that it left.
    job = cluster.submit("--nodes=2", "--pe=mpi", "--time=90s", "train.py", *AWKWARD_ARGUMENTS)
    start = cluster.wait_for_training()
    assert len(set(start["hosts"])) == 2
    assert "wall time" in cluster.end_of(start)["message"]
    while "SIGUSR1" not in cluster.end_of(start)["message"]:  # On a busy machine the limit may come first.
        start = cluster.wait_for_training(start["attempt"])
        cluster.admin("qmod", "-sj", job)
        cluster.end_of(start)
        cluster.admin("qmod", "-usj", job)
    cluster.switch_off("slow")
    cluster.wait_for_empty_queue()

    ends, starts = cluster.events("end"), cluster.events("start")
    assert [start["step"] for start in starts[1:]] == [end["step"] for end in ends[:-1]]
    assert cluster.log().count(f"rescheduling job {job}") == reschedules(cluster) >= 2
    (result,) = cluster.results()
    assert (result["weights"], result["arguments"]) == (undisturbed_weights(2), AWKWARD_ARGUMENTS)
    cluster.check_commands("finished", job)


@scenario("sge", mostly_waits=True)
def test_a_job_that_overruns_its_deadline_is_rescheduled_before_the_hard_limit(cluster):
    cluster.submit("--nodes=2", "--pe=mpi", "--time=80s", "--setup=export HARDY_PRELOAD=", "stubborn.py")
    cluster.wait_for_empty_queue()
    assert reschedules(cluster) == 1
    assert cluster.log().count("finished after a requeue") == 2


@scenario("sge")
def test_the_example_on_two_hosts_saves_and_stays_deleted(cluster):
    cluster.switch_on("slow")
    job = cluster.user("qsub", "-terse", "-pe", "mpi", "2", EXAMPLES / "sge.sh", "train.py").stdout.strip()
    assert cluster.wait_for_training()["world_size"] == 2
    cluster.user("qdel", job)
    cluster.wait_for_empty_queue()
    assert (cluster.status()["state"], cluster.status()["attempt"]) == ("interrupted", 1)
    assert cluster.status()["checkpoint_step"] > 0


@scenario("sge")
def test_the_example_on_one_host_leaves_a_host_that_keeps_crashing(cluster):
    cluster.switch_on("crash-on-node1")
    cluster.make_commands_unreliable()
    cluster.admin("qmod", "-d", "all.q@node2")
    cluster.user("/usr/bin/qsub", "-l", "hostname=node1|node2", EXAMPLES / "sge.sh", "train.py")
    cluster.wait_for("a reschedule", lambda: reschedules(cluster))
    cluster.admin("qmod", "-e", "all.q@node2")
    cluster.wait_for_empty_queue()
    assert [start["hosts"] for start in cluster.events("start")] == [["node1"], ["node1"], ["node2"]]
    assert cluster.results()[0]["weights"] == undisturbed_weights(1)


@scenario("sge")
def test_an_array_task_reschedules_only_itself(cluster):
    cluster.switch_on("interrupt-2")
    cluster.env["CARRIED"] = "a 'b'"
    cluster.submit("--array=1-2", "train.py")
    cluster.wait_for_empty_queue()
    assert [len(cluster.events("start", f"run/task-{task}")) for task in (1, 2)] == [1, 2]
    assert [(row["weights"], row["carried"]) for row in cluster.results()] == [
        (undisturbed_weights(1), "a 'b'")
    ] * 2


@scenario("sge")
def test_a_scripts_own_exit_code_99_does_not_reschedule(cluster):
    (cluster.folder / "exits.py").write_text("raise SystemExit(99)")
    cluster.submit("--setup=export HARDY_PRELOAD=", "exits.py")
    cluster.wait_for_empty_queue()
    assert "exited 99 before training" in cluster.log()
    assert reschedules(cluster) == 0


@scenario("sge")
def test_requests_are_checked_against_the_cluster(cluster):
    assert "This cluster has: mpi, smp" in cluster.refusal("--nproc-per-node=2", "train.py")
    assert "several hosts" in cluster.refusal("--nodes=2", "--pe=smp", "train.py")
    assert "no suitable queues" in cluster.refusal("--nodes=4", "--pe=mpi", "train.py")
    assert "nowhere" in cluster.refusal("--queue=nowhere", "train.py")
    assert "--gpu-resource" in cluster.refusal("--gpus-per-node=1", "--gpu-resource=tpu", "train.py")
    assert not cluster.admin("qstat", "-u", "*")
    job = cluster.submit("--gpus-per-node=4", "--cpus-per-rank=2", "--pe=smp", "--option", "-h", "train.py")
    assert re.search(r"gpu=0\.5\n.*smp range: 8\n", cluster.admin("qstat", "-j", job), re.DOTALL)


@scenario("sge")
def test_grid_engine_is_asked_for_the_tighter_of_the_jobs_and_the_queues_limit(cluster):
    cluster.admin("qconf", "-mattr", "queue", "s_rt", "0:30:0", "all.q")
    ask = "python -c 'from hardy.cluster import *; print(job_deadline())'; qstat -xml -u tester"
    (cluster.folder / "ask.sh").write_text(ask)
    for request, limit in (("h_rt=0:10:0", 600), ("h_rt=9000", 1800)):
        options = ["-sync", "y", "-cwd", "-V", "-j", "y", "-o", f"{limit}.out", "-S", "/bin/bash"]
        cluster.user("qsub", *options, "-l", request, "ask.sh")
        deadline, listing = (cluster.folder / f"{limit}.out").read_text().split("\n", 1)
        started = datetime.fromisoformat(re.search(r"<JAT_start_time>(.*)<", listing)[1])
        assert float(deadline) == started.timestamp() + limit - 60
