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

from hardy.credentials import DIGEST_PREFIX, HIDDEN, is_credential
from hardy.durations import format_duration
from hardy.errors import HardyError, RunState, UsageError
from hardy.reporting.loggers.adapters import adapter_for
from hardy.reporting.loggers.sender import LoggerSender, Values
from hardy.reporting.recorder import Recorder
from hardy.rundir.event_index import EventIndex
from hardy.rundir.events import Event, EventKind
from hardy.rundir.json_files import read_json
from hardy.rundir.metrics import Metrics
from hardy.rundir.storage import Folder
from hardy.text import redact

CALL_TIMEOUT = 60.0
"""Seconds that one call to a logger may take."""
_TIMEOUT_WHEN_INTERRUPTED = 5.0  # The scheduler's kill is near, and the next attempt sends the rest.


class Loggers:
    """All of the user's loggers, on rank 0. A logger that fails or hangs costs a warning and nothing else."""

    def __init__(
        self, make: Callable[[], Any], run: Folder, config: Mapping[str, Any], step: int, recorder: Recorder
    ) -> None:
        self._run, self._recorder = run, recorder
        self._senders: list[LoggerSender] = []
        self._hanging: set[str] = set()
        public = {
            key: value
            for key, value in config.items()
            if value != HIDDEN and not key.startswith(DIGEST_PREFIX)
        }
        seen: Counter[str] = Counter()
        self.given = self._make(make)
        for logger in self.given:
            seen[kind := type(logger).__name__] += 1
            name = kind if seen[kind] == 1 else f"{kind}-{seen[kind]}"
            adapter, on_error = adapter_for(logger), partial(self._report_error, name)
            self._senders.append(
                LoggerSender(name, adapter, run / "loggers", public, step, self._read, on_error)
            )
        self._unsent = recorder.subscribe() if self._senders else deque()
        deadline = time.monotonic() + CALL_TIMEOUT
        # The user's hooks may write to a logger, which must know its run by then.
        for sender in self._senders:
            sender.opened.wait(max(0.0, deadline - time.monotonic()))

    def _make(self, make: Callable[[], Any]) -> list[Any]:
        try:
            made = _call_with_timeout(make)
        except HardyError:
            raise
        except ImportError as error:
            raise UsageError(f"configure_loggers() needs a library. {_how_to_install(error)}") from error
        except Exception as error:
            self._report_error("configure_loggers()", error)
            return []
        loggers = [] if made is None else list(made) if isinstance(made, list | tuple) else [made]
        for logger in loggers:
            if isinstance(logger, type) or not hasattr(logger, "log_metrics"):
                raise UsageError(
                    f"configure_loggers() must return Fabric or Lightning loggers, not {type(logger).__name__}."
                )
        return loggers

    def flush(self) -> None:
        self._distribute(None)
        for sender in self._senders:
            self._has_hung(sender, CALL_TIMEOUT)

    def close(self, state: RunState) -> None:
        self._distribute(state)
        is_hurried, began = state is RunState.INTERRUPTED, time.monotonic()
        for sender in self._senders:
            while sender.thread.is_alive() and not self._has_hung(sender, CALL_TIMEOUT):
                if time.monotonic() - began > (
                    _TIMEOUT_WHEN_INTERRUPTED if is_hurried else 10 * CALL_TIMEOUT
                ):
                    self._warn(sender.name, "is behind. The same command, run again, sends it the rest.")
                    break
                sender.thread.join(0.05)

    def _distribute(self, final_state: RunState | None) -> None:
        rows = [self._unsent.popleft() for _ in range(len(self._unsent))]
        for sender in self._senders:
            sender.offer(rows, final_state)

    def _has_hung(self, sender: LoggerSender, timeout: float) -> bool:
        if (since := sender.busy_since) is None or time.monotonic() - since < timeout:
            self._hanging.discard(sender.name)
            return False
        if sender.name not in self._hanging:
            self._hanging.add(sender.name)
            self._warn(
                sender.name,
                f"has not answered for {format_duration(timeout)}. Training continues without it.",
            )
        return True

    def _read(self, first: int, last: int) -> dict[int, Values]:
        self._recorder.flush()
        rows: defaultdict[int, Values] = defaultdict(dict)
        for name, curve in Metrics(self._run, EventIndex(self._run).key_events()).curves.items():
            for place in range(bisect_left(curve.steps, first), bisect_right(curve.steps, last)):
                rows[curve.steps[place]][name] = curve.values[place]
        return rows

    def _report_error(self, name: str, error: BaseException) -> None:
        self._warn(name, f"failed, and training continues: {type(error).__name__}: {_without_secrets(error)}")

    def _warn(self, name: str, what: str) -> None:
        self._recorder.record(Event(EventKind.LOGGER_FAILED, f"{name} {what}", cause=name))


def are_loggers_behind(run: Folder) -> bool:
    """Whether the last attempt ended before some logger had everything."""
    with suppress(OSError):
        folder = run / "loggers"
        names = [name for name in folder.names() if name.endswith(".json")]
        return not all(read_json(folder, name).get("complete") for name in names)
    return False


def _call_with_timeout(make: Callable[[], Any]) -> Any:
    """Build the loggers in a thread, since some call their server as they are built."""
    outcome: Future[Any] = Future()

    def work() -> None:
        try:
            outcome.set_result(make())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, name="hardy-configure-loggers", daemon=True)
    thread.start()
    if not wait([outcome], CALL_TIMEOUT).done:
        raise TimeoutError(f"no answer for {format_duration(CALL_TIMEOUT)}")
    thread.join()
    return outcome.result()


def _how_to_install(error: ImportError) -> str:
    for extra in ("tensorboard", "wandb"):
        if extra in str(error).lower():
            return f"Install it with: pip install 'hardy[{extra}]'"
    return str(error)


def _without_secrets(error: BaseException) -> str:
    """The error's text with credentials hidden. A tracker that rejects a key may quote it."""
    text = redact(str(error))
    for name, value in list(os.environ.items()):
        if len(value) >= 8 and is_credential(name, value):
            text = text.replace(value, HIDDEN)
    return text
