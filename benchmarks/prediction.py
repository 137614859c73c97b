"""`predict()` against a bare loop that also writes Parquet, and its memory at ten times the samples.

    python benchmarks/prediction.py [speed] [memory]

The two sides take turns in the same processes, and each ratio is the median over the rounds. A round lasts from its
first step until the call returns. In the bare loop each rank writes a file of its own, in no global order.
"""

import contextlib
import io
import os
import resource
import shutil
import sys
import time

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from overhead import Vectors, mlp, on_ranks, report
from torch.utils.data import DataLoader

import hardy
from hardy.prediction.writer import PART_BYTES

WIDTH = 256
AS_HARDY_WRITES = {"compression": "none", "use_dictionary": False, "write_statistics": ["index", "label"]}


def embedder(widths):
    return mlp(*widths, WIDTH)[:-2].eval()


class Embed(hardy.Trainer):
    began = None

    def __init__(self, folder, model, loader):
        super().__init__({"trainer": {"run_dir": f"{folder}/run", "accelerator": "cpu"}})
        self.make, self.loader = (lambda: model), loader

    def configure_model(self):
        return self.make()

    def predict_dataloader(self):
        return self.loader

    def predict_step(self, batch):
        self.began = self.began or time.perf_counter()
        return {"embedding": self.model(batch[0]), "label": batch[1]}


def with_hardy(output, model, data, batch_size):
    trainer = Embed(output, model, DataLoader(data, batch_size))
    with contextlib.redirect_stderr(io.StringIO()):
        trainer.predict(output)
    return trainer.began


@torch.no_grad()
def bare_loop(output, model, data, batch_size):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    batches = [range(first, first + batch_size) for first in range(0, len(data), batch_size)][rank::ranks]
    schema = pa.schema({"index": pa.int64(), "embedding": pa.list_(pa.float32(), WIDTH), "label": pa.int64()})
    os.makedirs(output, exist_ok=True)
    began, held = None, []
    with open(f"{output}/{rank}.parquet", "wb") as file:
        with pq.ParquetWriter(file, schema, **AS_HARDY_WRITES) as writer:
            for indices, (inputs, labels) in zip(
                batches, DataLoader(data, batch_sampler=batches), strict=True
            ):
                began = began or time.perf_counter()
                held.append((torch.arange(indices.start, indices.stop), model(inputs), labels))
                if len(held) * batch_size * WIDTH * 4 >= PART_BYTES or indices is batches[-1]:
                    index, flat, label = (
                        torch.cat(column).flatten().numpy() for column in zip(*held, strict=True)
                    )
                    vectors = pa.FixedSizeListArray.from_arrays(flat, WIDTH)
                    writer.write_table(pa.table([index, vectors, label], schema=schema))
                    held = []
        file.flush()
        os.fsync(file.fileno())
    return began


def samples_a_second(loop, output, model, data, batch_size):
    began = loop(output, model, data, batch_size)
    if dist.is_initialized():
        dist.barrier()
    seconds = time.perf_counter() - began
    if not dist.is_initialized() or dist.get_rank() == 0:
        assert pq.read_table(output, columns=["index"]).num_rows == len(data)
        shutil.rmtree(output)
    if dist.is_initialized():
        dist.barrier()
    return len(data) / seconds


def time_rounds(folder, ranks, widths, batch_size, steps, rounds):
    torch.manual_seed(0)
    job = embedder(widths), Vectors(batch_size * steps * ranks), batch_size
    pairs = [
        [samples_a_second(loop, f"{folder}/{turn}-{loop.__name__}", *job) for loop in (with_hardy, bare_loop)]
        for turn in range(rounds + 1)
    ]
    return pairs[1:]


def speed():
    cases = [
        ("4M parameters, 1,000 steps", (1100, 1100, 1100, 1100), 256, 1000, 5, "at least 0.95"),
        ("4M parameters, 120 steps", (1100, 1100, 1100, 1100), 256, 120, 5, "at least 0.95"),
        ("0.1M parameters, 400 steps", (256,), 256, 400, 3, "none"),
    ]
    for name, widths, batch_size, steps, rounds, target in cases:
        for ranks in (1, 2):
            pairs = on_ranks(ranks, time_rounds, widths, batch_size, steps, rounds)
            report(f"{name}, {ranks} rank(s): samples a second", pairs, target, "{:,.0f}".format)


def peak_memory(folder, ranks, samples):
    with_hardy(f"{folder}/out", embedder(()), Vectors(samples), 256)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def memory():
    print("\n| Case | 2,000,000 samples | 200,000 samples | Ratio (range) | Target |\n|---|---|---|---|---|")
    for ranks in (1, 2):
        pair = [on_ranks(ranks, peak_memory, samples) for samples in (2_000_000, 200_000)]
        report(
            f"1 KiB a sample, {ranks} rank(s): peak memory of rank 0", [pair], "flat", "{:,.0f} MiB".format
        )


if __name__ == "__main__":
    print("| Case | hardy | Bare loop | Ratio (range) | Target |\n|---|---|---|---|---|", flush=True)
    for part in (speed, memory):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
