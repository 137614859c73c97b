"""Training speed with 0.5% bad samples, against the same job on clean data.

    python benchmarks/bad_samples.py [STEPS_AN_EPOCH ...]

In the first epoch the bad samples are new, and in later ones they are known. Three jobs take turns of a few steps, so
that the machine's drift is the same for all. Each ratio is the median over the turns.
"""

import math
import multiprocessing
import sys
import tempfile
import time

import torch
from overhead import Timed, Vectors, mlp, quietly, report
from torch.utils.data import DataLoader

BATCH_SIZE, ONE_IN = 256, 200
STEPS_A_TURN, KNOWN_STEPS = 15, 600
KINDS = ("clean", "unreadable", "NaN")


class Damaged(Vectors):
    def __init__(self, size, kind):
        super().__init__(size)
        self.kind = kind

    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        if index % ONE_IN != 7 or self.kind == "clean":
            return inputs, label
        if self.kind == "unreadable":
            raise OSError("image file is truncated")
        return inputs * math.nan, label


class TakesTurns(Timed):
    def on_fit_start(self):
        self.rates = []
        self.wait_for_turn()

    def wait_for_turn(self):
        self.own_turn.acquire()
        self.began = time.perf_counter()

    def on_after_update(self):
        if (self.step + 1) % STEPS_A_TURN == 0:
            self.rates.append(STEPS_A_TURN / (time.perf_counter() - self.began))
            self.next_turn.release()
            self.wait_for_turn()

    def on_fit_end(self):
        self.next_turn.release()


def train(kind, steps, workers, own_turn, next_turn, results):
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Or else a step gets slower as the optimizer's moments decay.
    loader = DataLoader(Damaged(BATCH_SIZE * steps, kind), BATCH_SIZE, shuffle=True, num_workers=workers)
    with tempfile.TemporaryDirectory() as folder:
        trainer = TakesTurns(folder, mlp(768, 768, 768), loader, steps + KNOWN_STEPS)
        trainer.own_turn, trainer.next_turn = own_turn, next_turn
        quietly(trainer)
    results.put((kind, trainer.rates))


def measure(steps, workers):
    """Steps a second in each turn, by kind."""
    context = multiprocessing.get_context("fork")
    turns, results = [context.Semaphore(int(kind == KINDS[0])) for kind in KINDS], context.Queue()
    jobs = [
        context.Process(target=train, args=(kind, steps, workers, own, following, results))
        for kind, own, following in zip(KINDS, turns, [*turns[1:], turns[0]], strict=True)
    ]
    for job in jobs:
        job.start()
    rates = dict(results.get(timeout=1800) for _ in jobs)
    for job in jobs:
        job.join()
    return rates


def main():
    print("| Steps a second | 0.5% bad | Clean | Ratio (range) | Target |\n|---|---|---|---|---|")
    for steps in map(int, sys.argv[1:] or (150, 1500)):
        for workers in (0, 1) if steps < 1000 else (1,):
            rates, new_turns = measure(steps, workers), steps // STEPS_A_TURN
            for kind in KINDS[1:]:
                pairs = list(zip(rates[kind], rates["clean"], strict=True))
                name = f"{kind}, epochs of {steps} steps, {workers} worker(s)"
                report(f"{name}: new", pairs[1:new_turns], "", "{:.1f}".format)
                report(f"{name}: known", pairs[new_turns:], "at least 0.95", "{:.1f}".format)


if __name__ == "__main__":
    main()
