"""Reading an `IterableDataset` from a known position, in a worker or in the main process."""

import copy
import operator
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader

from hardy import seeds
from hardy.data.collate_errors import find_unbatchable
from hardy.data.sample_reader import WHOLE_BATCH, Mark, NoSample, Reply, SampleError
from hardy.distributed.placement import DataRank
from hardy.faults.classification import is_out_of_handles
from hardy.faults.failures import Failure

_LONGEST_ORDER = 10_000_000


class StreamTask(NamedTuple):
    epoch: int
    key: int
    first: int
    """The number of the first micro-batch wanted, among this worker's."""
    micro_batches: int
    data_rank: DataRank
    pad: bool
    known: tuple[int, Any]
    """The number and the dataset's state at some earlier point, for a reader that has to start over."""


class StreamPart(NamedTuple):
    found: int
    """Micro-batches read, for all ranks."""
    kept: list[tuple[Any, int, int, list[int]]]
    """The data, size, slot and sample numbers of this rank's."""
    dropped: list[tuple[int, Failure]]
    state: Any
    has_ended: bool


def keeps_own_state(dataset: Any) -> bool:
    return hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict") and not _has_buffer(dataset)


def _has_buffer(source: Any) -> bool:
    """Whether a Hugging Face stream has a shuffle buffer. Its state leaves that out, so a resume would lose samples."""
    inner = [getattr(source, name, None) for name in ("_ex_iterable", "ex_iterable")]
    inner += getattr(source, "ex_iterables", [])
    return "BufferShuffled" in type(source).__name__ or any(
        _has_buffer(part) for part in inner if part is not None
    )


def _copy_orders(dataset: Any) -> dict[str, Any]:
    """The dataset's own lists, and its arrays that may be lists of indices."""
    return {
        name: value.copy()
        for name, value in getattr(dataset, "__dict__", {}).items()
        if type(value) is list
        or (type(value) is np.ndarray and value.dtype.kind in "iuUS" and value.shape[:1] == (value.size,))
        if len(value) <= _LONGEST_ORDER
    }


def _is_shuffled(now: Any, order: Any) -> bool:
    if type(now) is not type(order) or len(now) != len(order):
        return False
    if type(order) is list:
        return any(map(operator.is_not, now, order)) and sorted(map(id, now)) == sorted(map(id, order))
    return not np.array_equal(now, order) and np.array_equal(np.sort(now), np.sort(order))


class StreamReader:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self._collate_fn = loader.collate_fn
        self._batch_size, self._drop_last = loader.batch_size, loader.drop_last
        self._is_stateful = keeps_own_state(loader.dataset)
        self._first_state: list[Any] = []
        self._was_opened = False
        self._orders: dict[str, Any] = {}
        self._samples: Iterator[Any] | None = None
        """None once the stream has ended. Asked again, some iterators would start over."""
        self._at: tuple[int, int] | None = None
        self._failed_at: tuple[int, int] | None = None

    def read(self, task: StreamTask, mark: Mark) -> Reply:
        if self._failed_at and self._failed_at[0] == task.key and self._failed_at[1] < task.first:
            return Reply()  # Sent before the failure was known. It will be asked for again.
        at, self._at, self._failed_at = self._at, None, None
        try:
            number = at[1] if at and at[0] == task.key and at[1] <= task.first else self._open(task)
            while number < task.first and self._take(task, number, mark):
                number += 1
            part = self._read_part(task, mark)
        except Exception as error:
            self._failed_at = task.key, task.first
            return Reply(errors=[SampleError.of(WHOLE_BATCH, error)])
        self._at = task.key, task.first + task.micro_batches
        return Reply(part)

    def _open(self, task: StreamTask) -> int:
        """Start reading, and return the number of the micro-batch that comes next."""
        number, state = task.known if self._is_stateful else (0, None)
        self.rewind()
        self.set_epoch(task.epoch)
        if state is not None:
            self.dataset.load_state_dict(copy.deepcopy(state))
        self._orders = {} if self._is_stateful else _copy_orders(self.dataset)
        seeds.seed_all(seeds.derive(task.key, "open"))
        self._samples = iter(self.dataset)
        return 0 if state is None else number

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def rewind(self) -> None:
        """Make the next pass start as it would in a new process."""
        self._at = None
        self._end_pass()
        if self._first_state:
            self.dataset.load_state_dict(copy.deepcopy(self._first_state[0]))
        elif hasattr(self.dataset, "_starting_state_dict"):  # Hugging Face applies this at every iter().
            self._first_state.append(self.dataset._starting_state_dict)
        elif self._is_stateful and not self._was_opened:
            with suppress(Exception):  # A state that only iter() makes is new at every pass anyway.
                self._first_state.append(copy.deepcopy(self.dataset.state_dict()))
        self._was_opened = True

    def _end_pass(self) -> None:
        """Undo any shuffle that `__iter__` did in place, which would make each pass depend on those before it."""
        for name, order in self._orders.items():
            now: Any = getattr(self.dataset, name, None)
            if _is_shuffled(now, order):
                now[:] = order
        self._samples, self._orders = None, {}

    def _take(self, task: StreamTask, number: int, mark: Mark) -> list[Any]:
        seeds.seed_all(seeds.at(task.key, number))
        samples = []
        while self._samples is not None:
            try:
                samples.append(next(self._samples))
            except StopIteration:
                self._end_pass()
            mark(WHOLE_BATCH)
            if len(samples) == (self._batch_size or 1):
                return samples
        return [] if self._drop_last else samples

    def _read_part(self, task: StreamTask, mark: Mark) -> StreamPart:
        every = []
        for slot in range(task.micro_batches):
            if not (samples := self._take(task, task.first + slot, mark)):
                break
            every.append(samples)
        has_ended = self._samples is None
        state = copy.deepcopy(self.dataset.state_dict()) if self._is_stateful and not has_ended else None
        part = StreamPart(len(every), [], [], state, has_ended)
        slots = len(every) + (-len(every) % task.data_rank.ranks if task.pad else 0)
        for slot in range(task.data_rank.rank, slots, task.data_rank.ranks):
            self._collate_into(
                part, task, slot, every[slot] if slot < len(every) else copy.deepcopy(every[0])
            )
        return part

    def _collate_into(self, part: StreamPart, task: StreamTask, slot: int, samples: list[Any]) -> None:
        def collate(subset: list[Any]) -> Any:
            seeds.seed_all(seeds.derive(task.key, task.first + slot, "collate"))
            if task.pad and self._batch_size:
                subset = (subset * self._batch_size)[: self._batch_size]
            return self._collate_fn(subset if self._batch_size else subset[0])

        first = (task.first + slot) * (self._batch_size or 1)
        numbered = dict(enumerate(samples, first))
        bad = {number: Failure.of(NoSample()) for number, sample in numbered.items() if sample is None}
        good = {number: sample for number, sample in numbered.items() if number not in bad}
        try:
            data = (
                collate([copy.copy(s) if isinstance(s, dict) else s for s in good.values()]) if good else None
            )
        except Exception as error:
            if is_out_of_handles(error) or not (odd := find_unbatchable(list(good.values()), collate)):
                raise
            bad |= {list(good)[offset]: failure for offset, failure in odd.items()}
            good = {number: sample for number, sample in good.items() if number not in bad}
            data = collate(list(good.values()))
        if slot < part.found:
            part.dropped.extend(bad.items())
        if good:
            part.kept.append((data, len(good) if slot < part.found else 0, slot, list(good)))
