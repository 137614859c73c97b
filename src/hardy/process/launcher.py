"""What a rank knows about the program that started it, and what it tells that program."""

import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from hardy.config.credentials import hide_in_arguments
from hardy.errors import Crashed
from hardy.process.signals import is_interactive
from hardy.record.history import read_json
from hardy.storage import Folder
from hardy.system import process_age

_LONGEST_START_UP = 900.0


def command_line() -> list[str]:
    """What follows `python` to run this script again, with any credentials hidden."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    script = (
        ["-m", spec.name.removesuffix(".__main__")]
        if spec is not None and spec.name != "__main__"
        else sys.argv[:1]
    )
    return script + hide_in_arguments(sys.argv[1:])


class Launcher:
    _fitted_in: int | None = None

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._parent = os.getppid()
        self._reports = os.environ.get("HARDY_REPORT_DIR")
        self.is_hardys = self._reports is not None
        self._touched = (0.0, 0.0)
        self.is_elastic = "TORCHELASTIC_RUN_ID" in os.environ
        self.is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        self.process_started = self._process_started()
        if self.is_elastic:
            agent = psutil.Process(self._parent)
            self.id = f"{socket.gethostname()}:{agent.pid}:{agent.create_time():.0f}"
            self.started = agent.create_time()
        else:
            self.id = f"{socket.gethostname()}:{os.getpid()}:{time.time():.3f}"
            self.started = self.process_started
        self.id = os.environ.get("HARDY_LAUNCH_ID", self.id)
        self.started = float(os.environ.get("HARDY_LAUNCH_STARTED", self.started))

    @classmethod
    def _process_started(cls) -> float:
        """Imports count as part of a run, but not a notebook's past or an earlier trainer's time."""
        age = process_age()
        is_first, cls._fitted_in = cls._fitted_in != os.getpid(), os.getpid()
        return time.time() - (age if is_first and not is_interactive() and 0 < age < _LONGEST_START_UP else 0)

    @property
    def is_gone(self) -> bool:
        return self.is_elastic and os.getppid() != self._parent

    def loss(self) -> Crashed | None:
        """The ending for the ranks of a `hardy run` that was killed. Other nodes may go on without this one."""
        if self._reports and os.path.exists(f"{os.path.dirname(self._reports)}/orphaned"):
            return Crashed(f"The launcher on {socket.gethostname()} was killed.")
        return None

    def announce(self, run_dir: Folder) -> None:
        """Tell a job script where to find the run's status."""
        if path := os.environ.get("HARDY_RUN_DIR_FILE"):
            with suppress(OSError):
                Path(path).write_text(f"{run_dir}\n")

    def show_life(self, timeout: float) -> None:
        """`hardy run` restarts a rank that is silent for longer than it promised."""
        when, promised = self._touched
        if self._reports and (timeout != promised or time.monotonic() - when > min(1.0, timeout / 8)):
            self._touched = time.monotonic(), timeout
            self._write("alive", str(timeout))

    def lost(self) -> dict[str, Any]:
        """What `hardy run` knows to be gone: a `rank`, or with None a whole node. Empty if nothing is."""
        return read_json(Folder(self._reports), "lost") if self._reports else {}

    def leave(self) -> None:
        if self._reports:
            with suppress(OSError):
                Folder(self._reports).remove(f"rank{self._rank}.alive")

    def _write(self, suffix: str, text: str) -> None:
        if self._reports and os.path.isdir(self._reports):
            with suppress(OSError):
                Folder(self._reports).write(f"rank{self._rank}.{suffix}", text.encode(), sync=False)
