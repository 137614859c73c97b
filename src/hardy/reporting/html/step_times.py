"""Step time by rank and host. Every rank's step is equally long; a straggler spends less of it waiting."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median

from hardy.progress import Phase
from hardy.reporting.html.wall_time import last_timings
from hardy.rundir.events import Event, EventKind, TimingEvent

_SLOWER_BY = 1.5
_LEAST_LOSS_SECONDS = 0.25


@dataclass
class StepTimes:
    """Sums over all the attempts in which this rank was on this host."""

    rank: int
    host: str
    steps: int = 0
    data: float = 0.0
    compute: float = 0.0
    waiting: float = 0.0
    compared_steps: int = 0
    """Those of attempts in which another rank has reported too. A killed rank may not have."""
    own: float = 0.0
    """What this rank spent on data and compute in those steps."""
    usual: float = 0.0
    """What the median other rank did."""

    @property
    def ratio(self) -> float:
        return self.own / self.usual if self.usual else 1.0

    @property
    def is_straggler(self) -> bool:
        return self.ratio >= _SLOWER_BY and self.own - self.usual >= _LEAST_LOSS_SECONDS


def step_times_by_rank(events: list[Event]) -> list[StepTimes]:
    by_attempt = defaultdict(list)
    for timing in _without_warm_up(events):
        if timing.steps > 0:
            by_attempt[timing.attempt].append(timing)
    found: dict[tuple[int, str], StepTimes] = {}
    for timings in by_attempt.values():
        # Per step, since a killed rank's last report is older than the others'.
        busy = [(timing.seconds.get(Phase.DATA, 0.0) + _compute(timing)) / timing.steps for timing in timings]
        for index, timing in enumerate(timings):
            place = timing.rank or 0, timing.host
            times = found.setdefault(place, StepTimes(*place))
            times.steps += timing.steps
            times.data += timing.seconds.get(Phase.DATA, 0.0)
            times.compute += _compute(timing)
            times.waiting += timing.seconds.get(Phase.REDUCE, 0.0)
            if others := busy[:index] + busy[index + 1 :]:
                times.compared_steps += timing.steps
                times.own += busy[index] * timing.steps
                times.usual += median(others) * timing.steps
    return [found[place] for place in sorted(found)]


def _without_warm_up(events: list[Event]) -> Iterator[TimingEvent]:
    """Leave out the first step, which compiles and tunes. A rank killed soon after would look like a straggler."""
    timings = [event for event in events if isinstance(event, TimingEvent)]
    firsts = {(t.attempt, t.rank): t for t in last_timings(t for t in timings if t.steps == 1)}
    for timing in last_timings(timings):
        first = firsts.get((timing.attempt, timing.rank), TimingEvent(EventKind.TIMING))
        seconds = {phase: total - first.seconds.get(phase, 0) for phase, total in timing.seconds.items()}
        yield replace(timing, steps=timing.steps - first.steps, seconds=seconds)


def _compute(timing: TimingEvent) -> float:
    return sum(
        (timing.seconds.get(phase, 0.0) for phase in (Phase.FORWARD, Phase.BACKWARD, Phase.UPDATE)), 0.0
    )
