"""Telling whether the ranks' loaders already hold different data."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from xxhash import xxh3_64_hexdigest

from hardy import compat, seeds
from hardy.data import order
from hardy.data.batch import Layout
from hardy.data.sample_reader import SampleReader, Task
from hardy.data.sampler_history import SamplerHistory
from hardy.data.workers import Workers
from hardy.distributed.context import RunContext
from hardy.progress import Phase

_DEPTH = 8
_TRIES = 3


def differs_between_ranks(
    loader: DataLoader[Any], layout: Layout, context: RunContext, peek_into_stream: Callable[[], Any]
) -> bool:
    def gathered(value: Any) -> list[Any]:
        context.activity.enter(Phase.START)
        return context.peers.gather("look", value)

    def differs(value: Any) -> bool:
        return len(set(gathered(_digest(value)))) > 1

    if isinstance(loader.dataset, IterableDataset):
        first = context.peers.run_on_all("look", peek_into_stream)
        return differs(_contents(first))
    history = SamplerHistory(compat.index_sampler_of(loader))  # Looking must leave no trace in the sampler.
    indices = _first_indices(compat.index_sampler_of(loader))
    history.rewind()
    if differs([layout.dataset_size, _contents(indices)]):
        return True
    if not differs(_summarise(loader.dataset, scalars=True)):
        return False
    # A rank kept for logging, or a node's own folder, makes no other data. Only the samples can tell.
    samples = gathered(context.peers.run_on_all("look", lambda: _digest_samples(loader, context)))
    history.rewind()
    return differs(_summarise(loader.dataset, scalars=False)) if None in samples else len(set(samples)) > 1


def deals_one_random_order(loader: DataLoader[Any], layout: Layout, context: RunContext) -> bool:
    """Whether the sampler picks each rank's share of one dataset at random, from a generator that hardy seeds."""
    sampler = compat.index_sampler_of(loader)
    inner = sampler.sampler if type(sampler) is BatchSampler else sampler
    if type(inner).__module__.startswith("torch.") or order.is_replaced(inner) or order.length(inner) is None:
        return False
    history, shares = SamplerHistory(inner), []
    for key in (0, 1):
        context.activity.enter(Phase.START)
        with suppress(Exception):
            indices = (np.ravel(item).tolist() for item in order.walk(inner, key, 0))
            shares.append(_digest(sorted(chain.from_iterable(indices))))
        history.rewind()
    every: list[Any] = context.peers.gather("shares", [layout.dataset_size, shares])
    is_one_dataset = len({size for size, _ in every}) == 1
    return is_one_dataset and all(len(set(own)) == 2 for _, own in every) and every[0][1] != every[1][1]


def _digest(value: Any) -> str:
    return xxh3_64_hexdigest(repr(value).encode())


def _first_indices(sampler: Any) -> list[Any]:
    inner = sampler.sampler if type(sampler) is BatchSampler else sampler
    with suppress(Exception):  # The step that needs the index reports the error.
        return [] if order.is_replaced(inner) else list(islice(order.walk(inner, 0, 0), 8))
    return []


def _digest_samples(loader: DataLoader[Any], context: RunContext) -> str | None:
    """Hash the first batch. It is read in a worker if there are any, which keeps open files out of this process."""
    with suppress(Exception):
        indices = next(order.walk(compat.index_sampler_of(loader), 0, 0))
        indices = list(indices) if loader.batch_sampler is not None else [indices]
        workers = Workers(SampleReader(loader, context.settings.seed), loader, context)
        try:
            task = Task(0, seeds.derive(context.settings.seed, "look"), range(len(indices)), indices)
            for _ in range(_TRIES):  # A passing fault must not decide how the whole run divides its data.
                if not (reply := workers.result(workers.submit(task, 0))).errors:
                    break
        finally:
            workers.stop()
        return None if reply.errors else _digest(_contents(reply.data))
    return None


def _contents(value: Any, depth: int = _DEPTH) -> Any:
    """All that a batch holds, and nothing of where it lies in memory."""
    if isinstance(value, torch.Tensor):
        flat = value.detach().to_dense().cpu().contiguous().reshape(-1)
        return tuple(value.shape), xxh3_64_hexdigest(flat.view(torch.uint8).numpy().tobytes())
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return value.shape, xxh3_64_hexdigest(value.tobytes())
    if isinstance(value, int | float | str | bytes) or not depth:
        return value if depth else None
    if isinstance(value, list | tuple | range | np.ndarray):
        return [_contents(item, depth - 1) for item in value]
    if isinstance(value, Mapping):
        return sorted((str(key), _contents(item, depth - 1)) for key, item in value.items())
    slots = {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    return _contents(slots | dict(getattr(value, "__dict__", {})), depth - 1)


def _summarise(value: Any, scalars: bool, depth: int = _DEPTH) -> Any:
    """The sizes and first items of what a dataset holds. No sample is loaded."""
    if isinstance(value, torch.Tensor | np.ndarray):
        with suppress(Exception):
            return tuple(value.shape), _contents(value[:8] if value.ndim > 1 else value.reshape(-1)[:256])
    if depth and isinstance(value, list | tuple | range):
        return len(value), [_summarise(item, scalars, depth - 1) for item in value[:8]]
    if depth and isinstance(value, Mapping):
        return [_summarise(item, scalars, depth - 1) for item in islice(value.values(), 32)]
    if hasattr(value, "_fingerprint"):  # Hugging Face: the same hash may not come out in two processes.
        return value._fingerprint if scalars else None
    if depth and hasattr(value, "__getitem__") and hasattr(value, "__dict__"):
        held = [item for item in vars(value).values() if scalars or not isinstance(item, int | float | str)]
        return [_summarise(item, scalars, depth - 1) for item in held]
    if hasattr(value, "__fspath__"):
        return str(value) if scalars else None
    return value if isinstance(value, int | float | str | bytes) else None
