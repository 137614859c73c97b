"""Whether the job that last owned a run is still alive. A killed job cannot update its status."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from hardy import cluster
from hardy.durations import format_duration
from hardy.errors import RunState
from hardy.rundir.process_id import is_alive
from hardy.rundir.status import Owner, Status, read_status
from hardy.rundir.storage import Folder

LEASE_SECONDS = 30.0
"""An owner that cannot be examined may be replaced once its status has stood still for this long."""
_QUIET_SECONDS = 15
_FRESH_SECONDS = 60  # NFS may serve a replaced file from its cache for this long.
_MOST_CLOCK_ERROR = 15 * 60
_BEATS_TO_WATCH = 3


@dataclass(frozen=True)
class Liveness:
    is_alive: bool
    remark: str | None = None


def check_owner(
    run: Folder,
    owner: Owner,
    attempt: int | None,
    *,
    successor: Owner | None = None,
    on_wait: Callable[[], None] = lambda: None,
    sleep: Callable[[float], None] = time.sleep,
) -> Liveness:
    """Judge the owner by proof where there is any, and otherwise by its heartbeat.

    `successor` is the job that wants to take the run over. It must be sure, so it trusts no clock and waits
    for a whole lease. Without one the answer is only shown to a person, and should come quickly.
    """
    status, process = read_status(run), f"process {owner.pid} on {owner.host}"
    proof = False if _has_ended(status, attempt) else _find_proof(owner, successor)
    if proof is False:
        return Liveness(False, f"Killed without warning: {process} is gone.")
    ages = _heartbeat_ages(run, status)
    if proof or (successor is None and all(abs(age) < _FRESH_SECONDS for age in ages)):
        warning = f"No heartbeat for {format_duration(max(0, min(ages)))}: {process} may be suspended, stuck or dead."
        return Liveness(True, warning if min(ages) > _QUIET_SECONDS else None)
    # A wrong clock and a dead job look the same. Only a new heartbeat tells them apart.
    if successor is not None:
        seconds, interval = LEASE_SECONDS, 0.25
    else:
        beat = status.beat_seconds if status else 1.0
        seconds, interval = _BEATS_TO_WATCH * beat * (min(ages) < _MOST_CLOCK_ERROR), beat / 10
    on_wait()
    for _ in range(round(seconds / interval)):
        sleep(interval)
        if _has_ended(now := read_status(run), attempt):
            break
        if now is not None and (status is None or (now.attempt, now.beat) != (status.attempt, status.beat)):
            return Liveness(True)
    since = f" for {format_duration(max(ages))}" if max(ages) >= _FRESH_SECONDS else ""
    return Liveness(False, f"No heartbeat{since}: {process} was killed, suspended or cut off.")


def _has_ended(status: Status | None, attempt: int | None) -> bool:
    return status is not None and status.attempt == attempt and status.state is not RunState.RUNNING


def _find_proof(owner: Owner, successor: Owner | None) -> bool | None:
    """Whether the owner is alive, or None if nothing proves it either way."""
    if successor is None:
        return is_alive(owner)
    if owner.launch and owner.launch == successor.launch:
        return False  # A launcher starts an attempt only when it has given up the last.
    if (alive := is_alive(owner)) is not None:
        return alive
    is_same_rendezvous = owner.rendezvous is not None and owner.rendezvous == successor.rendezvous
    if is_same_rendezvous or cluster.continues_job(owner.job):
        return False
    return (
        False if owner.scheduler and owner.job and cluster.job_has_ended(owner.scheduler, owner.job) else None
    )


def _heartbeat_ages(run: Folder, status: Status | None) -> list[float]:
    """The heartbeat's age by the writer's clock and, where there is one, by the file server's."""
    written = [(status.time if status else None) or 0.0]
    if run.is_local and status is not None:
        written.append(os.stat(f"{run.path}/status.json").st_mtime)
    return [time.time() - moment for moment in written]
