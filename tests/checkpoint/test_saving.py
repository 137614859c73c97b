"""Saving in the background: one step a checkpoint, row C5, direct and shared saves, and the interval."""

import errno
import fcntl
import os
import signal
import threading
import time
from itertools import pairwise

import psutil
import pytest
import torch
from checkpoint.tools import expose_storage, fields_of, join_save, read_state
from harness import Fault, Toy, sleep
from harness.rank import plain
from safetensors.torch import load_file
from torch import nn
from xxhash import xxh3_128_hexdigest

from hardy import compat
from hardy.checkpoint import schedule, staging
from hardy.checkpoint.schedule import SaveSchedule, best_interval
from hardy.checkpoint.staging import StagingBuffer
from hardy.checkpoint.tensor_files import checksum_of, describe, in_file_order, write_file
from hardy.checkpoint.writer import assign_writers
from hardy.config.settings import CheckpointSettings
from hardy.memory import free_memory
from hardy.rundir.storage import open_folder

EVERY_STEP = {"trainer.max_steps": 6, "trainer.checkpoint": {"every_steps": 1, "keep": 10}}


class Restless(Toy):
    """Its forward pass changes a weight in place, unseen by autograd. It keeps a plain copy of each step."""

    def training_step(self, batch):
        self.model.last.weight.data.mul_(0.9)
        self.state["noise"] += 1
        return super().training_step(batch)

    def on_after_update(self):
        super().on_after_update()
        optimizer = self.optimizers[0].state
        moments = {f"model.{name}": optimizer[weight] for name, weight in self.model.named_parameters()}
        truth = [self.model.state_dict(), self.ema.state_dict(), self.state["noise"], moments]
        if self.rank == 0:
            torch.save(truth, f"truth-{self.step + 1}.pt")


def assert_each_holds_its_own_step(job):
    assert {fields_of(folder)["step"] for folder in job.checkpoints} == set(range(7))
    for folder in job.checkpoints[1:]:
        state = read_state(folder)
        model, ema = state["attributes"]["model"], state["attributes"]["ema"]
        saved = [model, ema, state["state"]["noise"], state["optimizers"][0]["state"]]
        assert plain(saved) == plain(torch.load(job.folder / f"truth-{state['progress']['step']}.pt"))


def slow_down_the_background_copy():
    staging._BATCH_BYTES, copy = 256, compat.foreach_copy_

    def dawdling(targets, sources):
        if threading.current_thread().name.startswith("hardy-copy"):
            print("dawdling", flush=True)
            time.sleep(0.05)
        copy(targets, sources)

    compat.foreach_copy_ = dawdling


def test_a_checkpoint_holds_exactly_one_step_while_training_runs_on(jobs):
    job = jobs(Restless, **EVERY_STEP)
    assert "dawdling" in job.run(1, before=slow_down_the_background_copy).log
    assert_each_holds_its_own_step(job)


def test_training_goes_on_while_the_disk_stands_still(jobs):
    job = jobs(trainer__max_steps=8)
    attempt = job.start(1, [sleep(3600, place="create part", step=4)], before=expose_storage)
    job.wait_until(lambda: 7 in job.batches and not job.plan.unfired())
    attempt.signal(signal.SIGKILL)
    assert attempt.wait().code == -signal.SIGKILL


def test_slow_storage_has_one_save_in_flight(jobs):
    job = jobs(Restless, **EVERY_STEP)
    job.attempt(1, [sleep(0.1, place="create part", times=None)], before=expose_storage)
    saves = job.events("checkpoint")
    for earlier, later in pairwise(saves):
        assert later["time"] - later["seconds"] > earlier["time"] - earlier["seconds"] + 0.09
    assert_each_holds_its_own_step(job)


def test_by_time_slow_storage_means_fewer_saves_and_no_waiting(jobs):
    job = jobs(trainer__checkpoint={"every": 0.001})
    attempt = job.start(2, [sleep(3600, place="write manifest", step=0)], before=expose_storage)
    job.wait_until(lambda: 20 in job.batches and not job.plan.unfired())
    assert len(job.checkpoints) == 1
    attempt.signal(signal.SIGKILL)


def test_where_a_copy_does_not_fit_on_one_rank_all_save_directly(jobs):
    def starve_rank_0():
        if os.environ["RANK"] == "0":
            staging.free_memory = lambda: 0
        StagingBuffer.start_copy = lambda *_: pytest.fail("A rank has copied its state.")
        expose_storage()

    job = jobs(Restless, **EVERY_STEP)
    # On a slow disk, a step that did not wait for the save would change the tensors before they are written.
    outcome = job.run(2, [sleep(0.1, place="create part", times=None)], before=starve_rank_0, most_attempts=1)
    assert (outcome.code, outcome.log.count("does not fit in memory")) == (0, 1), outcome.log
    saves = job.events("checkpoint")
    assert {save["step"] for save in saves} == set(range(7))
    assert all(save["pause"] == save["seconds"] for save in saves)
    assert_each_holds_its_own_step(job)


def test_a_copy_that_fails_in_the_training_thread_is_not_written(monkeypatch):
    has_failed = threading.Event()

    def copy(*_):
        if threading.current_thread().name.startswith("hardy-copy"):
            has_failed.wait(60)
        else:
            has_failed.set()
            raise MemoryError

    copier, tensors = StagingBuffer(torch.device("cpu"), 1), {"a": torch.empty(6 << 20)}
    monkeypatch.setattr("hardy.compat.foreach_copy_", copy)
    assert copier.reserve(tensors)
    copier.start_copy(tensors, stable={"a"})
    with pytest.raises(MemoryError):
        copier.await_copy()
    with pytest.raises(RuntimeError, match="cut short"):
        copier.complete()


def test_the_copy_reuses_its_memory():
    copier, tensors = (
        StagingBuffer(torch.device("cpu"), 1),
        {"a": torch.randn(5 << 20), "b": torch.randn(9, 1 << 19).T},
    )
    addresses = set()
    for extra in range(3):
        tensors["growing"] = torch.ones(extra)
        tensors["a"] += 1
        assert copier.reserve(tensors)
        copier.start_copy(tensors, stable={"a"})
        copier.complete()
        assert all(torch.equal(copier.fetch(key), tensor) for key, tensor in tensors.items())
        addresses.add(copier.fetch("a").data_ptr())
    assert len(addresses) == 1


def test_a_checksum_is_the_same_whether_taken_with_the_copy_or_piece_by_piece():
    copier = StagingBuffer(torch.device("cpu"), 1)
    for _ in range(2):  # Nothing of the first copy may be taken for the second's.
        sizes = {"first": 3 << 20, "split": 5 << 20, "empty": 0, "small": 7, "now": 9}
        tensors = {key: torch.randn(size) for key, size in sizes.items()}
        assert copier.reserve(tensors)
        copier.start_copy(tensors, stable=tensors.keys() - {"now"})
        copier.complete()
        assert {key for key in tensors if copier.known_checksum(key)} == {"first", "empty", "small"}
        for key, tensor in tensors.items():
            pieces, expected = [], xxh3_128_hexdigest(tensor.numpy().tobytes())
            assert copier.known_checksum(key) in (None, expected)
            assert checksum_of(tensor, pieces.append) == expected and torch.equal(torch.cat(pieces), tensor)


@pytest.mark.parametrize("refusal", [None, "flag", "write"])
def test_a_file_written_past_the_page_cache_is_the_same_where_that_is_refused(tmp_path, monkeypatch, refusal):
    control, write, refused = fcntl.fcntl, os.write, []

    def refuse():
        refused.append(refusal)
        raise OSError(errno.EINVAL, "Invalid argument")

    if refusal == "flag":
        monkeypatch.setattr(
            fcntl, "fcntl", lambda *a: refuse() if a[2:] and a[2] & os.O_DIRECT else control(*a)
        )
    elif refusal == "write":
        monkeypatch.setattr(
            os,
            "write",
            lambda d, data: write(d, data[:8192]) if refused or not os.lseek(d, 0, 1) >> 15 else refuse(),
        )
    tensors = in_file_order({"odd": torch.ones(3, dtype=torch.int8), "large": torch.randn(300_001)})
    copier = StagingBuffer(torch.device("cpu"), 1)
    copier.reserve(tensors)
    copier.start_copy(tensors, ())
    entries = {key: describe(tensor) for key, tensor in tensors.items()}
    write_file(open_folder(tmp_path), "a.safetensors", entries, copier.fetch, copier.memory())
    assert plain(load_file(tmp_path / "a.safetensors")) == plain(tensors)
    assert refused == [refusal] * bool(refusal)


@pytest.mark.parametrize(
    ("membership", "root", "limit", "usage"),
    [
        ("0::/job/step", "", "memory.max", "anon 300\nshmem 100\nfile 9999"),
        ("4:memory:/job/step", "memory", "memory.limit_in_bytes", "total_rss 400\ntotal_cache 9999"),
    ],
)
def test_free_memory_heeds_the_limit_of_any_cgroup_above(tmp_path, membership, root, limit, usage):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"9:cpu:/\n{membership}\n")
    for group, most in (("job/step", "max"), ("job", "1000")):
        (folder := tmp_path / "sys/fs/cgroup" / root / group).mkdir(parents=True, exist_ok=True)
        (folder / limit).write_text(most)
        (folder / "memory.stat").write_text(usage)
    assert free_memory(tmp_path) == 600
    assert 0 < free_memory() <= psutil.virtual_memory().total


class Large(Toy):
    def configure_model(self):
        self.tables = nn.ParameterList(torch.full([4 << 20], float(n)) for n in range(9)).requires_grad_(
            False
        )
        return super().configure_model()

    def on_fit_start(self):
        if not self.step:
            self.tables[8].data += 1

    def val_dataloader(self):
        return None


def test_ranks_share_a_large_save_and_any_number_of_them_reads_it(jobs):
    job = jobs(Large, trainer__max_steps=1, trainer__checkpoint={"keep": 1})
    assert job.attempt(3, action=lambda trainer: trainer.fit().step).returned == [1] * 3
    sizes = [file.stat().st_size >> 20 for file in job.checkpoints[-1].glob("*.safetensors")]
    assert sorted(sizes) == [64, 80], "144 MiB warrant two writers, not three."
    tables = job.attempt(
        1, action=lambda trainer: trainer.fit() and [t.aminmax() for t in trainer.tables]
    ).returned[0]
    assert [tuple(map(float, pair)) for pair in tables] == [(n, n) for n in (0, 1, 2, 3, 4, 5, 6, 7, 9)]


def test_writers_are_spread_over_the_nodes_with_even_loads():
    owners = assign_writers({str(n): 16 << 20 for n in range(16)}, ranks=16)
    assert sorted(owners.values()) == sorted([0, 4, 8, 12] * 4)


def test_the_interval_is_young_and_dalys_within_bounds():
    assert best_interval(pause=2, writing=0, uptime=6 * 3600, failures=9) == 120  # sqrt(2 x 2 s x 1 h)
    assert best_interval(pause=0.001, writing=0, uptime=0, failures=0) == 30
    assert best_interval(pause=600, writing=0, uptime=0, failures=0) == 1800
    assert best_interval(pause=0, writing=400, uptime=0, failures=1000) == 800


def test_the_timetable_follows_the_cost_and_speaks_only_of_large_changes():
    now = [0.0]
    saves = SaveSchedule(CheckpointSettings(), 6 * 3600, 9, lambda: now[0])
    assert saves.adapt(2, 0).startswith("Saving every 2m00s: a save pauses training for 2s")
    assert saves.adapt(2.5, 0) is None
    assert saves.adapt(8, 0).startswith("Saving every 4m00s")
    for now[0], is_due in ((239, False), (240, True)):
        assert saves.is_time() == is_due


def test_auto_saves_by_the_clock_says_what_it_chose_and_changes_no_bit(jobs, undisturbed):
    def after_the_save(loss):
        join_save()
        return loss

    def hurry():
        schedule.SHORTEST = 0.0

    job = jobs(trainer__checkpoint={"monitor": "val/loss"})
    assert job.attempt(
        2, [Fault("forward", after_the_save, step=0, times=None)], before=hurry
    ).state == undisturbed(2)
    chosen, saves = job.events("interval")[0], job.events("checkpoint")
    measured = next(save for save in saves if save["why"] != "start")
    assert measured["why"] == "time"
    assert chosen["seconds"] == pytest.approx(
        best_interval(1, 0, 0, 0) * (0.9 * measured["pause"] + 0.1 * measured["seconds"]) ** 0.5, rel=0.01
    )
    assert chosen["message"] in job.log
