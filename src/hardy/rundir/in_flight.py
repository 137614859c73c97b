"""Which batch an attempt was in when it died."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hardy.faults.restarts import BatchId, InFlight
from hardy.records import from_json, to_json
from hardy.rundir.storage import Folder


class InFlightStep:
    """The running batch, kept in a file so that it outlives a killed process."""

    def __init__(self, run: Folder | None, attempt: int) -> None:
        self._step: int | None = None
        self._detail: InFlight | None = None
        self._width = 20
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

    @property
    def current(self) -> InFlight | None:
        return self._detail or (None if self._step is None else InFlight(BatchId(self._step)))

    def set(self, step: int | None) -> None:
        """Note a plain training step, or that no batch is running."""
        self._step, self._detail = step, None
        self._write(b"%d" % (-1 if step is None else step))

    def mark(self, detail: InFlight) -> None:
        self._step, self._detail = None, detail
        self._write(json.dumps(to_json(detail)).encode())

    @contextmanager
    def blameless(self) -> Iterator[None]:
        before = self.current
        self.set(None)
        yield
        if before is not None:
            self.mark(before)

    def _write(self, text: bytes) -> None:
        if self._descriptor is not None:
            self._width = max(self._width, len(text))  # One write, which a kill cannot divide.
            try:
                os.pwrite(self._descriptor, text.ljust(self._width), 0)
            except OSError:
                self.close()

    def close(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            with suppress(OSError):
                os.close(descriptor)

    @classmethod
    def read(cls, run: Folder, attempt: int) -> InFlight | None:
        with suppress(OSError, ValueError, TypeError), open(cls._path(run, attempt)) as file:
            if not isinstance(found := json.load(file), int):
                return from_json(InFlight, found)
            return InFlight(BatchId(found)) if found >= 0 else None
        return None
