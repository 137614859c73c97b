"""Loaders that wrap or replace torch's, generators, and functions that give a batch."""

import pytest
import torch
from contracts.tools import Noting, assert_exact, config, epochs, on, preempt
from harness import at, kill, send
from torch.utils.data import DataLoader, DistributedSampler

ALL = list(range(24))


class Shifting(DataLoader):
    def __iter__(self):
        return (batch - 100 for batch in super().__iter__())


class Hooked(DataLoader):
    def _get_iterator(self):
        return (batch - 100 for batch in super()._get_iterator())


class Reusing:
    """It fills one tensor again and again, as GPU loaders do."""

    def __iter__(self):
        held = torch.zeros(2, dtype=torch.long)
        for part in torch.randperm(24).split(2):
            yield held.copy_(part)


def generator(_):
    yield from torch.randperm(24).split(2)


def stateful(_):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(ALL, 2, shuffle=True, num_workers=1)


SHIFTED = torch.arange(100, 124)
LOADERS = {
    "__iter__": lambda _: Shifting(SHIFTED, 2, shuffle=True, num_workers=1),
    "__iter__, sharded": lambda _: Shifting(SHIFTED, 2, sampler=DistributedSampler(SHIFTED)),
    "_get_iterator": lambda _: Hooked(SHIFTED, 2, shuffle=True),
    "one buffer": lambda _: Reusing(),
    "generator": generator,
    "generator function": lambda _: lambda: (yield from torch.randperm(24).split(2)),
    "StatefulDataLoader": stateful,
}


@pytest.mark.parametrize("kind", LOADERS)
def test_another_loader_gives_every_sample_once_and_resumes_exactly(jobs, kind):
    if kind == "StatefulDataLoader":
        pytest.importorskip("torchdata")
    trainer, cfg = on(LOADERS[kind]), config(accumulate_grad_batches=2)
    outcome = jobs(trainer, cfg).run(2, [preempt(3), kill(1, step=7)])
    found = epochs(outcome)
    assert (list(map(sorted, found)), found[0] != found[1]) == ([ALL] * 3, True)
    assert_exact(outcome, jobs(trainer, cfg).run(2))


def test_a_signal_that_kills_a_loader_s_own_workers_too_loses_nothing(jobs):
    trainer = on(LOADERS["__iter__"])
    job = jobs(trainer, config(checkpoint={}))
    assert epochs(job.run(1, [send(15, step=4, to_group=True)])) == epochs(jobs(trainer, config()).run())
    assert job.events("start")[1]["step"] >= 4


class Marked(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return at("sample", index + 100)


@pytest.mark.parametrize(("skip", "is_exact"), [(7, True), (31, False)], ids=["first epoch", "later"])
def test_a_loader_whose_own_persistent_worker_dies_is_opened_again(jobs, skip, is_exact):
    def poll_often():
        torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.1

    trainer = on(lambda _: Shifting(Marked(), 2, shuffle=True, num_workers=1, persistent_workers=True))
    outcome = jobs(trainer, config()).run(
        1, [kill(0, "sample", skip=skip)], most_attempts=1, before=poll_often
    )
    assert list(map(sorted, epochs(outcome))) == [ALL] * 3
    assert (outcome.result["inexact_from"] is None, "workers of its own" not in outcome.log) == (
        is_exact,
        is_exact,
    )


class Tape:
    place = 0

    def __iter__(self):
        while self.place < 24:
            self.place += 2
            yield torch.arange(self.place - 2, self.place)
        self.place = 0


class Lazy:
    numbers, size = None, 0

    def __iter__(self):
        if self.numbers is None:
            self.numbers, self.size = torch.arange(24), 24
        return iter(self.numbers[: self.size].split(2))


@pytest.mark.parametrize("kind", [Tape, Lazy])
def test_the_ranks_look_at_a_loader_s_start_and_lose_no_sample_by_it(jobs, kind):
    assert list(map(sorted, epochs(jobs(on(lambda _: kind()), config()).run(2, [preempt(7)])))) == [ALL] * 3


def test_lists_and_generators_of_batches_validate(jobs):
    class Validating(Noting):
        def train_dataloader(self):
            return list(torch.arange(8).split(2))

        def val_dataloader(self):
            return {"list": list(torch.arange(7.0).split(2)), "generator": generator(self)}

        def validation_step(self, batch):
            return {"mean": batch.float().mean()}

    job = jobs(Validating, config())
    assert list(map(sorted, epochs(job.run(2)))) == [list(range(8))] * 3
    assert (job.metric("val/list/mean"), job.metric("val/generator/mean")) == (
        {2: 3, 4: 3, 6: 3},
        {2: 11.5, 4: 11.5, 6: 11.5},
    )


def test_a_function_gives_each_micro_batch_its_own_draws_and_is_not_replayed(jobs):
    class Sampling(Noting):
        def train_dataloader(self):
            return self.get_batch

        def get_batch(self):
            print("called at step", self.step)
            return torch.randint(10**6, (2,)) / 10**6

    cfg = config(max_steps=8, accumulate_grad_batches=2)
    outcome = jobs(Sampling, cfg).run(2, [preempt(4)])
    assert len(set(*epochs(outcome))) == 8 * 2 * 2 * 2
    assert outcome.log.count("called at step 5") == 4 + 2, "and each rank's look ahead before the save"
    assert_exact(outcome, jobs(Sampling, cfg).run(2))


def test_a_function_with_its_place_in_the_state_is_saved_and_undone(jobs):
    class Reading(Noting):
        def train_dataloader(self):
            self.state["place"] = 0
            return self.get_batch

        def get_batch(self):
            self.state["place"] += 1
            return torch.tensor([self.state["place"]])

    outcome = jobs(Reading, config(max_steps=10)).run(1, [preempt(4), kill(0, step=7)])
    assert (epochs(outcome), outcome.result["inexact_from"]) == ([list(range(1, 11))], None)


@pytest.fixture
def shards(tmp_path):
    wds = pytest.importorskip("webdataset")
    with wds.ShardWriter(f"{tmp_path}/%d.tar", maxcount=6, verbose=0) as writer:
        for number in ALL:
            writer.write({"__key__": str(number), "cls": number})
    return f"{tmp_path}/{{0..3}}.tar"


def web_samples(shards, shuffle=None, **options):
    import webdataset as wds

    data = wds.WebDataset(shards, shardshuffle=4, detshuffle=True, seed=0, **options)
    return data.compose(shuffle or wds.detshuffle(6, seed=0)).decode().to_tuple("cls")


@pytest.mark.parametrize(
    ("kind", "workers"), [("DataLoader", 0), ("DataLoader", 2), ("WebLoader", 0), ("WebLoader", 2)]
)
def test_webdataset_gives_pytorch_s_batches_through_restarts(jobs, shards, kind, workers):
    import webdataset as wds

    def loader(_):
        if kind == "DataLoader":
            return DataLoader(web_samples(shards), 4, num_workers=workers, persistent_workers=workers > 0)
        return wds.WebLoader(web_samples(shards).batched(4), batch_size=None, num_workers=workers)

    outcome, plain = jobs(on(loader), config()).run(1, [preempt(7), kill(0, step=14)]), loader(None)
    assert epochs(outcome) == [[number for (batch,) in plain for number in batch.tolist()] for _ in range(3)]
    assert outcome.result["inexact_from"] is None


def test_webdataset_split_by_node_gives_every_sample_once(jobs, shards):
    import webdataset as wds

    trainer = on(lambda _: DataLoader(web_samples(shards, nodesplitter=wds.split_by_node), 3))
    outcome = jobs(trainer, config()).run(2, [preempt(5)])
    assert list(map(sorted, epochs(outcome))) == [ALL] * 3
    assert_exact(outcome, jobs(trainer, config()).run(2))


def test_webdataset_s_shuffle_by_the_clock_is_not_called_exact(jobs, shards):
    import webdataset as wds

    outcome = jobs(on(lambda _: DataLoader(web_samples(shards, wds.shuffle(24)), 8)), config()).run(
        1, [preempt(3)]
    )
    assert (outcome.result["inexact_from"], outcome.log.count("loses or repeats samples")) == (4, 1)
