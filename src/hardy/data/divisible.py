"""Micro-batches whose samples can be tried apart and dropped one by one, for when a step fails on them."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

from hardy import seeds
from hardy.batches import map_batch
from hardy.data.batch import MicroBatch, count_samples, label_of
from hardy.data.drops import Drops
from hardy.data.sample_reader import Task
from hardy.data.sample_retries import SampleLoader
from hardy.faults.failures import Failure
from hardy.faults.search import fill

_OTHERS = 8
"""Few, so that they are unlikely to hold a bad sample themselves."""


class DivisibleTask:
    """Of a map-style dataset. Any selection is loaded and collated again, with the seeds that its samples had."""

    def __init__(
        self, samples: SampleLoader, task: Task, slot: int, lane: int, pass_number: int, is_unbatched: bool
    ) -> None:
        self._samples, self._task = samples, samples.without_dropped(task, pass_number)
        self._slot, self._lane, self._pass_number, self._is_unbatched = slot, lane, pass_number, is_unbatched
        self.indices: Mapping[int, Any] = dict(zip(self._task.positions, self._task.indices, strict=True))

    @property
    def can_quarantine(self) -> bool:
        return not self._samples.reader.has_epochs and not self._samples.is_quarantine_full

    def has_failed_before(self, position: int) -> bool:
        return self._samples.drops.has_failed_before(label_of(self.indices[position]))

    def load(self, positions: Sequence[int], variant: int = 0) -> MicroBatch | None:
        return self._read(positions, [self.indices[position] for position in positions], variant)

    def load_others(self, apart_from: Container[str]) -> MicroBatch | None:
        own = self._task.positions
        if not (others := self._samples.others(self._task, min(_OTHERS, len(own)), apart_from)):
            return None
        return self._read(own, [others[row] for row in fill(range(len(own)), range(len(others)))])

    def _read(self, positions: Sequence[int], indices: Sequence[Any], variant: int = 0) -> MicroBatch | None:
        key = seeds.derive(self._task.key, variant) if variant else self._task.key
        task = self._task._replace(key=key, positions=positions, indices=indices)
        if (reply := self._samples.workers.run(task, self._lane)).errors:
            self._samples.wait_for_storage(task, self._lane, set(map(label_of, indices)))
            if (reply := self._samples.workers.run(task, self._lane)).errors:
                return None
        size = count_samples(reply.data) if self._is_unbatched else len(positions)
        return MicroBatch(reply.data, size, self._slot + variant, indices)

    def drop(self, position: int, failure: Failure, quarantine: bool) -> None:
        index, drops = self.indices[position], self._samples.drops
        drops.record(position, index, self._pass_number, failure, in_step=True, quarantine=quarantine)


class DivisibleRows:
    """Of a stream, which cannot be asked for a sample again. So rows are taken out of the collated batch."""

    can_quarantine = False
    """In the next epoch, another sample may have this number."""

    def __init__(self, whole: MicroBatch, positions: Sequence[int], drops: Drops, pass_number: int) -> None:
        self._whole, self._drops, self._pass_number = whole, drops, pass_number
        self.indices: Mapping[int, Any] = dict(zip(positions, whole.indices, strict=True))

    def has_failed_before(self, position: int) -> bool:
        return False

    def load(self, positions: Sequence[int], variant: int = 0) -> MicroBatch:
        row_of = {position: row for row, position in enumerate(self.indices)}
        return select_rows(self._whole, [row_of[position] for position in positions])

    def load_others(self, apart_from: Container[str]) -> None:
        return None

    def drop(self, position: int, failure: Failure, quarantine: bool) -> None:
        number = self.indices[position]
        self._drops.record(position, number, self._pass_number, failure, in_step=True, is_stream=True)


def has_one_row_per_sample(collate_fn: object, batch_size: int | None) -> bool:
    """Another `collate_fn` may lay the samples out in any way, and a stream without a batch size may too."""
    return collate_fn is default_collate and batch_size is not None


def select_rows(micro: MicroBatch, rows: list[int]) -> MicroBatch:
    """What `default_collate` would have made of these samples."""

    def is_column(value: Any) -> bool:
        is_text = isinstance(value, list | tuple) and bool(value) and isinstance(value[0], str | bytes)
        return is_text or torch.is_tensor(value)

    def select(column: Any) -> Any:
        return column[rows] if torch.is_tensor(column) else type(column)(column[row] for row in rows)

    data = map_batch(micro.data, is_column, select)
    return MicroBatch(data, len(rows), micro.slot, [micro.indices[row] for row in rows])
