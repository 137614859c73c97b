"""What a checkpoint costs in hardy's own loop, against torch.distributed.checkpoint and the bare disk.

    python benchmarks/checkpoints.py [--mib 1024] [--folder DIR]

Every measurement has a process of its own. It exits 1 if a target is missed. Run it on a quiet machine.
"""

import argparse
import math
import multiprocessing
import os
import shutil
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import mean, median, pstdev

import torch
import torch._dynamo  # Every optimizer imports it.
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.utils.data import DataLoader

from hardy import Trainer
from hardy.checkpoint.schedule import SaveSchedule
from hardy.rundir.events import read_event_rows
from hardy.rundir.storage import open_folder

BATCH = 32
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Case:
    folder: Path
    mib: float
    layers: int
    threads: int
    rounds: int
    device: str = "cpu"
    quiet_steps: int = 8
    """Between the end of one save and the start of the next. They tell what a step takes when nothing is saved."""

    @property
    def width(self):
        # A weight and two moments, 4 bytes each.
        return round(math.sqrt(self.mib * 2**20 / 12 / self.layers))

    @property
    def size(self):
        return 12 * self.layers * self.width * (self.width + 1)


class Stack(nn.ModuleList):
    def __init__(self, case):
        super().__init__(nn.Linear(case.width, case.width) for _ in range(case.layers))

    def forward(self, x):
        for layer in self:
            x = x + layer(x).tanh() / len(self)
        return x.square().mean()


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-5, fused=True)


def memory(field):
    rows = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(rows[field].split()[0]) * 1024


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


class Base(Trainer):
    def __init__(self, case, report, name):
        settings = {"run_dir": str(case.folder / name), "accelerator": case.device, "max_steps": 10**6}
        super().__init__({"trainer": settings | {"checkpoint": {"every": "24h", "keep": 1}}})
        self.case, self.report = case, report

    def configure_model(self):
        self.memory_before = memory("VmRSS")
        return Stack(self.case)

    def configure_optimizers(self):
        optimizer = adamw(self.model)
        self.configured_at = time.time()
        return optimizer

    def train_dataloader(self):
        return DataLoader(
            range(10**6), BATCH, collate_fn=lambda rows: torch.randn(len(rows), self.case.width)
        )


class Timed(Base):
    """Notes when each step begins. Whatever a save does to any step shows in those times."""

    def on_fit_start(self):
        self.beginnings, self.was_saving, self.quiet_steps, self.begun = [], [], 0, 0

    def training_step(self, batch):
        if self.step >= WARM_UP_STEPS:
            self.beginnings.append(time.time())
            self.was_saving.append(self.is_saving())
            self.quiet_steps = 0 if self.was_saving[-1] else self.quiet_steps + 1
            if self.quiet_steps >= self.case.quiet_steps and self.begun > self.case.rounds:
                self.report(self.summary())
        return self.model(batch)

    def is_due(self):
        return self.quiet_steps > self.case.quiet_steps

    def note_save(self):
        self.quiet_steps, self.begun = 0, self.begun + bool(self.step)

    def summary(self):
        spans, steps = self.spans(), list(pairwise(self.beginnings))
        disturbed, quiet = [[] for _ in spans], []
        for (start, end), was_saving in zip(steps, self.was_saving, strict=False):
            last = sum(began < end for began, _ in spans) - 1
            is_disturbed = last >= 0 and (was_saving or start < spans[last][1])
            (disturbed[last] if is_disturbed else quiet).append(end - start)
        lost = [sum(seconds) - len(seconds) * mean(quiet) for seconds in disturbed]
        return {
            "lost": median(lost[1:]),
            "first lost": lost[0],
            "noise": pstdev(quiet) * math.sqrt(median(map(len, disturbed))),
            "durable": median(end - start for start, end in spans[1:]),
            "step": mean(quiet),
            "peak": memory("VmHWM"),
        }


class WithHardy(Timed):
    def __init__(self, case, report):
        super().__init__(case, report, "hardy")
        # No fixed interval would leave as many quiet steps on every disk.
        SaveSchedule.is_time, SaveSchedule.restart_clock = self.is_due, self.note_save

    def is_saving(self):  # Removing the checkpoint before counts too.
        return any(thread.name == "hardy-save" for thread in threading.enumerate())

    @cached_property
    def saves(self):
        time.sleep(2)  # For the events to be flushed.
        events = read_event_rows(open_folder(self.run_dir))
        return [event for event in events if event["kind"] == "checkpoint" and event["step"]]

    def spans(self):
        return [(save["time"] - save["seconds"], save["time"]) for save in self.saves]

    def summary(self):
        return super().summary() | {"pause": median(save["pause"] for save in self.saves[1:])}


class WithAsyncSave(Timed):
    def __init__(self, case, report):
        super().__init__(case, report, "host")
        self.done, self.pauses, self.saving = [], [], Future()
        self.saving.set_result(None)

    def is_saving(self):
        return not self.saving.done()

    def spans(self):
        return self.done

    def summary(self):
        return super().summary() | {"pause": median(self.pauses[1:])}

    def on_after_update(self):
        if self.is_due():
            self.note_save()
            began, folder = time.time(), self.case.folder / f"dcp-{self.begun}"
            self.saving = dcp.async_save(state_of(self.model, self.optimizers[0]), checkpoint_id=folder)
            self.pauses.append(time.time() - began)
            self.saving.add_done_callback(lambda _: self.done.append((began, time.time())))


class Resumed(Base):
    """Times all of a resume: the manifest, new memory for the optimizer, reading, checking and applying."""

    def __init__(self, case, report):
        super().__init__(case, report, "hardy")

    def on_fit_start(self):
        assert self.step, "Nothing was loaded."
        extra = memory("VmHWM") - self.memory_before - self.case.size
        self.report({"seconds": time.time() - self.configured_at, "extra": extra})


def load_with_dcp(case, report):
    model = Stack(case)
    state = state_of(model, adamw(model))
    began = time.time()
    dcp.load(state, checkpoint_id=case.folder / "dcp-1")
    report({"seconds": time.time() - began})


def train_without_saving(case, report):
    optimizer = adamw(model := Stack(case))
    for _ in range(4):
        model(torch.randn(BATCH, case.width)).backward()
        optimizer.step()
        optimizer.zero_grad()
    report({"peak": memory("VmHWM")})


def write_raw(case, report):
    data, seconds = os.urandom(2**20) * round(case.size / 2**20), []
    for _ in range(case.rounds):
        began = time.time()
        with open(case.folder / "raw", "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        seconds.append(time.time() - began)
        (case.folder / "raw").unlink()
        os.sync()
    report({"seconds": median(seconds)})


def measure(work, case):
    ours, theirs = multiprocessing.Pipe()

    def report(figures):
        theirs.send(figures)
        os._exit(0)

    def run():
        warnings.simplefilter("ignore")
        torch.set_num_threads(case.threads)
        for stream in (1, 2):
            os.dup2(os.open(case.folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
        work(case, report).fit()

    case.folder.mkdir(exist_ok=True)
    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    if not ours.poll():
        sys.exit(f"{work.__name__} failed:\n{(case.folder / 'log').read_text()}")
    print(f"{work.__name__}, {case.folder.name}: {(figures := ours.recv())}", file=sys.stderr)
    return figures


def measure_load(work, case):
    """The median of some loads, each from the disk rather than the page cache."""
    results = []
    for _ in range(min(5, case.rounds)):
        for file in filter(Path.is_file, case.folder.rglob("*")):
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        results.append(measure(work, case))
    return {key: median(result[key] for result in results) for key in results[0]}


def measure_hardy(case):
    saving, loading = measure(WithHardy, case), measure_load(Resumed, case)
    shutil.rmtree(case.folder / "hardy")
    return saving | {"load": loading["seconds"], "load extra": loading["extra"]}


def compare(case):
    """Rows of: what, hardy's figure, the yardstick's name and figure, the unit, the largest ratio allowed."""
    raw = measure(write_raw, case)["seconds"]
    ours, theirs = measure_hardy(case), measure(WithAsyncSave, case)
    their_load = measure_load(load_with_dcp, case)["seconds"]
    extra = ours["peak"] - measure(train_without_saving, case)["peak"]
    small = replace(case, folder=case.folder.with_name("small"), mib=case.mib / 10)
    many = replace(small, folder=case.folder.with_name("many"), layers=10 * case.layers)
    tenth, tenfold = measure_hardy(small), measure_hardy(many)
    rows = [
        ("Training time lost per save", ours["lost"], "`async_save`", theirs["lost"], "s", 0.1),
        ("Of that, standing still", ours["pause"], "`async_save`", theirs["pause"], "s", 0.1),
        ("Time until durable", ours["durable"], "raw write and fsync", raw, "s", 1.2),
        ("Verified load", ours["load"], "`dcp.load`", their_load, "s", 1.0),
        ("Extra memory, saving", extra / 2**20, "the state", case.size / 2**20, "MiB", 1.1),
        ("Extra memory, loading", ours["load extra"] / 2**20, "the state", case.size / 2**20, "MiB", 0.5),
    ]
    for what, large, base in (("bytes", ours, tenth), ("tensors", tenfold, tenth)):
        for cost in ("pause", "durable", "load"):
            rows.append((f"10x the {what}: {cost}", large[cost], f"1x the {what}", base[cost], "s", 10.0))
    notes = (
        f"{case.size / 2**20:.0f} MiB in {8 * case.layers} tensors; a step takes {ours['step']:.2f} s on "
        f"{case.threads} of {os.cpu_count()} cores. Medians of {case.rounds} saves and at most "
        f"5 loads. Step times vary enough to move "
        f"one save's time lost by {ours['noise']:.3f} s. The first save, which touches new memory, is left "
        f"out: it lost {ours['first lost']:.2f} s with hardy and {theirs['first lost']:.2f} s with `async_save`."
    )
    if ours["noise"] > 0.1 * theirs["lost"]:
        notes += (
            " **That variation is larger than the target for time lost, so the first row proves nothing.**"
        )
    return rows, notes


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--mib", type=float, default=1024, help="model and AdamW state together")
    parser.add_argument("--layers", type=int, default=40, help="each has 8 tensors of state")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--threads", type=int, default=1, help="for training; a GPU job leaves cores free too"
    )
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        rows, notes = compare(Case(Path(folder, "full"), args.mib, args.layers, args.threads, args.rounds))
    print("| | hardy | Against | Ratio | Target | |\n|---|---|---|---|---|---|")
    are_met = []
    for what, ours, yardstick, theirs, unit, most in rows:
        are_met.append(ours <= most * theirs)
        digits = 3 if unit == "s" else 0
        print(
            f"| {what} | {ours:.{digits}f} {unit} | {yardstick}: {theirs:.{digits}f} {unit} | {ours / theirs:.2f} "
            f"| at most {most:g} | {'met' if are_met[-1] else '**missed**'} |"
        )
    print(f"\n{notes}")
    return 0 if all(are_met) else 1


if __name__ == "__main__":
    sys.exit(main())
