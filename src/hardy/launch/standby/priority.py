"""Lowering a standby's priority, only in ways that it can undo when it is promoted."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_NICER_BY = 10
_OOM_SCORE = Path("/proc/self/oom_score_adj")


@contextmanager
def low_priority() -> Iterator[None]:
    """Yield the cores and the disks to the live job, and be the first that the kernel kills for memory."""
    me = psutil.Process()
    nice, policy, disk, score = me.nice(), os.sched_getscheduler(0), me.ionice(), _OOM_SCORE.read_text()
    lower = min(19, nice + _NICER_BY) if _can_return_to(nice) else nice
    _set(me.pid, lower, os.SCHED_BATCH if policy == os.SCHED_OTHER else policy, (psutil.IOPRIO_CLASS_BE, 7))
    with suppress(OSError):
        _OOM_SCORE.write_text("1000")
    yield
    for process in (me, *me.children(recursive=True)):  # Threads and children have inherited it all.
        with suppress(psutil.Error, OSError):
            for thread in process.threads():
                _set(thread.id, nice, policy, disk)
            Path(f"/proc/{process.pid}/oom_score_adj").write_text(score)


def _set(thread: int, nice: int, policy: int, disk: tuple[int, int]) -> None:
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, thread, nice)
    with suppress(OSError):
        os.sched_setscheduler(thread, policy, os.sched_getparam(thread))
    with suppress(OSError, ValueError, psutil.Error):
        kind, level = disk
        has_levels = kind in (psutil.IOPRIO_CLASS_RT, psutil.IOPRIO_CLASS_BE)
        psutil.Process(thread).ionice(kind, level if has_levels else None)


def _can_return_to(nice: int) -> bool:
    """Most users may only ever raise their niceness. On Linux it belongs to a thread, so a spare one can try."""
    results = []

    def try_it() -> None:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, 0, nice + 1)
            os.setpriority(os.PRIO_PROCESS, 0, nice)
            results.append(True)

    thread = threading.Thread(target=try_it)
    thread.start()
    thread.join()
    return bool(results)
