"""One rank's events and metrics. Trouble in writing them is reported, and never ends a run."""

import shlex
import time
from collections import Counter, deque
from collections.abc import Mapping
from typing import Any

from hardy.progress import Progress
from hardy.record.journal import Journal, Row
from hardy.record.progress_bar import say
from hardy.storage import Folder
from hardy.text import redact

_SHOWN_IN_FULL = 3
_UNFLUSHED_SECONDS = 15.0


class Recorder:
    """Until `open` is called it only prints, as for `validate()` and `hardy replay`."""

    def __init__(self, rank: int, progress: Progress) -> None:
        self._rank, self._progress = rank, progress
        self._run: Folder | None = None
        self._attempt = 0
        self._events: Journal | None = None
        self._metrics: Journal | None = None
        self._recent_rows: deque[Row] = deque(maxlen=20_000 if rank else 0)
        self._alike: Counter[tuple[str, str]] = Counter()
        self._has_complained = False
        self.unsent_rows: deque[Row] = deque(maxlen=0)
        """Metrics for the user's loggers, which replace this with a queue that keeps them."""

    def open(self, run: Folder, attempt: int) -> None:
        self._run, self._attempt = run, attempt
        stem = f"{attempt:06}-rank{self._rank}"
        self._events, self._metrics = Journal(run / "events", stem), Journal(run / "metrics", stem)

    def note(self, kind: str, message: str, *, durable: bool = False, **details: Any) -> None:
        """Record an event. A durable one is on the disk before anything that depends on it."""
        if self._events is None or self._run is None:
            return
        event = {"kind": kind, "time": time.time(), "attempt": self._attempt, "step": self._progress.step}
        if "step" not in details:
            event |= {"epoch": self._progress.epoch, "cursor": self._progress.cursor}
        event |= {"rank": self._rank, "message": message} | details
        self._events.add({key: redact(v) if isinstance(v, str) else v for key, v in event.items()})
        if durable or self._run.is_local:
            self._flush(self._events, sync=durable)

    def tell(self, kind: str, message: str, *, durable: bool = False, **details: Any) -> None:
        """Record an event and print it. Of many alike, the first few are printed, then the 10th, 100th..."""
        self.note(kind, message, durable=durable, **details)
        group = kind, details.get("cause", message)
        self._alike[group] += 1
        count = self._alike[group]
        if count <= _SHOWN_IN_FULL or str(count).rstrip("0") == "1":
            if durable and "indices" in details and self._run is not None:
                step = details.get("step", self._progress.step)
                loader = "" if details["loader"] == "train" else f" --loader {shlex.quote(details['loader'])}"
                message += (
                    f"\n  To look into it: hardy replay {shlex.quote(str(self._run))} --step {step}{loader}"
                )
            if count >= _SHOWN_IN_FULL:
                message += (
                    f"\n  That makes {count} like it on rank {self._rank}; 'hardy events' lists them all."
                )
            say(message)

    def note_once(self, kind: str, message: str, **details: Any) -> None:
        """Record durably, on rank 0 alone, a decision that all ranks have made."""
        if self._rank == 0:
            self.note(kind, message, durable=True, **details)

    def announce(self, kind: str, message: str, **details: Any) -> None:
        """Tell, on rank 0 alone, something that every rank knows."""
        if self._rank == 0:
            self.tell(kind, message, **details)

    def measure(self, step: int, values: Mapping[str, float]) -> None:
        row = {**values, "step": step, "time": time.time()}
        if self._rank:
            self._recent_rows.append(row)
        elif self._metrics is not None:
            self._metrics.add(row)
            self.unsent_rows.append(row)

    def adopt_recent_metrics(self) -> None:
        """Write the rows that a lost rank 0 may not have written. A rescued run will not redo them."""
        rows = list(self._recent_rows.copy())
        if self._metrics is not None:
            for row in rows:
                if row["time"] > rows[-1]["time"] - _UNFLUSHED_SECONDS:
                    self._metrics.add(row)

    def flush(self) -> None:
        for journal in (self._events, self._metrics):
            if journal is not None:
                self._flush(journal, sync=False)

    def _flush(self, journal: Journal, sync: bool) -> None:
        try:
            journal.flush(sync=sync)
        except OSError as error:
            if not self._has_complained:
                self._has_complained = True
                say(f"Cannot write the run's record to {self._run}, and will keep trying: {error}")
