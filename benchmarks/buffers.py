"""What a large constant buffer adds to a step of a tiny model on the CPU: python benchmarks/buffers.py [ROUNDS]

The runs with and without it take turns in the same processes, and each ratio is the median over the rounds.
"""

import sys

import torch
from overhead import Timed, Vectors, mlp, on_ranks, pace, quietly, report
from torch.utils.data import DataLoader

BATCH_SIZE, STEPS = 32, 500


def step_seconds(folder, ranks, mebibytes):
    model = mlp(256)
    if mebibytes:
        model.register_buffer("table", torch.rand(mebibytes << 18))
    loader = DataLoader(Vectors(BATCH_SIZE * STEPS * ranks), BATCH_SIZE, shuffle=True)
    return pace(quietly(Timed(folder, model, loader, STEPS)))


def time_steps(folder, ranks, mebibytes, rounds):
    return [
        [step_seconds(f"{folder}/{turn}-{size}", ranks, size) for size in (mebibytes, 0)]
        for turn in range(rounds)
    ]


def main():
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 11
    print("| Time a step | With the buffer | Without | Ratio | Target |\n|---|---|---|---|---|")
    for mebibytes in (25, 256):
        for ranks in (1, 2):
            pairs = on_ranks(ranks, time_steps, mebibytes, rounds)
            name = f"{mebibytes} MiB, {ranks} rank(s)"
            report(name, pairs, "at most 1.1", lambda seconds: f"{seconds * 1e3:.2f} ms")


if __name__ == "__main__":
    main()
