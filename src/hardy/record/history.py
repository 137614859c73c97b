"""The earlier attempts of a run, as a new attempt needs to know them."""

import hashlib
import json
import os
import tempfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hardy.record.journal import Row, read_all
from hardy.record.last_words import read_last_words
from hardy.storage import Folder

KILLED = "Killed without warning."


@dataclass(frozen=True)
class Attempt:
    number: int
    state: str | None
    """None if it was killed whole."""
    crashed: bool
    cause: str
    reason: str
    ended_at_step: int | None
    alarm: str | None
    died_in_step: int | None
    updates_at_start: int | None
    seconds: float
    first_step_seconds: float
    last_words: str = ""
    """The signal and the stack, if a rank crashed in native code."""

    @property
    def is_final(self) -> bool:
        """Whether it took a person to start the next one."""
        return self.state in ("finished", "failed", "stopped")


def read_events(run: Folder) -> list[Row]:
    return [row for row in read_all(run / "events") if {"kind", "attempt", "step", "time"} <= row.keys()]


def read_attempts(run: Folder, events: list[Row], before: int) -> list[Attempt]:
    by_attempt = defaultdict(list)
    for event in events:
        by_attempt[event["attempt"]].append(event)
    return [_summarise(run, number, by_attempt[number]) for number in range(1, before)]


def _summarise(run: Folder, number: int, events: list[Row]) -> Attempt:
    last = {event["kind"]: event for event in events}
    start, end = last.get("start", {}), last.get("end", {})
    crashed = end.get("crashed", True)
    died_in_step = None
    if crashed and not end.get("blameless"):
        died_in_step = end["in_step"] if end else Breadcrumb.read(run, number)
    times = [event["time"] for event in events] or [0.0]
    last_words = read_last_words(run, number) if crashed else ""
    signal = last_words.partition("\n")[0].removeprefix("Fatal Python error: ")
    return Attempt(
        number=number,
        state=end.get("state"),
        crashed=crashed,
        cause=f"{signal}." if signal else end.get("cause", KILLED),
        reason=f"{end.get('message', KILLED)}\n{last_words}".strip(),
        ended_at_step=end.get("step"),
        alarm=end.get("alarm"),
        died_in_step=died_in_step,
        updates_at_start=start.get("updates"),
        seconds=max(times) - min(times),
        first_step_seconds=last.get("timing", {}).get("first_step") or 0.0,
        last_words=last_words,
    )


def read_json(folder: Folder, name: str) -> dict[str, Any]:
    """Empty if the file is missing or not whole."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        if isinstance(value := json.loads(folder.read(name)), dict):
            return value
    return {}


class Breadcrumb:
    """The step in flight, kept where it outlives a process that dies without a word."""

    def __init__(self, run: Folder | None, attempt: int) -> None:
        self.step: int | None = None
        self._descriptor: int | None = None
        if run is not None:
            with suppress(OSError):
                self._descriptor = os.open(
                    self._path(run, attempt), os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644
                )

    @staticmethod
    def _path(run: Folder, attempt: int) -> str:
        if run.is_local:
            return f"{run.path}/attempts/{attempt:06}.step"
        # An upload for every step would be too slow, so this helps only a restart on the same node.
        return f"{tempfile.gettempdir()}/hardy-{hashlib.sha256(str(run).encode()).hexdigest()[:16]}-{attempt}.step"

    def leave(self, step: int | None) -> None:
        self.step = step
        if self._descriptor is not None:
            try:
                os.pwrite(self._descriptor, b"%-20d" % (-1 if step is None else step), 0)
            except OSError:
                self.close()

    def close(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            with suppress(OSError):
                os.close(descriptor)

    @classmethod
    def read(cls, run: Folder, attempt: int) -> int | None:
        with suppress(OSError, ValueError), open(cls._path(run, attempt)) as file:
            return step if (step := int(file.read())) >= 0 else None
        return None
