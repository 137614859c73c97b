"""The files through which `hardy run` and its ranks talk. Both sides use only this module for that.

The launcher makes one folder for each attempt on its node, and names it in HARDY_REPORT_DIR:

    rankN.alive   the rank is inside fit(). Holds the seconds for which it may now be silent
    rankN.json    why hardy has ended the rank
    rankN.error   the traceback of an exception that the script did not catch
    lost          from the launcher: a rank or a node is gone
    ../orphaned   from the fork server: the launcher itself is gone
"""

import json
import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hardy.records import from_json, to_json

VARIABLE = "HARDY_REPORT_DIR"


@dataclass(frozen=True)
class ExitReport:
    exit_code: int
    reason: str
    crashed: bool = False
    """Whether a restart can help."""
    culprit: int | None = None
    run_dir: str | None = None
    step: int | None = None


@dataclass(frozen=True)
class Lost:
    """What the ranks' own sockets cannot show: a silent node, or a death before they were connected."""

    rank: int | None
    """None for a whole node."""
    reason: str


@dataclass(frozen=True)
class ReportDir:
    """One attempt's folder. Writing never fails: it is removed after the attempt, perhaps before a rank exits."""

    path: Path

    @staticmethod
    def from_environment() -> "ReportDir | None":
        """This rank's folder, or None unless `hardy run` has started it."""
        return ReportDir(Path(path)) if (path := os.environ.get(VARIABLE)) else None

    def write_alive(self, rank: int, timeout: float) -> None:
        self._write(f"rank{rank}.alive", timeout)

    def read_alive(self, rank: int) -> tuple[int, float] | None:
        """When the rank last wrote, by the file system's clock, and its timeout. None outside fit()."""
        with suppress(FileNotFoundError):
            file = self.path / f"rank{rank}.alive"
            return file.stat().st_mtime_ns, float(file.read_text() or "inf")
        return None

    def clear_alive(self, rank: int) -> None:
        with suppress(OSError):
            (self.path / f"rank{rank}.alive").unlink()

    def write_exit(self, rank: int, report: ExitReport, *, is_uncaught: bool = False) -> bool:
        """Write why the rank ends, and return whether the launcher will see it."""
        return self._write(f"rank{rank}.{'error' if is_uncaught else 'json'}", report)

    def read_exit(self, rank: int, *, is_uncaught: bool = False) -> tuple[ExitReport, float] | None:
        """The report, and when it was written."""
        with suppress(FileNotFoundError):
            file = self.path / f"rank{rank}.{'error' if is_uncaught else 'json'}"
            return from_json(ExitReport, json.loads(file.read_text())), file.stat().st_mtime
        return None

    def write_lost(self, lost: Lost) -> None:
        self._write("lost", lost)

    def read_lost(self) -> Lost | None:
        with suppress(OSError):  # Out of file descriptors, say. The rank asks again and again.
            return from_json(Lost, json.loads((self.path / "lost").read_text()))
        return None

    def is_orphaned(self) -> bool:
        return (self.path.parent / "orphaned").exists()

    def _write(self, name: str, value: object) -> bool:
        with suppress(OSError):
            write_atomically(self.path / name, value)
            return True
        return False


def mark_orphaned(scratch: Path) -> None:
    """Tell the ranks that the launcher is gone. `scratch` holds the folders of all attempts."""
    with suppress(OSError):
        (scratch / "orphaned").touch()


def write_atomically(path: Path, value: object) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    partial.write_text(json.dumps(to_json(value)))
    partial.replace(path)
