"""The samples and steps that a run has decided to leave out. A resumed run repeats these decisions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from hardy.faults.failures import Failure


@dataclass(frozen=True)
class DroppedSample:
    loader: str
    pass_number: int
    """The epoch, or for a validation loader the step at which it ran."""
    position: int
    label: str
    """Its index, as text."""
    failure: Failure
    is_quarantined: bool = False
    shard: int | None = None
    """The data-parallel rank, if each has data of its own."""


@dataclass(frozen=True)
class SkippedStep:
    step: int
    part: int | None
    """Which of the batch's updates. None for all."""


class SkipLog:
    def __init__(self, drops: Iterable[DroppedSample] = (), steps: Iterable[SkippedStep] = ()) -> None:
        self._dropped: defaultdict[tuple[str, int], dict[int, DroppedSample]] = defaultdict(dict)
        self.quarantined: set[tuple[str, str]] = set()
        """The loader and label of each sample that must never be loaded again."""
        self._steps = set(steps)
        for drop in drops:
            self.drop_sample(drop)

    def drop_sample(self, drop: DroppedSample) -> None:
        self._dropped[drop.loader, drop.pass_number][drop.position] = drop
        if drop.is_quarantined:
            self.quarantined.add((drop.loader, drop.label))

    def dropped(self, loader: str, pass_number: int) -> Mapping[int, DroppedSample]:
        """The samples dropped from one pass, by position."""
        return self._dropped.get((loader, pass_number), {})

    def skip_step(self, step: int, part: int | None = None) -> None:
        self._steps.add(SkippedStep(step, part))

    def is_skipped(self, step: int, part: int) -> bool:
        return bool(self._steps) and not self._steps.isdisjoint(
            (SkippedStep(step, None), SkippedStep(step, part))
        )
