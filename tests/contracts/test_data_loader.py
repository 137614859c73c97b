"""What a dataset, a sampler or a collate function can observe under a DataLoader, it observes under hardy."""

import collections
import dataclasses
import random

import numpy as np
import pytest
import torch
from contracts.tools import Noting, assert_exact, config, epochs, on, preempt
from harness import at, kill, raises
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

from hardy.step.precision import Precision

ALL = list(range(24))


def note_seed(worker_id):
    get_worker_info().dataset.noted = torch.initial_seed() - worker_id


def seed_alike(_):
    random.seed(5)
    np.random.seed(5)


class Strided(IterableDataset):
    """All workers, of all ranks, make one shuffled order, and each takes its share."""

    def __init__(self, shuffled, rank, ranks):
        self.shuffled, self.rank, self.ranks = shuffled, rank, ranks

    def __iter__(self):
        worker = get_worker_info()
        yield from self.shuffled(worker)[self.rank * 2 + worker.id :: self.ranks * 2]


SHARED_ORDERS = {
    "worker.seed": (lambda worker: random.Random(worker.seed - worker.id).sample(ALL, 24), None),
    "initial_seed": (lambda worker: random.Random(torch.initial_seed() - worker.id).sample(ALL, 24), None),
    "initial_seed in worker_init_fn": (
        lambda worker: random.Random(worker.dataset.noted).sample(ALL, 24),
        note_seed,
    ),
    "random, seeded alike": (lambda _: random.sample(ALL, 24), seed_alike),
    "numpy, seeded alike": (lambda _: np.random.permutation(24).tolist(), seed_alike),
}


@pytest.mark.parametrize("way", SHARED_ORDERS)
def test_workers_and_ranks_that_shuffle_alike_divide_the_samples(jobs, way):
    def loader(trainer):
        stream = Strided(SHARED_ORDERS[way][0], trainer.rank, trainer.world_size)
        return DataLoader(stream, 2, num_workers=2, worker_init_fn=SHARED_ORDERS[way][1])

    found = epochs(jobs(on(loader), config(max_epochs=2)).run(2, [preempt(7)]))
    assert list(map(sorted, found)) == [ALL, ALL]
    assert found[0] != found[1]


class Counting(IterableDataset):
    def __init__(self, how):
        self.how, self.passes, self.rng = how, 0, np.random.default_rng(0)

    def __iter__(self):
        self.passes += self.how == "counts first"
        worker = get_worker_info()
        own = ALL[worker.id :: worker.num_workers] if worker else ALL
        for number in (
            self.rng if self.how == "generator" else np.random.default_rng(self.passes)
        ).permutation(own):
            yield at("sample", int(number))
        self.passes += self.how == "counts last"


@pytest.mark.parametrize(
    ("how", "ranks", "workers"),
    [("counts first", 2, 0), ("counts last", 1, 0), ("generator", 1, 0), ("counts first", 1, 2)],
)
def test_a_stream_that_carries_its_shuffle_over_epochs_keeps_the_order_that_pytorch_gives(
    jobs, how, ranks, workers
):
    def loader(_):
        return DataLoader(Counting(how), 4 // ranks, num_workers=workers, persistent_workers=workers > 0)

    faults = [raises(ValueError("once"), 0, "sample", skip=30), preempt(5), kill(0, step=14)]
    outcome = jobs(on(loader), config()).run(ranks, faults)
    plain = loader(None)
    expected = [[batch.tolist() for batch in plain] for _ in range(3)]
    assert expected[1] != expected[2]
    own = [[epoch, batch] for epoch, batches in enumerate(expected) for batch in batches[::ranks]]
    assert outcome.states[0]["rank_state"]["seen"] == own
    assert outcome.result["inexact_from"] is None


def test_a_datapipe_is_sharded_among_its_workers(jobs):
    def loader(_):
        return DataLoader(IterableWrapper(ALL).shuffle().sharding_filter(), 4, num_workers=2)

    assert list(map(sorted, epochs(jobs(on(loader), config(max_epochs=2)).run(1, [preempt(7)])))) == [
        ALL,
        ALL,
    ]


class Curriculum(Dataset):
    """Each epoch has more samples, which are picked at random."""

    def __init__(self):
        self.picked = [0]

    def set_epoch(self, epoch):
        self.picked = random.sample(range(1000), 8 * (epoch + 1))

    def __len__(self):
        return len(self.picked)

    def __getitem__(self, index):
        return self.picked[index]


def test_set_epoch_comes_before_len_and_picks_the_same_in_every_process(jobs):
    def run(ranks, faults, **options):
        trainer = on(lambda _: DataLoader(Curriculum(), 4 // ranks, shuffle=True, **options))
        return list(map(sorted, epochs(jobs(trainer, config()).run(ranks, faults))))

    alone = run(1, [])
    assert [len(set(epoch)) for epoch in alone] == [8, 16, 24]
    assert run(2, [preempt(3)], num_workers=2) == alone
    assert run(1, [kill(0, step=7)], num_workers=2, persistent_workers=True) == alone


class WorkerIds(Dataset):
    def __len__(self):
        return 14

    def __getitem__(self, index):
        return get_worker_info().id


def test_batches_go_to_the_workers_in_turn_also_after_a_resume(jobs):
    outcome = jobs(on(lambda _: DataLoader(WorkerIds(), 2, num_workers=2)), config(max_epochs=2)).run(
        1, [preempt(2)]
    )
    assert epochs(outcome) == [[0, 0, 1, 1] * 3 + [0, 0]] * 2
    assert outcome.result["inexact_from"] is None


class Dealing:
    def __init__(self, rank):
        self.rank, self.generator = rank, torch.Generator().manual_seed(0)

    def __len__(self):
        return 12

    def __iter__(self):
        return iter(torch.randperm(24, generator=self.generator)[self.rank :: 2].tolist())


def test_a_sampler_that_deals_one_random_order_to_the_ranks_loses_no_sample(jobs):
    trainer = on(lambda trainer: DataLoader(ALL, 3, sampler=Dealing(trainer.rank)))
    outcome = jobs(trainer, config()).run(2, [preempt(5)])
    assert list(map(sorted, epochs(outcome))) == [ALL] * 3
    assert_exact(outcome, jobs(trainer, config()).run(2))


class KnowsRank(Dataset):
    def __init__(self, rank):
        self.place = (rank,)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return at("sample", index)


def test_a_worker_that_dies_while_the_ranks_compare_their_data_does_not_make_it_sharded(jobs):
    trainer = on(lambda trainer: DataLoader(KnowsRank(trainer.rank), 4, num_workers=1))
    assert list(map(sorted, epochs(jobs(trainer, config(max_epochs=1)).run(2, [kill(0, "sample")])))) == [ALL]


def test_a_rescue_by_a_rank_with_a_smaller_shard_is_resumed(jobs):
    class Sharded(Noting):
        def configure_model(self):
            return torch.nn.Linear(1, 1)

        def train_dataloader(self):
            return DataLoader(torch.utils.data.Subset(torch.rand(24), ALL[: 12 - 4 * self.rank]), 2)

        def training_step(self, batch):
            return at("forward", self.model(batch[:, None]).mean(), step=self.step)

    job = jobs(Sharded, config(checkpoint={}))
    assert_exact(job.run(2, [kill(0, step=2)]), jobs(Sharded, config()).run(2))
    assert job.events("start")[1]["step"] == 2


class NoLength:
    def __len__(self):
        raise ValueError("The length is undefined, as that of PyG's DynamicBatchSampler.")

    def __iter__(self):
        return iter([[0, 1, 2], [3]])


def test_a_sampler_whose_len_raises_has_no_length(jobs):
    assert (
        epochs(jobs(on(lambda _: DataLoader(ALL, batch_sampler=NoLength())), config()).run())
        == [[0, 1, 2, 3]] * 3
    )


def test_a_distributed_sampler_for_other_ranks_is_warned_of(jobs):
    trainer = on(lambda _: DataLoader(ALL, 4, sampler=DistributedSampler(ALL, num_replicas=4, rank=0)))
    assert "made for 4 ranks, not 1" in jobs(trainer, config(max_epochs=1)).run().log


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    name: str


class Tagged(dict):
    def __init__(self, tag, x):
        super().__init__(x=x)
        self.tag = tag


class Wrapping(collections.UserDict):
    def __init__(self, tag, x):
        super().__init__(x=x)
        self.tag = tag


Pair = collections.namedtuple("Pair", "x ids")


class Doubling:
    """In place of Fabric, which takes seconds to import."""

    def convert_input(self, tensor):
        return tensor.double() if tensor.is_floating_point() else tensor

    def __getattr__(self, name):
        return None if name == "scaler" else self

    def __call__(self):
        return self


def test_a_batch_keeps_its_types_when_it_is_cast():
    x, ids = torch.ones(2), torch.arange(2)
    batch = [
        Frozen(x, "a"),
        Tagged("b", x),
        Wrapping("c", x),
        Pair(x, ids),
        collections.deque([x], 3),
        range(3),
    ]
    cast = Precision("64-true", torch.device("cpu"), Doubling()).prepare(batch)
    assert list(map(type, cast)) == list(map(type, batch))
    assert (cast[0].name, cast[1].tag, cast[2].tag, cast[3].ids is ids, cast[4].maxlen) == (
        "a",
        "b",
        "c",
        True,
        3,
    )
    for one, dtype in ((cast, torch.float64), (batch, torch.float32)):
        assert {t.dtype for t in (one[0].x, one[1]["x"], one[2]["x"], one[3].x, one[4][0])} == {dtype}


def test_a_dataset_that_draws_from_the_trainer_s_own_generator_stays_exact(jobs):
    class Drawing(Noting):
        def train_dataloader(self):
            self.rng = random.Random(0)
            return DataLoader(ALL, 4, collate_fn=lambda _: torch.tensor([self.rng.randrange(100)]))

    never_saved = jobs(Drawing, config(checkpoint={})).run()
    assert_exact(jobs(Drawing, config()).run(1, [preempt(4), kill(0, step=10)]), never_saved)
