"""The order of an epoch, as a pure function of a key."""

from collections.abc import Iterable, Iterator
from itertools import count, islice
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler

from hardy import seeds

_BLOCK = 4096
_SORTED_UP_TO = 1 << 16
_ROUNDS = 6

Words = NDArray[np.uint64]


def shuffled(size: int, key: int, start: int = 0) -> Iterator[int]:
    """A permutation of `range(size)` from position `start`. It costs nothing to start late.

    It is built on fixed arithmetic, because neither torch nor numpy promises to keep its shuffle.
    """
    if size <= _SORTED_UP_TO:
        yield from np.argsort(_mix(np.arange(size, dtype=np.uint64), key))[start:].tolist()
        return
    half = ((size - 1).bit_length() + 1) // 2
    for first in range(start, size, _BLOCK):
        values = _feistel(np.arange(first, min(first + _BLOCK, size), dtype=np.uint64), half, key)
        # The network permutes a larger range. Following an outsider's cycle leads back inside.
        while (outside := values >= size).any():
            values[outside] = _feistel(values[outside], half, key)
        yield from values.tolist()


def _feistel(values: Words, half: int, key: int) -> Words:
    mask, shift = np.uint64((1 << half) - 1), np.uint64(half)
    left, right = values >> shift, values & mask
    for number in range(_ROUNDS):
        left, right = right, left ^ (_mix(right, seeds.at(key, number)) & mask)
    return cast(Words, (left << shift) | right)


def _mix(values: Words, key: int) -> Words:
    """SplitMix64, which is one to one."""
    mixed = values * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return cast(Words, mixed ^ (mixed >> np.uint64(31)))


def is_replaced(sampler: Any) -> bool:
    """Whether it only counts or shuffles, so that hardy can stand in for it."""
    walk = getattr(type(sampler), "__iter__", None)
    if walk is RandomSampler.__iter__:
        return not sampler.replacement and sampler.num_samples == len(sampler.data_source)
    return walk in (SequentialSampler.__iter__, DistributedSampler.__iter__)


def length(sampler: Any) -> int | None:
    """The length over all ranks, if it has one."""
    if type(sampler) is BatchSampler:
        size = length(sampler.sampler)
        return size and (size + (0 if sampler.drop_last else sampler.batch_size - 1)) // sampler.batch_size
    if isinstance(sampler, DistributedSampler) and is_replaced(sampler):
        return length(sampler.dataset)
    try:
        return len(sampler)
    except (
        TypeError,
        NotImplementedError,
        ValueError,
        AttributeError,
    ):  # A plain loop would never have asked.
        return None


def walk(sampler: Any, key: int, epoch: int, start: int = 0) -> Iterator[Any]:
    """What the sampler yields in one epoch, for all ranks together, from position `start`."""
    if type(sampler) is BatchSampler:
        batches = BatchSampler(walk(sampler.sampler, key, epoch), sampler.batch_size, sampler.drop_last)
        return islice(batches, start, None)
    if not is_replaced(sampler):
        return islice(_under_seed(sampler, key, epoch), start, None)
    set_epoch(sampler, epoch)
    size = length(sampler) or 0
    if isinstance(sampler, RandomSampler) or getattr(sampler, "shuffle", False):
        return shuffled(size, key, start)
    return iter(range(start, size))


def set_epoch(sampler: Any, epoch: int) -> None:
    for part in (sampler, getattr(sampler, "sampler", None)):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)  # type: ignore[union-attr]


def _under_seed(sampler: Iterable[Any], key: int, epoch: int) -> Iterator[Any]:
    """Run a sampler a block at a time, each under its own seed: it shares the generators with the steps."""
    seeds.seed_all(seeds.derive(key, "start"))
    set_epoch(sampler, epoch)
    for part in (sampler, getattr(sampler, "sampler", None)):
        if isinstance(generator := getattr(part, "generator", None), torch.Generator):
            generator.manual_seed(key)
    items = iter(sampler)
    for number in count():
        seeds.seed_all(seeds.at(key, number))
        block = []
        try:
            for item in islice(items, 256):
                block.append(item.copy() if type(item) is list else item)  # Some samplers reuse one list.
        except Exception:
            yield from block  # The error belongs to its own position.
            raise
        if not block:
            return
        yield from block
