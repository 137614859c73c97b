"""The vote: each rank reports on its step, and all of them get the merged report before anything lasting changes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hardy.data.batch import Drop
from hardy.distributed.context import RunContext
from hardy.errors import HardyError
from hardy.progress import Phase
from hardy.records import from_json, to_json
from hardy.step.errors import StepError


@dataclass
class StepReport:
    error: StepError | None = None
    weight: float = 0.0
    has_own_weight: bool = False
    """Whether the step returned a "weight"."""
    sums: dict[str, list[float]] = field(default_factory=dict)
    """For each metric, its weighted sum and its weight."""
    unused: list[int] = field(default_factory=list)
    """Parameters that no rank has used."""
    drops: list[Drop] = field(default_factory=list)
    buffers_resized: bool = False
    stop: HardyError | None = None
    """A request to stop after this step."""
    save_due_or_failed: bool = False
    snapshot_due: bool = False
    """On all ranks."""

    @property
    def means(self) -> dict[str, float]:
        return {name: total / weight for name, (total, weight) in self.sums.items()}

    def merged(self, other: "StepReport") -> "StepReport":
        sums = other.sums | self.sums
        for name in self.sums.keys() & other.sums.keys():
            (total, weight), (other_total, other_weight) = self.sums[name], other.sums[name]
            sums[name] = [total + other_total, weight + other_weight]
        return StepReport(
            error=self.error.merged(other.error) if self.error and other.error else self.error or other.error,
            weight=self.weight + other.weight,
            has_own_weight=self.has_own_weight or other.has_own_weight,
            sums=sums,
            unused=sorted(set(self.unused).intersection(other.unused)) if self.unused else [],
            drops=self.drops + other.drops,
            buffers_resized=self.buffers_resized or other.buffers_resized,
            stop=self.stop or other.stop,
            save_due_or_failed=self.save_due_or_failed or other.save_due_or_failed,
            snapshot_due=self.snapshot_due and other.snapshot_due,
        )


class Vote:
    """Merges the ranks' reports. Whatever depends on a clock or a signal passes through it, so all act the same."""

    def __init__(
        self,
        context: RunContext,
        save_due_or_failed: Callable[[], bool] = lambda: False,
        snapshot_due: Callable[[], bool] = lambda: False,
    ) -> None:
        self._peers, self._activity, self._stops = context.peers, context.activity, context.stops
        self._save_due_or_failed, self._snapshot_due = save_due_or_failed, snapshot_due

    def __call__(self, report: StepReport) -> StepReport:
        report.stop = self._stops.pending() or report.stop
        report.save_due_or_failed, report.snapshot_due = self._save_due_or_failed(), self._snapshot_due()
        if self._peers.size > 1:
            self._activity.enter(Phase.REDUCE)
            report = self._peers.reduce("vote", report, StepReport.merged, _encode, _decode)
        self._activity.unvoted_error = None
        return report


# Every step sends a report, and the usual one holds only plain values.
_NESTED = frozenset(("error", "drops", "stop"))


def _encode(report: StepReport) -> Any:
    given = {name: value for name, value in vars(report).items() if value}
    return given if _NESTED.isdisjoint(given) else to_json(given)


def _decode(data: dict[str, Any]) -> StepReport:
    return StepReport(**data) if _NESTED.isdisjoint(data) else from_json(StepReport, data)
