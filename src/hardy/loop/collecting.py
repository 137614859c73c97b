"""`self.collect`: putting the values of all ranks' validation steps in order, with each sample once."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch

from hardy.data.batch import Layout, MicroBatch, Unit, plain_index
from hardy.errors import Failed
from hardy.parallel.strategy import Strategy
from hardy.step.collected import Rows


class _Part(NamedTuple):
    """One micro-batch's values."""

    place: int
    indices: list[Any]
    """One for each row, or one for all of them if the dataset makes its own batches."""
    rows: Rows


class Collection:
    """What this rank has collected in one pass over one loader."""

    def __init__(self, layout: Layout) -> None:
        self._is_batched = layout.unit is Unit.SAMPLES or layout.batch_size is not None
        # Elsewhere an index means something only to one rank or one worker.
        self._has_global_indices = layout.unit is not Unit.STREAM_BATCHES and not layout.sharded
        self._padded_size = layout.batch_size if layout.unit is Unit.STREAM_BATCHES else None
        """`replace_dropped` fills a stream's short batch with repeats that have no indices."""
        self._parts: dict[str, list[_Part]] = {}

    def add(self, collected: Mapping[str, Rows], micro: MicroBatch, place: int) -> None:
        """Raises before it keeps anything."""
        indices, parts = plain_index(list(micro.indices)), {}
        is_one_for_each = self._is_batched or len(indices) > 1
        for name, rows in collected.items() if micro.size else ():
            if not is_one_for_each:
                parts[name] = _Part(place, indices, rows)
            elif len(rows) in (len(indices), self._padded_size):  # Those that only pad the batch come last.
                parts[name] = _Part(place, indices[: micro.size], rows[: micro.size])
            else:
                raise Failed(
                    f"self.collect({name!r}, ...) got {len(rows)} values for a batch of {len(indices)} samples. "
                    "Give one entry for each sample: a list may hold tensors of any lengths."
                )
        for name, part in parts.items():
            self._parts.setdefault(name, []).append(part)

    def gather(self, names: list[str], strategy: Strategy) -> dict[str, Rows]:
        """It is a collective. `names` are those of all ranks."""
        return {
            name: self._join(list(chain(*strategy.gather_objects(self._parts.pop(name, [])))))
            for name in names
        }

    @property
    def names(self) -> list[str]:
        return list(self._parts)

    def _join(self, parts: list[_Part]) -> Rows:
        parts.sort(key=lambda part: part.place)
        rows = _concatenate([part.rows for part in parts])
        if not self._has_global_indices:
            return rows
        first: dict[tuple[Any, int], int] = {}
        keys = chain.from_iterable(map(_keys, parts))
        for number, key in enumerate(keys):  # A sampler or `replace_dropped` may have repeated a sample.
            first.setdefault(key, number)
        is_numbered = all(type(index) is int for index, _ in first)
        order = [first[key] for key in (sorted(first) if is_numbered else first)]
        return rows[order] if isinstance(rows, torch.Tensor) else [rows[number] for number in order]


def _keys(part: _Part) -> list[tuple[Any, int]]:
    indices = [index if type(index) is int else repr(index) for index in part.indices]
    if len(indices) == len(part.rows):
        return [(index, 0) for index in indices]
    return [(indices[0], row) for row in range(len(part.rows))]


def _concatenate(parts: list[Rows]) -> Rows:
    """One tensor, or a list if the batches differ in shape, as padded sequences do."""
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    if len(tensors) == len(parts) and len({tensor.shape[1:] for tensor in tensors}) == 1:
        return torch.cat(tensors)
    return [row for part in parts for row in part]
