"""What hardy costs while nothing goes wrong, with every protection on, against plain PyTorch.

    python benchmarks/overhead.py [steps] [floor] [loading] [resume] [memory]

The two sides take turns in the same processes, and each ratio is the median over the rounds.
"""

import contextlib
import io
import multiprocessing
import os
import random
import signal
import statistics
import sys
import tempfile
import time

import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, default_collate

import hardy

WARM_UP = 10


class Vectors(Dataset):
    """A dataset of the user's own kind, which hardy knows nothing about."""

    def __init__(self, size, work=0):
        self.size, self.work, self.loaded = size, work, 0
        self.inputs, self.labels = torch.randn(4096, 64), torch.randint(10, (4096,))

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded += 1
        if self.work:
            # Not a fixed sum, whose time drifts with the machine's speed.
            end = time.thread_time() + self.work
            while time.thread_time() < end:
                sum(range(500))
        return self.inputs[index % 4096], self.labels[index % 4096]


def mlp(*widths):
    layers = [
        part for pair in zip((64, *widths), widths, strict=False) for part in (nn.Linear(*pair), nn.ReLU())
    ]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 10))


class Timed(hardy.Trainer):
    def __init__(self, folder, model, loader, steps):
        super().__init__({"trainer": {"run_dir": folder, "max_steps": steps, "accelerator": "cpu"}})
        self.make, self.loader, self.marks = (lambda: model), loader, []

    def configure_model(self):
        return self.make()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.parameters())

    def train_dataloader(self):
        return self.loader

    def training_step(self, batch):
        self.marks.append(time.perf_counter())
        return F.cross_entropy(self.model(batch[0]), batch[1])


def quietly(trainer):
    with contextlib.redirect_stderr(io.StringIO()):
        trainer.fit()
    return trainer.marks


def pace(marks):
    """The mean, so that work done only now and then counts too."""
    return (marks[-1] - marks[WARM_UP]) / (len(marks) - 1 - WARM_UP)


def bare_loop(model, data, batch_size, steps):
    sampler = DistributedSampler(data) if dist.is_initialized() else None
    if dist.is_initialized():
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    loader = DataLoader(data, batch_size, shuffle=sampler is None, sampler=sampler)
    return bare_steps(model, torch.optim.AdamW(model.parameters()), loader, steps)


def bare_steps(model, optimizer, loader, steps):
    """When each step began."""
    marks = []
    for inputs, labels in loader:
        marks.append(time.perf_counter())
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        if len(marks) == steps:
            return marks


def join_and_run(rank, ranks, port, results, measure, *arguments):
    torch.set_num_threads(1)
    if ranks > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        os.environ.update(
            {key: str(value) for key, value in place.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
        )
        dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=ranks)
    found = measure(*arguments)
    if rank == 0:
        results.put(found)


def on_ranks(ranks, measure, *arguments):
    """What `measure(folder, ranks, *arguments)` returns on rank 0."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["hardy.trainer", "torch._dynamo"])
    store, results = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False), context.Queue()
    with tempfile.TemporaryDirectory() as folder:
        shared = (ranks, store.port, results, measure, folder, ranks, *arguments)
        processes = [context.Process(target=join_and_run, args=(rank, *shared)) for rank in range(ranks)]
        for process in processes:
            process.start()
        found = results.get(timeout=900)
        for process in processes:
            process.join()
    return found


def time_steps(folder, ranks, widths, batch_size, steps, rounds):
    torch.manual_seed(0)
    data, pairs = Vectors(batch_size * steps * ranks), []
    for turn in range(rounds):
        bare = pace(bare_loop(mlp(*widths), data, batch_size, steps))
        trainer = Timed(f"{folder}/{turn}", mlp(*widths), DataLoader(data, batch_size, shuffle=True), steps)
        pairs.append((pace(quietly(trainer)), bare))
    return pairs


def report(name, pairs, target, show):
    ratios = sorted(ours / theirs for ours, theirs in pairs)
    ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
    spread = f"{ratios[0]:.3f} to {ratios[-1]:.3f}"
    print(
        f"| {name} | {show(ours)} | {show(theirs)} | {statistics.median(ratios):.3f} ({spread}) | {target} |",
        flush=True,
    )


def steps():
    cases = [
        ("Tiny MLP", (256,), 32, 800, 21, "at most 1.15"),
        ("50 ms steps", (768, 768, 768), 512, 25, 31, "at most 1.03"),
    ]
    for name, widths, batch_size, count, rounds, target in cases:
        for ranks in (1, 2):
            pairs = on_ranks(ranks, time_steps, widths, batch_size, count, rounds)
            report(
                f"{name}, {ranks} rank(s): time a step",
                pairs,
                target,
                lambda seconds: f"{seconds * 1e3:.2f} ms",
            )


def shortest_protected_loop(model, data, batch_size, steps, file):
    """Only the library calls that hardy's protections make in a step, without a DataLoader or any of hardy."""

    def seed(key):
        torch.default_generator.manual_seed(key)
        np.random.seed(key)
        random.seed(key)

    parameters, order = list(model.parameters()), torch.randperm(len(data)).tolist()
    optimizer, marks = torch.optim.AdamW(parameters), []
    for step in range(steps):
        os.pwrite(file.fileno(), b"%-20d" % step, 0)
        seed(0)
        samples = [data[index] for index in order[step * batch_size : (step + 1) * batch_size]]
        _ = torch.default_generator.get_state().numpy().tobytes(), np.random.random(), random.random()
        inputs, labels = default_collate(samples)
        seed(step)
        marks.append(time.perf_counter())
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        _ = float(loss.detach()), list(map(float, torch._foreach_norm([p.grad for p in parameters])))
        optimizer.step()
        for parameter in parameters:
            parameter.grad = None
        os.pwrite(file.fileno(), b"%-20d" % -1, 0)
    return marks


def floor():
    data, pairs = Vectors(32 * 800), []
    with tempfile.TemporaryFile() as file:
        for _ in range(21):
            bare = pace(bare_loop(mlp(256), data, 32, 800))
            pairs.append((pace(shortest_protected_loop(mlp(256), data, 32, 800, file)), bare))
    report(
        "Tiny MLP, the protections' library calls alone", pairs, "", lambda seconds: f"{seconds * 1e3:.2f} ms"
    )


class OnlyLoads(Timed):
    def training_step(self, batch):
        self.marks.append(time.perf_counter())
        return self.model(batch[0]).sum() if self.step == 0 else None


def loading():
    for workers, batches, rounds in ((0, 36, 45), (2, 36, 45), (2, 360, 11)):
        data, pairs = Vectors(32 * batches, work=0.001), []
        for _ in range(rounds):
            loader = DataLoader(data, 32, shuffle=True, num_workers=workers)
            plain = [time.perf_counter() for _ in loader]
            with tempfile.TemporaryDirectory() as folder:
                protected = quietly(OnlyLoads(folder, mlp(8), loader, batches))
            # Two workers may deliver in pairs, so the first and last marks must be the same worker's.
            pairs.append((32 / pace(protected[:-1]), 32 / pace(plain[:-1])))
        report(
            f"Loading {batches} batches, {workers} workers: samples a second",
            pairs,
            "at least 0.98",
            lambda rate: f"{rate:.0f}",
        )


class Leaps(Timed):
    """Gets to the middle of the epoch in one step, which is all that a resumed run can tell."""

    def training_step(self, batch):
        if not self.marks:
            self.loaded_at_first = self.loader.dataset.loaded
        return super().training_step(batch)

    def on_after_update(self):
        if self.step == 0:
            self._hardy_view().progress.cursor += 5_000_000
            os.kill(os.getpid(), signal.SIGTERM)


def resume():
    def start(folder):
        data, began = Vectors(10_000_000), time.perf_counter()
        trainer = Leaps(folder, mlp(256), DataLoader(data, 32, shuffle=True), 3)
        with contextlib.suppress(SystemExit):
            quietly(trainer)
        return trainer.marks[0] - began, trainer.loaded_at_first

    times = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            (fresh, _), (resumed, loaded) = start(folder), start(folder)
            times.append((resumed, fresh))
    resumed, fresh = (statistics.median(side) for side in zip(*times, strict=True))
    print(
        f"| Resuming at sample 5,000,000 of 10,000,000: to the first step | {resumed:.3f} s, {loaded} samples loaded "
        f"| a fresh start: {fresh:.3f} s | {resumed - fresh:+.3f} s | under 2 s, 32 samples |"
    )


class Weighed(Timed):
    def training_step(self, batch):
        if self.step % 10_000 == 9_999:
            self.marks.append(psutil.Process().memory_info().rss / 2**20)
        return F.cross_entropy(self.model(batch[0]), batch[1])


def memory():
    with tempfile.TemporaryDirectory() as folder:
        sizes = quietly(Weighed(folder, mlp(8), DataLoader(Vectors(20_000), 2, shuffle=True), 100_000))
    print(
        f"| Memory at step 100,000 | {sizes[-1]:.1f} MiB | at step 10,000: {sizes[0]:.1f} MiB "
        f"| {sizes[-1] / sizes[0]:.3f} | flat |"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Case | hardy | Plain PyTorch | Ratio (range) | Target |\n|---|---|---|---|---|", flush=True)
    for part in (steps, floor, loading, resume, memory):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
