"""Append-only files of JSON lines, one writer each, so that no lock is ever needed."""

import json
import os
import threading
from collections.abc import Iterator
from typing import Any

from hardy.rundir.storage import Folder

Row = dict[str, Any]

_SEGMENT_BYTES = 256 * 1024
_MOST_PENDING_ROWS = 200_000
_encode = json.JSONEncoder(default=str).encode  # `json.dumps` would make an encoder for each row.


class Journal:
    """One writer's rows. An object store cannot append, so there the last segment is rewritten until it is full."""

    def __init__(self, folder: Folder, stem: str) -> None:
        self._folder, self._stem = folder, stem
        self._pending: list[Row] = []
        self._segment = 0
        self._written = b""
        self._flushing = threading.Lock()

    def add(self, row: Row) -> None:
        if len(self._pending) < _MOST_PENDING_ROWS:
            self._pending.append(row)

    def flush(self, *, sync: bool = False) -> None:
        """Write the pending rows. After an OSError they are still pending."""
        self._write_pending()
        # Outside the lock: an fsync that hangs must block no other thread.
        if sync and self._folder.is_local:
            with open(f"{self._folder.path}/{self._name}", "ab", buffering=0) as file:
                os.fsync(file.fileno())

    @property
    def _name(self) -> str:
        return f"{self._stem}-{self._segment:05}.jsonl"

    def _write_pending(self) -> None:
        with self._flushing:
            rows = self._pending[:]
            if not rows:
                return
            data = "".join(_encode(row) + "\n" for row in rows).encode()
            if self._folder.is_local:
                self._append(self._name, data)
            else:
                self._folder.write(self._name, self._written + data)
                self._written += data
                if len(self._written) >= _SEGMENT_BYTES:
                    self._segment, self._written = self._segment + 1, b""
            del self._pending[: len(rows)]

    def _append(self, name: str, data: bytes) -> None:
        self._folder.make_parents(name)
        with open(f"{self._folder.path}/{name}", "ab", buffering=0) as file:
            end = file.tell()
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                file.truncate(end)  # The rows will come again, and must not follow half a line.
                raise


def read_rows(folder: Folder, name: str) -> Iterator[Row]:
    """The rows of one file. A line that a kill cut off is ignored."""
    for line in folder.read(name).splitlines():
        if (row := parse_row(line)) is not None:
            yield row


def parse_row(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def read_all(folder: Folder) -> Iterator[Row]:
    for name in folder.names():
        if name.endswith(".jsonl"):
            yield from read_rows(folder, name)
