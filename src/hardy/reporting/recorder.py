"""Recording one rank's events and metrics. A failure to write them is reported, and never ends a run."""

import shlex
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from hardy.faults.failures import Failure
from hardy.progress import Progress
from hardy.reporting.console import say
from hardy.reporting.write_queue import WriteQueue
from hardy.rundir.events import CURRENT_STEP, DropEvent, Event, EventKind, SkipEvent
from hardy.rundir.journal import Journal, Row
from hardy.rundir.ownership import ClaimLost
from hardy.rundir.storage import Folder
from hardy.text import redact

_SHOWN_IN_FULL = 3
_UNFLUSHED_SECONDS = 15.0


class Recorder:
    """Writes to the run's journals and the console. Without a run folder it only prints, as for `validate()`."""

    def __init__(self, rank: int, progress: Progress, run: Folder | None = None, attempt: int = 0) -> None:
        self._rank, self._progress, self._run, self._attempt = rank, progress, run, attempt
        stem = f"{attempt:06}-rank{rank}"
        self._events = Journal(run / "events", stem) if run else None
        self._metrics = Journal(run / "metrics", stem) if run else None
        self._recent_rows: deque[Row] = deque(maxlen=20_000 if rank else 0)
        self._subscribers: list[deque[Row]] = []
        self._repeats: Counter[tuple[str, str]] = Counter()
        self._has_warned = False
        self._queues: dict[Journal, WriteQueue] = {}
        self._longest_wait = 0.0

    def record(self, event: Event, *, quiet: bool = False) -> None:
        """Store an event, and print it unless `quiet`. One that names a rank is recorded by that rank alone."""
        if event.rank not in (None, self._rank):
            return
        progress = self._progress
        event = replace(event, time=time.time(), attempt=self._attempt, rank=self._rank)
        if event.step == CURRENT_STEP:
            event = replace(event, step=progress.step, epoch=progress.epoch, cursor=progress.cursor)
        if self._events is not None and self._run is not None:
            self._events.add({k: redact(v) if isinstance(v, str) else v for k, v in event.to_row().items()})
            if event.is_durable or self._run.is_local:
                self._flush(self._events, sync=event.is_durable)
        if not quiet:
            self._print(event)

    def record_thread_error(self, error: BaseException) -> None:
        """Record an unexpected error in the calling thread, which is one of hardy's own."""
        failure, name = Failure.of(error), threading.current_thread().name
        message = f"WARNING: the thread {name} of rank {self._rank} raised {failure.summary}"
        self.record(Event.about(failure, EventKind.NOTICE, message))

    def _print(self, event: Event) -> None:
        """Of many events with one cause, the first few are printed, then the 10th, the 100th and so on."""
        message, group = event.message, (event.kind, event.cause or event.message)
        self._repeats[group] += 1
        count = self._repeats[group]
        if count > _SHOWN_IN_FULL and str(count).rstrip("0") != "1":
            return
        if isinstance(event, DropEvent | SkipEvent) and self._run is not None and event.loader != "predict":
            loader = "" if event.loader == "train" else f" --loader {shlex.quote(str(event.loader))}"
            message += (
                f"\n  To debug it: hardy replay {shlex.quote(str(self._run))} --step {event.step}{loader}"
            )
        if count >= _SHOWN_IN_FULL:
            message += (
                f"\n  This has happened {count} times on rank {self._rank}; 'hardy events' lists them all."
            )
        say(message)

    def log_metrics(self, step: int, values: Mapping[str, float]) -> None:
        row = {**values, "step": step, "time": time.time()}
        if self._rank:
            self._recent_rows.append(row)
        elif self._metrics is not None:
            self._metrics.add(row)
            for queue in self._subscribers:
                queue.append(row)

    def subscribe(self) -> deque[Row]:
        """Return a queue that gets every later row of metrics. The caller must keep emptying it."""
        self._subscribers.append(deque())
        return self._subscribers[-1]

    def write_recent_metrics(self) -> None:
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

    @contextmanager
    def waiting_at_most(self, seconds: float) -> Iterator[None]:
        """Leave a journal whose write takes longer to another thread, so that it cannot hold up a rescue."""
        self._longest_wait = seconds
        self._queues = {own: WriteQueue("hardy-journal") for own in (self._events, self._metrics) if own}
        try:
            yield
        finally:
            self._queues = {}

    def _flush(self, journal: Journal, sync: bool) -> None:
        if (queue := self._queues.get(journal)) is None:
            self._write(journal, sync)
        else:
            queue.put(lambda: self._write(journal, sync))
            queue.wait(self._longest_wait)

    def _write(self, journal: Journal, sync: bool) -> None:
        try:
            journal.flush(sync=sync)
        except OSError as error:
            if not self._has_warned and not isinstance(error, ClaimLost):  # That one ends the run.
                self._has_warned = True
                say(f"Cannot write events and metrics to {self._run}, and will keep trying: {error}")
