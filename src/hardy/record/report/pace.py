"""Step time by rank and host. Every rank's step is equally long; a straggler spends less of it waiting."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from hardy.record.journal import Row
from hardy.record.report.wall_time import last_timings

_SLOWER_BY = 1.5
_LEAST_LOSS_SECONDS = 0.25


@dataclass
class Pace:
    """Sums over all the attempts in which this rank was on this host."""

    rank: int
    host: str
    steps: int = 0
    data: float = 0.0
    compute: float = 0.0
    waiting: float = 0.0
    usual: float = 0.0
    """What the median other rank spent on data and compute in the same steps."""

    @property
    def ratio(self) -> float:
        return (self.data + self.compute) / self.usual if self.usual else 1.0

    @property
    def is_straggler(self) -> bool:
        return self.ratio >= _SLOWER_BY and self.data + self.compute - self.usual >= _LEAST_LOSS_SECONDS


def paces(events: list[Row]) -> list[Pace]:
    by_attempt = defaultdict(list)
    for timing in _without_warm_up(events):
        if timing["steps"] > 0:
            by_attempt[timing["attempt"]].append(timing)
    found: dict[tuple[int, str], Pace] = {}
    for timings in by_attempt.values():
        # Per step, since a killed rank's last report is older than the others'.
        busy = [
            (timing["seconds"].get("data", 0.0) + _compute(timing)) / timing["steps"] for timing in timings
        ]
        for index, timing in enumerate(timings):
            place = timing["rank"], timing["host"]
            pace = found.setdefault(place, Pace(*place))
            pace.steps += timing["steps"]
            pace.data += timing["seconds"].get("data", 0.0)
            pace.compute += _compute(timing)
            pace.waiting += timing["seconds"].get("reduce", 0.0)
            pace.usual += median(busy[:index] + busy[index + 1 :] or busy) * timing["steps"]
    return [found[place] for place in sorted(found)]


def _without_warm_up(events: list[Row]) -> Iterator[Row]:
    """The first step compiles and tunes. A rank killed soon after it would look like a straggler."""
    firsts = last_timings([event for event in events if event.get("steps") == 1])
    warm_ups = {(first["attempt"], first["rank"]): first for first in firsts}
    for timing in last_timings(events):
        first = warm_ups.get((timing["attempt"], timing["rank"]), {"steps": 0, "seconds": {}})
        seconds = {
            phase: total - first["seconds"].get(phase, 0) for phase, total in timing["seconds"].items()
        }
        yield timing | {"steps": timing["steps"] - first["steps"], "seconds": seconds}


def _compute(timing: Row) -> float:
    return sum((timing["seconds"].get(phase, 0.0) for phase in ("forward", "backward", "update")), 0.0)
