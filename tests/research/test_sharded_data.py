"""Data with indices that the user has already divided among the ranks."""

import pytest
from harness import Samples, Toy, kill
from torch.utils.data import DataLoader, DistributedSampler, Subset

SIZE = 42


class Strided(Samples):
    """Nothing but two numbers tells the ranks' copies apart."""

    def __init__(self, rank, ranks):
        super().__init__(SIZE)
        self.rank, self.ranks = rank, ranks

    def __len__(self):
        return SIZE // self.ranks

    def __getitem__(self, index):
        return super().__getitem__(index * self.ranks + self.rank)


class OwnSampler(DistributedSampler):
    def __iter__(self):
        return iter(list(super().__iter__()))


def knowing(rank):
    whole = Samples(SIZE)
    whole.rank, whole.folders = rank, [f"/scratch/node{rank}"]
    return whole


LOADERS = {
    "subset": lambda rank: DataLoader(Subset(Samples(SIZE), range(rank, SIZE, 2)), 4, shuffle=True),
    "uneven": lambda rank: DataLoader(Subset(Samples(SIZE), range(10, SIZE) if rank else range(10)), 4),
    "strided": lambda rank: DataLoader(Strided(rank, 2), 4, shuffle=True, num_workers=1),
    "own sampler": lambda rank: DataLoader(Samples(SIZE), 4, sampler=OwnSampler(range(SIZE), 2, rank)),
    "torch's sampler": lambda rank: DataLoader(
        Samples(SIZE), 4, sampler=DistributedSampler(range(SIZE), 2, rank)
    ),
    "whole": lambda rank: DataLoader(knowing(rank), 4, shuffle=True),
}


class Divided(Toy):
    def train_dataloader(self):
        return LOADERS[self.cfg.loader](self.rank)


@pytest.mark.parametrize("loader", LOADERS)
def test_every_sample_comes_once_an_epoch(jobs, loader):
    job = jobs(Divided, loader=loader, trainer__max_epochs=1)
    assert job.run(2).code == 0
    assert sorted(index for row in job.trace for index in row["indices"]) == list(range(SIZE))
    assert ("already sharded" in job.log) == (loader not in ("torch's sampler", "whole"))


def test_a_kill_after_one_shard_has_run_out_changes_nothing(jobs):
    calm, killed = (jobs(Divided, loader="uneven", trainer__max_epochs=2) for _ in range(2))
    assert killed.run(2, [kill(1, step=5)]).state == calm.run(2).state


def test_the_setting_overrules_the_comparison(jobs):
    job = jobs(Divided, loader="whole", trainer__max_epochs=1, trainer__sharded_by_rank=True)
    assert job.run(2).code == 0
    assert sorted(index for row in job.trace for index in row["indices"]) == sorted(2 * list(range(SIZE)))
