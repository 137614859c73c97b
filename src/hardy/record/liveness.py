"""Whether the process that owns a run still exists, where that can be proved."""

import os
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import psutil

from hardy.system import is_linux


def this_process() -> dict[str, Any]:
    pid = os.getpid()
    stat = _stat(pid)
    return {"host": socket.gethostname(), "pid": pid, "started": stat and stat[1], "machine": _machine()}


def is_alive(owner: Mapping[str, Any]) -> bool | None:
    """None if it ran on another machine or in another container. A zombie or a reused pid is dead."""
    pid, machine = owner.get("pid"), _machine()
    if machine is None or owner.get("machine") != machine or not isinstance(pid, int) or pid <= 0:
        return None
    stat = _stat(pid)
    if stat is None:
        return None if _exists(pid) else False  # With `hidepid`, /proc omits other users' processes.
    state, started = stat
    return state not in "ZX" and started == owner.get("started")


def _machine() -> str | None:
    """Host names repeat among containers. A pid means something only within one boot and namespace."""
    if not is_linux():
        return f"{socket.gethostname()}/{psutil.boot_time():.0f}"
    try:
        if os.readlink("/proc/self") != str(os.getpid()):  # This /proc shows another namespace.
            return None
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return None


def _stat(pid: int) -> tuple[str, int] | None:
    """The state, and the start. On Linux that is in ticks since boot, which setting the clock does not move."""
    if not is_linux():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            return "Z" if process.status() == psutil.STATUS_ZOMBIE else "R", round(process.create_time())
        return None
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        return fields[0].decode(), int(fields[19])
    except (OSError, IndexError):
        return None


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
