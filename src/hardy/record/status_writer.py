"""Rank 0's picture of the run, as written to status.json."""

import json
import threading
import time
from collections import deque
from typing import Any

from hardy.progress import Progress
from hardy.storage import Folder
from hardy.text import redact


def beat_seconds(run: Folder) -> float:
    return 1.0 if run.is_local else 5.0


class StatusWriter:
    def __init__(self, run: Folder, progress: Progress, known: dict[str, Any]) -> None:
        """`known` is what the run's status was, updated with the facts of this attempt."""
        self._run, self._progress = run, progress
        self.facts: dict[str, Any] = {"step": 0, "epoch": 0, "total_steps": None, "metrics": {}, "best": None}
        self.facts |= {"checkpoint": None, "checkpoint_step": None, "inexact_from": None}
        self.facts |= {"skipped_samples": 0, "skipped_steps": 0, "restarts": {}}
        self.facts |= known | {"state": "running", "reason": None, "beat": 0, "seconds_per_step": None}
        self.facts["beat_seconds"] = beat_seconds(run)
        self._monitor: str | None = None
        self._is_following = False
        self._recent: deque[tuple[float, int]] = deque(maxlen=60)
        self._writing = threading.Lock()

    def follow_progress(self, monitor: str | None) -> None:
        """Until the state is restored, the last attempt's figures are the true ones."""
        self._monitor, self._is_following = monitor, True

    def refresh(self) -> dict[str, Any]:
        progress = self._progress
        if self._is_following:
            for name in ("step", "epoch", "skipped_samples", "skipped_steps", "inexact_from"):
                self.facts[name] = getattr(progress, name)
            self.facts["metrics"] = progress.metrics.copy()
            best = {"metric": self._monitor, "value": progress.best_value, "step": progress.best_step}
            self.facts["best"] = None if progress.best_step is None else best
            self._measure_pace(progress.step)
        return self.facts

    def _measure_pace(self, step: int) -> None:
        if not self._recent or step != self._recent[-1][1]:
            self._recent.append((time.monotonic(), step))
        (then, first), (now, last) = self._recent[0], self._recent[-1]
        if last > first:
            self.facts["seconds_per_step"] = (now - then) / (last - first)

    def write(self, state: str = "running", reason: str | None = None) -> None:
        with self._writing:
            if state == "running" != self.facts["state"]:
                return  # A late heartbeat must not bring an ended run back to life.
            status = self.refresh()
            status |= {"state": state, "reason": reason and redact(reason), "time": time.time()}
            status["beat"] += 1
            self._run.write("status.json", json.dumps(status, indent=1).encode(), sync=state != "running")
