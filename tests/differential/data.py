"""The datasets, samplers and loaders. A batch is `(x, y, id)`, as a sequence or a dict."""

import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.utils import data

BATCH_SIZE = 3


def sample(number):
    x = torch.sin(torch.arange(1.0, 13) * (number + 1)).reshape(3, 4)
    return x, x[0].mean(), number


def unpack(batch):
    return tuple(batch.values() if isinstance(batch, dict) else batch)


class Source(NamedTuple):
    """What a dataset is built from. `mark(place)` is where a fault can be injected."""

    size: int
    rank: int = 0
    ranks: int = 1
    mark: Callable = lambda place: None

    def load(self, number):
        self.mark("sample")
        return sample(number)


class Tuples(data.Dataset):
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return self.source.size

    def __getitem__(self, index):
        return self.source.load(index)


class Dicts(Tuples):
    def __getitem__(self, index):
        return dict(zip(("x", "y", "id"), self.source.load(index), strict=True))


class Augmented(Tuples):
    def __getitem__(self, index):
        x, y, number = self.source.load(index)
        return x + 0.1 * (torch.randn_like(x) + np.random.rand() + random.random()), y, number


class Batched(Augmented):
    def __getitems__(self, indices):
        return [self[index + 100] for index in indices]  # Other samples than `__getitem__` alone gives.


class Growing(Tuples):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.source.size + 4 * self.epoch

    def __getitem__(self, index):
        return self.source.load(index + 100 * self.epoch)


class Stream(data.IterableDataset):
    def __init__(self, source):
        self.source = source

    def numbers(self):
        return range(self.source.size)

    def own_numbers(self):
        worker = data.get_worker_info()
        return self.numbers()[worker.id :: worker.num_workers] if worker else self.numbers()

    def __iter__(self):
        return map(self.source.load, self.own_numbers())


class ShuffledByWorkerSeed(Stream):
    def seed(self):
        return data.get_worker_info().seed

    def numbers(self):
        shared_seed = self.seed() - data.get_worker_info().id
        return random.Random(shared_seed).sample(range(self.source.size), self.source.size)


class ShuffledByInitialSeed(ShuffledByWorkerSeed):
    def seed(self):
        return torch.initial_seed()


class CountsEpochs(Stream):
    epoch = -1

    def __iter__(self):
        self.epoch += 1
        return (self.source.load(number + 100 * self.epoch) for number in self.own_numbers())


class Stateful(Stream):
    position = 0

    def __iter__(self):
        for number in self.own_numbers()[self.position :]:
            self.position += 1
            yield self.source.load(number)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def shard(source):
    """This rank's samples. Later ranks have more, so that rank 0 runs out first."""
    return range(100 * source.rank, 100 * source.rank + source.size // source.ranks + 2 * source.rank)


class ShardedStream(Stream):
    def numbers(self):
        return shard(self.source)


MAP_STYLE = {
    "tensors": lambda s: data.TensorDataset(*data.default_collate([sample(n) for n in range(s.size)])),
    "dicts": Dicts,
    "random augmentation": Augmented,
    "__getitems__": Batched,
    "Subset of ConcatDataset": lambda s: data.Subset(Tuples(s) + Augmented(s), range(1, 2 * s.size, 2)),
    "grows in set_epoch": Growing,
    "sharded by rank": lambda s: data.Subset(Tuples(s), shard(s)),
}
STREAMS = {
    "stream": Stream,
    "stream shuffled by worker.seed": ShuffledByWorkerSeed,
    "stream shuffled by initial_seed": ShuffledByInitialSeed,
    "stream that counts epochs": CountsEpochs,
    "stream with state_dict": Stateful,
    "stream sharded by rank": ShardedStream,
}
DATASETS = MAP_STYLE | STREAMS
SHARDED = ["sharded by rank", "stream sharded by rank"]


class Rotating(data.Sampler):
    """Leaves out other samples in each epoch."""

    def __init__(self, dataset):
        self.dataset, self.epoch = dataset, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (index for index in range(len(self.dataset)) if index % 5 != self.epoch)


class UnevenBatches:
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        order = torch.randperm(len(self.dataset)).tolist()
        while order:
            size = 1 + len(order) % 4
            yield order[:size]
            del order[:size]


def most_indices(dataset):
    return [index for index in range(len(dataset)) if index % 4]


def weighted(dataset):
    weights = [index % 4 for index in range(len(dataset))]
    return data.WeightedRandomSampler(weights, len(dataset))


SAMPLERS = {
    "sequential": lambda d, s: {},
    "shuffle": lambda d, s: {"shuffle": True},
    "DistributedSampler": lambda d, s: {"sampler": data.DistributedSampler(d, s.ranks, s.rank)},
    "SubsetRandomSampler": lambda d, s: {"sampler": data.SubsetRandomSampler(most_indices(d))},
    "weighted": lambda d, s: {"sampler": weighted(d)},
    "custom with set_epoch": lambda d, s: {"sampler": Rotating(d)},
    "uneven batch_sampler": lambda d, s: {"batch_sampler": UnevenBatches(d), "batch_size": 1},
    "drop_last": lambda d, s: {"drop_last": True},
    "shuffle and drop_last": lambda d, s: {"shuffle": True, "drop_last": True},
}
"""The loader's arguments, from the dataset and its source."""


def negate_targets(batch):
    x, y, ids = unpack(batch)
    return x, -y, ids


def collate(samples):
    return negate_targets(data.default_collate(samples))


class OverridesIter(data.DataLoader):
    def __iter__(self):
        return map(negate_targets, super().__iter__())


LOADERS = {
    "DataLoader": data.DataLoader,
    "custom collate": lambda dataset, **options: data.DataLoader(dataset, collate_fn=collate, **options),
    "overrides __iter__": OverridesIter,
    "list of batches": lambda dataset, **options: list(data.DataLoader(dataset, **options)),
}
WORKERS = {
    "0": {},
    "1": {"num_workers": 1},
    "2": {"num_workers": 2},
    "1 persistent": {"num_workers": 1, "persistent_workers": True},
    "2 persistent": {"num_workers": 2, "persistent_workers": True},
}


class Validation(NamedTuple):
    size: int
    every_steps: int | None = None


VALIDATIONS = {
    "uneven batches": Validation(10),
    "one batch": Validation(2),
    "every 2 steps": Validation(5, every_steps=2),
}


def train_loader(combination, source, **changes):
    dataset = DATASETS[combination.dataset](source)
    options = {"batch_size": BATCH_SIZE} | WORKERS[combination.workers] | changes
    return LOADERS[combination.loader](dataset, **options | SAMPLERS[combination.sampler](dataset, source))


def val_loader(combination):
    return data.DataLoader(Tuples(Source(VALIDATIONS[combination.validation].size)), BATCH_SIZE)
