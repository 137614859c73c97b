"""Dividing a global batch among ranks and micro-batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hardy.distributed.placement import DataRank


class Slot(NamedTuple):
    """One micro-batch, before it is loaded."""

    number: int
    """Its place in the global batch."""
    positions: Sequence[int]
    """Each sample's place in the epoch."""
    indices: Sequence[Any]
    padding: int = 0
    """How many of the last samples are repeats, there only to keep the ranks' shapes equal."""


def even_part(total: int, parts: int, part: int) -> range:
    """Sizes differ by one at most, and the larger parts come first."""
    size, extra = divmod(total, parts)
    start = part * size + min(part, extra)
    return range(start, start + size + (part < extra))


def split_samples(
    indices: list[Any], first: int, batch_size: int, data_rank: DataRank, pad: bool
) -> list[Slot]:
    """This rank's micro-batches of at most `batch_size`, out of a global batch at position `first`."""
    total = len(indices)
    each = -(-total // (data_rank.ranks * batch_size))
    slots = []
    for turn in range(each):
        # Dealt round by round, so that the larger parts are spread over the ranks.
        number = turn * data_rank.ranks + data_rank.rank
        part = even_part(total, each * data_rank.ranks, number)
        places = range(first + part.start, first + part.stop)
        slot = Slot(number, places, indices[part.start : part.stop])
        if pad and (missing := len(even_part(total, each * data_rank.ranks, 0)) - len(part)):
            slot = Slot(number, [*places, first], [*slot.indices, indices[0]], missing)
        if slot.indices:
            slots.append(slot)
    return slots


def split_in_pairs(indices: list[Any], first: int, data_rank: DataRank) -> list[Slot]:
    """As `split_samples`, but two samples in each micro-batch, and three in the first if that leaves one over."""
    parts = max(1, len(indices) // 2)
    own = {
        number: even_part(len(indices), parts, number)
        for number in range(data_rank.rank, parts, data_rank.ranks)
    }
    return [
        Slot(number, range(first + part.start, first + part.stop), indices[part.start : part.stop])
        for number, part in own.items()
    ]


def split_batches(batches: Sequence[Sequence[Any]], first: int, data_rank: DataRank, pad: bool) -> list[Slot]:
    """This rank's part of several micro-batches that must stay whole."""
    every = []
    for number, batch in enumerate(batches):
        every.append(Slot(number, range(first, first + len(batch)), batch))
        first += len(batch)
    while pad and len(every) % data_rank.ranks:
        every.append(every[0]._replace(number=len(every), padding=len(batches[0])))
    return [slot for slot in every[data_rank.rank :: data_rank.ranks] if len(slot.indices)]


def cut(slot: Slot, pieces: int) -> list[Slot]:
    parts = [even_part(len(slot.indices), pieces, piece) for piece in range(pieces)]
    return [
        Slot(slot.number, slot.positions[p.start : p.stop], slot.indices[p.start : p.stop])
        for p in parts
        if p
    ]
