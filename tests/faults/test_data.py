"""Rows D1 to D11: samples, workers and storage that fail."""

import ctypes
import errno
import os
import resource
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from harness import Fault, Samples, Toy, at, hang, kill, raises, send
from torch.utils.data import DataLoader, Subset, default_collate, get_worker_info

EVERYWHERE = pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (3, 1)])


def becomes(change, place="sample", **when):
    return Fault(place, change, **{"times": None} | when)


LARGE = becomes(lambda sample: sample | {"unused": torch.zeros(1 << 17)})
"""Only large tensors come from a worker in shared memory."""


def named(job, *kinds):
    return {index for event in job.events(*kinds) for index in event["indices"]}


def trained(job, epoch=0):
    return sorted(index for row in job.trace if row["epoch"] == epoch for index in row["indices"])


def all_but(*indices):
    return [index for index in range(50) if index not in indices]


@EVERYWHERE
def test_a_sample_that_fails_and_then_works_changes_nothing(job, undisturbed, ranks, workers):
    faults = [
        raises(OSError("stale handle"), place="sample", index=7, times=2),
        raises(ValueError("half a file"), place="sample", index=30, skip=2),  # A probe may have read it once.
        raises(TimeoutError(), place="val sample", index=4),
    ]
    assert job.attempt(ranks, faults, num_workers=workers).state == undisturbed(ranks)
    assert named(job, "sample_retried") == {7, 30, 4}


def test_the_pause_before_a_retry_grows(job):
    job.attempt(
        1, [raises(OSError("stale handle"), place="sample", index=7, times=3)], trainer__faults__retries=3
    )
    first, second, third = (event["time"] for event in job.events("sample_retried"))
    assert second - first >= 0.05 and third - second >= 0.15


def test_storage_where_many_reads_fail_once_changes_nothing(jobs, undisturbed):
    job = jobs(batch_size=25, trainer__max_epochs=1)
    faults = [raises(OSError("flaky"), place="sample", index=index, skip=0) for index in range(0, 50, 2)]
    assert job.attempt(1, faults).state == undisturbed(1, batch_size=25, trainer__max_epochs=1)


@EVERYWHERE
def test_a_sample_that_never_loads_is_dropped_and_recorded(job, ranks, workers):
    faults = [
        raises(OSError("truncated image"), place="sample", index=3, times=None),
        raises(StopIteration(), place="sample", index=11, times=None),
        becomes(lambda _: None, index=40),
    ]
    outcome = job.attempt(ranks, faults, num_workers=workers)
    assert trained(job, 0) == trained(job, 2) == all_but(3, 11, 40)
    assert named(job, "sample_dropped") == {3, 11, 40}
    first = job.events("sample_dropped")[0]
    assert outcome.result["inexact_from"] == job.status["inexact_from"] == first["step"]
    assert job.status["skipped_samples"] == 9
    truncated = next(event for event in job.events("sample_dropped") if event["indices"] == [3])
    assert "OSError: truncated image" in truncated["traceback"] and "__getitem__" in truncated["traceback"]
    assert f"hardy replay {job.run_dir} --step {first['step']}" in outcome.log


def test_a_drop_is_replayed_after_a_crash_even_if_the_sample_has_recovered(jobs):
    broken = raises(OSError("gone"), place="sample", index=3, times=3)
    calm, crashed = jobs(trainer__checkpoint__every_steps=100), jobs(trainer__checkpoint__every_steps=100)
    expected = calm.run(1, [broken]).state
    assert crashed.run(1, [broken, kill(step=12)]).state == expected
    assert len(crashed.events("sample_dropped")) == 1


def keep_whole(samples):
    return default_collate([{key: sample[key] for key in ("x", "y", "index")} for sample in samples]) | {
        "extras": [sample.get("extra") for sample in samples]
    }


class WithExtras(Toy):
    def train_dataloader(self):
        return DataLoader(Samples(50), 4, shuffle=True, num_workers=1, collate_fn=keep_whole)


def test_a_sample_that_cannot_be_pickled_is_dropped(jobs):
    job = jobs(WithExtras, trainer__max_epochs=1)
    assert job.attempt(1, [becomes(lambda sample: sample | {"extra": lambda: 0}, index=9)]).code == 0
    assert trained(job) == all_but(9)
    assert "pickle" in job.events("sample_dropped")[0]["message"]


@EVERYWHERE
@pytest.mark.parametrize("batch_size", [2, 5])
def test_a_rare_odd_sample_is_found_and_named(job, ranks, workers, batch_size):
    odd = becomes(lambda sample: sample | {"x": torch.zeros(2, 5)}, index=21)
    assert job.attempt(ranks, [odd], num_workers=workers, batch_size=batch_size, size=60).code == 0
    assert trained(job) == [index for index in range(60) if index != 21]
    assert named(job, "sample_dropped") == {21}
    assert "Field 'x' has shape [2, 4] in most samples and shape [2, 5] here" in job.log


def test_many_odd_samples_are_a_bug_that_points_to_collate_fn(job):
    odd = becomes(lambda s: s | {"patch": torch.zeros(16 if s["index"] % 5 == 0 else 13, 2)})
    outcome = job.run(2, [odd], size=5000, batch_size=16, num_workers=1)
    assert (outcome.code, outcome.attempts) == (1, 1)
    assert job.status["step"] < 5
    for words in ("Field 'patch'", "[13, 2] in most", "[16, 2] here", "collate_fn"):
        assert words in job.status["reason"]


def kill_own_workers(value):
    import psutil

    for child in psutil.Process().children():
        child.kill()
    return value


def test_a_worker_that_freezes_while_it_hands_over_a_batch_is_replaced(job, undisturbed):
    def freeze_workers(value):
        import psutil

        time.sleep(0.3)  # The next batch is in the pipe by then, and its tensors are still the worker's.
        for child in psutil.Process().children():
            child.suspend()
        return value

    faults = [LARGE, Fault("forward", freeze_workers, step=2)]
    outcome = job.run(1, faults, num_workers=1, trainer__faults__sample_timeout=2)
    assert (outcome.state, outcome.attempts, len(job.events("worker_replaced"))) == (undisturbed(1), 1, 1)


@pytest.mark.parametrize("ranks", [1, 3])
def test_killed_workers_are_replaced_whatever_the_main_process_is_doing(job, undisturbed, ranks):
    faults = [kill(place="sample", index=13), kill(place="val sample", index=5)]
    faults += [
        Fault(place, kill_own_workers, 0, step)
        for place, step in (("forward", 1), ("after update", 3), ("backward", 7))
    ]
    # With three ranks the whole epoch is in the pipes by then, and only large tensors still need their worker.
    outcome = job.run(ranks, faults + [LARGE] * (ranks > 1), num_workers=2)
    assert outcome.state == undisturbed(ranks)
    assert outcome.attempts == 1
    assert len(job.events("worker_replaced")) >= 3


def segfault(_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


@pytest.mark.parametrize(
    ("fault", "tries"), [(hang(place="sample", index=8, times=None), 2), (becomes(segfault, index=8), 3)]
)
def test_a_sample_that_hangs_or_segfaults_is_quarantined_for_good(job, fault, tries):
    outcome = job.run(2, [fault, kill(0, step=9)], num_workers=1, trainer__faults__sample_timeout=1.5)
    assert (outcome.code, outcome.attempts) == (0, 2)
    [event] = job.events("sample_quarantined")
    assert event["indices"] == [8]
    assert "__getitem__" in event["traceback"]
    assert set(trained(job, 2)) == set(all_but(8))
    assert job.plan.matches(0) == tries


def test_without_workers_a_hanging_sample_restarts_and_says_what_workers_would_do(job, undisturbed):
    outcome = job.run(1, [hang(place="sample", index=8, skip=1)], trainer__faults__sample_timeout=1.5)
    assert outcome.state == undisturbed(1)
    assert "With num_workers > 0" in outcome.log


def outage(folder, seconds, error):
    """Every sample fails for a while, from the 30th that is read."""

    def fail(sample):
        began = Path(folder, "outage")
        if not began.exists():
            began.touch()
        if time.time() - began.stat().st_mtime < seconds:
            raise error
        return sample

    return becomes(fail, skip=30)


@EVERYWHERE
@pytest.mark.parametrize("error", [OSError(errno.EIO, "I/O error"), FileNotFoundError("unmounted")])
def test_an_outage_is_waited_out_and_nothing_is_skipped(job, undisturbed, ranks, workers, error):
    outcome = job.run(ranks, [outage(job.folder, 2, error)], num_workers=workers)
    assert outcome.state == undisturbed(ranks)
    assert outcome.attempts == 1
    assert job.events("outage")


def test_an_outage_past_its_deadline_saves_and_exits_75(job, undisturbed):
    outcome = job.attempt(
        2, [outage(job.folder, 3600, OSError(errno.ESTALE, "stale"))], trainer__faults__outage_timeout=1
    )
    assert outcome.code == 75
    assert job.status["checkpoint_step"] == job.status["step"] > 0
    assert job.run(2).state == undisturbed(2)


def test_a_signal_to_another_rank_ends_the_wait_for_an_outage(job):
    attempt = job.start(2, [replace(outage(job.folder, 3600, OSError(errno.EIO, "I/O")), rank=1, skip=12)])
    job.wait_until(lambda: job.events("outage"))
    os.kill(attempt.pids[0], signal.SIGTERM)
    assert attempt.wait().code == 75
    assert job.status["reason"] == "Received SIGTERM."


@pytest.mark.parametrize("error", [KeyError("lable"), FileNotFoundError("/wrong/path")])
def test_a_dataset_that_never_works_is_a_bug(job, error):
    outcome = job.run(2, [raises(error, place="sample", times=None)])
    assert (outcome.code, outcome.attempts) == (1, 1)
    assert outcome.log.count("No sample of the train loader can be loaded") == 1
    assert not job.events("sample_dropped")


def use_up_descriptors(value):
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 1, 1 << 12))
    return value


def test_running_out_of_file_descriptors_goes_on_with_fewer_workers(job, undisturbed):
    outcome = job.attempt(1, [LARGE, Fault("forward", use_up_descriptors, step=2)], num_workers=4)
    assert outcome.state == undisturbed(1)
    message = job.events("workers_reduced")[0]["message"]
    assert "Continuing with 2 workers" in message and "ulimit -n" in message


def shrink_shared_memory():
    assert ctypes.CDLL(None).unshare(0x20000) == 0  # A mount namespace of this rank's own.
    subprocess.run(
        "mount --make-rprivate / && mount -t tmpfs -o size=16k tmpfs /dev/shm", shell=True, check=True
    )


@pytest.mark.service
@pytest.mark.skipif(
    os.geteuid() != 0 and not os.environ.get("HARDY_REQUIRE_SERVICES"), reason="mounting needs root"
)
def test_running_out_of_shared_memory_goes_on_with_fewer_workers(job, undisturbed):
    assert job.run(1, [LARGE], num_workers=2, before=shrink_shared_memory).state == undisturbed(1)
    assert "/dev/shm" in job.events("workers_reduced")[0]["message"]


def with_sampler(make):
    class Sampled(Toy):
        def train_dataloader(self):
            return DataLoader(Samples(50), 4, sampler=make(), num_workers=self.cfg.num_workers)

    return Sampled


class Breaks:
    def __iter__(self):
        yield from range(21)
        raise RuntimeError("ran out of buckets")


@pytest.mark.parametrize(
    ("sampler", "words"),
    [
        (lambda: [*range(21), 50, 22], "gave index 50 at position 21, but the dataset's length is 50"),
        (Breaks, "raised an error at position 21 of epoch 0"),
    ],
)
def test_a_sampler_that_goes_wrong_saves_and_stops(jobs, sampler, words):
    job = jobs(with_sampler(sampler), num_workers=1)
    assert job.run(2).code == 1
    assert words in job.status["reason"]
    assert job.status["checkpoint_step"] == 2


def test_too_many_drops_save_and_stop_with_the_causes_grouped(job):
    def spoil(sample):
        if sample["index"] % 10 == 0:
            raise OSError(f"cannot decode '/data/{sample['index']}.jpg'")
        return None if sample["index"] % 25 == 1 else sample

    changes = {"size": 600, "batch_size": 16, "trainer.max_epochs": 1, "trainer.faults.retries": 0}
    outcome = job.attempt(2, [becomes(spoil)], **changes)
    assert outcome.code == 1
    lines = job.status["reason"].splitlines()
    assert "too many samples" in lines[0] and "cannot decode" in lines[1] and "returned None" in lines[2]
    assert job.status["checkpoint_step"] == job.status["step"] > 0
    assert job.run(2, **changes).code == 0


def test_a_few_bad_samples_are_allowed_in_a_tiny_dataset_epoch_after_epoch(job):
    faults = [becomes(lambda _: None, index=index) for index in range(5)]
    assert job.attempt(1, faults, size=12, trainer__max_epochs=8).code == 0
    assert job.status["skipped_samples"] == 40


def test_a_thousand_alike_do_not_flood_the_log(job):
    spoil = becomes(lambda sample: None if sample["index"] % 2 else sample)
    limits = {
        "trainer.faults.retries": 0,
        "trainer.faults.max_skipped_fraction": 0.9,
        "trainer.max_epochs": 1,
    }
    outcome = job.attempt(1, [spoil], size=2000, batch_size=500, **limits)
    assert len(job.events("sample_dropped")) == 1000
    assert outcome.log.count("Dropped train sample") == 6


def test_the_samples_of_a_skipped_validation_step_count_as_lost(job):
    outcome = job.attempt(
        1, [raises(RuntimeError("bad label"), place="validation", step=39, skip=3, times=None)]
    )
    assert outcome.result["metrics"]["val/skipped"] == 2
    assert [event["loader"] for event in job.events("step_skipped")] == ["val"]


def test_a_validation_that_lost_samples_says_so_and_cannot_become_the_best(jobs):
    calm, job = jobs(), jobs()
    assert calm.run(2).result["best_step"] == 21
    outcome = job.attempt(2, [raises(OSError("gone"), place="val sample", index=4, skip=2, times=None)])
    assert outcome.result["metrics"]["val/skipped"] == 1
    assert job.metric("val/loss")[21] < job.metric("val/loss")[14]
    assert outcome.result["best_step"] == 14
    assert job.events("sample_dropped")[0]["loader"] == "val"


class Decides(Toy):
    def classify_error(self, error):
        return {Picky: "skip", KeyError: "stop", NameError: "retry"}.get(type(error))


class Picky(Exception):
    def __init__(self, path, reason):  # Such an exception does not survive pickling.
        super().__init__(f"{path}: {reason}")


def raise_picky(_):
    raise Picky("a.jpg", "blurred")


@pytest.mark.parametrize("workers", [0, 1])
def test_the_user_decides_what_an_error_means(jobs, workers):
    job = jobs(Decides, num_workers=workers)
    faults = [Fault("sample", raise_picky, index=1), raises(NameError("x"), place="sample", index=2)]
    outcome = job.attempt(1, [*faults, raises(KeyError("k"), place="sample", index=3, skip=1)])
    assert outcome.code == 1 and "Sample 3 of the train loader" in job.status["reason"]
    assert (named(job, "sample_dropped"), named(job, "sample_retried")) == ({1}, {2})


class Marked(Samples):
    """Works only if the loader's own parts are used."""

    def __getitem__(self, index):
        assert get_worker_info().dataset.is_initialised
        return super().__getitem__(index)


def initialise(_):
    get_worker_info().dataset.is_initialised = True


class Custom(Toy):
    def train_dataloader(self):
        options = {
            "collate_fn": keep_whole,
            "worker_init_fn": initialise,
            "prefetch_factor": 3,
            "persistent_workers": True,
        }
        return DataLoader(
            Marked(50), 4, shuffle=True, num_workers=1, multiprocessing_context=self.cfg.context, **options
        )

    def training_step(self, batch):
        assert "extras" in batch
        return super().training_step(batch)


@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
def test_the_loaders_own_options_work_under_every_start_method(jobs, undisturbed, context):
    job = jobs(Custom, context=context)
    faults = [raises(OSError("once"), place="sample", index=5), kill(place="sample", index=20)]
    assert job.run(1, faults).state == undisturbed(1)


class InBulk(Samples):
    def __getitem__(self, index):
        raise NotImplementedError

    def __getitems__(self, indices):
        self.plan.at("bulk", index=len(indices))
        return [Samples.__getitem__(self, index) for index in indices]


class Bulk(Toy):
    def train_dataloader(self):
        return DataLoader(Subset(InBulk(50), range(50)), 4, shuffle=True, num_workers=self.cfg.num_workers)


@pytest.mark.parametrize("workers", [0, 1])
def test_getitems_loads_whole_batches_and_is_narrowed_to_the_bad_sample(jobs, workers):
    expected = jobs(Bulk).attempt(1, [Fault("bulk", lambda _: None, index=4)]).state
    assert (
        jobs(Bulk).attempt(1, [raises(OSError("once"), place="sample", index=5)], num_workers=workers).state
        == expected
    )
    job = jobs(Bulk)
    job.attempt(1, [raises(OSError("always"), place="sample", index=5, times=None)], num_workers=workers)
    assert trained(job) == all_but(5)


def test_a_worker_init_fn_that_raises_is_a_bug(jobs):
    class Broken(Toy):
        def train_dataloader(self):
            return DataLoader(Samples(50), 4, num_workers=1, worker_init_fn=lambda _: 1 / 0)

    outcome = jobs(Broken).run(1)
    assert outcome.code == 1 and "workers cannot start" in outcome.log and "ZeroDivisionError" in outcome.log


class EqualShapes(Toy):
    def training_step(self, batch):
        sizes = [torch.zeros(len(batch["x"])) for _ in range(self.world_size)]
        torch.distributed.all_gather(sizes, batch["index"].float())
        return at("gathered", super().training_step(batch))


def test_replace_dropped_keeps_shapes_and_calls_equal_for_steps_with_collectives(jobs):
    job = jobs(EqualShapes, size=49, trainer__faults__replace_dropped=True)
    outcome = job.run(3, [becomes(lambda _: None, index=3), send(signal.SIGTERM, 0, step=6)])
    assert outcome.state["updates"] == 15
    assert set(trained(job)) == set(range(49)) - {3}
