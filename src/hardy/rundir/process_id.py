"""Identifying a process so that another can later prove whether it still exists."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass

import psutil

from hardy.system import is_linux


@dataclass(frozen=True)
class ProcessId:
    host: str | None = None
    pid: int | None = None
    started: int | None = None
    machine: str | None = None
    """The boot and the PID namespace."""


def this_process() -> ProcessId:
    pid = os.getpid()
    stat = _stat(pid)
    return ProcessId(socket.gethostname(), pid, stat[1] if stat else None, _machine())


def is_alive(process: ProcessId) -> bool | None:
    """Whether it exists, or None if it ran on another machine or in another container.

    A zombie or a reused pid counts as dead.
    """
    pid, machine = process.pid, _machine()
    if machine is None or process.machine != machine or not isinstance(pid, int) or pid <= 0:
        return None
    stat = _stat(pid)
    if stat is None:
        return None if _exists(pid) else False  # With `hidepid`, /proc omits other users' processes.
    state, started = stat
    return state not in "ZX" and started == process.started


def is_stopped(process: ProcessId) -> bool:
    """Whether it is on this machine and has been sent SIGSTOP."""
    with suppress(psutil.Error):
        return bool(is_alive(process)) and psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
    return False


def _machine() -> str | None:
    """Name this boot and PID namespace, within which a pid means something. Host names repeat among containers."""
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
