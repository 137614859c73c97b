"""Keeping one logger up to date with the run's metrics, in a thread of its own."""

import hashlib
import json
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from hardy.errors import RunState
from hardy.reporting.loggers.adapters import LoggerAdapter
from hardy.rundir.journal import Row
from hardy.rundir.json_files import read_json
from hardy.rundir.storage import Folder

Values = dict[str, float]
History = Callable[[int, int], Mapping[int, Values]]
"""The journal's values for the steps from one to another, both included."""

MOST_WAITING_ROWS = 100_000
_TRIES_BEFORE_SUSPECTING_A_ROW = 3


class LoggerSender:
    """Feeds one logger. A step is sent once, with all its values, when the next has begun.

    A file in the run folder holds the logger's identity and the last step that it has saved.
    """

    def __init__(
        self,
        name: str,
        adapter: LoggerAdapter,
        folder: Folder,
        config: Mapping[str, Any],
        step: int,
        history: History,
        on_error: Callable[[BaseException], None],
    ) -> None:
        self.name = name
        self.opened = threading.Event()
        self.busy_since: float | None = None
        self._adapter, self._folder, self._config = adapter, folder, config
        self._history, self._report_error = history, on_error
        self._inbox: deque[Row] = deque(maxlen=MOST_WAITING_ROWS)
        self._waiting: defaultdict[int, Values] = defaultdict(dict)
        self._saved: dict[str, Any] = {}
        self._is_open, self._is_unsaved, self._failures = False, False, 0
        self._sent, self._sent_names = -1, list[str]()
        """The last step sent, and, if more may yet come for that step, the names that were."""
        self._reached, self._went_back = step, True
        self._missed_until: int | None = step
        self._final_state: RunState | None = None
        self._may_hold_more = False
        """Whether the last attempt was killed while sending, and so got further than its file says."""
        self._wake = threading.Event()
        self._wake.set()  # The history is sent at once, since this attempt may be short too.
        self.thread = threading.Thread(target=self._serve, name=f"hardy-{name}", daemon=True)
        self.thread.start()

    def offer(self, rows: list[Row], final_state: RunState | None = None) -> None:
        if rows and len(self._inbox) + len(rows) > MOST_WAITING_ROWS:
            self._missed_until = rows[-1]["step"]
        self._inbox.extend(rows)
        self._final_state = self._final_state or final_state
        self._wake.set()

    def _serve(self) -> None:
        self._try(self._open)
        self.opened.set()
        state = None
        while state is None:
            self._wake.wait()
            self._wake.clear()
            state = self._final_state
            for _ in range(1 if state is None else _TRIES_BEFORE_SUSPECTING_A_ROW + 2):
                if is_up_to_date := self._try(self._catch_up, state is not None):
                    break
        if self._is_open and self._try(self._adapter.finalize, state) and is_up_to_date:
            self._write_state(complete=True)

    def _try(self, action: Callable[..., object], *args: Any) -> bool:
        self.busy_since = time.monotonic()
        try:
            action(*args)
        except BaseException as error:  # A tracker may call sys.exit().
            self._report_error(error)
            return False
        finally:
            self.busy_since = None
        return True

    def _open(self) -> None:
        earlier = self._saved or read_json(self._folder, f"{self.name}.json")
        known = earlier.get("identity", {})
        identity = self._adapter.identify(known)
        self._saved = {"identity": identity}
        if identity["place"] == known.get("place") and not self._adapter.is_empty():
            self._saved = earlier | self._saved
        self._sent, self._sent_names = self._saved.get("step", -1), self._saved.get("names", [])
        self._may_hold_more = self._saved.get("sending", False)
        was_cut_short = self._sent >= 0 and not self._saved.get("complete")
        self._write_state()
        self._adapter.open()
        if was_cut_short and (last := self._adapter.last_delivered()) is not None and last < self._sent:
            self._sent, self._sent_names = last, []
        self._is_open = True
        self._try(self._send_config)

    def _send_config(self) -> None:
        digest = hashlib.sha256(json.dumps(self._config, sort_keys=True, default=str).encode()).hexdigest()
        self._discard_redone_steps()  # First, or TensorBoard would forget the config too.
        if self._saved.get("config") != digest:
            with suppress(NotImplementedError):
                self._adapter.send_config(dict(self._config))
            self._adapter.logger.save()
            self._write_state(config=digest)

    def _catch_up(self, is_last: bool) -> None:
        self._sort_inbox()
        if not self._is_open:
            self._open()
        self._discard_redone_steps()
        if (until := self._missed_until) is not None:
            self._missed_until = None
            self._fill_in(until)
        if due := [step for step in sorted(self._waiting) if is_last or step < self._reached]:
            self._write_state(sending=True)
        try:
            self._send(due)
        finally:
            if self._is_unsaved:
                self._adapter.logger.save()
                self._is_unsaved = False
                self._write_state(sending=False)

    def _sort_inbox(self) -> None:
        while self._inbox:
            values = dict(self._inbox.popleft())
            step, _ = values.pop("step"), values.pop("time")
            if step < self._reached:  # The run has rolled back.
                for undone in [later for later in self._waiting if later >= step]:
                    del self._waiting[undone]
                self._reached, self._went_back = step - 1, True
                if self._is_open:
                    self._try(self._discard_redone_steps)
            self._reached = step
            self._waiting[step].update(values)
        if len(self._waiting) > MOST_WAITING_ROWS:
            self._waiting.clear()
            self._missed_until = self._reached

    def _discard_redone_steps(self) -> None:
        """Drop what the run will do again, and what may have arrived after the file was written."""
        if not self._went_back:
            return
        # No more than that: what the user wrote to the logger goes too, and cannot be sent again.
        last = min(self._sent, self._reached) if self._may_hold_more else self._reached
        if last < 0 < self._reached:  # After `resume_from`, the earlier steps are another run's.
            last = min(self._history(0, self._reached), default=self._reached + 1) - 1
        kept = self._adapter.forget_after(last)
        if kept is not None and kept < self._sent:
            self._sent, self._sent_names, self._missed_until = kept, [], self._reached
            self._write_state()
        self._went_back = self._may_hold_more = False

    def _fill_in(self, until: int) -> None:
        first = self._sent if self._sent_names else self._sent + 1
        try:
            for step, values in self._history(first, until).items() if first <= until else ():
                self._waiting[step] = values | self._waiting[step]
        except OSError:
            self._missed_until = until
            raise

    def _send(self, steps: list[int]) -> None:
        for step, following in zip(steps, [*steps[1:], None], strict=False):
            try:
                self._send_step(step)
            except Exception:
                self._failures += 1
                if self._failures < _TRIES_BEFORE_SUSPECTING_A_ROW or following is None:
                    raise
                # If the next step goes through, this was no outage, and must not hold up the rest.
                self._send_step(following)
                with suppress(Exception):
                    self._adapter.logger.log_metrics(self._waiting.pop(step), step=step)

    def _send_step(self, step: int) -> None:
        values = self._waiting[step]
        if step > self._sent or (step == self._sent and self._sent_names):
            known = self._sent_names if step == self._sent else []
            if new := {name: value for name, value in values.items() if name not in known}:
                self._adapter.logger.log_metrics(new, step=step)
                self._failures, self.busy_since = 0, time.monotonic()
            self._sent, self._is_unsaved = step, True
            self._sent_names = [*known, *new] if step >= self._reached else []
        del self._waiting[step]

    def _write_state(self, **more: Any) -> None:
        self._saved |= {"step": self._sent, "names": self._sent_names, "complete": False} | more
        with suppress(OSError):  # A failed save says what is wrong with the storage.
            self._folder.write(f"{self.name}.json", json.dumps(self._saved).encode(), sync=False)
