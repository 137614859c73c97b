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
    step: int = 0
    part: int | None = None
    """If it could be loaded and a step failed on it: which of the batch's updates. The earlier ones have used it."""


@dataclass(frozen=True)
class SkippedStep:
    step: int
    part: int | None
    """Which of the batch's updates. None for all."""


def is_lifted(drop: DroppedSample, step: int, restarted_at: int) -> bool:
    """Whether a quarantine from `step` has ended, because a person has restarted the run since.

    The sample or the step may be fixed now. If not, the sample is found again, unless that would take restarts.
    """
    return drop.part is not None and not drop.failure.kind.is_fatal and step < restarted_at


class SkipLog:
    def __init__(self, drops: Iterable[DroppedSample] = (), steps: Iterable[SkippedStep] = ()) -> None:
        self._dropped: defaultdict[tuple[str, int], dict[int, DroppedSample]] = defaultdict(dict)
        self._quarantined: defaultdict[str, dict[str, int]] = defaultdict(dict)
        self._steps = set(steps)
        for drop in drops:
            self.drop_sample(drop)

    def drop_sample(self, drop: DroppedSample) -> None:
        self._dropped[drop.loader, drop.pass_number][drop.position] = drop
        if drop.is_quarantined:
            self.quarantine(drop.loader, drop.label, drop.step)

    def dropped(self, loader: str, pass_number: int) -> Mapping[int, DroppedSample]:
        """The samples dropped from one pass, by position."""
        return self._dropped.get((loader, pass_number), {})

    def quarantine(self, loader: str, label: str, step: int) -> None:
        known = self._quarantined[loader]
        known[label] = min(step, known.get(label, step))

    def quarantined(self, loader: str) -> Mapping[str, int]:
        """By label, the step after which a sample is not loaded again. Redone steps before that still use it."""
        return self._quarantined[loader]

    def skip_step(self, step: int, part: int | None = None) -> None:
        self._steps.add(SkippedStep(step, part))

    def is_skipped(self, step: int, part: int) -> bool:
        return bool(self._steps) and not self._steps.isdisjoint(
            (SkippedStep(step, None), SkippedStep(step, part))
        )
