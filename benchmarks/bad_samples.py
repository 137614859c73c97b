"""Training speed with 0.5% bad samples, against the same job on clean data: python benchmarks/bad_samples.py [ROUNDS]

Each job trains two epochs: in the first the bad samples are new, and in the second they are known.
"""

import math
import sys
import tempfile
import time

import torch
from overhead import Timed, Vectors, mlp, quietly, report
from torch.utils.data import DataLoader

BATCH_SIZE, ONE_IN = 256, 200


class Damaged(Vectors):
    def __init__(self, size, how):
        super().__init__(size)
        self.how = how

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        if self.how is None or index % ONE_IN != 7:
            return inputs, label
        if self.how == "unreadable":
            raise OSError("image file is truncated")
        return inputs * math.nan, label


class ByEpoch(Timed):
    def on_epoch_start(self):
        self.starts = [*getattr(self, "starts", []), time.perf_counter()]

    on_fit_end = on_epoch_start


def rates(how, steps, workers):
    """Steps a second in each epoch."""
    loader = DataLoader(Damaged(BATCH_SIZE * steps, how), BATCH_SIZE, shuffle=True, num_workers=workers)
    with tempfile.TemporaryDirectory() as folder:
        trainer = ByEpoch(folder, mlp(768, 768, 768), loader, 2 * steps)
        quietly(trainer)
    return [steps / (end - start) for start, end in zip(trainer.starts, trainer.starts[1:3], strict=False)]


def main():
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 5
    torch.set_num_threads(1)
    print("| Steps a second | 0.5% bad | Clean | Ratio (range) | Target |\n|---|---|---|---|---|")
    for steps, workers, times in ((150, 1, rounds), (150, 0, rounds), (1500, 1, 1)):
        found = [
            {how: rates(how, steps, workers) for how in (None, "unreadable", "NaN")} for _ in range(times)
        ]
        for how in ("unreadable", "NaN"):
            for epoch, (what, target) in enumerate((("new", ""), ("known", "at least 0.95"))):
                pairs = [(one[how][epoch], one[None][epoch]) for one in found]
                name = f"{how}, {what}: {steps} steps, {workers} worker(s)"
                report(name, pairs, target, lambda rate: f"{rate:.1f}")


if __name__ == "__main__":
    main()
