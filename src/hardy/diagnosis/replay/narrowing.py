"""From a batch that fails to the fewest samples that still fail in the same way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hardy.faults.failures import Failure

MOST_GROUPS = 8
_MOST_PROBES = 300

Offsets = tuple[int, ...]


@dataclass(frozen=True)
class Culprits:
    offsets: Offsets
    """These fail together. If the search was not cut short, none of them can be left out."""
    failure: Failure
    as_run: Offsets
    """The same, with any repeats that the step needed."""


@dataclass(frozen=True)
class Narrowed:
    groups: list[Culprits]
    rest: Offsets
    is_rest_working: bool


def narrow(offsets: Sequence[int], probe: Callable[[Offsets], Failure | None]) -> Narrowed:
    search, groups, rest = _Search(probe, len(offsets)), list[Culprits](), tuple(offsets)
    while rest and (failure := search.failure_of(rest, groups)):
        if len(groups) == MOST_GROUPS:
            return Narrowed(groups, rest, is_rest_working=False)
        found = tuple(sorted(search.least((), rest, failure)))
        groups.append(search.same_failure(found, failure) or Culprits(found, failure, rest))
        rest = tuple(offset for offset in rest if offset not in found)
    return Narrowed(groups, rest, is_rest_working=True)


class _Search:
    """A search by halves. A part that fails for being small, as under batch norm, is filled up with repeats."""

    def __init__(self, probe: Callable[[Offsets], Failure | None], size: int) -> None:
        self._probe, self._size = probe, size
        self._known: dict[Offsets, Failure | None] = {}

    def _try(self, offsets: Offsets) -> Failure | None:
        if offsets not in self._known:
            self._known[offsets] = self._probe(offsets)
        return self._known[offsets]

    def _filled(self, offsets: Offsets) -> Offsets:
        return (offsets * self._size)[: self._size]

    def failure_of(self, offsets: Offsets, earlier: list[Culprits]) -> Failure | None:
        failure = self._try(offsets)
        is_new = failure and all(failure.signature != group.failure.signature for group in earlier)
        return self._try(self._filled(offsets)) if is_new else failure

    def same_failure(self, offsets: Offsets, wanted: Failure) -> Culprits | None:
        as_run = offsets = tuple(sorted(offsets))
        if len(self._known) >= _MOST_PROBES and offsets not in self._known:
            return None
        if (failure := self._try(offsets)) and failure.signature != wanted.signature:
            failure = self._try(as_run := self._filled(offsets))
        return (
            Culprits(offsets, failure, as_run) if failure and failure.signature == wanted.signature else None
        )

    def least(self, kept: Offsets, candidates: Offsets, wanted: Failure) -> Offsets:
        """The candidates that `kept` needs in order to fail. For k of n it takes about k log n probes."""
        if len(candidates) == 1:
            return candidates
        first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        for half in (first, second):
            if self.same_failure(kept + half, wanted):
                return self.least(kept, half, wanted)
        of_second = self.least(kept + first, second, wanted)
        return self.least(kept + of_second, first, wanted) + of_second
