"""From a batch that fails to the fewest samples that still fail in the same way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hardy.diagnosis.replay.isolation import Trouble

MOST_GROUPS = 8
_MOST_PROBES = 300

Offsets = tuple[int, ...]


@dataclass(frozen=True)
class Culprits:
    offsets: Offsets
    """These fail together. If the search was not cut short, none of them can be left out."""
    trouble: Trouble
    as_run: Offsets
    """The same, with any repeats that the step needed."""


@dataclass(frozen=True)
class Narrowed:
    groups: list[Culprits]
    rest: Offsets
    is_rest_sound: bool


def narrow(offsets: Sequence[int], probe: Callable[[Offsets], Trouble | None]) -> Narrowed:
    search, groups, rest = _Search(probe, len(offsets)), list[Culprits](), tuple(offsets)
    while rest and (trouble := search.failure_of(rest, groups)):
        if len(groups) == MOST_GROUPS:
            return Narrowed(groups, rest, is_rest_sound=False)
        found = tuple(sorted(search.least((), rest, trouble)))
        groups.append(search.same_failure(found, trouble) or Culprits(found, trouble, rest))
        rest = tuple(offset for offset in rest if offset not in found)
    return Narrowed(groups, rest, is_rest_sound=True)


class _Search:
    """A smaller batch can fail for being small, as under batch norm. Then it is filled up with repeats."""

    def __init__(self, probe: Callable[[Offsets], Trouble | None], size: int) -> None:
        self._probe, self._size = probe, size
        self._known: dict[Offsets, Trouble | None] = {}

    def _try(self, offsets: Offsets) -> Trouble | None:
        if offsets not in self._known:
            self._known[offsets] = self._probe(offsets)
        return self._known[offsets]

    def _filled(self, offsets: Offsets) -> Offsets:
        return (offsets * self._size)[: self._size]

    def failure_of(self, offsets: Offsets, earlier: list[Culprits]) -> Trouble | None:
        trouble = self._try(offsets)
        is_new = trouble and all(trouble.signature != group.trouble.signature for group in earlier)
        return self._try(self._filled(offsets)) if is_new else trouble

    def same_failure(self, offsets: Offsets, wanted: Trouble) -> Culprits | None:
        as_run = offsets = tuple(sorted(offsets))
        if len(self._known) >= _MOST_PROBES and offsets not in self._known:
            return None
        if (trouble := self._try(offsets)) and trouble.signature != wanted.signature:
            trouble = self._try(as_run := self._filled(offsets))
        return (
            Culprits(offsets, trouble, as_run) if trouble and trouble.signature == wanted.signature else None
        )

    def least(self, kept: Offsets, candidates: Offsets, wanted: Trouble) -> Offsets:
        """The candidates that `kept` needs in order to fail. For k of n it takes about k log n probes."""
        if len(candidates) == 1:
            return candidates
        first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        for half in (first, second):
            if self.same_failure(kept + half, wanted):
                return self.least(kept, half, wanted)
        of_second = self.least(kept + first, second, wanted)
        return self.least(kept + of_second, first, wanted) + of_second
