"""How much more memory this process may take, and whether the kernel has had to kill for some."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def free_memory(root: Path = Path("/")) -> int:
    """The least of what the machine has free and what any cgroup above this process still allows."""
    free = psutil.virtual_memory().available
    for own, is_v2 in _own_cgroups(root):
        free = min([free, *_allowances(own, is_v2)])
    return free


def count_oom_kills(root: Path = Path("/")) -> int:
    """How many processes of this one's cgroup were killed for lack of memory. Without a cgroup, of the machine."""
    files = [own / ("memory.events" if is_v2 else "memory.oom_control") for own, is_v2 in _own_cgroups(root)]
    for file in (*files, root / "proc/vmstat"):
        with suppress(OSError, ValueError, KeyError):
            return int(_table(file)["oom_kill"])
    return 0


def _own_cgroups(root: Path) -> Iterator[tuple[Path, bool]]:
    """The folder of each that may limit memory, and whether it is of version 2."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                yield root / "sys/fs/cgroup" / controllers / path.lstrip("/"), not controllers


def _allowances(own: Path, is_v2: bool) -> Iterator[int]:
    limit = "memory.max" if is_v2 else "memory.limit_in_bytes"
    # Not the group's whole usage, which counts page cache that the kernel gives back.
    held = ("anon", "shmem") if is_v2 else ("total_rss", "total_shmem")
    for group in (own, *own.parents):
        with suppress(OSError, ValueError):
            most, used = int((group / limit).read_text()), _table(group / "memory.stat")
            yield most - sum(int(used.get(name, 0)) for name in held)


def _table(file: Path) -> dict[str, str]:
    return dict(row.split() for row in file.read_text().splitlines())
