import re
import sys
from pathlib import Path

from schedulers.cluster import AWKWARD_ARGUMENTS, EXAMPLES
from schedulers.scenarios import scenario, undisturbed_weights


def show(cluster, job):
    return dict(re.findall(r"(\w+)=(\S+)", cluster.admin("scontrol", "show", "job", job)))


def ending(cluster, job):
    """The job's state and its number of requeues, once the queue is empty."""
    cluster.wait_for_empty_queue()
    shown = show(cluster, job)
    return shown["JobState"], int(shown["Restarts"])


@scenario("slurm", mostly_waits=True)
def test_two_nodes_pass_a_time_limit_a_preemption_and_a_node_failure_exactly(cluster):
    cluster.switch_on("slow")
    job = cluster.submit("--nodes=2", "--time=1m", "train.py")
    first = cluster.wait_for_training()
    assert len(set(first["hosts"])) == 2
    assert "wall time" in cluster.end_of(first)["message"]
    cluster.wait_for("a requeue", lambda: show(cluster, job)["Restarts"] != "0")
    cluster.admin("scontrol", "update", f"JobId={job}", "TimeLimit=30")

    second = cluster.wait_for_training(first["attempt"])
    assert second["step"] == cluster.end_of(first)["step"]
    cluster.preempt_everything()
    assert "SIGTERM" in cluster.end_of(second)["message"]

    third = cluster.wait_for_training(second["attempt"])
    cluster.check_commands("running", job)
    assert third["step"] == cluster.end_of(second)["step"]
    cluster.crash(third["hosts"][1])
    cluster.wait_for("the survivor's save", lambda: cluster.end_of(third)["crashed"])
    cluster.switch_off("slow")

    state, requeues = ending(cluster, job)
    assert (state, requeues >= 3) == ("COMPLETED", True)
    last = cluster.events("start")[-1]
    assert third["hosts"][1] not in last["hosts"]
    assert last["step"] > third["step"]
    assert "is saved at step" in cluster.log(), "progress is recognised"
    assert [result["weights"] for result in cluster.results()] == [undisturbed_weights(2)]
    assert cluster.log().count(f"requeueing job {job}") >= 2, "the log is appended to"
    cluster.check_commands("finished", job)


@scenario("slurm", mostly_waits=True)
def test_a_job_that_overruns_its_time_limit_is_requeued_before_it_is_killed(cluster):
    job = cluster.submit("--time=1m", "--setup=export HARDY_PRELOAD=", "stubborn.py")
    assert ending(cluster, job) == ("COMPLETED", 1)
    assert "DUE TO TIME LIMIT" in cluster.log()
    assert "finished after a requeue" in cluster.log()


@scenario("slurm")
def test_the_example_on_two_nodes_survives_preemption_without_grace_and_stays_cancelled(cluster):
    cluster.switch_on("slow")
    sbatch = ["sbatch", "--parsable", "--nodes=2", "--partition=scavenge"]
    job = cluster.user(*sbatch, EXAMPLES / "slurm.sh", "train.py").stdout.strip()
    first = cluster.wait_for_training()
    cluster.preempt_everything()
    second = cluster.wait_for_training(first["attempt"])
    assert "DUE TO PREEMPTION" in cluster.log()
    assert second["step"] == cluster.end_of(first)["step"]

    cluster.user("scancel", job)
    assert ending(cluster, job) == ("CANCELLED", 1)
    assert cluster.status()["checkpoint_step"] > second["step"]


@scenario("slurm")
def test_the_example_on_one_node_does_not_requeue_a_failed_run(cluster):
    cluster.switch_on("typo")
    job = cluster.user("sbatch", "--parsable", EXAMPLES / "slurm.sh", "train.py").stdout.strip()
    assert ending(cluster, job) == ("FAILED", 0)
    assert cluster.status()["state"] == "failed"
    assert "modle" in cluster.log()


@scenario("slurm")
def test_an_array_task_requeues_only_itself_from_a_container_without_scontrol(cluster):
    cluster.switch_on("interrupt-2")  # The last task, whose own job id is that of the whole array.
    cluster.env["CARRIED"] = "a 'b'"
    container = f"env PATH={Path(sys.executable).parent}"
    options = ["--array=1-2", "--container", container, "--setup", 'export SET_UP="$CARRIED too"']
    options += ["--setup", "set -euo pipefail"]
    job = cluster.submit(*options, "train.py", *AWKWARD_ARGUMENTS)
    assert [ending(cluster, f"{job}_{task}") for task in (1, 2)] == [("COMPLETED", 0), ("COMPLETED", 1)]
    assert [len(cluster.events("start", f"run/task-{task}")) for task in (1, 2)] == [1, 2]
    expected = {"arguments": AWKWARD_ARGUMENTS, "carried": "a 'b'", "set_up": "a 'b' too"}
    assert cluster.results() == [expected | {"weights": undisturbed_weights(1)}] * 2


@scenario("slurm")
def test_a_node_that_keeps_crashing_is_excluded(cluster):
    cluster.switch_on("crash-on-node2")
    cluster.make_commands_unreliable()
    job = cluster.submit("--nodes=2", "train.py")
    assert ending(cluster, job) == ("COMPLETED", 1)
    assert show(cluster, job)["ExcNodeList"] == "node2"
    assert ["node2" in start["hosts"] for start in cluster.events("start")] == [True, True, False]
    assert cluster.results()[0]["weights"] == undisturbed_weights(2)


@scenario("slurm")
def test_a_node_whose_gpu_fails_before_training_starts_is_excluded(cluster):
    cluster.switch_on("ecc-on-node2")
    job = cluster.submit("--nodes=2", "train.py")
    assert ending(cluster, job) == ("COMPLETED", 1)
    assert show(cluster, job)["ExcNodeList"] == "node2" and "Rank 1 on node2" in cluster.log()
    assert cluster.results()[0]["weights"] == undisturbed_weights(2)


@scenario("slurm")
def test_a_job_that_starts_over_in_a_new_folder_says_so_and_gives_up(cluster):
    cluster.switch_on("timestamped")
    cluster.switch_on("interrupt-all")
    job = cluster.submit("--max-idle-requeues=1", "train.py")
    assert ending(cluster, job) == ("FAILED", 2)
    assert re.search("Giving up.*started again from step 0.*timestamp", cluster.log())
    assert re.search("WARNING: this job was requeued, but .* is empty", cluster.log())


@scenario("slurm")
def test_a_job_that_could_never_start_is_refused(cluster):
    cluster.admin("scontrol", "update", "PartitionName=low", "MaxTime=1-00:00:00")
    assert "at most --time 1-00:00:00" in cluster.refusal("--time=25h", "train.py")
    assert "at most --nodes 3" in cluster.refusal("--nodes=4", "train.py")
    assert "invalid partition" in cluster.refusal("--partition=nowhere", "train.py")
    assert "gres" in cluster.refusal("--gpus-per-node=1", "train.py")
    assert "--nonsense" in cluster.refusal("--option", "--nonsense", "train.py")
    assert not cluster.admin("squeue", "--noheader", "--states=all")


@scenario("slurm")
def test_a_failing_setup_line_ends_the_job(cluster):
    job = cluster.submit("--setup=source missing.sh", "train.py")
    assert ending(cluster, job) == ("FAILED", 0)
    assert "set-up command failed: source missing.sh" in cluster.log()


@scenario("slurm")
def test_slurm_is_asked_for_the_deadline_and_whether_a_job_has_ended(cluster):
    ask = "from hardy.cluster import *; import os; job = os.environ['SLURM_JOB_ID']; "
    ask += "print(job, int(job_deadline()), job_has_ended('slurm', job))"
    squeue = "SLURM_TIME_FORMAT=%s squeue -h -j $SLURM_JOB_ID -o %e"
    answer = cluster.user("srun", "--time=10", "bash", "-c", f'python -c "{ask}"; {squeue}').stdout
    job, deadline, has_ended, end_time = answer.split()
    assert (deadline, has_ended) == (end_time, "False")
    ending(cluster, job)
    ask = f"from hardy.cluster import *; print([job_has_ended('slurm', j) for j in ('{job}', '99')])"
    assert cluster.user("python", "-c", ask).stdout == "[True, False]\n"
