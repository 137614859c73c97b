"""A micro-batch whose samples can be loaded again, in any selection, with the seeds that they had."""

import copy
import pickle
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from hardy import compat, seeds
from hardy.data.batch import Drop, Feed, MicroBatch, count_samples, plain_index
from hardy.data.odd_samples import find_odd
from hardy.data.reading import Reply, SampleReader, Task
from hardy.data.sampled_feed import SampledFeed
from hardy.data.supervisor import Supervisor
from hardy.diagnosis.script import substitute
from hardy.faults.verdicts import Problem


class Piece(Protocol):
    """Samples are named by their offset in it."""

    slot: int
    indices: list[Any]

    def load_sample(self, offset: int) -> None: ...
    def find_odd(self, offsets: Sequence[int]) -> dict[int, Problem]: ...
    def load(self, offsets: Sequence[int], fill: bool = False) -> MicroBatch:
        """With `fill`, the others are replaced if the run would replace them."""


class Source:
    """Turns a feed of the user's loader into one of pieces."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        """Before the feed is opened."""
        self.loader, self.is_stream = loader, isinstance(loader.dataset, IterableDataset)
        self.collate_fn, self.pads = loader.collate_fn, False
        self._reader: SampleReader | None = None
        loader.pin_memory = False
        if self.is_stream:
            loader.collate_fn = _Uncollated.pickled if loader.num_workers else _Uncollated.of

    def tap(self, feed: Feed, planner: "Planner") -> None:
        if isinstance(feed, SampledFeed):
            self.pads = feed._supervisor.replaces_dropped
            substitute(feed, "_supervisor", planner)

    def piece(self, micro: MicroBatch) -> Piece:
        return _StreamPiece(self, micro) if self.is_stream else _SampledPiece(self, micro)

    def read(self, task: Task) -> Reply:
        """In this process, where a debugger can follow, but set up as a worker would be."""
        with self._as_worker(task.key):
            if self._reader is None:
                self._reader = SampleReader(self.loader)
                if self.loader.num_workers:
                    self._reader.pack = lambda data: pickle.loads(pickle.dumps(data))
                    seeds.seed_all(seeds.at(task.key, 0))
                    if self.loader.worker_init_fn is not None:
                        self.loader.worker_init_fn(0)
            reply = self._reader.read(task, lambda _: None)
            return reply._replace(data=self._reader.pack(reply.data))

    @contextmanager
    def _as_worker(self, key: int) -> Iterator[None]:
        if workers := self.loader.num_workers:
            compat.set_worker_info(0, workers, seeds.at(key, 0) >> 1, self.loader.dataset)
        try:
            yield
        finally:
            compat.clear_worker_info()


class Planner(Supervisor):
    """Loads nothing: in place of each micro-batch's data, the feed gets the task that would load it."""

    def submit(self, task: Task, lane: int, pass_number: int) -> Any:
        return task

    def settle(self, task: Task, ticket: Any, pass_number: int) -> tuple[Any, Task, list[Drop]]:
        return task, task, []


class _SampledPiece:
    def __init__(self, source: Source, micro: MicroBatch) -> None:
        self.slot, self.indices = micro.slot, plain_index(list(micro.indices))
        self._source, self._task = source, micro.data

    def _part(self, offsets: Sequence[int], mode: str) -> Task:
        positions, indices = self._task.positions, self._task.indices
        chosen = {"positions": [positions[o] for o in offsets], "indices": [indices[o] for o in offsets]}
        return self._task._replace(mode=mode, **chosen)  # type: ignore[no-any-return]

    def _read(self, task: Task) -> Any:
        reply = self._source.read(task)
        for failure in reply.failures:
            raise failure.error or RuntimeError(failure.problem.summary)
        return reply.data

    def load_sample(self, offset: int) -> None:
        self._read(self._part([offset], "probe"))

    def find_odd(self, offsets: Sequence[int]) -> dict[int, Problem]:
        failures = self._source.read(self._part(offsets, "diagnose")).failures
        return {offsets[failure.offset]: failure.problem for failure in failures}

    def load(self, offsets: Sequence[int], fill: bool = False) -> MicroBatch:
        task = self._part(offsets, "load")
        if fill and self._source.pads:
            own, places = dict(zip(task.positions, task.indices, strict=True)), self._task.positions
            indices = [own.get(place, task.indices[place % len(task.indices)]) for place in places]
            task = task._replace(positions=places, indices=indices)
        data = self._read(task)
        size = count_samples(data) if self._source.loader.batch_sampler is None else len(task.indices)
        return MicroBatch(data, size, self.slot, task.indices)


@dataclass(frozen=True)
class _Uncollated:
    """What a stream's `collate_fn` was about to be given, and the generators' states at that moment."""

    samples: Any
    randomness: tuple[Any, Any, Any]

    @classmethod
    def of(cls, samples: Any) -> "_Uncollated":
        return cls(samples, (torch.get_rng_state(), np.random.get_state(), random.getstate()))

    @classmethod
    def pickled(cls, samples: Any) -> bytes:
        """Sent as they are, the samples' tensors would take a file descriptor each."""
        return pickle.dumps(cls.of(samples))


class _StreamPiece:
    def __init__(self, source: Source, micro: MicroBatch) -> None:
        self.slot, self.indices, self._source = micro.slot, list(micro.indices), source
        self._held = pickle.loads(micro.data) if isinstance(micro.data, bytes) else micro.data
        self._size = source.loader.batch_size
        self._samples = self._held.samples if self._size else [self._held.samples]

    def _collate(self, samples: list[Any]) -> Any:
        of_torch, of_numpy, of_random = self._held.randomness
        torch.set_rng_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_random)
        samples = copy.deepcopy(samples)
        return self._source.collate_fn(samples if self._size else samples[0])

    def load_sample(self, offset: int) -> None:
        """The stream has given it already."""

    def find_odd(self, offsets: Sequence[int]) -> dict[int, Problem]:
        odd = find_odd([self._samples[offset] for offset in offsets], self._collate)
        return {offsets[place]: problem for place, problem in odd.items()}

    def load(self, offsets: Sequence[int], fill: bool = False) -> MicroBatch:
        samples = [self._samples[offset] for offset in offsets]
        if fill and len(self._samples) > len(self.indices):
            samples = (samples * len(self._samples))[: len(self._samples)]
        data = self._collate(samples)
        size = len(offsets) if self._size else count_samples(data)
        return MicroBatch(data, size, self.slot, [self.indices[offset] for offset in offsets])
