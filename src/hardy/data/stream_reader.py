"""Reading an `IterableDataset` from a known position, in a worker or in the main process."""

import copy
import inspect
import operator
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterDataPipe, get_worker_info, graph_settings

from hardy import seeds
from hardy.data.adapters import WrappedLoader
from hardy.data.collate_errors import find_unbatchable
from hardy.data.dataset_state import CarriedState
from hardy.data.fingerprint import Fingerprint, fingerprint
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
    base_seed: int | None = None
    """The same for all workers and ranks. None in an epoch that the first release began, which had no such seed."""
    carried: dict[str, Any] | None = None
    """What the last epoch has left; see `CarriedState`."""
    last_seen: Fingerprint | None = None
    """Of the last micro-batch before the known point."""
    seeded_alike: tuple[str, ...] = ()
    """The global generators that `worker_init_fn` seeds the same in all workers."""

    @property
    def has_release_seeds(self) -> bool:
        return self.base_seed is None

    def worker_seed(self, worker_id: int) -> int:
        return seeds.at(self.key, worker_id) >> 1 if self.base_seed is None else self.base_seed + worker_id


class StreamPart(NamedTuple):
    found: int
    """Micro-batches read, for all ranks."""
    kept: list[tuple[Any, int, int, list[int]]]
    """The data, size, slot and sample numbers of this rank's."""
    dropped: list[tuple[int, Failure]]
    state: Any
    has_ended: bool
    moved: dict[str, Any] | None = None
    """What the next epoch is to start from."""
    last_seen: Fingerprint | None = None
    has_changed: bool = False
    """Whether the stream was read again up to here, and gave other samples or may have."""


def keeps_own_state(dataset: Any) -> bool:
    owner = _state_owner(dataset)
    if not hasattr(owner, "state_dict") or not hasattr(owner, "load_state_dict") or _has_buffer(owner):
        return False
    parameters = inspect.signature(
        owner.state_dict
    ).parameters.values()  # litdata's needs its loader's count.
    return all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


def _state_owner(dataset: Any) -> Any:
    return dataset.loader if isinstance(dataset, WrappedLoader) else dataset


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


def _fingerprint(samples: list[Any]) -> Fingerprint:
    return fingerprint(samples[-1:])


class StreamReader:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self._collate_fn = loader.collate_fn
        self._batch_size, self._drop_last = loader.batch_size, loader.drop_last
        self._is_stateful = keeps_own_state(loader.dataset)
        self._is_wrapped = isinstance(loader.dataset, WrappedLoader)
        # A dataset with a state of its own starts each epoch from the first one.
        self._carried = CarriedState(loader.dataset if self._is_wrapped or not self._is_stateful else None)
        self._first_state: list[Any] = []
        self._was_opened = False
        self._orders: dict[str, Any] = {}
        self._samples: Iterator[Any] | None = None
        """None once the stream has ended. Asked again, some iterators would start over."""
        self._at: tuple[int, int] | None = None
        self._failed_at: tuple[int, int] | None = None

    def read(self, task: StreamTask, mark: Mark) -> Reply:
        if not task.micro_batches:  # A worker is asked how `worker_init_fn` has left the generators.
            return Reply({name: look() for name, (_, look) in seeds.GLOBAL_GENERATORS.items()})
        if self._failed_at and self._failed_at[0] == task.key and self._failed_at[1] < task.first:
            return Reply()  # Sent before the failure was known. It will be asked for again.
        has_lost_workers = bool(self._failed_at and self._is_wrapped and self.dataset.persistent)
        if has_lost_workers:  # One may be dead, and the others are in the middle of a pass.
            self.dataset.end_workers()
        at, self._at, self._failed_at = self._at, None, None
        try:
            number = at[1] if at and at[0] == task.key and at[1] <= task.first else self._open(task)
            has_changed = has_lost_workers and task.epoch > 0
            while number < task.first:
                samples, number = self._take(task, number, mark), number + 1
                if task.last_seen and (number == task.known[0] or (not samples and number < task.known[0])):
                    has_changed |= _fingerprint(samples) != task.last_seen
                if not samples:
                    break
            part = self._read_part(task, mark)._replace(has_changed=has_changed)
        except Exception as error:
            self._failed_at = task.key, task.first
            return Reply(errors=[SampleError.of(WHOLE_BATCH, error)])
        self._at = task.key, task.first + task.micro_batches
        return Reply(part)

    def _open(self, task: StreamTask) -> int:
        """Start reading, and return the number of the micro-batch that comes next."""
        number, state = task.known if self._is_stateful else (0, None)
        self.rewind()
        self._carried.restore(task.epoch, task.carried or {})
        self._seed(task, "set_epoch", for_all=True)
        self.set_epoch(task.epoch)
        self._carried.begin_pass()
        if state is not None:
            _state_owner(self.dataset).load_state_dict(copy.deepcopy(state))
        self._orders = {} if self._is_stateful else _copy_orders(self.dataset)
        if isinstance(self.dataset, IterDataPipe) and task.base_seed is not None:
            self._prepare_datapipe(task.base_seed)
        self._seed(task, "open")
        self._samples = iter(self.dataset)
        return 0 if state is None else number

    def _prepare_datapipe(self, seed: int) -> None:
        """Shard and seed it for a worker, as a DataLoader does."""
        if (worker := get_worker_info()) is not None:
            graph_settings.apply_sharding(self.dataset, worker.num_workers, worker.id)
            graph_settings.apply_random_seed(self.dataset, torch.Generator().manual_seed(seed))

    def _seed(self, task: StreamTask, place: int | str, for_all: bool = False) -> None:
        """Seed the generators for a micro-batch or another place in the pass. `for_all` workers and ranks alike."""

        def derived(key: int) -> int:
            return seeds.at(key, place) if isinstance(place, int) else seeds.derive(key, place)

        seeds.seed_all(derived(task.base_seed if for_all and task.base_seed is not None else task.key))
        if task.base_seed is not None:
            for name in task.seeded_alike:
                seeds.GLOBAL_GENERATORS[name][0](derived(task.base_seed))
            worker = get_worker_info()
            seeds.set_initial_seed(task.worker_seed(worker.id if worker else 0))

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def reset(self) -> None:
        """Leave the dataset as it was made, after a look at its start."""
        self.rewind()
        self._carried.reset()
        if self._is_wrapped:
            self.dataset.end_workers()

    def rewind(self) -> None:
        """Make the next pass start as it would in a new process."""
        self._at = None
        self._end_pass()
        if self._is_wrapped:  # Its state counts the epochs, as a rule.
            return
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
        self._seed(task, number)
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
            # A stream that batches by itself may fill the same memory again.
            every.append(samples if self._batch_size or task.micro_batches == 1 else copy.deepcopy(samples))
        has_ended = self._samples is None
        state = _state_owner(self.dataset).state_dict() if self._is_stateful and not has_ended else None
        last_seen = _fingerprint(every[-1]) if every and not self._is_stateful else None
        part = StreamPart(
            len(every), [], [], copy.deepcopy(state), has_ended, self._carried.moved(), last_seen
        )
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
