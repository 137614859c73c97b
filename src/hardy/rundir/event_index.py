"""An index of each attempt's events, so that a restart reads only those that it needs.

It is a cache. It says how far it has read each journal, and whatever follows is read from the journal itself.
An index that is missing, damaged or does not match the journals is made again from them.
"""

import io
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import BinaryIO

from hardy.rundir.events import DropEvent, Event, EventKind, is_event, to_events
from hardy.rundir.journal import Row, parse_row
from hardy.rundir.storage import Folder

UPDATE_SECONDS = 30.0
_VERSION = 1
"""Raise it when the contents change, such as which kinds are copied. Older indexes are then made again."""
_COPIED = (EventKind.START, EventKind.END, EventKind.ROLLBACK, EventKind.SKIPS_REVERTED)
"""Rare, and needed however old they are."""
_FOUND_BY_STEP = (EventKind.SAMPLE_DROPPED, EventKind.SAMPLE_QUARANTINED, EventKind.STEP_SKIPPED)
"""Needed in full only by a run that goes through their step again."""
_TRACEBACKS = {"traceback", "stacks"}
_PLACE = {"time", "rank", "step", "epoch", "cursor", "pass", "position", "indices"}
_OF_ONE_SAMPLE = {"message", "summary", "cause"} | _TRACEBACKS | _PLACE
_JOURNAL = re.compile(r"(\d+)-rank\d+-\d+\.jsonl")
_CHECKED_BYTES = 1024


@dataclass
class _JournalIndex:
    size: int = 0
    """How far it has been read. Always the end of a line."""
    checksum: int = 0
    """Of the last bytes before that."""
    rows: list[Row] = field(default_factory=list)
    marks: list[tuple[int, int]] = field(default_factory=list)
    """Pairs of a step and an offset before which all skips are of earlier steps. The last has the highest step."""

    def thin_out_marks(self) -> None:
        """Keep one for each doubling of the distance from the last, so that a search overshoots by a fixed factor."""
        kept = {(self.marks[-1][1] - mark[1]).bit_length(): mark for mark in reversed(self.marks)}
        self.marks = sorted(kept.values())

    def offset_of(self, step: int) -> int | None:
        """Where to start reading for the skips from `step` on. None if there are none."""
        if not self.marks or self.marks[-1][0] < step:
            return None
        return max((offset for marked, offset in self.marks if marked <= step), default=self.marks[0][1])


@dataclass
class _AttemptIndex:
    journals: dict[str, _JournalIndex] = field(default_factory=dict)
    timing: tuple[str, Row] | None = None
    """The last timing event, in the order of the journals' names, and its journal."""
    quarantines: dict[str, tuple[list[str], list[int]]] = field(default_factory=dict)
    """What some quarantine events have in common, as JSON -> the labels of their samples, and their steps."""
    first_time: float | None = None
    last_time: float | None = None

    @property
    def size(self) -> int:
        return sum(journal.size for journal in self.journals.values())

    def read_on(self, name: str, file: BinaryIO) -> bool:
        """Take in a journal's new lines. Returns False if it no longer holds what was read before."""
        journal = self.journals.setdefault(name, _JournalIndex())
        if _checksum_before(file, journal.size) != journal.checksum:
            return False
        for line in file:
            if not line.endswith(b"\n"):  # Cut off by a kill, or still being written.
                break
            if (row := parse_row(line)) and is_event(row):
                self._add(name, row)
            journal.size += len(line)
        journal.checksum = _checksum_before(file, journal.size)
        journal.thin_out_marks()
        return True

    def _add(self, name: str, row: Row) -> None:
        journal, kind, time = self.journals[name], row["kind"], row["time"]
        self.first_time = time if self.first_time is None else min(time, self.first_time)
        self.last_time = time if self.last_time is None else max(time, self.last_time)
        if kind in _COPIED:
            journal.rows.append(_without(_TRACEBACKS, row))
        elif kind in _FOUND_BY_STEP and (not journal.marks or row["step"] > journal.marks[-1][0]):
            journal.marks.append((row["step"], journal.size))
        elif kind == EventKind.TIMING and (self.timing is None or name >= self.timing[0]):
            self.timing = name, row
        if kind == EventKind.SAMPLE_QUARANTINED:
            labels, steps = self.quarantines.setdefault(json.dumps(_without(_OF_ONE_SAMPLE, row)), ([], []))
            labels.append(str(row["indices"][0]))
            steps.append(row["step"])

    def dump(self) -> bytes:
        data = json.dumps(self, default=vars).encode()
        return _header(data) + b"\n" + data

    @classmethod
    def parse(cls, stored: bytes) -> "_AttemptIndex":
        header, _, data = stored.partition(b"\n")
        if header != _header(data):
            return cls()
        fields = json.loads(data)  # It is as `dump` wrote it, so it needs none of `from_json`'s slow checks.
        journals = {name: _JournalIndex(**journal) for name, journal in fields.pop("journals").items()}
        for journal in journals.values():
            journal.marks = [(step, offset) for step, offset in journal.marks]
        return cls(journals, **fields)


class EventIndex:
    """The events of a run, or of one attempt, as far as they were written when this was made."""

    def __init__(self, run: Folder, attempt: int | None = None) -> None:
        self._events = run / "events"
        self._attempts: dict[int, _AttemptIndex] = {}
        self._unsaved: set[int] = set()
        names = defaultdict(list)
        for name in self._events.names():
            if (match := _JOURNAL.fullmatch(name)) and attempt in (None, int(match[1])):
                names[int(match[1])].append(name)
        for number in names:
            stored = b""
            with suppress(OSError):
                stored = run.read(_index_name(number))
            index = _AttemptIndex.parse(stored)
            size = index.size
            if not (is_intact := self._read_on(index, names[number])):
                self._read_on(index := _AttemptIndex(), names[number])
            self._attempts[number] = index
            if not is_intact or index.size != size:
                self._unsaved.add(number)

    def _read_on(self, index: _AttemptIndex, names: list[str]) -> bool:
        known = set(index.journals)
        for name in names:
            # On an object store a journal has many segments. One was final if its successor was listed with it.
            if self._events.is_local or not {name, _next_segment(name)} <= known:
                with self._open(name) as file:
                    if not index.read_on(name, file):
                        return False
        return known <= set(names)

    def _open(self, name: str) -> BinaryIO:
        if self._events.is_local:
            return io.BufferedReader(self._events.open(name))
        return io.BytesIO(self._events.read(name))  # A segment is small, and this takes one request.

    def save(self, run: Folder) -> None:
        """Store what has been read. Only the run's owner may. A failure only makes the next reading slower."""
        with suppress(OSError):
            for number in sorted(self._unsaved):
                run.write(_index_name(number), self._attempts[number].dump(), sync=False)

    def key_events(self) -> list[Event]:
        """Starts, ends, rollbacks and reverts, and each attempt's last timing, without tracebacks.

        Two empty notices stand for the rest of an attempt's events, with the times of the first and the last.
        """
        rows: list[Row] = []
        for number, index in self._attempts.items():
            rows += (row for name in sorted(index.journals) for row in index.journals[name].rows)
            rows += [index.timing[1]] if index.timing else []
            times = (time for time in (index.first_time, index.last_time) if time is not None)
            rows += ({"kind": EventKind.NOTICE, "attempt": number, "time": time} for time in times)
        return to_events(rows)

    def quarantines(self) -> Iterator[tuple[DropEvent, list[str], list[int]]]:
        """All quarantines, in groups: an event with what its samples have in common, their labels and their steps."""
        for index in self._attempts.values():
            for common, (labels, steps) in index.quarantines.items():
                events = to_events([json.loads(common)])
                yield from ((event, labels, steps) for event in events if isinstance(event, DropEvent))

    def skip_events(self, step: int) -> list[Event]:
        """The drops, quarantines and skipped steps recorded at `step` or later, without tracebacks."""
        rows = (row for row in self._rows_from(step) if row["kind"] in _FOUND_BY_STEP and row["step"] >= step)
        return to_events([_without(_TRACEBACKS, row) for row in rows])

    def _rows_from(self, step: int) -> Iterator[Row]:
        for index in self._attempts.values():
            for name, journal in sorted(index.journals.items()):
                if (offset := journal.offset_of(step)) is not None:
                    with self._open(name) as file:
                        file.seek(offset)
                        yield from (row for row in map(parse_row, file) if row and is_event(row))


def update_index(run: Folder, attempt: int) -> None:
    """Bring the running attempt's index up to date."""
    with suppress(OSError):
        EventIndex(run, attempt).save(run)


def _index_name(attempt: int) -> str:
    return f"attempts/{attempt:06}.index"


def _next_segment(name: str) -> str:
    stem, _, segment = name.removesuffix(".jsonl").rpartition("-")
    return f"{stem}-{int(segment) + 1:05}.jsonl"


def _header(data: bytes) -> bytes:
    return b"%d %d" % (_VERSION, zlib.crc32(data))


def _checksum_before(file: BinaryIO, offset: int) -> int:
    """The checksum of the last bytes before `offset`, where it leaves the file."""
    start = file.seek(max(0, offset - _CHECKED_BYTES))
    return zlib.crc32(file.read(offset - start))


def _without(keys: set[str], row: Row) -> Row:
    return {key: value for key, value in row.items() if key not in keys}
