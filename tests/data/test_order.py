"""Properties of the sample order, its division, and its seeds."""

import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from hardy import seeds
from hardy.data.order import shuffled
from hardy.data.partition import split_batches, split_samples
from hardy.data.sample_reader import SampleReader, Task
from hardy.distributed.placement import DataRank

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
keys = st.integers(0, 2**64 - 1)


@seeded
@given(st.integers(0, 300) | st.integers(65_530, 70_000), keys, st.floats(0, 1))
def test_an_epoch_is_a_permutation_that_can_be_entered_anywhere(size, key, share):
    order, start = list(shuffled(size, key)), int(size * share)
    assert sorted(order) == list(range(size))
    assert list(shuffled(size, key, start)) == order[start:]


def test_the_order_never_changes_between_releases():
    key = seeds.derive(0, "train", 0, 0)
    assert list(shuffled(8, key)) == [3, 2, 1, 7, 0, 4, 5, 6]
    assert list(islice(shuffled(10**7, key, 5_000_000), 3)) == [7020766, 8764916, 7779359]


def test_every_order_of_a_small_dataset_is_about_as_likely():
    counts = Counter(tuple(shuffled(4, seeds.derive(epoch))) for epoch in range(4800))
    assert len(counts) == 24 and all(150 < count < 250 for count in counts.values())


def test_a_large_order_shows_no_trace_of_the_old_one():
    order = np.array(list(shuffled(200_000, seeds.derive(1))))
    assert abs(np.corrcoef(order, np.arange(len(order)))[0, 1]) < 0.01
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.01


@seeded
@given(st.integers(1, 200), st.integers(1, 20), st.integers(1, 9))
def test_a_global_batch_is_split_evenly_with_no_padding(total, batch_size, ranks):
    shares = [
        split_samples(list(range(total)), 100, batch_size, DataRank(rank, ranks), False)
        for rank in range(ranks)
    ]
    slots = sorted(slot for share in shares for slot in share)
    assert [(p, i) for slot in slots for p, i in zip(slot.positions, slot.indices, strict=True)] == [
        (100 + i, i) for i in range(total)
    ]
    assert max(len(slot.indices) for slot in slots) <= batch_size
    loads = [sum(len(slot.indices) for slot in share) for share in shares]
    assert max(loads) - min(loads) <= 1


@seeded
@given(st.integers(1, 200), st.integers(1, 20), st.integers(1, 9))
def test_padding_gives_every_rank_the_same_shapes_and_counts_each_sample_once(total, batch_size, ranks):
    shares = [
        split_samples(list(range(total)), 0, batch_size, DataRank(rank, ranks), True) for rank in range(ranks)
    ]
    assert len({tuple(len(slot.indices) for slot in share) for share in shares}) == 1
    assert sum(len(slot.indices) - slot.padding for share in shares for slot in share) == total


@seeded
@given(st.lists(st.lists(st.integers(), min_size=1), min_size=1), st.integers(1, 9))
def test_a_batch_samplers_batches_are_never_cut(batches, ranks):
    slots = sorted(
        slot for rank in range(ranks) for slot in split_batches(batches, 0, DataRank(rank, ranks), False)
    )
    assert [slot.indices for slot in slots] == batches


@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(()).item(), np.random.rand, random.random], ids=["torch", "numpy", "random"]
)
def test_a_generator_that_only_a_few_samples_use_is_still_seeded_for_each(draw):
    class Rare:
        def __getitem__(self, index):
            return float(draw()) if index >= 6 else 0.0

    def read(reader, *positions):
        return reader.read(Task(0, 42, positions, positions), lambda _: None).data.tolist()

    def new_reader():
        return SampleReader(DataLoader(Rare(), 2, sampler=[0]))

    late = new_reader()
    assert read(late, 0, 1) + read(late, 2, 3) == [0.0] * 4
    assert read(late, 6, 7) == read(new_reader(), 6) + read(new_reader(), 7)
    assert len(set(read(late, 6, 7, 8))) == 3
