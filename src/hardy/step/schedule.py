"""Stepping the learning-rate schedulers, and bringing new ones to where the old ones stood."""

import copy
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Scheduled:
    scheduler: Any
    interval: str
    frequency: int
    monitor: str | None


class Schedule:
    def __init__(self, scheduled: list[Scheduled]) -> None:
        self._scheduled = scheduled
        self._ticks: Counter[str] = Counter()
        self._history: list[list[Any]] = []
        """Runs of ticks: the interval, how many, and the metrics that plateau schedulers saw."""
        self._as_configured = copy.deepcopy(self._scheduler_states())
        for entry in scheduled:
            if optimizer := getattr(entry.scheduler, "optimizer", None):
                optimizer._opt_called = True  # A skipped first step is not the mistake that torch warns of.

    def drives(self, optimizer: object) -> bool:
        return any(getattr(entry.scheduler, "optimizer", None) is optimizer for entry in self._scheduled)

    @property
    def monitors(self) -> list[str]:
        return [entry.monitor for entry in self._scheduled if entry.monitor]

    def tick(self, interval: str, metrics: Mapping[str, float]) -> None:
        self._ticks[interval] += 1
        seen = {}
        for entry in self._scheduled:
            if entry.interval != interval or self._ticks[interval] % entry.frequency:
                continue
            if entry.monitor is None:
                entry.scheduler.step()
            elif entry.monitor in metrics:
                seen[entry.monitor] = metrics[entry.monitor]
                entry.scheduler.step(seen[entry.monitor])
        if self._history and self._history[-1][::2] == [interval, seen]:
            self._history[-1][1] += 1
        elif interval == "step" or any(entry.interval == interval for entry in self._scheduled):
            self._history.append([interval, 1, seen])

    def _scheduler_states(self) -> list[Any]:
        return [entry.scheduler.state_dict() for entry in self._scheduled]

    def state_dict(self) -> dict[str, Any]:
        kinds = [type(entry.scheduler).__name__ for entry in self._scheduled]
        return {"kinds": kinds, "schedulers": self._scheduler_states(), "history": self._history}

    def fits(self, saved: Mapping[str, Any]) -> bool:
        return bool(saved["kinds"] == [type(entry.scheduler).__name__ for entry in self._scheduled])

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._load(saved["schedulers"])
        self._history = copy.deepcopy(saved["history"])
        self._ticks = Counter()
        for interval, count, _ in self._history:
            self._ticks[interval] += count

    def replay(self, saved: Mapping[str, Any]) -> None:
        """Run the schedulers as now configured through the saved run's ticks.

        Loading their state would bring back the old learning rate and the old length.
        """
        self._load(self._as_configured)
        self._ticks, self._history = Counter(), []
        for interval, count, metrics in saved["history"]:
            for _ in range(count):
                self.tick(interval, metrics)
        if self.fits(saved):  # Parameter groups that were added on the way keep their entries.
            for entry, old in zip(self._scheduled, saved["schedulers"], strict=True):
                for name in ("base_lrs", "min_lrs"):
                    if isinstance(values := getattr(entry.scheduler, name, None), list):
                        values += old.get(name, [])[len(values) :]

    def _load(self, states: list[Any]) -> None:
        for entry, state in zip(self._scheduled, copy.deepcopy(states), strict=True):
            entry.scheduler.load_state_dict(state)
