"""Finding the samples at fault in a batch that fails, by trying parts of it."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, combinations, islice
from typing import NamedTuple

from hardy.faults.failures import Failure

MOST_PROBES = 128
_MOST_WITHOUT_SUCCESS = 14
"""Halves, quarters and eighths."""


class BadGroup(NamedTuple):
    samples: Sequence[int]
    """More than one only if the search has reached its limit."""
    failure: Failure


def separate(
    samples: Sequence[int],
    failure: Failure,
    probe: Callable[[Sequence[int], Sequence[int]], Failure | None],
    suspects: Collection[int] = (),
) -> tuple[list[int], list[BadGroup]]:
    """Split samples that fail together into those that work and those that do not.

    `probe(good, group)` tries a group, given the samples that have worked so far. Large groups come first, so
    a single sample is judged when most of its batch is known to be good. `suspects` are tried apart from the rest.
    """
    good: list[int] = []
    bad: list[BadGroup] = []
    failing, probes = deque([BadGroup(samples, failure)]), 0
    while failing and probes < (MOST_PROBES if good else _MOST_WITHOUT_SUCCESS):
        if len((whole := failing.popleft()).samples) == 1:
            bad.append(whole)
            continue
        for group in _halves(whole.samples, suspects):
            probes += 1
            if (found := probe(good, group)) is None:
                good += group
            else:
                failing.append(BadGroup(group, found))
    return good, [*bad, *failing]


def _halves(samples: Sequence[int], suspects: Collection[int]) -> tuple[Sequence[int], Sequence[int]]:
    others = [sample for sample in samples if sample not in suspects]
    if 0 < len(others) < len(samples):
        return others, [sample for sample in samples if sample in suspects]
    return samples[: len(samples) // 2], samples[len(samples) // 2 :]


def groups_to_leave_out(samples: Sequence[int], suspects: Sequence[int]) -> Iterator[list[int]]:
    """What to try a batch without: the suspects, then each sample or small group, then pairs. Never all samples."""
    size = -(-len(samples) // MOST_PROBES)
    singles = (list(samples[start : start + size]) for start in range(0, len(samples), size))
    tries = islice(chain(singles, map(list, combinations(samples, 2))), MOST_PROBES)
    return (group for group in chain([list(suspects)], tries) if 0 < len(group) < len(samples))


def fill(samples: Sequence[int], kept: Collection[int]) -> list[int]:
    """Put repeats of the kept samples in the others' places.

    The batch keeps its shape, so nothing is compiled again, and each kept sample keeps its row and its dropout.
    """
    wanted = set(kept)
    spares = [sample for sample in samples if sample in wanted]
    return [sample if sample in wanted else spares[row % len(spares)] for row, sample in enumerate(samples)]
