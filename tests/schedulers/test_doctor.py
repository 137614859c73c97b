"""`hardy doctor` finds what would harm a job, and nothing else."""

import errno
import json
import os
import resource
import subprocess
import sys

import pytest
from schedulers.scenarios import scenario

from hardy.cli import main


@pytest.fixture
def doctor(tmp_path, monkeypatch, capfd):
    """Runs it on a machine without a scheduler, and returns the exit code and what is not ok."""
    monkeypatch.setenv("PATH", "")
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        code = main(["doctor", "--json", *arguments])
        return code, wrong(capfd.readouterr().out, "run folder", "room", "GPUs")

    return run


def wrong(output, *topics):
    found = [row for row in json.loads(output) if row["level"] != "ok" and row["topic"] in topics]
    return [f"{row['level']}: {row['text']} {row['fix']}" for row in found]


def test_a_healthy_machine_passes_and_nothing_is_left_behind(doctor, tmp_path):
    assert doctor("runs/new") == (0, []) and not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_written_is_a_problem(doctor, tmp_path):
    (tmp_path / "file").touch()
    code, (finding,) = doctor("file/run")
    assert code == 1 and "cannot be written" in finding


def refuse_renames():
    def replace(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    return replace


def test_a_disk_without_rename_is_refused_by_the_doctor_and_at_start_up(doctor, job, monkeypatch):
    assert job.attempt(2, before=lambda: setattr(os, "replace", refuse_renames())).code == 2
    assert "cannot rename" in job.log and "s3://" in job.log and not os.listdir(job.run_dir)
    monkeypatch.setattr(os, "replace", refuse_renames())
    code, (finding,) = doctor()
    assert code == 1 and "cannot rename" in finding and "s3://" in finding


def test_room_is_judged_by_the_runs_own_checkpoints_or_a_given_size(doctor, jobs, capfd):
    job = jobs(trainer__max_steps=1, trainer__checkpoint__keep=10**9)
    job.run()
    size = sum(file.stat().st_size for file in job.checkpoints[-1].iterdir())
    code, (finding,) = doctor(job.run_dir)
    assert code == 1 and f"take {10**9 * size / 2**30:,.1f} GiB" in finding
    assert doctor("--checkpoint-size=1M") == (0, [])
    assert "5 more checkpoint(s) take 5,120,000.0 GiB" in doctor("--checkpoint-size=1000T")[1][0]


def test_a_job_whose_gpus_torch_does_not_see_has_a_problem(doctor, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    code, findings = doctor()
    assert code == 1 and "The job has GPUs (2,3), but torch sees none" in findings[-1]


def test_low_limits_are_named_with_their_fix(tmp_path):
    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    command = [sys.executable, "-m", "hardy", "doctor", "--checkpoint-size=2M"]
    env = os.environ | {"PATH": ""}
    done = subprocess.run(command, cwd=tmp_path, env=env, preexec_fn=lower, capture_output=True, text=True)
    assert done.returncode == 1 and "1 problem(s)" in done.stdout
    assert (
        "256 open files" in done.stdout
        and "ulimit -n hard" in done.stdout
        and "exceed 1.0 MiB" in done.stdout
    )


@scenario("slurm", SLURM_TEST_NO_REQUEUE="1", TEST_HOSTS_LOOPBACK="1")
def test_on_slurm_it_finds_no_requeueing_and_each_nodes_own_fault(cluster):
    on_login = cluster.user("hardy", "doctor", "--json").stdout
    assert ["turns requeueing off" in finding for finding in wrong(on_login, "scheduler")] == [True]
    assert "own disk" in wrong(on_login, "run folder")[0] and not cluster.admin("squeue", "--noheader")

    (cluster.folder / "runs").mkdir(mode=0o777)
    os.chown(cluster.folder / "runs", cluster.folder.stat().st_uid, -1)
    cluster.admin_on("node2", "mount", "-t", "tmpfs", "tmpfs", cluster.folder / "runs")
    cluster.admin_on("node2", "mount", "-o", "remount,size=64m", "/dev/shm")
    firewall = "add table inet t; add chain inet t c { type filter hook input priority 0; }; "
    firewall += "add rule inet t c ip saddr 10.213.0.2 tcp dport > 30000 tcp flags == syn reject"
    cluster.admin_on("node2", "nft", firewall)
    job = ["sbatch", "--wait", "--nodelist=node1,node2", "--output=found.out", "--wrap=hardy doctor --json"]
    assert cluster.user(*job, check=False).returncode == 1
    unreachable, unshared, small = wrong(cluster.log(), "nodes", "run folder", "shared memory")
    assert "node1: It cannot reach node2" in unreachable and "node2: It does not see" in unshared
    assert "node2: 64.0 MiB free" in small and "node2: It reaches node1" in cluster.log()


@scenario("sge")
def test_on_grid_engine_it_checks_every_host_and_who_may_reschedule(cluster):
    cluster.admin("qconf", "-ds", "node3")
    options = ["-sync", "y", "-cwd", "-V", "-o", "found.out", "-pe", "mpi", "2", "-l", "hostname=node1|node2"]
    cluster.user(
        "qsub", *options, "-b", "y", "-shell", "n", sys.executable, "-m", "hardy", "doctor", "--json"
    )
    assert not wrong(cluster.log(), "nodes", "run folder") and cluster.log().count("It reaches") == 2
    assert "node3 may not call qmod" in wrong(cluster.log(), "scheduler")[0]
