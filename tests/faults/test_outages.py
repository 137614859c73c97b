"""Rows D7 and S9: errors that have nothing to do with the batch. All are waited out, on the default settings."""

import errno
import functools
import os
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest
from harness import Fault, Samples, Toy, hang, raises
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from hardy.config.settings import FaultSettings
from hardy.rundir.events import read_event_rows
from hardy.rundir.storage import open_folder

DEFAULT = {"trainer.faults.outage_timeout": FaultSettings().outage_timeout}
LARGE = {"size": 4000, "trainer.max_steps": 12, "batch_size": 8}


def outage(job, error, place="sample", seconds=1.0, affects=lambda _: True, **when):
    """It lasts from its first match until so long after hardy has begun to wait."""
    run, waiting = job.run_dir, Path(job.folder, "waiting")

    def fail(value):
        if not affects(value):
            return value
        if not waiting.exists() and any(row["kind"] == "outage" for row in read_event_rows(open_folder(run))):
            waiting.touch()
        if not waiting.exists() or time.time() < waiting.stat().st_mtime + seconds:
            raise error
        return value

    return Fault(place, fail, times=None, **when)


def one_server_in_eight(sample):
    return sample["index"] % 8 == 3


@pytest.mark.parametrize(
    ("error", "affects", "ranks", "workers"),
    [
        (TimeoutError(errno.ETIMEDOUT, "Connection timed out"), one_server_in_eight, 2, 1),
        (FileNotFoundError(errno.ENOENT, "No such file"), one_server_in_eight, 1, 0),
        (RuntimeError("the client has no session"), one_server_in_eight, 1, 0),
        (OSError(errno.EIO, "Input/output error"), lambda sample: sample["index"] % 50 == 4, 1, 0),
    ],
    ids=["timeouts", "a lost mount", "a library's own error", "a few files"],
)
def test_an_outage_of_part_of_the_data_drops_nothing(jobs, undisturbed, error, affects, ranks, workers):
    job = jobs(**LARGE | DEFAULT, num_workers=workers)
    assert job.run(ranks, [outage(job, error, affects=affects, skip=10)]).state == undisturbed(ranks, **LARGE)
    assert job.events("outage")


class Cached(Samples):
    def __getitem__(self, index):
        self.read = getattr(self, "read", None) or functools.cache(super().__getitem__)
        return self.read(index)


class WithCache(Toy):
    def train_dataloader(self):
        return DataLoader(Cached(self.cfg.size), self.cfg.batch_size, shuffle=True)


@pytest.mark.parametrize("error", [OSError(errno.EIO, "Input/output error"), FileNotFoundError("unmounted")])
def test_an_outage_behind_a_cache_drops_nothing(jobs, error):
    job = jobs(WithCache, **LARGE | DEFAULT)
    assert job.run(1, [outage(job, error, skip=20)]).result["inexact_from"] is None
    assert "waiting up to 10m" in job.events("outage")[0]["message"]


def go_stale(folder):
    """The first worker that comes here fails for the rest of its life."""

    def fail(sample):
        first = Path(folder, "stale")
        if not first.exists():
            first.write_text(str(os.getpid()))
        if get_worker_info() is not None and first.read_text() == str(os.getpid()):
            raise OSError(errno.ESTALE, "Stale file handle")
        return sample

    return Fault("sample", fail, times=None, skip=12)


class Stream(IterableDataset):
    def __init__(self):
        self.samples = Samples(50)

    def __iter__(self):
        return (self.samples[index] for index in range(50))


class Streamed(Toy):
    def train_dataloader(self):
        return DataLoader(Stream(), 4, num_workers=self.cfg.num_workers)


@pytest.mark.parametrize("trainer", [Toy, Streamed])
def test_a_worker_whose_handle_has_gone_stale_is_replaced(jobs, trainer):
    job = jobs(trainer, **DEFAULT, num_workers=1)
    assert job.run(1, [go_stale(job.folder)]).state == jobs(trainer, num_workers=1).run(1).state
    assert job.events("outage")


def test_a_stream_waits_for_a_lost_mount(jobs):
    job = jobs(Streamed, **DEFAULT)
    fault = outage(job, FileNotFoundError(errno.ENOENT, "No such file"), skip=20)
    assert job.run(1, [fault]).state == jobs(Streamed).run(1).state
    assert job.events("outage")


@pytest.mark.parametrize("place", ["forward", "validation"])
@pytest.mark.parametrize("error", [ConnectionResetError("by the reward server"), RuntimeError("no licence")])
def test_a_step_that_fails_for_a_while_on_any_batch_skips_nothing(jobs, undisturbed, place, error):
    job = jobs(**DEFAULT)
    assert job.run(2, [outage(job, error, place, seconds=0.5, rank=1, skip=2)]).state == undisturbed(2)
    assert [event["rank"] for event in job.events("outage")] == [1]


def test_a_step_whose_io_never_comes_back_exits_75_and_loses_nothing(job, undisturbed):
    fault = raises(ConnectionRefusedError("by the reward server"), skip=4, times=None)
    assert job.attempt(1, [fault], trainer__faults__outage_timeout=0.5).code == 75
    assert job.run(1).state == undisturbed(1)


def test_a_bug_in_every_sample_after_a_good_start_is_not_waited_out(job):
    outcome = job.run(1, [raises(KeyError("lable"), place="sample", skip=20, times=None)])
    assert (outcome.code, outcome.attempts) == (1, 1) and not job.events("sample_dropped")
    # On a busy machine the retries alone take that long, and then there is no wait at all.
    assert ["waiting up to 0.3s" in event["message"] for event in job.events("outage")] in ([True], [])


@pytest.mark.parametrize("place", ["sample", "forward"])
def test_deaths_while_waiting_are_not_the_batchs_fault(jobs, undisturbed, place):
    job = jobs(**DEFAULT)
    job.arm([raises(OSError(errno.EIO, "Input/output error"), place=place, skip=9, times=None)])
    for deaths in range(4):
        attempt = job.start(1)
        job.wait_until(lambda deaths=deaths: len(job.events("outage")) > deaths)
        attempt.signal(signal.SIGKILL)
        attempt.wait()
    assert job.run(1).state == undisturbed(1)


def test_a_mount_that_hangs_without_workers_costs_no_batch(job, undisturbed):
    outcome = job.run(1, [hang(place="sample", skip=22, times=4)], trainer__faults__sample_timeout=0.7)
    assert (outcome.state, outcome.attempts) == (undisturbed(1), 5)


def test_an_error_that_has_outlasted_one_wait_is_not_waited_for_again(job):
    faults = [
        raises(OSError(errno.EIO, "Input/output error"), place="sample", index=index, times=None)
        for index in (3, 17, 40)
    ]
    assert job.attempt(1, faults, batch_size=2, trainer__faults__outage_timeout=5).code == 0
    assert len(job.events("outage")) == 1
    assert {event["epoch"] for event in job.events("sample_retried")} == {0}
    assert [event["repeat"] for event in job.events("sample_dropped")] == [False] * 3 + [True] * 6


def test_a_dead_link_does_not_end_the_patience_for_a_busy_server(jobs):
    class Server(BaseHTTPRequestHandler):
        def do_GET(self):
            is_busy = self.path == "/40" and job.events("sample_dropped") and not job.events("outage")
            self.send_response(404 if self.path == "/3" else 503 if is_busy else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    job = jobs(**DEFAULT)
    with HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"

        def fetch(sample):
            build_opener(ProxyHandler({})).open(f"{url}/{sample['index']}").close()
            return sample

        outcome = job.run(1, [Fault("sample", fetch, index=index, times=None) for index in (3, 40)])
        server.shutdown()
    assert outcome.code == 0 and "503" in job.events("outage")[0]["message"]
    assert {index for event in job.events("sample_dropped") for index in event["indices"]} == {3}


@pytest.mark.parametrize("workers", [0, 1])
def test_a_known_bad_sample_costs_no_second_request(job, workers):
    faults = [Fault("sample", lambda _: None, index=3, times=None), Fault("sample", lambda s: s, times=None)]
    job.attempt(1, faults, num_workers=workers, trainer__max_epochs=1)
    job.attempt(1, faults, num_workers=workers, trainer__max_epochs=2, trainer__checkpoint__every_steps=100)
    assert job.status["skipped_samples"] == 2
    assert job.plan.matches(0) == 1 and job.plan.matches(1) <= 50 + 4  # A resume checks one batch again.
