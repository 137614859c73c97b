"""What a large constant buffer adds to a step of a tiny model on the CPU: python benchmarks/buffers.py [ROUNDS]

The runs with and without it take turns in the same processes, and each ratio is the median over the rounds.
"""

import multiprocessing
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from overhead import Timed, Vectors, mlp, pace, quietly, report
from torch.utils.data import DataLoader

BATCH_SIZE, STEPS = 32, 500


def step_seconds(folder, ranks, mebibytes):
    model = mlp(256)
    if mebibytes:
        model.register_buffer("table", torch.rand(mebibytes << 18))
    loader = DataLoader(Vectors(BATCH_SIZE * STEPS * ranks), BATCH_SIZE, shuffle=True)
    return pace(quietly(Timed(folder, model, loader, STEPS)))


def time_steps(rank, ranks, port, folder, mebibytes, rounds, results):
    torch.set_num_threads(1)
    if ranks > 1:
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        os.environ.update(
            {key: str(value) for key, value in place.items()}, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
        )
        dist.init_process_group("gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=ranks)
    pairs = [
        [step_seconds(f"{folder}/{turn}-{size}", ranks, size) for size in (mebibytes, 0)]
        for turn in range(rounds)
    ]
    if rank == 0:
        results.put(pairs)


def main():
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 11
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["hardy.trainer", "torch._dynamo"])
    print("| Time a step | With the buffer | Without | Ratio | Target |\n|---|---|---|---|---|")
    for mebibytes in (25, 256):
        for ranks in (1, 2):
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            results = context.Queue()
            with tempfile.TemporaryDirectory() as folder:
                shared = (ranks, store.port, folder, mebibytes, rounds, results)
                processes = [
                    context.Process(target=time_steps, args=(rank, *shared)) for rank in range(ranks)
                ]
                for process in processes:
                    process.start()
                pairs = results.get(timeout=3600)
                for process in processes:
                    process.join()
            name = f"{mebibytes} MiB, {ranks} rank(s)"
            report(name, pairs, "at most 1.1", lambda seconds: f"{seconds * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
