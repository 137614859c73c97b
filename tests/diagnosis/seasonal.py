"""A script with very long epochs. Its arguments name the kind of data, a flaw, and `max_epochs`."""

import random
import sys
from itertools import count

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import hardy

DATA, FLAW, EPOCHS = sys.argv[1:]
SIZE = 10**9


def point(number):
    return torch.tensor([number % 1000 / 1000])


class Points(Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return point(index)


class Draws:
    """A sampler whose generator runs on from one epoch to the next."""

    def __init__(self):
        self.rng = random.Random(0)

    def __len__(self):
        return SIZE

    def __iter__(self):
        return (self.rng.randrange(SIZE) for _ in range(SIZE))


class Stream(IterableDataset):
    epoch = shift = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (point(number + 100 * self.epoch + self.shift) for number in range(SIZE))


class Tape(IterableDataset):
    """It keeps its place, and goes back to the start only once it is read to its end."""

    def __init__(self, size):
        self.size, self.place, self.passes = size, 0, 0

    def __iter__(self):
        while self.place < self.size:
            self.place += 1
            yield point(self.place + 100 * self.passes)
        self.place = 0
        self.passes += 2 if FLAW == "moves on" else 1  # hardy keeps only a count that grows by one.


class Endless(IterableDataset):
    def __init__(self):
        self.numbers = count()

    def __iter__(self):
        return map(point, self.numbers)


class Seasonal(hardy.Trainer):
    def configure_model(self):
        self.scale = self.state["scale"] = 1.0
        return nn.Linear(1, 1)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "epoch"}}

    def train_dataloader(self):
        if DATA == "sampler":
            return DataLoader(Points(), 2, sampler=Draws())
        self.stream = {"stream": Stream(), "tape": Tape(40), "endless": Endless()}[DATA]
        return DataLoader(self.stream, 2)

    def on_epoch_start(self):
        if FLAW == "shifts data":
            self.stream.shift = self.epoch

    def training_step(self, batch):
        return self.model(batch).square().mean() * self.scale * self.state["scale"]

    def on_epoch_end(self):
        assert FLAW != "needs whole epochs", "Not every sample was seen."
        self.state["scale"] *= 0.9
        if FLAW == "unsaved":
            self.scale *= 0.9


if __name__ == "__main__":
    Seasonal({"trainer": {"run_dir": "run", "max_epochs": EPOCHS, "accelerator": "cpu"}}).fit()
