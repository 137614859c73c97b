"""What a new attempt needs to know from the events of the earlier ones."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import compress

from hardy.faults.restarts import Attempt
from hardy.faults.skip_log import DroppedSample, SkippedStep
from hardy.rundir.crash_traceback import read_crash_traceback
from hardy.rundir.event_index import EventIndex
from hardy.rundir.events import (
    DropEvent,
    EndEvent,
    Event,
    EventKind,
    SkipEvent,
    StartEvent,
    TimingEvent,
    last_of,
)
from hardy.rundir.in_flight import InFlightStep
from hardy.rundir.storage import Folder

KILLED = "Killed without warning."


def read_attempts(run: Folder, events: list[Event], before: int) -> list[Attempt]:
    by_attempt = defaultdict(list)
    for event in events:
        by_attempt[event.attempt].append(event)
    return [_summarise(run, number, by_attempt[number]) for number in range(1, before)]


def _summarise(run: Folder, number: int, events: list[Event]) -> Attempt:
    start, end, timing = last_of(StartEvent, events), last_of(EndEvent, events), last_of(TimingEvent, events)
    crashed = end is None or end.crashed
    times = [event.time for event in events] or [0.0]
    crash_traceback = read_crash_traceback(run, number) if crashed else ""
    signal = crash_traceback.partition("\n")[0].removeprefix("Fatal Python error: ")
    return Attempt(
        number=number,
        state=end.state if end else None,
        crashed=crashed,
        cause=f"{signal}." if signal else (end.cause if end else None) or KILLED,
        reason=f"{end.message if end else KILLED}\n{crash_traceback}".strip(),
        ended_at_step=end.step if end else None,
        alarm=end.alarm if end else None,
        died_in=end.died_in if end else InFlightStep.read(run, number),
        updates_at_start=start.updates if start else None,
        seconds=max(times) - min(times),
        first_step_seconds=(timing.first_step if timing else None) or 0.0,
        crash_traceback=crash_traceback,
        culprit=end.culprit if end else None,
        snapshot=start.snapshot if start else None,
    )


def skips_ahead_of(step: int, index: EventIndex) -> tuple[list[DroppedSample], list[SkippedStep]]:
    """The skips in force that a run may meet from `step` on."""
    return skips_in_force(index.key_events() + index.skip_events(step))


@dataclass(frozen=True)
class Quarantined:
    """Samples that were quarantined alike. There may be too many for a `DroppedSample` each."""

    common: DroppedSample
    """What they share. Its label, its place in the run and its failure's summary mean nothing."""
    labels: list[str]
    steps: list[int]
    """The step at which each was quarantined."""


def quarantines_in_force(index: EventIndex) -> Iterator[Quarantined]:
    """Every quarantine that `skips_in_force` would keep, however old."""
    events = index.key_events()
    fresh = max((e.attempt for e in events if isinstance(e, StartEvent) and e.fresh), default=0)
    reverts = [event for event in events if event.kind is EventKind.SKIPS_REVERTED]
    for common, labels, steps in index.quarantines():
        if common.attempt >= fresh:
            end = min((e.step for e in reverts if e.attempt >= common.attempt), default=math.inf)
            kept = [step < end for step in steps]
            yield Quarantined(common.decision, list(compress(labels, kept)), list(compress(steps, kept)))


def skips_in_force(events: Iterable[Event]) -> tuple[list[DroppedSample], list[SkippedStep]]:
    """The recorded skips, less those that were reverted or were made before a fresh start."""
    # Within an attempt the ranks' clocks cannot order events, but their kinds can.
    order = {EventKind.START: 0, EventKind.SKIPS_REVERTED: 2}
    kept: list[Event] = []
    for event in sorted(events, key=lambda event: (event.attempt, order.get(event.kind, 1))):
        if isinstance(event, DropEvent | SkipEvent):
            kept.append(event)
        elif event.kind is EventKind.SKIPS_REVERTED:
            kept = [earlier for earlier in kept if earlier.step < event.step]
        elif isinstance(event, StartEvent) and event.fresh:
            kept = []
    drops = [event.decision for event in kept if isinstance(event, DropEvent)]
    steps = [SkippedStep(e.step, e.part) for e in kept if isinstance(e, SkipEvent) and e.loader == "train"]
    return drops, steps
