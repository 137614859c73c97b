"""Clusters that are not set up like ours: commands that fail, no requeueing, odd host names, a user's own defaults."""

import hashlib
import re
import subprocess

from safetensors.torch import load_file
from schedulers.cluster import EXAMPLES, REPOSITORY
from schedulers.scenarios import scenario, undisturbed_weights

RELEASE = "cbbd88b"
MODULE = 'module() { export SET_UP="$*"; }\nexport CARRIED="from the profile" PATH=/bin\n'
WAITING_LAUNCHER = """
[[ $4 == run ]] || exec "$@"
trap 'exit 75' TERM USR1
echo "started in $SLURM_JOB_ID"
while :; do sleep 0.2; done
"""


def journey(cluster, options, interrupt):
    """Everything that a user does with a job, on a scheduler whose commands fail."""
    cluster.make_commands_unreliable()
    (cluster.root / "home/.bash_profile").write_text(MODULE)
    cluster.env["CARRIED"] = "from the shell"
    command = [*options, "--setup=module load cuda", "train.py"]
    cluster.switch_on("slow")
    job = cluster.submit(*command)
    first = cluster.wait_for_training()
    interrupt(job)
    second = cluster.wait_for_training(first["attempt"])
    assert second["job"]["id"] == job and second["step"] == cluster.end_of(first)["step"]
    cluster.check_commands("running", job)
    assert "has stopped" in cluster.user("hardy", "stop", "--wait", "run").stdout
    cluster.wait_for_empty_queue()
    assert cluster.status()["state"] == "stopped"

    cluster.switch_off("slow")
    again = cluster.submit(*command)
    cluster.wait_for_empty_queue()
    assert int(again) == int(job) + 1, "a submission whose answer was lost is not repeated"
    assert cluster.events("start")[-1]["step"] == cluster.end_of(second)["step"]
    cluster.check_commands("finished", again)
    cluster.user("hardy", "export", "run", "-o", "model.safetensors")
    exported = load_file(cluster.folder / "model.safetensors")
    weights = b"".join(
        exported[name].numpy().tobytes() for name in ("0.weight", "0.bias", "3.weight", "3.bias")
    )
    assert hashlib.sha256(weights).hexdigest() == undisturbed_weights(first["world_size"])
    (result,) = cluster.results()
    assert (result["set_up"], result["carried"]) == ("load cuda", "from the shell")


@scenario("slurm")
def test_the_whole_journey_on_slurm(cluster):
    cluster.env |= {"SBATCH_PARTITION": "high", "SBATCH_ACCOUNT": "old", "SBATCH_NO_REQUEUE": "1"}
    options = ["--partition=low", "--account=lab"]
    journey(cluster, options, lambda job: cluster.admin("scancel", "--signal=USR1", job))
    assert cluster.admin("squeue", "-h", "--states=all", "--format=%P %a") == "low lab\n" * 2
    assert {
        "sbatch lost",
        "scontrol error",
        "squeue hang",
        "squeue silence",
        "srun error",
    } <= cluster.failures()


@scenario("sge", TEST_HOSTS_LOOPBACK="1")
def test_the_whole_journey_on_grid_engine(cluster):
    def suspend(job):
        cluster.admin("qmod", "-sj", job)
        cluster.wait_for("a save", lambda: cluster.events("end"))
        cluster.admin("qmod", "-usj", job)

    journey(cluster, ["--nodes=2", "--pe=mpi", "--setup=export CUDA_VISIBLE_DEVICES=5"], suspend)
    assert (cluster.root / "qmaster/messages").read_text().count("|rescheduling job ") == 1
    assert {"qsub lost", "qconf lost", "qrsh error", "qmod lost"} <= cluster.failures()
    assert {(cluster.folder / f"gpus-of-{rank}").read_text() for rank in (0, 1)} == {"5", "None"}


@scenario("slurm")
def test_a_submitted_job_resumes_from_a_snapshot_in_its_standby(cluster):
    cluster.switch_on("slow")
    cluster.submit("--standby", "train.py")
    cluster.wait_for("a standby", lambda: "A standby is ready" in cluster.log())
    cluster.wait_for("a few steps", lambda: cluster.status()["step"] >= 3)
    cluster.switch_on("kill-once")
    second = cluster.wait_for_training(1)
    cluster.switch_off("slow")
    cluster.wait_for_empty_queue()
    assert second["snapshot"] and "start from the beginning" not in cluster.log()
    assert [result["weights"] for result in cluster.results()] == [undisturbed_weights(1)]


@scenario("slurm", SLURM_TEST_NO_REQUEUE="1", TEST_HOSTS_LOOPBACK="1")
def test_two_nodes_finish_exactly_with_failing_commands_no_requeueing_and_loopback_names(cluster):
    assert cluster.admin_on("node2", "getent", "hosts", "node2").startswith("127.0.1.1")
    cluster.make_commands_unreliable()
    cluster.switch_on("slow")
    submitted = cluster.user("hardy", "submit", "slurm", "--nodes=2", "--time=30m", "train.py")
    assert "each one submits the next" in submitted.stderr
    first = cluster.wait_for_training()
    cluster.admin("scancel", "--signal=USR1", first["job"]["id"])
    second = cluster.wait_for_training(first["attempt"])
    cluster.crash(second["hosts"][0])  # With the job script.
    cluster.wait_for("the survivor's save", lambda: cluster.end_of(second)["crashed"])
    cluster.switch_off("slow")
    cluster.wait_for_empty_queue()

    assert [result["weights"] for result in cluster.results()] == [undisturbed_weights(2)]
    starts = cluster.events("start")
    assert len({start["job"]["id"] for start in starts}) == len(starts) == 3
    assert [start["step"] for start in starts[1:]] == [cluster.end_of(start)["step"] for start in starts[:2]]
    assert len(list(cluster.folder.glob("*.out"))) == 1 and "Traceback" not in cluster.log()
    assert {"sbatch lost", "sbatch error", "squeue hang", "srun error", "scancel lost"} <= cluster.failures()


@scenario("slurm", SLURM_TEST_NO_REQUEUE="1")
def test_without_requeueing_the_example_outlasts_a_preemption_and_stays_cancelled(cluster):
    cluster.switch_on("slow")
    cluster.user("sbatch", "--partition=scavenge", "--time=7", EXAMPLES / "slurm.sh", "train.py")
    first = cluster.wait_for_training()
    cluster.preempt_everything()
    second = cluster.wait_for_training(first["attempt"])
    job = second["job"]["id"]
    assert cluster.admin("squeue", "-h", f"--jobs={job}", "--format=%P %l") == "scavenge 7:00\n"
    cluster.user("scancel", job)
    cluster.wait_for_empty_queue()
    assert len(cluster.events("start")) == 2 and f"job {job} was cancelled" in cluster.log()


@scenario("slurm", SLURM_TEST_NO_REQUEUE="1")
def test_without_requeueing_an_array_task_without_progress_is_given_up(cluster):
    (cluster.folder / "idle.py").write_text(
        "import os\nraise SystemExit(75 * (os.environ['SLURM_ARRAY_TASK_ID'] == '2'))"
    )
    cluster.submit("--array=1-2", "--max-idle-requeues=1", "--setup=export HARDY_PRELOAD=", "idle.py")
    cluster.wait_for_empty_queue()
    assert (
        cluster.log().count("The script has finished") == cluster.log().count("Giving up: 2 allocations") == 1
    )


@scenario("slurm")
def test_a_job_whose_requeue_is_refused_submits_the_next_and_a_cancel_after_a_preemption_stands(cluster):
    (cluster.root / "bin").mkdir()
    (cluster.root / "bin/scontrol").write_text(
        '#!/bin/sh\n[ "$1" != requeue ] || [ ! -e denied ] || exit 1\nexec /usr/bin/scontrol "$@"'
    )
    (cluster.root / "bin/scontrol").chmod(0o755)
    cluster.env["PATH"] = f"{cluster.root}/bin:{cluster.env['PATH']}"
    (cluster.folder / "launcher.sh").write_text(WAITING_LAUNCHER)
    job = cluster.submit("--container=bash launcher.sh", "train.py")

    def start(number):
        cluster.wait_for(f"start {number}", lambda: len(starts()) == number)
        return starts()[-1]

    def starts():
        return re.findall(r"started in (\d+)", cluster.log())

    start(1)
    cluster.admin("scancel", "--signal=USR1", job)
    assert start(2) == job
    cluster.switch_on("denied")
    cluster.admin("scancel", "--signal=USR1", job)
    following = start(3)
    assert following != job
    cluster.switch_off("denied")
    cluster.preempt_everything()
    assert start(4) == following
    cluster.user("scancel", following)
    cluster.wait_for_empty_queue()
    assert len(starts()) == 4 and f"job {following} was cancelled" in cluster.log()


@scenario("slurm", SLURM_TEST_NO_REQUEUE="1")
def test_a_chain_ends_at_a_cancel_that_the_job_could_not_read_and_at_a_cancelled_next_job(cluster):
    (cluster.folder / "launcher.sh").write_text(WAITING_LAUNCHER)
    job = cluster.submit("--container=bash launcher.sh", "train.py")
    cluster.wait_for("the start", lambda: "started in" in cluster.log())
    node = cluster.admin("squeue", "-h", f"--jobs={job}", "--format=%N").strip()
    cluster.admin_on(node, "mount", "--bind", "/bin/false", "/usr/bin/squeue")
    following = cluster.admin("squeue", "-h", "--states=PENDING", "--format=%i").strip()
    cluster.admin("scontrol", "hold", following)
    cluster.user("scancel", job)
    cluster.wait_for(
        "the kill", lambda: "CANCELLED" in cluster.admin("squeue", "--states=all", "--format=%T")
    )
    cluster.admin_on(node, "umount", "--lazy", "/usr/bin/squeue")
    cluster.admin("scontrol", "release", following)
    cluster.wait_for_empty_queue()
    assert cluster.log().count("started in") == 1 and "follows a cancelled one" in cluster.log()

    job = cluster.submit("--container=bash launcher.sh", "train.py")
    cluster.wait_for("the start", lambda: f"started in {job}" in cluster.log())
    cluster.user("scancel", "--state=PENDING")
    cluster.user("scancel", "--signal=USR1", job)
    cluster.wait_for_empty_queue()
    assert "is no longer queued" in cluster.log()


@scenario("slurm", SLURM_TEST_GPUS="1")
def test_a_gpu_job_gets_the_sites_cpus_unless_it_asks(cluster):
    (cluster.folder / "cpus.sh").write_text(
        '#!/bin/sh\necho "$SLURM_JOB_NAME has $SLURM_CPUS_ON_NODE"; exit 0'
    )
    (cluster.folder / "cpus.sh").chmod(0o755)
    asked = {"default": [], "own": ["--cpus-per-rank=2"], "raw": ["--option=--cpus-per-gpu=4"]}
    for name, options in asked.items():
        cluster.submit(f"--name={name}", "--gpus-per-node=2", *options, "--container=./cpus.sh", "train.py")
    cluster.wait_for_empty_queue()
    assert set(re.findall(r"(\w+) has (\d+)", cluster.log())) == {
        ("default", "6"),
        ("own", "4"),
        ("raw", "8"),
    }


@scenario("slurm")
def test_python_in_a_terminal_of_two_tasks_is_one_process(cluster):
    typed = "python train.py trainer.max_steps=2; exit"
    cluster.user("bash", "-c", f"script -qec 'srun -n 2 --pty bash' /dev/null <<<'{typed}'")
    assert [start["world_size"] for start in cluster.events("start")] == [1]


@scenario("slurm", TEST_HOSTS_LOOPBACK="1")
def test_mpirun_trains_on_one_node_and_on_two_and_resumes(cluster):
    cluster.switch_on("interrupt-all")
    mpirun = "mpirun --oversubscribe --bind-to none -n 2"
    assert cluster.user("bash", "-c", f"{mpirun} python train.py", check=False).returncode == 75
    across = f'{mpirun} --map-by node -x MASTER_ADDR="$HOSTNAME" python train.py'
    cluster.user("sbatch", "--wait", "--nodes=2", f"--wrap=bash -c '{across}'")
    assert [len(set(start["hosts"])) for start in cluster.events("start")] == [1, 2]
    assert [result["weights"] for result in cluster.results()] == [undisturbed_weights(2)]


@scenario("sge")
def test_the_released_grid_engine_script_still_reschedules(cluster):
    script = subprocess.check_output(["git", "show", f"{RELEASE}:examples/sge.sh"], cwd=REPOSITORY)
    (cluster.folder / "job.sh").write_bytes(script)  # Below its settings, it is the generated one.
    cluster.switch_on("interrupt-all")
    cluster.user("qsub", "job.sh", "train.py")
    cluster.wait_for_empty_queue()
    assert len(cluster.events("start")) == 2 and cluster.results()[0]["weights"] == undisturbed_weights(1)


@scenario("sge")
def test_a_job_runs_again_where_exit_99_is_forbidden(cluster):
    settings = (cluster.root / "global").read_text()
    (cluster.root / "global").write_text(
        re.sub(r"qmaster_params .*", "qmaster_params FORBID_RESCHEDULE=true", settings)
    )
    cluster.admin("qconf", "-Mconf", cluster.root / "global")
    assert "FORBID_RESCHEDULE" in cluster.admin("qconf", "-sconf")
    cluster.switch_on("interrupt-all")
    cluster.submit("train.py")
    cluster.wait_for_empty_queue()
    assert len(cluster.events("start")) == 2 and cluster.status()["state"] == "finished"
