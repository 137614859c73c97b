"""Which step an attempt was in when it died."""

import hashlib
import os
import tempfile
from contextlib import suppress

from hardy.rundir.storage import Folder


class InFlightStep:
    """The number of the running step, kept in a file so that it outlives a killed process."""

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

    def set(self, step: int | None) -> None:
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
