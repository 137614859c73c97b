"""Whether a run that last said "running" still is."""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from hardy.record.history import read_json
from hardy.record.liveness import is_alive
from hardy.storage import Folder
from hardy.text import span

_QUIET_SECONDS = 15
_FRESH_SECONDS = 60  # NFS may serve a replaced file from its cache for this long.
_MOST_CLOCK_ERROR = 15 * 60
_BEATS_TO_WATCH = 3
_LOOKS_PER_BEAT = 10


@dataclass(frozen=True)
class Pulse:
    alive: bool
    remark: str | None = None


def take_pulse(run: Folder, status: Mapping[str, Any], sleep: Callable[[float], None] = time.sleep) -> Pulse:
    owner = status.get("owner") or {}
    process = f"process {owner.get('pid')} on {owner.get('host')}"
    proof = is_alive(owner)
    if proof is False:
        return Pulse(False, f"Killed without warning: {process} is gone.")
    ages = _ages(run, status)
    silence = min(ages)
    if proof or all(abs(age) < _FRESH_SECONDS for age in ages):
        quiet = f"No heartbeat for {span(silence)}: {process} may be suspended, stuck or dead."
        return Pulse(True, quiet if silence > _QUIET_SECONDS else None)
    # In between, a wrong clock and a dead job look alike. Only a heartbeat tells them apart.
    if silence < _MOST_CLOCK_ERROR and _beats(run, status, sleep):
        return Pulse(True)
    since = f" for {span(max(ages))}" if max(ages) >= _FRESH_SECONDS else ""
    return Pulse(False, f"No heartbeat{since}: {process} was killed, suspended or cut off.")


def _ages(run: Folder, status: Mapping[str, Any]) -> list[float]:
    """The heartbeat's age by the writer's clock and, where there is one, by the file server's."""
    written = [status.get("time") or 0.0]
    if run.is_local:
        written.append(os.stat(f"{run.path}/status.json").st_mtime)
    return [time.time() - moment for moment in written]


def _beats(run: Folder, status: Mapping[str, Any], sleep: Callable[[float], None]) -> bool:
    for _ in range(_BEATS_TO_WATCH * _LOOKS_PER_BEAT):
        sleep((status.get("beat_seconds") or 1.0) / _LOOKS_PER_BEAT)
        now = read_json(run, "status.json")
        if now and (now.get("attempt"), now.get("beat")) != (status.get("attempt"), status.get("beat")):
            return True
    return False
