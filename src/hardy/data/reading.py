"""Turning indices into a batch, in a worker or in the main process. It only reports what went wrong."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from torch.utils.data import ConcatDataset, DataLoader, Subset, default_collate

from hardy import seeds
from hardy.data.odd_samples import find_odd
from hardy.data.sample_seeds import SampleSeeds, Seed
from hardy.faults.verdicts import Problem, is_out_of_handles, text_of

WHOLE_BATCH = -1
IDLE = -2
Mark = Callable[[int], None]
"""Told the offset of each sample before it is loaded, so that a hang or a crash can be traced to it."""

_epochs_told: dict[int, int] = {}
"""By dataset. Training and validation may share one, and are in different epochs."""


class Task(NamedTuple):
    epoch: int
    key: int
    positions: Sequence[int]
    indices: Sequence[Any]
    mode: Literal["load", "diagnose", "probe"] = "load"


@dataclass(frozen=True)
class Failure:
    offset: int
    kind: Literal["error", "odd", "hang", "crash", "handles", "start"]
    problem: Problem
    error: BaseException | None = None

    @classmethod
    def of(cls, offset: int, error: BaseException) -> "Failure":
        return cls(offset, "handles" if is_out_of_handles(error) else "error", Problem.of(error), error)

    def __reduce__(self) -> tuple[Any, ...]:
        return Failure, (self.offset, self.kind, self.problem, self.error and _Portable(self.error))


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
    failures: Sequence[Failure] = ()


class Reader(Protocol):
    dataset: Any
    pack: Callable[[Any], Any]
    """What the batch must survive on its way to the main process."""

    def read(self, task: Any, mark: Mark) -> Reply: ...


class NoSample(ValueError):
    def __init__(self, *_: object) -> None:
        super().__init__("the dataset returned None")


def unchanged(data: Any) -> Any:
    return data


class SampleReader:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset: Any = loader.dataset
        self.pack: Callable[[Any], Any] = unchanged
        self._collate_fn = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._loads_together = self._is_batched and _has_own_getitems(loader.dataset)
        self._epochal = list(_parts_with_epochs(loader.dataset))
        self._epoch: int | None = None
        self._seeds: SampleSeeds | None = None
        self._held: dict[tuple[int, int, str], Any] = {}

    def read(self, task: Task, mark: Mark) -> Reply:
        if is_new_epoch := task.epoch != self._epoch:
            self._epoch, self._held = task.epoch, {}
        for part in self._epochal:
            if is_new_epoch or _epochs_told.get(id(part)) != task.epoch:
                _epochs_told[id(part)] = task.epoch
                part.set_epoch(task.epoch)
        together = self._loads_together and task.mode == "load"
        samples, failures = self._load_together(task, mark) if together else self._load_each(task, mark)
        if failures or task.mode == "probe":
            return Reply(failures=failures)
        mark(WHOLE_BATCH)
        if task.mode == "diagnose":
            return Reply(failures=self._diagnose(task, samples))
        try:
            return Reply(self._collate(task, samples))
        except Exception as error:
            return Reply(failures=[Failure.of(WHOLE_BATCH, error)])

    def _collate(self, task: Task, samples: Any) -> Any:
        if self._collate_fn is not default_collate:
            seeds.seed_all(seeds.derive(task.key, task.positions[0], "collate"))
        return self._collate_fn(samples if self._is_batched else samples[0])

    def _load_together(self, task: Task, mark: Mark) -> tuple[Any, list[Failure]]:
        mark(WHOLE_BATCH)
        seeds.seed_all(seeds.at(task.key, task.positions[0]))
        try:
            samples = self.dataset.__getitems__(list(task.indices))
        except Exception as error:
            return None, [Failure.of(WHOLE_BATCH, error)]
        if isinstance(samples, list) and len(samples) == len(task.indices):
            return samples, [Failure.of(i, NoSample()) for i, sample in enumerate(samples) if sample is None]
        return samples, []

    def _load_each(self, task: Task, mark: Mark) -> tuple[list[Any], list[Failure]]:
        self._seeds = self._seeds or SampleSeeds()
        samples, failures = self._seeds.load(lambda seed: self._load_seeded(task, mark, seed))
        if failures and task.mode == "load":
            # Where any read may fail, a retry of the whole batch might never succeed.
            good = (
                item
                for item in zip(task.positions, task.indices, samples, strict=True)
                if item[2] is not None
            )
            self._held |= {(task.key, position, repr(index)): sample for position, index, sample in good}
        return samples, failures

    def _load_seeded(self, task: Task, mark: Mark, seed: Seed | None) -> tuple[list[Any], list[Failure]]:
        samples, failures, key, held = [], [], task.key, self._held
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
                    failures.append(Failure.of(offset, error))
            samples.append(sample)
        return samples, failures

    def _load_alone(self, index: Any) -> Any:
        found = self.dataset.__getitems__([index])
        return found[0] if isinstance(found, list) else found

    def _diagnose(self, task: Task, samples: list[Any]) -> list[Failure]:
        def others() -> list[Any]:
            found = []
            for number in range(3):
                with suppress(Exception):
                    found.append(self.dataset[seeds.at(task.key, number) % len(self.dataset)])
            return found

        odd = find_odd(samples, lambda some: self.pack(self._collate(task, some)), others)
        return [Failure(offset, "odd", problem) for offset, problem in odd.items()]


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
