"""Faults, grouped by what caused them."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from hardy.errors import RunState
from hardy.reporting.html.wall_time import AttemptSpan
from hardy.rundir.events import EndEvent, Event, EventKind
from hardy.rundir.history import KILLED

RECOVERED, LOST, RESTARTED = "Recovered", "Skipped or rolled back", "Attempt ended"
_ROUTINE = (
    EventKind.START, EventKind.CHECKPOINT, EventKind.TIMING, EventKind.INTERVAL, EventKind.NOTICE,
    EventKind.CONFIG_CHANGED, EventKind.STRAGGLER,
)  # fmt: skip
_LOSSES = (
    EventKind.SAMPLE_DROPPED, EventKind.SAMPLE_QUARANTINED, EventKind.STEP_SKIPPED, EventKind.STEP_SPLIT,
    EventKind.ROLLBACK,
)  # fmt: skip


@dataclass(frozen=True)
class Cause:
    title: str
    outcomes: Counter[str]
    """Kind of event -> how often."""
    effect: str
    """The most severe of `RESTARTED`, `LOST` and `RECOVERED`."""
    steps: list[int]
    ranks: list[int]
    samples: dict[str, list[object]]
    """By loader."""
    message: str
    traceback: str


def fault_events(events: list[Event], spans: list[AttemptSpan]) -> list[Event]:
    def is_fault(event: Event) -> bool:
        return (
            event.state is not RunState.FINISHED
            if isinstance(event, EndEvent)
            else event.kind not in _ROUTINE
        )

    kills = [EndEvent(EventKind.END, KILLED, step=span.last_step) for span in spans if span.was_killed]
    return [*filter(is_fault, events), *kills]


def effect_of(event: Event) -> str:
    if event.kind in (EventKind.END, EventKind.HANG):
        return RESTARTED
    return LOST if event.kind in _LOSSES else RECOVERED


def group_by_cause(faults: list[Event]) -> list[Cause]:
    groups = defaultdict(list)
    for event in faults:
        # Messages differ in their numbers, so without a cause the kind is what events have in common.
        fallback = event.message if isinstance(event, EndEvent) else event.kind.replace("_", " ")
        groups[event.cause or fallback[:1].upper() + fallback[1:]].append(event)
    causes = [_summarise(title, events) for title, events in groups.items()]
    return sorted(causes, key=lambda cause: (_severity(cause.effect), -cause.outcomes.total()))


def _severity(effect: str) -> int:
    return (RESTARTED, LOST, RECOVERED).index(effect)


def _summarise(title: str, events: list[Event]) -> Cause:
    samples: defaultdict[str, dict[str, object]] = defaultdict(dict)
    for event in events:
        for index in event.indices or ():
            samples[event.loader or "train"][str(index)] = index
    worst = min(events, key=lambda event: _severity(effect_of(event)))
    ranks = {event.culprit if isinstance(event, EndEvent) else event.rank for event in events}
    details = (event.traceback or event.stacks for event in [worst, *events])
    # A cause has its numbers masked. The message says more, if it was the same every time.
    reasons = {event.message.partition("\n")[0] for event in events if isinstance(event, EndEvent)}
    return Cause(
        title=reasons.pop() if len(reasons) == 1 and "#" in title else title,
        outcomes=Counter(event.kind.value for event in events),
        effect=effect_of(worst),
        steps=sorted({event.step for event in events}),
        ranks=sorted(rank for rank in ranks if rank is not None),
        samples={loader: list(indices.values()) for loader, indices in samples.items()},
        message=worst.message,
        traceback=str(next(filter(None, details), "")),
    )
