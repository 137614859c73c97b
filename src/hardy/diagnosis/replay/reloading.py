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

from hardy import compat
from hardy.data.batch import BatchSource, Drop, Layout, MicroBatch, count_samples, plain_index
from hardy.data.collate_errors import find_unbatchable
from hardy.data.sample_reader import Mode, Reply, SampleReader, Task, as_delivered
from hardy.data.sample_retries import SampleLoader
from hardy.data.sources import BatchSources
from hardy.data.worker_process import initialise_worker
from hardy.distributed.context import RunContext
from hardy.distributed.placement import DataRank
from hardy.faults.classification import Classifier
from hardy.faults.failures import Failure
from hardy.faults.skip_log import SkipLog


class Reloadable(Protocol):
    """A micro-batch whose samples are named by their offset in it."""

    slot: int
    indices: list[Any]

    def load_sample(self, offset: int) -> None: ...
    def find_unbatchable(self, offsets: Sequence[int]) -> dict[int, Failure]: ...
    def load(self, offsets: Sequence[int], fill: bool = False) -> MicroBatch:
        """Load these samples as a batch. With `fill`, replace the others if the run would replace them."""


class Reloader:
    """Turns the micro-batches of the user's loader into `Reloadable`s. Make it before the loader is opened."""

    def __init__(self, loader: DataLoader[Any], pads: bool, seed: int) -> None:
        self._seed = seed
        self.loader, self.is_stream = loader, isinstance(loader.dataset, IterableDataset)
        self.collate_fn, self.pads = loader.collate_fn, pads
        self._reader: SampleReader | None = None
        loader.pin_memory = False
        if self.is_stream:
            loader.collate_fn = _Uncollated.pickled if loader.num_workers else _Uncollated.of

    def micro_batch(self, micro: MicroBatch) -> Reloadable:
        return _StreamReloadable(self, micro) if self.is_stream else _MapStyleReloadable(self, micro)

    def read(self, task: Task) -> Reply:
        """Read in this process, where a debugger can follow, but set up as a worker would be."""
        with self._as_worker(task):
            if self._reader is None:
                self._reader = SampleReader(self.loader, self._seed)
                if self.loader.num_workers:
                    initialise_worker(task, 0, self.loader.worker_init_fn)
            reply = self._reader.read(task, lambda _: None)
            return reply._replace(data=as_delivered(reply.data))

    @contextmanager
    def _as_worker(self, task: Task) -> Iterator[None]:
        if workers := self.loader.num_workers:
            compat.set_worker_info(0, workers, task.worker_seed(0), self.loader.dataset)
        try:
            yield
        finally:
            compat.clear_worker_info()


class TaskRecorder(SampleLoader):
    """Loads nothing: in place of each micro-batch's data, the batch source gets the task that would load it."""

    def submit(self, task: Task, lane: int, pass_number: int) -> Any:
        return task

    def load(self, task: Task, pending: Any, pass_number: int) -> tuple[Any, Task, list[Drop]]:
        return task, task, []


class _MapStyleReloadable:
    def __init__(self, reloader: Reloader, micro: MicroBatch) -> None:
        self.slot, self.indices = micro.slot, plain_index(list(micro.indices))
        self._reloader, self._task = reloader, micro.data

    def _read(self, task: Task) -> Any:
        reply = self._reloader.read(task)
        for error in reply.errors:
            raise error.exception or RuntimeError(error.failure.summary)
        return reply.data

    def load_sample(self, offset: int) -> None:
        self._read(self._task.only([offset], Mode.PROBE))

    def find_unbatchable(self, offsets: Sequence[int]) -> dict[int, Failure]:
        errors = self._reloader.read(self._task.only(offsets, Mode.FIND_UNBATCHABLE)).errors
        return {offsets[error.offset]: error.failure for error in errors}

    def load(self, offsets: Sequence[int], fill: bool = False) -> MicroBatch:
        task = self._task.only(offsets, Mode.LOAD)
        if fill and self._reloader.pads:
            own, places = dict(zip(task.positions, task.indices, strict=True)), self._task.positions
            indices = [own.get(place, task.indices[place % len(task.indices)]) for place in places]
            task = task._replace(positions=places, indices=indices)
        data = self._read(task)
        size = count_samples(data) if self._reloader.loader.batch_sampler is None else len(task.indices)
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
        """The same as bytes. Sent as they are, the samples' tensors would take a file descriptor each."""
        return pickle.dumps(cls.of(samples))


class _StreamReloadable:
    def __init__(self, reloader: Reloader, micro: MicroBatch) -> None:
        self.slot, self.indices, self._reloader = micro.slot, list(micro.indices), reloader
        self._held = pickle.loads(micro.data) if isinstance(micro.data, bytes) else micro.data
        self._size = reloader.loader.batch_size
        self._samples = self._held.samples if self._size else [self._held.samples]

    def _collate(self, samples: list[Any]) -> Any:
        of_torch, of_numpy, of_random = self._held.randomness
        torch.set_rng_state(of_torch)
        np.random.set_state(of_numpy)
        random.setstate(of_random)
        samples = copy.deepcopy(samples)
        return self._reloader.collate_fn(samples if self._size else samples[0])

    def load_sample(self, offset: int) -> None:
        """The stream has given it already."""

    def find_unbatchable(self, offsets: Sequence[int]) -> dict[int, Failure]:
        odd = find_unbatchable([self._samples[offset] for offset in offsets], self._collate)
        return {offsets[place]: problem for place, problem in odd.items()}

    def load(self, offsets: Sequence[int], fill: bool = False) -> MicroBatch:
        samples = [self._samples[offset] for offset in offsets]
        if fill and len(self._samples) > len(self.indices):
            samples = (samples * len(self._samples))[: len(self._samples)]
        data = self._collate(samples)
        size = len(offsets) if self._size else count_samples(data)
        return MicroBatch(data, size, self.slot, [self.indices[offset] for offset in offsets])


class ReplaySources(BatchSources):
    """Opens the loader that is replayed so that its micro-batches can be taken apart."""

    def __init__(self, context: RunContext, data_rank: DataRank, classify: Classifier, replayed: str) -> None:
        super().__init__(context, data_rank, classify, SkipLog())
        self._replayed = replayed
        self.reloaders: dict[str, Reloader] = {}

    def _open(self, name: str, loader: DataLoader[Any], layout: Layout, pad: bool) -> BatchSource:
        if name == self._replayed:
            self.reloaders[name] = Reloader(loader, pad, self._settings.seed)
        return super()._open(name, loader, layout, pad)

    def _sample_loader_class(self, name: str) -> type[SampleLoader]:
        return TaskRecorder if name == self._replayed else SampleLoader
