"""Slowing the disk for one job, with a cgroup's I/O limit. It needs root, and leaves shared memory alone."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Speeds:
    """In bytes a second."""

    write: float
    read: float

    def __str__(self) -> str:
        return f"writes {self.write / 2**20:.0f} MiB/s and reads {self.read / 2**20:.0f} MiB/s"


def measure_disk(mebibytes: int, prefix: Sequence[str] = ()) -> Speeds:
    """Time `dd` in the temp folder, past the page cache."""

    def speed(*operands: str) -> float:
        began = time.monotonic()
        subprocess.run(
            [*prefix, "dd", "bs=16M", f"count={mebibytes // 16}", "status=none", *operands], check=True
        )
        return mebibytes * 2**20 / (time.monotonic() - began)

    with tempfile.NamedTemporaryFile() as file:
        return Speeds(
            write=speed("if=/dev/zero", f"of={file.name}", "oflag=direct", "conv=fsync"),
            read=speed(f"if={file.name}", "of=/dev/null", "iflag=direct"),
        )


@contextmanager
def limited_disk(limit: Speeds) -> Iterator[tuple[str, ...]]:
    """Gives a prefix for commands, which limits them and all their children on the temp folder's disk."""
    disk, write, read = _disk_of(tempfile.gettempdir()), int(limit.write), int(limit.read)
    if (_CGROUPS / "blkio").is_dir():  # cgroup v1.
        parent = _CGROUPS / "blkio"
        settings = {"blkio.throttle.write_bps_device": write, "blkio.throttle.read_bps_device": read}
    else:
        parent, settings = _CGROUPS, {"io.max": f"wbps={write} rbps={read}"}
    group = parent / f"hardy-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        for name, value in settings.items():
            (group / name).write_text(f"{disk} {value}")
        yield "sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")
    finally:
        group.rmdir()


def _disk_of(path: str) -> str:
    """MAJOR:MINOR of the whole disk, since a partition takes no limit."""
    number = os.stat(path).st_dev
    device = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    return ((device.parent if (device / "partition").exists() else device) / "dev").read_text().strip()
