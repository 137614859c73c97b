"""Sends the run's metrics to the user's Fabric or Lightning loggers, none of which can hold the run up."""

import os
import threading
import time
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import Any

from hardy.config.credentials import HIDDEN, is_credential
from hardy.errors import HardyError, UsageError
from hardy.record.history import read_events, read_json
from hardy.record.logger_feed import LoggerFeed, Values
from hardy.record.logger_kinds import tracker_for
from hardy.record.recorder import Recorder
from hardy.record.report.curves import Metrics
from hardy.storage import Folder
from hardy.text import redact, span

PATIENCE = 60.0
"""Seconds that one call to a logger may take."""
_PATIENCE_WHEN_INTERRUPTED = 5.0  # The scheduler's kill is near, and the next attempt sends the rest.
_STATUSES = {"finished": "success", "failed": "failed"}


class Loggers:
    """Exists on rank 0 only. A logger that fails or hangs costs a warning and nothing else."""

    def __init__(
        self, make: Callable[[], Any], run: Folder, config: Mapping[str, Any], step: int, recorder: Recorder
    ) -> None:
        self._run, self._recorder = run, recorder
        self._feeds: list[LoggerFeed] = []
        self._hanging: set[str] = set()
        public = {key: value for key, value in config.items() if value != HIDDEN}
        alike: Counter[str] = Counter()
        for logger in self._make(make):
            alike[kind := type(logger).__name__] += 1
            name = kind if alike[kind] == 1 else f"{kind}-{alike[kind]}"
            tracker, complain = tracker_for(logger), partial(self._complain, name)
            self._feeds.append(LoggerFeed(name, tracker, run / "loggers", public, step, self._read, complain))
        if self._feeds:
            recorder.unsent_rows = deque()
        deadline = time.monotonic() + PATIENCE
        for feed in self._feeds:  # The user's hooks may write to a logger, which must know its run by then.
            feed.opened.wait(max(0.0, deadline - time.monotonic()))

    def _make(self, make: Callable[[], Any]) -> list[Any]:
        try:
            made = _within_patience(make)
        except HardyError:
            raise
        except ImportError as error:
            raise UsageError(f"configure_loggers() needs a library. {_how_to_install(error)}") from error
        except Exception as error:
            self._complain("configure_loggers()", error)
            return []
        loggers = [] if made is None else list(made) if isinstance(made, list | tuple) else [made]
        for logger in loggers:
            if isinstance(logger, type) or not hasattr(logger, "log_metrics"):
                raise UsageError(
                    f"configure_loggers() must return Fabric or Lightning loggers, not {type(logger).__name__}."
                )
        return loggers

    def flush(self) -> None:
        self._hand_out(None)
        for feed in self._feeds:
            self._has_hung(feed, PATIENCE)

    def close(self, state: str) -> None:
        self._hand_out(_STATUSES.get(state, "finished"))
        is_hurried, began = state == "interrupted", time.monotonic()
        for feed in self._feeds:
            while feed.thread.is_alive() and not self._has_hung(feed, PATIENCE):
                if time.monotonic() - began > (_PATIENCE_WHEN_INTERRUPTED if is_hurried else 10 * PATIENCE):
                    self._warn(feed.name, "is behind. The same command, run again, sends it the rest.")
                    break
                feed.thread.join(0.05)

    def _hand_out(self, final_status: str | None) -> None:
        unsent = self._recorder.unsent_rows
        rows = [unsent.popleft() for _ in range(len(unsent))]
        for feed in self._feeds:
            feed.offer(rows, final_status)

    def _has_hung(self, feed: LoggerFeed, patience: float) -> bool:
        if (since := feed.busy_since) is None or time.monotonic() - since < patience:
            self._hanging.discard(feed.name)
            return False
        if feed.name not in self._hanging:
            self._hanging.add(feed.name)
            self._warn(feed.name, f"has not answered for {span(patience)}. The run goes on without it.")
        return True

    def _read(self, first: int, last: int) -> dict[int, Values]:
        self._recorder.flush()
        rows: defaultdict[int, Values] = defaultdict(dict)
        for name, curve in Metrics(self._run, read_events(self._run)).curves.items():
            for place in range(bisect_left(curve.steps, first), bisect_right(curve.steps, last)):
                rows[curve.steps[place]][name] = curve.values[place]
        return rows

    def _complain(self, name: str, error: Exception) -> None:
        self._warn(name, f"failed, and training goes on: {type(error).__name__}: {_without_secrets(error)}")

    def _warn(self, name: str, what: str) -> None:
        self._recorder.tell("logger_failed", f"{name} {what}", cause=name)


def are_loggers_behind(run: Folder) -> bool:
    """Whether the last attempt ended before some logger had everything."""
    with suppress(OSError):
        folder = run / "loggers"
        names = [name for name in folder.names() if name.endswith(".json")]
        return not all(read_json(folder, name).get("complete") for name in names)
    return False


def _within_patience(make: Callable[[], Any]) -> Any:
    """Some loggers call their server as they are built."""
    outcome: Future[Any] = Future()

    def work() -> None:
        try:
            outcome.set_result(make())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, name="hardy-configure-loggers", daemon=True)
    thread.start()
    if not wait([outcome], PATIENCE).done:
        raise TimeoutError(f"no answer for {span(PATIENCE)}")
    thread.join()
    return outcome.result()


def _how_to_install(error: ImportError) -> str:
    for extra in ("tensorboard", "wandb"):
        if extra in str(error).lower():
            return f"Install it with: pip install 'hardy[{extra}]'"
    return str(error)


def _without_secrets(error: Exception) -> str:
    """A tracker that rejects a key may quote it."""
    text = redact(str(error))
    for name, value in list(os.environ.items()):
        if len(value) >= 8 and is_credential(name, value):
            text = text.replace(value, HIDDEN)
    return text
