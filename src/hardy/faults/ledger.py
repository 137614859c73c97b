"""The skips that a run has decided on. They are replayed on resume, so that a crash changes none of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

DECISIONS = ("sample_dropped", "sample_quarantined", "step_skipped")


def standing_decisions(events: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The decisions among `events`, less those that were withdrawn or made under another config."""
    # Within an attempt the ranks' clocks cannot order events, but their kinds can.
    stage = {"start": 0, "skips_withdrawn": 2}
    standing: list[Mapping[str, Any]] = []
    for event in sorted(events, key=lambda event: (event["attempt"], stage.get(event["kind"], 1))):
        if event["kind"] in DECISIONS:
            standing.append(event)
        elif event["kind"] == "skips_withdrawn":
            standing = [kept for kept in standing if kept["step"] < event["step"]]
        elif event["kind"] == "start" and event.get("fresh"):
            standing = []
    return standing


@dataclass
class Ledger:
    dropped: defaultdict[tuple[str, int], dict[int, str]] = field(default_factory=lambda: defaultdict(dict))
    """By loader and pass, then by position: why. A pass is an epoch, or the step of a validation."""
    quarantined: set[tuple[str, str]] = field(default_factory=set)
    """The loader and index of each sample that must never be touched again."""
    skipped: dict[tuple[int, int | None], str] = field(default_factory=dict)
    """By step and part, where None is every part: why."""

    def add(self, decision: Mapping[str, Any], rank: int) -> None:
        if decision["kind"] == "step_skipped":
            if decision["loader"] == "train":
                self.skipped[decision["step"], decision["part"]] = decision["cause"]
        elif decision["shard"] in (None, rank):
            loader = decision["loader"]
            self.dropped[loader, decision["pass"]][decision["position"]] = decision["summary"]
            if decision["kind"] == "sample_quarantined":
                self.quarantined.add((loader, str(decision["indices"][0])))

    def why_skipped(self, step: int, part: int) -> str | None:
        return self.skipped.get((step, None), self.skipped.get((step, part))) if self.skipped else None
