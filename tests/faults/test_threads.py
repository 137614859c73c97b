"""hardy's own threads and writes, when they hang or die. None of it is the fault of a batch."""

import os
import resource
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

import harness.faults
import pytest
from checkpoint.tools import expose_storage
from harness import Fault, at, hang, kill, raises, send, sleep

from hardy.checkpoint.writer import Writer
from hardy.distributed import activity, deadlines
from hardy.distributed.watchdog import Watchdog
from hardy.loop import shutdown
from hardy.loop.heartbeat import StatusHeartbeat
from hardy.reporting import console, status_writer
from hardy.rundir.journal import Journal

RARE_SAVES = {"trainer.checkpoint.every_steps": 1000, "trainer.checkpoint.monitor": None}
TIMED_SAVES = RARE_SAVES | {"trainer.checkpoint.every": "0.05s", "trainer.max_epochs": 10_000}
IMPATIENT = {"trainer.faults.step_timeout": 2}


def expose_threads():
    """For `before`. Makes the places "write" and "beat", and lets a thread find the work that it is doing."""

    def expose(kind, method, place):
        original = getattr(kind, method)
        setattr(kind, method, lambda *args: (at(place), original(*args))[1])

    def note(what, make=activity.BackgroundWork):
        threading.current_thread().work = work = make(what)
        return work

    expose_storage()
    expose(Writer, "_write_part", "write")
    expose(StatusHeartbeat, "_write", "beat")
    activity.BackgroundWork = note


def hang_for_an_hour(_=None):
    """Blocks this thread, with most of `stall_timeout` gone. A short one would also limit the start-up."""
    work = threading.current_thread().work
    while True:
        work.seconds = max(work.seconds, 3599.5)
        time.sleep(0.05)


def assert_rescued_and_blameless(job, words):
    [end] = job.events("end")
    assert words in end["message"] and end["blameless"], job.log
    behind = job.status["world_size"] > 1  # The alarm may reach the rank that saves before its update.
    assert job.events("checkpoint")[-1]["step"] >= end["step"] - behind, job.log


@pytest.mark.parametrize(
    ("rank", "place", "what"),
    [(1, "write", "writing a checkpoint"), (0, "remove_all", "deleting old checkpoints")],
)
def test_a_timed_save_that_hangs_is_a_hang_though_training_goes_on(job, rank, place, what):
    stuck = Fault(place, hang_for_an_hour, rank, skip=1)
    assert job.attempt(rank + 1, [stuck], before=expose_threads, **TIMED_SAVES).code == 75
    assert_rescued_and_blameless(job, f"Rank {rank} hung for 1h00m while {what}")
    assert any("in hang_for_an_hour" in event["stacks"] for event in job.events("hang"))


def test_an_unexpected_error_in_deleting_only_warns(job, undisturbed):
    outcome = job.attempt(1, [raises(MemoryError(), place="remove_all")], before=expose_storage)
    assert outcome.state == undisturbed() and "MemoryError" in job.events("prune_failed")[0]["message"]


@pytest.mark.parametrize(("rank", "error"), [(1, MemoryError()), (0, SystemExit(0))])
def test_the_death_of_one_ranks_writer_restarts_the_job(job, rank, error):
    faults = [raises(error, rank, "write", skip=1)]
    assert job.attempt(2, faults, before=expose_threads, **TIMED_SAVES).code == 75
    assert_rescued_and_blameless(job, f"checkpoint writer of rank {rank} raised {type(error).__name__}")
    assert [event["rank"] for event in job.events("checkpoint_failed")] == [rank]


def test_a_lone_process_that_crashes_does_not_wait_for_ever_for_its_save(job):
    def hang_past_the_crash(_):
        while not harness.faults.active.matches(0):
            time.sleep(0.02)
        hang_for_an_hour()

    faults = [raises(OSError("lost"), place="epoch end"), Fault("create part", hang_past_the_crash, step=12)]
    assert job.attempt(1, faults, before=expose_threads, trainer__checkpoint__monitor=None).code == 75
    assert "raised OSError: lost" in job.status["reason"]


def test_the_watchdog_outlives_a_lack_of_file_descriptors(job, tmp_path):
    def without_descriptors(loss):
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        time.sleep(0.6)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        return loss

    faults = [Fault("forward", without_descriptors, step=3), hang(step=5)]
    env = {"HARDY_REPORT_DIR": str(tmp_path)}  # As under `hardy run`, whose files the watchdog reads.
    assert job.attempt(1, faults, env=env, **RARE_SAVES, **IMPATIENT).code == 75
    assert "hung in phase 'forward'" in job.status["reason"] and job.status["checkpoint_step"] == 5


def test_the_watchdogs_death_is_an_alarm(job):
    def break_watchdog(loss):
        Watchdog._check_nodes = lambda _: at("tick")
        time.sleep(3600)

    faults = [Fault("forward", break_watchdog, 1, step=3), raises(MemoryError(), place="tick")]
    assert job.attempt(2, faults, **RARE_SAVES).code == 75
    assert_rescued_and_blameless(job, "The watchdog of rank 1 raised MemoryError")


def test_the_heartbeat_outlives_an_error_and_records_it(job):
    attempt = job.start(1, [raises(MemoryError(), place="beat")], before=expose_threads, **TIMED_SAVES)
    job.wait_until(lambda: job.plan.matches(0) > 1)
    attempt.signal(signal.SIGTERM)
    assert attempt.wait().code == 75
    assert any("hardy-heartbeat of rank 0 raised MemoryError" in e["message"] for e in job.events("notice"))


def test_a_status_write_that_hangs_has_a_deadline_and_holds_up_no_rescue(job):
    def expose_status(loss):
        write, status_writer.LONGEST_WAIT = status_writer.write_status, 0.1
        status_writer.write_status = lambda *args: (at("status"), write(*args))
        return loss

    faults = [Fault("forward", expose_status, step=3), Fault("status", hang_for_an_hour)]
    assert job.attempt(1, faults, before=expose_threads, **TIMED_SAVES).code == 75
    assert_rescued_and_blameless(job, "while writing the run's events, metrics or status")
    assert job.status["state"] == "interrupted"


def test_metrics_that_cannot_be_written_hold_up_no_rescue(job):
    def expose_metrics(loss):
        append, shutdown._RECORDING_SECONDS = Journal._append, 0.1
        Journal._append = lambda self, *args: (at(self._folder.name), append(self, *args))
        return loss

    faults = [Fault("forward", expose_metrics, 0, step=3), hang(0, "metrics"), kill(1, step=5)]
    job.start(2, faults, **RARE_SAVES)
    job.wait_until(lambda: job.status.get("checkpoint_step") == 5)
    job.wait_until(lambda: not job.plan.unfired())


def test_a_slow_fsync_of_an_event_is_no_hang_of_the_step(job):
    def expose_fsync():
        fsync = os.fsync

        def exposed(descriptor):
            if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".jsonl"):
                at("fsync")
            fsync(descriptor)

        os.fsync = exposed

    faults = [raises(ValueError("bad"), step=3, times=None), sleep(3, place="fsync")]
    assert job.attempt(1, faults, before=expose_fsync, **IMPATIENT).code == 0
    assert [event["step"] for event in job.events("step_skipped")] == [3]


def block_output(value):
    """Points stdout and stderr at a full pipe that nobody reads."""
    console.STALL_SECONDS = console.EXIT_SECONDS = 0.1
    deadlines._LEAST_OVERDUE_SECONDS = 0.5
    _, pipe = os.pipe()
    os.set_blocking(pipe, False)
    with pytest.raises(BlockingIOError):
        while True:
            os.write(pipe, b"." * 4096)
    os.set_blocking(pipe, True)
    os.dup2(pipe, 1)
    os.dup2(pipe, 2)
    return value


def test_hardys_own_messages_never_wait_for_a_blocked_log(job, undisturbed):
    faults = [Fault("forward", block_output, step=2), raises(ValueError("once"), step=3)]
    assert job.attempt(1, faults).state == undisturbed()


@pytest.mark.parametrize("is_stopped", [False, True], ids=["after step_timeout", "soon after a signal"])
def test_a_step_that_is_blocked_in_print_is_rescued_and_not_blamed(job, is_stopped):
    faults = [Fault("forward", block_output, step=2), *[send(signal.SIGTERM, step=3)] * is_stopped]
    faults.append(Fault("forward", lambda _: print("loss", flush=True), step=3))
    limit = {"trainer.faults.sample_timeout": 4} if is_stopped else IMPATIENT
    assert job.attempt(1, faults, **RARE_SAVES, **limit).code == 75
    assert_rescued_and_blameless(job, "output is blocked")


def test_a_worker_that_is_blocked_in_print_gets_no_sample_quarantined(job):
    def print_in_worker(sample):
        print("loading", flush=True)
        return sample

    faults = [Fault("fit start", block_output), Fault("sample", print_in_worker, skip=8, times=None)]
    assert job.attempt(1, faults, num_workers=1, trainer__faults__sample_timeout=1).code == 75
    assert_rescued_and_blameless(job, "output is blocked")
    assert not job.events("sample_quarantined", "worker_replaced")


def test_a_worker_whose_sending_thread_dies_is_replaced(job, undisturbed):
    def break_sending(sample):
        Connection.send_bytes = lambda *_: at("send")
        return sample

    faults = [Fault("sample", break_sending, skip=12), raises(MemoryError(), place="send")]
    assert job.attempt(1, faults, num_workers=1).state == undisturbed()
    assert job.events("worker_replaced")


def test_output_that_cannot_be_flushed_does_not_block_the_exit(job):
    def print_into_the_buffer(loss):
        sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115  Buffered, whatever PYTHONUNBUFFERED says.
        print("loss")
        return loss

    faults = [Fault("forward", action, step=3) for action in (block_output, print_into_the_buffer)]
    assert job.attempt(1, [*faults, send(signal.SIGTERM, step=3)]).code == 75
    assert (job.status["reason"], job.status["checkpoint_step"]) == ("Received SIGTERM.", 4)
