"""Row D5: a loader worker is forked while other threads hold locks."""

import os
import threading
import time

import pytest
from harness import Fault, Samples, Toy, at, hang, sleep
from torch.utils.data import DataLoader

from hardy.checkpoint import writer

IN_TORCH = threading.Lock()
"""Stands for one of torch's C locks, which a save holds for too short a time to aim at."""


def take_the_lock(value):
    with IN_TORCH:
        return value


class ForksDuringASave(Toy):
    def on_fit_start(self):
        is_finite = writer.is_finite

        def slowly(tensor):
            writer.is_finite = is_finite
            with IN_TORCH:
                time.sleep(1)
            return is_finite(tensor)

        writer.is_finite = slowly

    def on_epoch_start(self):
        while not self.epoch and not IN_TORCH.locked():
            time.sleep(0.01)
        super().on_epoch_start()


def test_a_worker_inherits_no_lock_from_a_save_under_way(jobs, undisturbed):
    job = jobs(ForksDuringASave, num_workers=2, trainer__faults__sample_timeout=5)
    faults = [Fault("sample", take_the_lock, times=None)]
    assert job.attempt(1, faults).state == undisturbed(1)
    assert not job.events("worker_replaced")


class SlowToStart(Toy):
    def on_fit_start(self):
        os.register_at_fork(after_in_child=lambda: at("forked"))

    def train_dataloader(self):
        options = {"shuffle": True, "num_workers": 1, "worker_init_fn": lambda _: at("worker init")}
        return DataLoader(Samples(50), 4, **options)


@pytest.mark.parametrize(
    ("fault", "replaced"),
    [(hang(place="forked"), 1), (sleep(4, place="worker init"), 0)],
    ids=["a fork that hangs", "a slow worker_init_fn"],
)
def test_only_the_users_code_gets_long_to_start_a_worker(jobs, fault, replaced):
    job = jobs(SlowToStart, trainer__faults__sample_timeout=2)
    assert job.attempt(1, [fault]).state == jobs(SlowToStart).run(1).state
    assert len(job.events("worker_replaced")) == replaced and not job.status["skipped_samples"]
