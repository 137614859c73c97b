"""Faults, grouped by what caused them."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from hardy.record.history import KILLED
from hardy.record.journal import Row
from hardy.record.report.wall_time import AttemptSpan

RECOVERED, LOST, RESTARTED = "Recovered", "Skipped or rolled back", "Attempt ended"
_ROUTINE = ("start", "checkpoint", "timing", "interval", "notice", "config_changed", "straggler")
_LOSSES = ("sample_dropped", "sample_quarantined", "step_skipped", "step_split", "rollback")


@dataclass(frozen=True)
class Cause:
    title: str
    outcomes: Counter[str]
    """Kind of event -> how often."""
    effect: str
    """The gravest of `RESTARTED`, `LOST` and `RECOVERED`."""
    steps: list[int]
    ranks: list[int]
    samples: dict[str, list[object]]
    """By loader."""
    message: str
    traceback: str


def fault_events(events: list[Row], spans: list[AttemptSpan]) -> list[Row]:
    faults = [event for event in events if event["kind"] not in _ROUTINE and event.get("state") != "finished"]
    ended = {event["attempt"] for event in events if event["kind"] == "end"}
    for span in spans:
        if span.ending == KILLED and span.number not in ended:
            faults.append({"kind": "end", "step": span.last_step, "message": KILLED})
    return faults


def effect_of(event: Row) -> str:
    if event["kind"] in ("end", "hang"):
        return RESTARTED
    return LOST if event["kind"] in _LOSSES else RECOVERED


def group_by_cause(faults: list[Row]) -> list[Cause]:
    groups = defaultdict(list)
    for event in faults:
        # Messages differ in their numbers, so without a cause the kind is what events have in common.
        fallback = event.get("message", "") if event["kind"] == "end" else event["kind"].replace("_", " ")
        groups[event.get("cause") or fallback[:1].upper() + fallback[1:]].append(event)
    causes = [_summarise(title, events) for title, events in groups.items()]
    return sorted(causes, key=lambda cause: (_gravity(cause.effect), -cause.outcomes.total()))


def _gravity(effect: str) -> int:
    return (RESTARTED, LOST, RECOVERED).index(effect)


def _summarise(title: str, events: list[Row]) -> Cause:
    samples: defaultdict[str, dict[str, object]] = defaultdict(dict)
    for event in events:
        for index in event.get("indices") or ():
            samples[event.get("loader", "train")][str(index)] = index
    gravest = min(events, key=lambda event: _gravity(effect_of(event)))
    ranks = {event.get("culprit" if event["kind"] == "end" else "rank") for event in events}
    details = (event.get("traceback") or event.get("stacks") for event in [gravest, *events])
    # A cause has its numbers masked. "Rank 1 died." says more, if that is what happened every time.
    endings = {event.get("message", "").partition("\n")[0] for event in events if event["kind"] == "end"}
    return Cause(
        title=endings.pop() if len(endings) == 1 and "#" in title else title,
        outcomes=Counter(event["kind"] for event in events),
        effect=effect_of(gravest),
        steps=sorted({event["step"] for event in events}),
        ranks=sorted(rank for rank in ranks if rank is not None),
        samples={loader: list(indices.values()) for loader, indices in samples.items()},
        message=gravest.get("message", ""),
        traceback=str(next(filter(None, details), "")),
    )
