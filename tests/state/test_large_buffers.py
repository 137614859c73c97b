"""A large buffer is copied and sent only when it has changed. However it is changed, the run stays exact."""

import ctypes
import mmap
import os
from functools import partial

import numpy as np
import pytest
import torch
from harness import Toy, at, kill, raises
from harness.rank import fit
from torch import nn

from hardy.state import large_buffers
from hardy.state.attributes import Attributes
from hardy.state.buffers import Buffers
from hardy.state.large_buffers import WriteTracker, differs
from hardy.state.page_watch import PageWatch

SIZE = 1 << 18


def can_watch():
    try:
        return bool(PageWatch(torch.ones(SIZE)))
    except OSError:
        return False


needs_watch = pytest.mark.skipif(not can_watch(), reason="needs Linux 6.7, with userfaultfd allowed")


def read_into(address):
    with open("/dev/zero", "rb", buffering=0) as file:
        file.readinto((ctypes.c_char * 4).from_address(address))


# Each takes the module while its buffer is still unwatched, and returns what writes later.
WRITES = {
    "in place": lambda m: lambda: m.table.add_(1),
    ".data": lambda m: lambda: m.table.data[SIZE // 2].add_(1),
    "first element": lambda m: lambda: m.table.data[0].add_(1),
    "last element": lambda m: lambda: m.table.data[-1].add_(1),
    "BatchNorm": lambda m: (
        lambda: nn.functional.batch_norm(torch.randn(2, SIZE), m.table, torch.ones(SIZE), training=True)
    ),
    "older view": lambda m: m.table[5000:5001].zero_,
    "older numpy alias": lambda m: partial(np.put, m.table.numpy(), 5000, 0),
    "older pointer": lambda m: partial(ctypes.memset, m.table.data_ptr() + 20000, 0, 4),
    "system call": lambda m: partial(read_into, m.table.data_ptr() + 20000),
    "replaced": lambda m: lambda: setattr(m, "table", m.table + 1),
    "new .data": lambda m: lambda: setattr(m.table, "data", m.table + 1),
    "grown": lambda m: lambda: m.table.resize_(2 * SIZE).fill_(2),
    "grown and cut": lambda m: lambda: m.table.resize_(2 * SIZE).fill_(2).resize_(SIZE),
    "shared": lambda m: lambda: m.table.share_memory_().add_(1),
}


def settled(model):
    buffers = Buffers(Attributes({"model": model}))
    for _ in range(3):
        buffers.backup()
    return buffers


def with_table(table=None):
    model = nn.Module()
    model.register_buffer("table", torch.rand(SIZE) + 1 if table is None else table)
    return model


@pytest.mark.parametrize("in_step", [True, False], ids=["in the step", "before it"])
@pytest.mark.parametrize("prepare", WRITES.values(), ids=WRITES)
def test_a_write_is_undone_if_the_step_made_it_and_kept_if_not(prepare, in_step):
    model = with_table()
    first, write, buffers = model.table.clone(), prepare(model), settled(model)
    backup = buffers.backup()
    write()
    written = model.table.clone()
    assert not torch.equal(written, first)
    if not in_step:
        backup = buffers.backup()
        model.table.data.mul_(3)
    expected = first if in_step else written
    assert torch.equal(backup.by_name()["model.table"], expected)  # What a rescue saves.
    backup.restore()
    assert torch.equal(model.table, expected)


@needs_watch
def test_a_constant_buffer_is_not_copied_even_if_it_is_read_or_tied():
    model = with_table()
    model.register_buffer("twin", model.table)
    buffers = settled(model)
    copies = buffers.backup().copies
    tensors = [model.table, *copies]
    before = [tensor._version for tensor in tensors]
    model.table.numpy().sum()
    buffers.backup().restore()
    assert [tensor._version for tensor in tensors] == before
    model.table.data[5000] = 0
    assert [copy[5000] for copy in buffers.backup().copies] == [0, 0]


@needs_watch
def test_a_later_watch_hides_no_write_from_an_earlier_one():
    table = torch.ones(SIZE)
    first = PageWatch(table)
    table[SIZE // 2] = 2
    assert PageWatch(table).is_unchanged(table) and not first.is_unchanged(table)


@needs_watch
def test_a_watch_outlasts_a_fork_and_says_nothing_in_the_child():
    table = torch.ones(SIZE)
    watch = PageWatch(table)
    if not (pid := os.fork()):
        os._exit(watch.is_unchanged(table))
    assert os.waitpid(pid, 0)[1] == 0 and watch.is_unchanged(table)
    table[SIZE // 2] = 2
    assert not watch.is_unchanged(table)


@pytest.mark.parametrize("access", [mmap.ACCESS_WRITE, mmap.ACCESS_COPY])
def test_memory_that_others_can_write_is_copied_in_every_step(tmp_path, access):
    with open(tmp_path / "table", "w+b", buffering=0) as file:
        file.write(bytes(4 * SIZE))
        model = with_table(torch.frombuffer(mmap.mmap(file.fileno(), 0, access=access), dtype=torch.uint8))
        buffers = settled(model)
        os.pwrite(file.fileno(), b"\7", 20000)
    assert buffers.backup().copies[0][20000] == model.table[20000]


@needs_watch
def test_a_buffer_that_keeps_changing_is_seldom_watched_until_it_stops(monkeypatch):
    watches, table, tracker = [], torch.ones(SIZE), WriteTracker()
    monkeypatch.setattr(large_buffers, "PageWatch", lambda tensor: watches.append(1) or PageWatch(tensor))
    for step in range(600):
        if not (is_unchanged := tracker.is_unchanged(table)):
            tracker.restart(table)
        table[5000 : 5000 + (step < 300)] += 1
    assert is_unchanged and len(watches) == 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(4, 6), (3, 5)])
def test_a_comparison_goes_by_bits_in_any_layout(dtype, shape):
    table = torch.zeros(shape, dtype=dtype).T
    table[0, 0] = torch.nan
    copy = table.clone()
    assert not differs(table, copy)
    table[1, 2] = -0.0
    assert differs(table, copy) and differs(table[::2], copy[::2].clone())


class Tables(Toy):
    """Reads tables that stay constant for some steps. Then one rank writes each of them, at its own moment."""

    def configure_model(self):
        model = super().configure_model()
        for name in ("constant", "in_step", "in_step_on_1", "in_hook", "in_hook_on_1", "validated"):
            model.register_buffer(name, torch.rand(SIZE))
        return model

    def write(self, name, rank):
        if self.rank == min(rank, self.world_size - 1):
            getattr(self.model, name).data[5000] += 1

    def read(self):
        return sum(table[5000] for table in self.model.buffers(recurse=False))

    def training_step(self, batch):
        if self.step == 4:
            self.write("in_step", 0)
        if self.step == 5:
            self.write("in_step_on_1", 1)
        return super().training_step(batch) * self.read()

    def validation_step(self, batch):
        self.write("validated", 1)
        return super().validation_step(batch)

    def on_after_update(self):
        # The ranks' states differ, unless all have rank 0's tables by now.
        self.state["noise"] += self.read().cpu()
        if self.updates == 7:
            self.write("in_hook", 0)
        if self.updates == 9:
            self.write("in_hook_on_1", 1)


class WithHook(Tables):
    def on_before_update(self):
        self.state["noise"] += at("before update", self.read(), step=self.step)


def treat_as_large(least):
    return lambda: large_buffers._LARGE_BYTES.update(cpu=least, cuda=least)


def fit_and_count_sends(trainer):
    from hardy import compat

    broadcast, sends = compat.broadcast_coalesced, []

    def counting(group, tensors, source):
        sends.extend(tensor for tensor in tensors if tensor is trainer.model.constant)
        broadcast(group, tensors, source)

    compat.broadcast_coalesced = counting
    return fit(trainer) | {"sends": len(sends)}


def check_against_always_copying(make_job, trainer, ranks):
    """Returns how often the constant table was sent, in a run without faults."""
    changes = {"size": 40 * ranks, "trainer.max_steps": 11, "trainer.checkpoint.every_steps": 1000}
    expected = make_job(trainer, **changes).run(ranks, before=treat_as_large(1 << 60)).state
    calm = make_job(trainer, **changes).run(ranks, before=treat_as_large(SIZE), action=fit_and_count_sends)
    faults = [raises(RuntimeError("once"), ranks - 1, step=step) for step in (2, 4, 5, 7, 9)]
    retried = make_job(trainer, **changes).run(ranks, faults, before=treat_as_large(SIZE))
    killed = make_job(trainer, **changes).run(ranks, [kill(ranks - 1, step=4)], before=treat_as_large(SIZE))
    assert calm.state == expected and retried.state == expected and killed.state == expected
    return calm.returned[0]["sends"]


@pytest.mark.parametrize(("trainer", "ranks"), [(Tables, 1), (WithHook, 2)])
def test_late_writes_end_as_if_every_buffer_were_copied_and_sent_in_every_step(jobs, trainer, ranks):
    sends = check_against_always_copying(jobs, trainer, ranks)
    assert (
        ranks == 1 or sends == 2 or not can_watch()
    )  # With the weights at the start, and in the first step.
