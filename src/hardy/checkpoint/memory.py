"""How much more memory this process may take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil


def free_memory(root: Path = Path("/")) -> int:
    """The least of what the machine has free and what any cgroup above this process still allows."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers in ("", "memory"):
                own = root / "sys/fs/cgroup" / controllers / path.lstrip("/")
                free = min([free, *_allowances(own, is_v2=not controllers)])
    return free


def _allowances(own: Path, is_v2: bool) -> Iterator[int]:
    limit = "memory.max" if is_v2 else "memory.limit_in_bytes"
    # Not the group's whole usage, which counts page cache that the kernel gives back.
    held = ("anon", "shmem") if is_v2 else ("total_rss", "total_shmem")
    for group in (own, *own.parents):
        with suppress(OSError, ValueError):
            used = dict(row.split() for row in (group / "memory.stat").read_text().splitlines())
            yield int((group / limit).read_text()) - sum(int(used.get(name, 0)) for name in held)
