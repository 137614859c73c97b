"""Reading a run's metrics: the values that count, and the steps that were redone."""

import math
import re
from array import array
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from hardy.rundir.events import Event, RollbackEvent, StartEvent
from hardy.rundir.journal import Row, read_rows
from hardy.rundir.storage import Folder

_JOURNAL = re.compile(r"(\d+)-rank(\d+)-\d+\.jsonl")


@dataclass
class Curve:
    """One metric's values by step, in arrays, because a run may have millions of points."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))

    def add(self, step: int, value: float) -> None:
        if self.steps and self.steps[-1] == step:
            self.values[-1] = value
        else:
            self.steps.append(step)
            self.values.append(value)

    def rewind(self, step: int) -> None:
        kept = bisect_right(self.steps, step)
        del self.steps[kept:], self.values[kept:]


@dataclass
class StepRange:
    """Steps that one attempt took without going back, and when it finished each."""

    attempt: int
    began: float
    finished: Curve = field(default_factory=Curve)


@dataclass(frozen=True)
class Redone:
    attempt: int
    began: float
    ended: float
    steps: int


class Metrics:
    """Replays the journals. Where the run went back, what it had done from there on is forgotten."""

    def __init__(self, run: Folder, events: list[Event]) -> None:
        self.curves: defaultdict[str, Curve] = defaultdict(Curve)
        self.redone: list[Redone] = []
        self.last: dict[int, Row] = {}
        """Each attempt's last row."""
        self._ranges: list[StepRange] = []
        journals = defaultdict(list)
        for name in (run / "metrics").names():
            if match := _JOURNAL.fullmatch(name):
                journals[int(match[1])].append((int(match[2]), name))
        restarts = defaultdict(list)
        for event in sorted(events, key=lambda event: event.time):
            if isinstance(event, StartEvent | RollbackEvent):
                restarts[event.attempt].append(event)
        for attempt in sorted(journals.keys() | restarts.keys()):
            self._replay(attempt, _rows(run / "metrics", journals[attempt]), deque(restarts[attempt]))

    def _replay(self, attempt: int, rows: Iterator[Row], restarts: deque[Event]) -> None:
        for row in rows:
            step, time = row["step"], row["time"]
            while restarts and (isinstance(restarts[0], StartEvent) or restarts[0].time <= time):
                self._restart_at(restarts.popleft())
            step_range = self._ranges[-1] if self._ranges else None
            steps = step_range.finished.steps if step_range else ()
            if step_range is None or step_range.attempt != attempt or (steps and step < steps[-1]):
                self._rewind(attempt, step - 1, time)  # The event that says so was lost.
            self._ranges[-1].finished.add(step, time)
            self.last[attempt] = row
            for name, value in row.items():
                if name not in ("step", "time") and isinstance(value, int | float):
                    self.curves[name].add(step, value)
        for event in restarts:
            self._restart_at(event)

    def _restart_at(self, event: Event) -> None:
        step = event.to_step if isinstance(event, RollbackEvent) else event.step
        self._rewind(event.attempt, step, event.time)

    def _rewind(self, attempt: int, step: int, time: float) -> None:
        for curve in self.curves.values():
            curve.rewind(step)
        for step_range in self._ranges:
            steps, times = step_range.finished.steps, step_range.finished.values
            kept = bisect_right(steps, step)
            if kept < len(steps):
                began = times[kept - 1] if kept else step_range.began
                self.redone.append(Redone(step_range.attempt, began, times[-1], len(steps) - kept))
                step_range.finished.rewind(step)
        self._ranges.append(StepRange(attempt, time))


def _rows(folder: Folder, journals: list[tuple[int, str]]) -> Iterator[Row]:
    """A survivor repeats the last rows of a lost rank 0. Only those that rank 0 never wrote are new."""
    reached, written_by_others, writer = -math.inf, -math.inf, 0
    for rank, name in sorted(journals):
        if rank != writer:
            writer, written_by_others = rank, reached
        for row in read_rows(folder, name):
            if not isinstance(row.get("step"), int) or not isinstance(row.get("time"), int | float):
                continue
            if row["step"] >= written_by_others:
                reached = row["step"]
                yield row
