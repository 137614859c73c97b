"""Turning indices into a batch, in a worker or in the main process. It only reports what went wrong."""

import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate, get_worker_info

from hardy import seeds
from hardy.data.collate_errors import find_unbatchable
from hardy.data.sample_seeds import SampleSeeds, Seed
from hardy.faults.classification import Origin, is_out_of_handles, likely_origin, may_be_outage, text_of
from hardy.faults.failures import ErrorKind, Failure

WHOLE_BATCH = -1
IDLE = -2
Mark = Callable[[int], None]
"""Told the offset of each sample before it is loaded, so that a hang or a crash can be traced to it."""

_epochs_set: dict[int, int] = {}
"""By dataset. Training and validation may share one, and are in different epochs."""


class Mode(Enum):
    LOAD = auto()
    FIND_UNBATCHABLE = auto()
    PROBE = auto()
    """Only see whether the samples load."""


class Task(NamedTuple):
    epoch: int
    key: int
    positions: Sequence[int]
    indices: Sequence[Any]
    mode: Mode = Mode.LOAD
    doubtful: Sequence[int] = ()
    """The offsets of samples that have failed before. If they do again, the batch is made without them."""

    def only(self, offsets: Sequence[int], mode: Mode) -> "Task":
        positions, indices = [self.positions[o] for o in offsets], [self.indices[o] for o in offsets]
        return Task(self.epoch, self.key, positions, indices, mode)

    def offsets_without(self, errors: Sequence["SampleError"]) -> list[int]:
        failed = {error.offset for error in errors}
        return [offset for offset in range(len(self.indices)) if offset not in failed]

    def has_same_samples(self, other: "Task") -> bool:
        return self.indices is other.indices or (
            self.positions == other.positions and repr(self.indices) == repr(other.indices)
        )

    def worker_seed(self, worker_id: int) -> int:
        return base_seed(self.key) + worker_id


def base_seed(key: int) -> int:
    """As in a DataLoader, a worker's seed is this plus its id."""
    return seeds.at(key, 0) >> 1


@dataclass(frozen=True)
class SampleError:
    offset: int
    """The sample's place in its task, or `WHOLE_BATCH`, or `IDLE` if the worker had no task."""
    failure: Failure
    exception: BaseException | None = None
    time: float = field(default_factory=time.monotonic)

    @staticmethod
    def of(offset: int, exception: BaseException) -> "SampleError":
        kind = ErrorKind.OUT_OF_HANDLES if is_out_of_handles(exception) else ErrorKind.EXCEPTION
        return SampleError(offset, Failure.of(exception, kind), exception)

    @property
    def kind(self) -> ErrorKind:
        return self.failure.kind

    @property
    def may_be_outage(self) -> bool:
        return self.kind is ErrorKind.HANG or (self.exception is not None and may_be_outage(self.exception))

    @property
    def is_about_storage(self) -> bool:
        return self.origin is Origin.IO or getattr(self.exception, "errno", None) is not None

    @cached_property
    def origin(self) -> Origin:
        if self.exception is not None:
            return likely_origin(self.exception)
        return Origin.IO if self.kind is ErrorKind.HANG else Origin.UNKNOWN

    @property
    def signature(self) -> str:
        """An HTTP library raises a 404 and a 503 with one class from one line."""
        return f"{self.origin} {self.failure.signature}"

    def is_like(self, other: "SampleError") -> bool:
        return self.signature == other.signature or self.origin is other.origin is Origin.IO

    def __reduce__(self) -> tuple[Any, ...]:
        return SampleError, (
            self.offset,
            self.failure,
            self.exception and _Portable(self.exception),
            self.time,
        )


class _Portable:
    """Pickles as an exception of the same class, even one whose constructor cannot be called again."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        error, cause = self._error, self._error.__cause__ and _Portable(self._error.__cause__)
        with suppress(Exception):
            if str(pickle.loads(data := pickle.dumps(error))) == str(error):
                return _revive, (data, None, str(error), cause)
        for kind in type(error).__mro__:
            with suppress(Exception):
                if issubclass(pickle.loads(pickle.dumps(kind)), BaseException):
                    break
        return _revive, (None, kind, text_of(error), cause)


def _revive(data: bytes | None, kind: Any, text: str, cause: BaseException | None) -> BaseException:
    error: BaseException = pickle.loads(data) if data else kind.__new__(kind)
    if not data:
        error.args = (text,)
    error.__cause__ = cause
    return error


class Reply(NamedTuple):
    data: Any = None
    errors: Sequence[SampleError] = ()
    left_out: Sequence[SampleError] = ()
    """The doubtful samples that the data lacks."""


class Reader(Protocol):
    dataset: Any

    def read(self, task: Any, mark: Mark) -> Reply: ...


class NoSample(ValueError):
    def __init__(self, *_: object) -> None:
        super().__init__("the dataset returned None")


def as_delivered(data: Any) -> Any:
    """A batch as it would reach the main process: from a worker, that is through pickle."""
    return data if get_worker_info() is None else pickle.loads(pickle.dumps(data))


class SampleReader:
    def __init__(self, loader: DataLoader[Any], seed: int = 0) -> None:
        self._seed = seed
        self.dataset: Any = loader.dataset
        self._collate_fn = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._loads_together = self._is_batched and _has_own_getitems(loader.dataset)
        self._with_set_epoch = list(_parts_with_epochs(loader.dataset))
        self._epoch: int | None = None
        self._seeds: SampleSeeds | None = None
        self._held: dict[tuple[int, int, str], Any] = {}

    @property
    def has_epochs(self) -> bool:
        return bool(self._with_set_epoch)

    def set_epoch(self, epoch: int) -> None:
        """Bring the dataset to this epoch. All ranks and workers draw the same, in case it picks its samples."""
        if is_new_epoch := epoch != self._epoch:
            self._epoch, self._held = epoch, {}
        for number, part in enumerate(self._with_set_epoch):
            if is_new_epoch or _epochs_set.get(id(part), epoch) != epoch:
                _epochs_set[id(part)] = epoch
                seeds.seed_all(seeds.derive(self._seed, "set_epoch", epoch, number))
                part.set_epoch(epoch)

    def read(self, task: Task, mark: Mark) -> Reply:
        self.set_epoch(task.epoch)
        together = self._loads_together and task.mode is Mode.LOAD
        if together and task.doubtful:
            return self._read_together_around_doubtful(task, mark)
        samples, errors = self._load_together(task, mark) if together else self._load_each(task, mark)
        if task.mode is Mode.PROBE:
            return Reply(errors=errors)
        if not errors:
            return self._batch(task, samples, mark)
        if all(error.offset in task.doubtful for error in errors):
            # Leaving them out here spares the training thread a second request.
            kept = task.offsets_without(errors)
            reply = (
                self._batch(task.only(kept, task.mode), [samples[o] for o in kept], mark) if kept else Reply()
            )
            return reply._replace(left_out=errors)
        if task.mode is Mode.LOAD and not together:
            self._hold(task, samples)
        return Reply(errors=errors)

    def _batch(self, task: Task, samples: Any, mark: Mark) -> Reply:
        mark(WHOLE_BATCH)
        if task.mode is Mode.FIND_UNBATCHABLE:
            return Reply(errors=self._find_unbatchable(task, samples))
        try:
            return Reply(self._collate(task, samples))
        except Exception as error:
            return Reply(errors=[SampleError.of(WHOLE_BATCH, error)])

    def _hold(self, task: Task, samples: list[Any]) -> None:
        """Keep the samples that loaded. Where any read may fail, a retry of the whole batch might never succeed."""
        for position, index, sample in zip(task.positions, task.indices, samples, strict=True):
            if sample is not None:
                self._held[task.key, position, repr(index)] = sample

    def _read_together_around_doubtful(self, task: Task, mark: Mark) -> Reply:
        """`__getitems__` fails as a whole, so the doubtful samples are tried alone first."""
        left_out = self._read_only(task, task.doubtful, Mode.PROBE, mark).errors
        kept = task.offsets_without(left_out)
        reply = self._read_only(task, kept, Mode.LOAD, mark) if kept else Reply()
        return reply._replace(left_out=left_out)

    def _read_only(self, task: Task, offsets: Sequence[int], mode: Mode, mark: Mark) -> Reply:
        def in_task(offset: int) -> int:
            return offset if offset < 0 else offsets[offset]

        reply = self.read(task.only(offsets, mode), lambda offset: mark(in_task(offset)))
        return Reply(reply.data, [replace(error, offset=in_task(error.offset)) for error in reply.errors])

    def _collate(self, task: Task, samples: Any) -> Any:
        if self._collate_fn is not default_collate:
            seeds.seed_all(seeds.derive(task.key, task.positions[0], "collate"))
        return self._collate_fn(samples if self._is_batched else samples[0])

    def _load_together(self, task: Task, mark: Mark) -> tuple[Any, list[SampleError]]:
        mark(WHOLE_BATCH)
        seeds.seed_all(seeds.at(task.key, task.positions[0]))
        try:
            samples = self.dataset.__getitems__(list(task.indices))
        except Exception as error:
            return None, [SampleError.of(WHOLE_BATCH, error)]
        if isinstance(samples, list) and len(samples) == len(task.indices):
            return samples, [
                SampleError.of(i, NoSample()) for i, sample in enumerate(samples) if sample is None
            ]
        return samples, []

    def _load_each(self, task: Task, mark: Mark) -> tuple[list[Any], list[SampleError]]:
        self._seeds = self._seeds or SampleSeeds()
        return self._seeds.load(partial(self._load_seeded, task, mark))

    def _load_seeded(self, task: Task, mark: Mark, seed: Seed | None) -> tuple[list[Any], list[SampleError]]:
        samples, errors, key = [], [], task.key
        held = None if task.mode is Mode.PROBE else self._held
        load = self._load_alone if self._loads_together else self.dataset.__getitem__
        for offset, (position, index) in enumerate(zip(task.positions, task.indices, strict=True)):
            mark(offset)
            sample = held.pop((key, position, repr(index)), None) if held else None
            if sample is None:
                if seed is not None:
                    seed(seeds.at(key, position))
                try:
                    if (sample := load(index)) is None:
                        raise NoSample
                except Exception as error:
                    errors.append(SampleError.of(offset, error))
            samples.append(sample)
        return samples, errors

    def _load_alone(self, index: Any) -> Any:
        found = self.dataset.__getitems__([index])
        return found[0] if isinstance(found, list) else found

    def _find_unbatchable(self, task: Task, samples: list[Any]) -> list[SampleError]:
        def others() -> list[Any]:
            found = []
            for number in range(3):
                with suppress(Exception):
                    found.append(self.dataset[seeds.at(task.key, number) % len(self.dataset)])
            return found

        odd = find_unbatchable(samples, lambda subset: as_delivered(self._collate(task, subset)), others)
        return [SampleError(offset, failure) for offset, failure in odd.items()]


def _parts_with_epochs(dataset: Any) -> Iterator[Any]:
    if hasattr(dataset, "set_epoch"):
        yield dataset
    elif isinstance(dataset, Subset | ConcatDataset):
        for part in [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets:
            yield from _parts_with_epochs(part)


def _has_own_getitems(dataset: Any) -> bool:
    # A Subset always offers it, and then loops. Doing that loop here gives each sample its own seed.
    while isinstance(dataset, Subset) and type(dataset).__getitems__ is Subset.__getitems__:
        if type(dataset).__getitem__ is not Subset.__getitem__:
            return False
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))
