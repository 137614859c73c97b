"""On a GPU: the time of a step against a bare loop, and the cost of a save against async_save.

    python benchmarks/gpu_speed.py [--tiny] [--folder DIR]

The two sides of a step take turns in the same processes. --tiny only shows that the code runs.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import checkpoints
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

import hardy

STEP_TARGET, SAVE_TARGET = 1.03, 0.1


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()

        def layer(inputs, outputs, size, stride=1):
            return nn.Sequential(
                nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
            )

        self.body = nn.Sequential(
            layer(inputs, width, 1),
            nn.ReLU(),
            layer(width, width, 3, stride),
            nn.ReLU(),
            layer(width, 4 * width, 1),
        )
        self.shortcut = layer(inputs, 4 * width, 1, stride) if inputs != 4 * width else nn.Identity()

    def forward(self, x):
        return F.relu(self.body(x) + self.shortcut(x))


class Convnet(nn.Module):
    """ResNet-50's layers, on 64 images of 224 x 224."""

    def __init__(self, tiny):
        super().__init__()
        inputs, depths = (4, (1,)) if tiny else (64, (3, 4, 6, 3))
        layers = [
            nn.Conv2d(3, inputs, 7, 2, 3, bias=False),
            nn.BatchNorm2d(inputs),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
        ]
        for stage, width in enumerate([inputs << stage for stage in range(len(depths))]):
            for block in range(depths[stage]):
                layers.append(Bottleneck(inputs, width, 2 if stage and not block else 1))
                inputs = 4 * width
        self.features = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        self.head = nn.Linear(inputs, 1000)

    @staticmethod
    def batch(tiny):
        count, side = (2, 16) if tiny else (64, 224)
        return torch.randint(256, (count, side, side, 3), dtype=torch.uint8), torch.randint(1000, (count,))

    def forward(self, batch):
        images = batch[0].permute(0, 3, 1, 2) / 255
        return F.cross_entropy(self.head(self.features(images).mean((2, 3))), batch[1])


class Gpt(nn.Module):
    """12 layers of width 768, on 8 sequences of 1,024 tokens."""

    def __init__(self, tiny):
        super().__init__()
        width, depth, words = (24, 1, 64) if tiny else (768, 12, 32768)
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(1024, width)
        self.blocks = nn.ModuleList(GptBlock(width) for _ in range(depth))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, words, bias=False))

    @staticmethod
    def batch(tiny):
        return [torch.randint(64, (2, 9)) if tiny else torch.randint(32768, (8, 1025))]

    def forward(self, batch):
        inputs, targets = batch[0][:, :-1], batch[0][:, 1:]
        x = self.words(inputs) + self.places.weight[: inputs.shape[1]]
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), targets.flatten())


class GptBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads, self.mix = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        query, key, value = self.heads(x).unflatten(2, (3, 12, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class OneBatch(Dataset):
    """The same whole batch every time, so that loading limits neither side."""

    def __init__(self, batch):
        self.batch = batch

    def __len__(self):
        return 10**4

    def __getitem__(self, index):
        return [tensor.clone() for tensor in self.batch]


class Clock:
    """Times the steps after a warm-up. Only its two readings wait for the device."""

    def __init__(self, tiny):
        self.first, self.last = (2, 4) if tiny else (10, 50)
        self.readings = []

    def at(self, step):
        if step in (self.first, self.last):
            for thread in threading.enumerate():
                if thread.name == "hardy-save":  # The checkpoint of step 0.
                    thread.join()
            torch.cuda.synchronize()
            self.readings.append(time.perf_counter())

    @property
    def pace(self):
        return (self.readings[1] - self.readings[0]) / (self.last - self.first)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def bare_loop(model, loader, clock):
    model = model.cuda()
    if dist.is_initialized():
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = adamw(model)
    for step, batch in zip(range(clock.last + 1), loader, strict=False):
        batch = [tensor.cuda(non_blocking=True) for tensor in batch]
        clock.at(step)
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return clock.pace


def with_hardy(model, loader, clock, folder):
    class Timed(hardy.Trainer):
        def configure_model(self):
            return model

        def configure_optimizers(self):
            return adamw(self.model)

        def train_dataloader(self):
            return loader

        def training_step(self, batch):
            clock.at(self.step)
            return self.model(batch)

    settings = {
        "run_dir": folder,
        "max_steps": clock.last + 1,
        "precision": "bf16-mixed",
        "sharded_by_rank": False,
    }
    Timed({"trainer": settings | {"accelerator": "cuda", "checkpoint": {"every": "24h", "keep": 1}}}).fit()
    return clock.pace


def time_steps(rank, ranks, port, kind, tiny, folder):
    """Pairs of hardy's seconds a step and the bare loop's."""
    torch.cuda.set_device(rank)
    if ranks > 1:
        place = {
            "RANK": rank,
            "LOCAL_RANK": rank,
            "WORLD_SIZE": ranks,
            "LOCAL_WORLD_SIZE": ranks,
            "MASTER_PORT": port,
        }
        os.environ.update({key: str(value) for key, value in place.items()}, MASTER_ADDR="127.0.0.1")
        dist.init_process_group("nccl", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=ranks)
    loader = DataLoader(
        OneBatch(kind.batch(tiny)), None, num_workers=2, pin_memory=True, multiprocessing_context="fork"
    )
    pairs = []
    for turn in range(1 if tiny else 3 if ranks == 1 else 2):
        bare = bare_loop(kind(tiny), loader, Clock(tiny))
        pairs.append((with_hardy(kind(tiny), loader, Clock(tiny), f"{folder}/{turn}"), bare))
    return pairs


def show(name, ours, theirs, ratio, target, more=""):
    verdict = "ok" if ratio <= target else "missed"
    figures = f"{ours * 1e3:.1f} ms against {theirs * 1e3:.1f} ms: {ratio:.3f}x{more}, target {target}x"
    print(f"| {name} | {verdict} | {figures} |", flush=True)


def steps(kind, ranks, tiny, parent):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory(dir=parent) as folder, ProcessPoolExecutor(ranks, context) as pool:
        futures = [
            pool.submit(time_steps, rank, ranks, store.port, kind, tiny, folder) for rank in range(ranks)
        ]
        pairs, *_ = [future.result() for future in futures]
    ratios = sorted(ours / theirs for ours, theirs in pairs)
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    name = f"A step against a bare loop: {kind.__name__}, bf16, {ranks} GPU(s)"
    show(
        name, ours, theirs, statistics.median(ratios), STEP_TARGET, f" ({ratios[0]:.3f} to {ratios[-1]:.3f})"
    )


def saves(tiny, parent):
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        case = checkpoints.Case(
            Path(folder), 4 if tiny else 1024, 8, 1, 1 if tiny else 3, "cuda", 8 if tiny else 300
        )
        ours, theirs = (
            checkpoints.measure(w, case) for w in (checkpoints.WithHardy, checkpoints.WithAsyncSave)
        )
    name = f"Training time lost to a save of {case.mib} MiB, against async_save"
    show(name, ours["lost"], theirs["lost"], ours["lost"] / theirs["lost"], SAVE_TARGET)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--folder", help="where checkpoints go; default: the temporary folder")
    args = parser.parse_args()
    for model in (Convnet, Gpt):
        steps(model, 1, args.tiny, args.folder)
    saves(args.tiny, args.folder)
    for model in (Convnet, Gpt) if torch.cuda.device_count() > 1 else ():
        steps(model, 2, args.tiny, args.folder)
