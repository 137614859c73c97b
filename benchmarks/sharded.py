"""A sharded model in hardy, against a bare FSDP2 loop, DDP and torch.distributed.checkpoint.

python benchmarks/sharded.py [steps] [memory] [checkpoints]
"""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from checkpoints import memory as process_memory
from overhead import Vectors, bare_steps, on_ranks, pace, quietly, report
from peers.workload import Block
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

import hardy
from hardy.fsdp_compat import local_of
from hardy.rundir.events import read_event_rows
from hardy.rundir.storage import open_folder

WIDTH, BATCH = 512, 64
STEP_BLOCKS, LARGE_BLOCKS = 4, 43
"""8M parameters; and 90M, which is 1 GiB with AdamW's state."""
ROUNDS = 5


def network(blocks):
    return nn.Sequential(nn.Linear(64, WIDTH), *(Block(WIDTH) for _ in range(blocks)), nn.Linear(WIDTH, 10))


def shard(model, mesh):
    for block in model[1:-1]:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def bare(blocks, mesh):
    model = shard(network(blocks), mesh)
    return model, torch.optim.AdamW(model.parameters())


class Sharded(hardy.Trainer):
    def __init__(self, folder, blocks, steps, **settings):
        defaults = {"run_dir": folder, "max_steps": steps, "accelerator": "cpu", "strategy": "fsdp"}
        super().__init__({"trainer": defaults | settings})
        self.blocks, self.marks, self.found = blocks, [], {}

    def configure_model(self):
        with torch.device("meta"):
            return network(self.blocks)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.model.parameters())
        dist.barrier()
        self.found["configured"] = time.perf_counter()
        return optimizer

    def train_dataloader(self):
        return DataLoader(Vectors(10**5), BATCH if self.blocks == STEP_BLOCKS else 8, shuffle=True)

    def training_step(self, batch):
        self.marks.append(time.perf_counter())
        return F.cross_entropy(self.model(batch[0]), batch[1])


def bare_loop(mesh, steps):
    (model, optimizer), data = bare(STEP_BLOCKS, mesh), Vectors(10**5)
    return bare_steps(model, optimizer, DataLoader(data, BATCH, sampler=DistributedSampler(data)), steps)


def time_steps(folder, ranks, rounds):
    mesh, pairs = init_device_mesh("cpu", (ranks,)), []
    for turn in range(rounds):
        theirs = pace(bare_loop(mesh, 20))
        pairs.append((pace(quietly(Sharded(f"{folder}/{turn}", STEP_BLOCKS, 20))), theirs))
    return pairs


def steps():
    for ranks in (2, 4):
        pairs = on_ranks(ranks, time_steps, 9)
        report(
            f"A step on {ranks} ranks, against bare FSDP2",
            pairs,
            "at most 1.05",
            lambda s: f"{s * 1e3:.0f} ms",
        )


class Weighed(Sharded):
    def on_before_update(self):
        parameters = list(self.model.parameters())
        state = (tensor for own in self.optimizers[0].state.values() for tensor in own.values())
        storages = (
            local_of(t).untyped_storage() for t in (*parameters, *(p.grad for p in parameters), *state)
        )
        self.found["state"] = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
        self.found["peak"] = process_memory("VmHWM")


def weigh(folder, ranks, strategy):
    before = process_memory("VmRSS")
    quietly(trainer := Weighed(folder, LARGE_BLOCKS, 4, strategy=strategy))
    dist.all_reduce(
        most := torch.tensor([trainer.found["state"], trainer.found["peak"] - before]), dist.ReduceOp.MAX
    )
    return most.tolist()


def weigh_bare(folder, ranks):
    before = process_memory("VmRSS")
    with torch.device("meta"):
        model = network(LARGE_BLOCKS)
    shard(model, init_device_mesh("cpu", (ranks,))).to_empty(device="cpu")
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.01)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(4):
        model(torch.ones(8, 64)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.all_reduce(most := torch.tensor(process_memory("VmHWM") - before), dist.ReduceOp.MAX)
    return most.item()


def memory():
    state, peak = zip(on_ranks(4, weigh, "fsdp"), on_ranks(4, weigh, "ddp"), strict=True)
    report(
        "Weights, gradients and optimizer on one of 4 ranks, against DDP", [state], "at most 0.35", mebibytes
    )
    report("The growth of that rank's process at its peak, against DDP", [peak], "", mebibytes)
    report("The same, against bare FSDP2", [(peak[0], on_ranks(4, weigh_bare))], "", mebibytes)


def mebibytes(size):
    return f"{size / 2**20:.0f} MiB"


def stepped(mesh):
    model, optimizer = bare(LARGE_BLOCKS, mesh)
    model(torch.ones(1, 64)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def timed(action):
    dist.barrier()
    began = time.perf_counter()
    action()
    dist.barrier()
    return time.perf_counter() - began


def time_saves(scratch, ranks, folder):
    """Each until it is durable, with nothing else running: hardy's are those at the end of a run."""
    mesh, pairs = init_device_mesh("cpu", (ranks,)), []
    model, optimizer = stepped(mesh)

    def save_with_dcp():
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=f"{folder}/dcp")

    for turn in range(ROUNDS):
        if turn and dist.get_rank() == 0:  # Overwriting is slower, and hardy does not have to.
            shutil.rmtree(f"{folder}/dcp")
        theirs = timed(save_with_dcp)
        quietly(Sharded(f"{folder}/hardy", LARGE_BLOCKS, turn + 1, checkpoint={"keep": 1}))
        saves = [
            row for row in read_event_rows(open_folder(f"{folder}/hardy")) if row["kind"] == "checkpoint"
        ]
        pairs.append((max(saves, key=lambda row: row["step"])["seconds"], theirs))
    return pairs


class Resumed(Sharded):
    def on_fit_start(self):
        dist.barrier()
        self.found["seconds"] = time.perf_counter() - self.found["configured"]


def time_loads(scratch, ranks, folder):
    """hardy's includes new memory for the optimizer, and the checksums. DCP loads into a state that is there."""
    mesh, pairs = init_device_mesh("cpu", (ranks,)), []
    model, optimizer = stepped(mesh)

    def load_with_dcp():
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=f"{folder}/dcp")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)

    for turn in range(ROUNDS):
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            with file.open("rb") as stream:
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        theirs = timed(load_with_dcp)
        quietly(trainer := Resumed(f"{scratch}/{turn}", LARGE_BLOCKS, ROUNDS, resume_from=f"{folder}/hardy"))
        pairs.append((trainer.found["seconds"], theirs))
    return pairs


def checkpoints():
    with tempfile.TemporaryDirectory() as folder:
        saves, loads = on_ranks(4, time_saves, folder), on_ranks(3, time_loads, folder)
    report("Saving 1 GiB on 4 ranks, against `dcp.save`", saves, "at most 1", "{:.2f} s".format)
    report("Loading that on 3 ranks, against `dcp.load`", loads, "at most 1", "{:.2f} s".format)


if __name__ == "__main__":
    print("| Case | hardy | Compared with | Ratio (range) | Target |\n|---|---|---|---|---|")
    for part in (steps, memory, checkpoints):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
