"""The files through which `hardy run` and its ranks talk. Both sides use only this module for that.

The launcher makes one folder for each attempt on its node, and names it in HARDY_REPORT_DIR:

    rankN.alive   the rank is inside fit(). Holds the seconds for which it may now be silent
    rankN.json    why hardy has ended the rank
    rankN.error   the traceback of an exception that the script did not catch
    rankN.started the rank has made its first step. Holds what its start-up took
    lost          from the launcher: a rank or a node is gone
    slots         from the launcher: the shared memory for snapshots
    ../orphaned   from the fork server: the launcher itself is gone

A standby has a folder of its own until it is promoted:

    rankN.standby how far the rank has come
    rankN.spec    from the launcher: the rank is promoted, with these variables and log files
    rankN.stdout  what it has printed, with rankN.stderr
"""

import json
import os
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from hardy.records import from_json, to_json

T = TypeVar("T")

VARIABLE = "HARDY_REPORT_DIR"
NEW_FOR_EACH_ATTEMPT = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", VARIABLE)
"""The other variables of a rank stay the same while the nodes do."""


@dataclass(frozen=True)
class RankSpec:
    environment: dict[str, str]
    stdout: str
    """A file, or empty for the launcher's own."""
    stderr: str
    cores: tuple[int, ...] | None = None
    standby_methods: int | None = None
    """Set for a standby: how many of the trainer's start-up methods it may call."""


@dataclass(frozen=True)
class ExitReport:
    exit_code: int
    reason: str
    crashed: bool = False
    """Whether a restart can help."""
    culprit: int | None = None
    run_dir: str | None = None
    step: int | None = None
    is_saving: bool = False
    """Whether the rank has put its rescue into shared memory, and stays only to write it to storage."""


@dataclass(frozen=True)
class StartUpCost:
    """Of the part of a rank's start-up that a standby can do ahead."""

    seconds: float
    memory: int


@dataclass(frozen=True)
class StandbyReport:
    is_ready: bool
    """If not, the rank has exited, and a standby that calls only `methods` methods will get ready."""
    obstacle: str | None = None
    """Why it cannot do all of the start-up."""
    methods: int = 0
    files: dict[str, str] = field(default_factory=dict)
    """The user's files that it has read, each with its version."""


@dataclass(frozen=True)
class MemoryFile:
    path: str
    name: str
    """Tells it from another file at that path, as in another PID namespace."""


@dataclass(frozen=True)
class SlotFiles:
    manifest: MemoryFile
    data: MemoryFile


@dataclass(frozen=True)
class NodeSlots:
    by_rank: tuple[tuple[SlotFiles, SlotFiles], ...]
    rescue: SlotFiles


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
        return self._read("lost", Lost)

    def write_started(self, rank: int, cost: StartUpCost) -> None:
        self._write(f"rank{rank}.started", cost)

    def read_started(self, rank: int) -> StartUpCost | None:
        return self._read(f"rank{rank}.started", StartUpCost)

    def write_slots(self, slots: NodeSlots) -> None:
        self._write("slots", slots)

    def read_slots(self) -> NodeSlots | None:
        return self._read("slots", NodeSlots)

    def write_standby(self, rank: int, report: StandbyReport) -> None:
        self._write(f"rank{rank}.standby", report)

    def read_standby(self, rank: int) -> StandbyReport | None:
        return self._read(f"rank{rank}.standby", StandbyReport)

    def write_spec(self, rank: int, spec: RankSpec) -> bool:
        return self._write(f"rank{rank}.spec", spec)

    def read_spec(self, rank: int) -> RankSpec | None:
        return self._read(f"rank{rank}.spec", RankSpec)

    def outputs_of(self, rank: int) -> tuple[Path, Path]:
        return self.path / f"rank{rank}.stdout", self.path / f"rank{rank}.stderr"

    def is_orphaned(self) -> bool:
        return (self.path.parent / "orphaned").exists()

    def _read(self, name: str, kind: type[T]) -> T | None:
        with suppress(OSError):  # Out of file descriptors, say. The reader asks again and again.
            return from_json(kind, json.loads((self.path / name).read_text()))
        return None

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
