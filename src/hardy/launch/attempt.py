"""This node's ranks, from one start until the last of them has ended: who may stay, and for how long."""

import json
import os
import signal
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from hardy.launch.server import Exited
from hardy.launch.verdict import Ending
from hardy.launch.worker import write_atomically
from hardy.text import span

# How long a rank that has nothing to save gets to exit by itself, once the attempt is doomed.
_BEFORE_FIT = 0.3
_AFTER_CRASH = 3.0
_AFTER_FIT = 30.0
_AFTER_KILL = 120.0
_LONGEST_STOP = 60.0
"""A rank may have promised an hour of silence for slow work, or nothing at all. A stopped one does no work."""


@dataclass
class _Rank:
    number: int
    pid: int
    running: bool = True
    in_fit: bool = False
    was_in_fit: bool = False
    ending: Ending | None = None
    signalled: bool = False
    killed_at: float | None = None
    stopped_at: float | None = None
    beat: int = 0
    """When its .alive file was touched, by the file system's clock."""
    changed_at: float = 0.0
    """When it last touched that file, left fit() or gave a reason for ending."""


class Attempt:
    def __init__(
        self, pids: Mapping[int, int], reports: Path, clock: Callable[[], float], shutdown_timeout: float
    ) -> None:
        self._ranks = [_Rank(number, pid) for number, pid in pids.items()]
        self._reports, self._clock, self._shutdown_timeout = reports, clock, shutdown_timeout
        self._doomed_at: float | None = None
        self._forwarded: set[signal.Signals] = set()
        self._node_lost = False

    @property
    def endings(self) -> tuple[Ending, ...]:
        return tuple(rank.ending for rank in self._ranks if rank.ending)

    @property
    def over(self) -> bool:
        return not any(rank.running for rank in self._ranks)

    @property
    def past_training(self) -> bool:
        return any(not rank.in_fit and (rank.was_in_fit or not rank.running) for rank in self._ranks)

    @property
    def unkillable(self) -> int | None:
        """A rank that is stuck in the kernel, and so still holds its device."""
        long_ago = self._clock() - _AFTER_KILL
        stuck = (r for r in self._ranks if r.running and r.killed_at is not None and r.killed_at < long_ago)
        return next((rank.number for rank in stuck), None)

    def update(self, exits: list[Exited]) -> list[Ending]:
        """Take in what has happened, kill what is overdue, and return the endings that are new."""
        known = {ending.rank for ending in self.endings}
        exited = {one.pid: one for one in exits}
        for rank in self._ranks:
            if rank.running:
                self._look_at(rank, exited.get(rank.pid))
        fresh = [ending for ending in self.endings if ending.rank not in known]
        for ending in sorted(fresh, key=lambda ending: ending.time):
            self.rank_ended(ending)
        for rank in self._ranks:
            if rank.running and self._doomed_at is not None:
                self._kill_if_overdue(rank, self._doomed_at)
        return fresh

    def rank_ended(self, ending: Ending) -> None:
        """On this node or another."""
        if self._doom():
            self._tell_ranks(ending.rank, ending.describe())
        for rank in self._ranks:
            if ending.crashed and rank.number == ending.culprit:
                self._kill(rank)

    def node_lost(self, reason: str) -> None:
        if not self._node_lost:
            self._node_lost = True
            self._doom()
            self._tell_ranks(None, reason)

    def forward(self, number: signal.Signals) -> None:
        """Each signal goes out once: schedulers repeat theirs, and a rank takes a second SIGINT for haste."""
        if number not in self._forwarded:
            self._forwarded.add(number)
            self._doom()
            for rank in self._ranks:
                self._signal(rank, number)
                if rank.stopped_at is not None:  # Or no rank could save.
                    self._signal(rank, signal.SIGCONT)

    def kill_all(self) -> None:
        for rank in self._ranks:
            self._kill(rank)

    def suspend(self, number: signal.Signals) -> None:
        for rank in self._ranks:
            if rank.running:
                with suppress(ProcessLookupError):
                    os.killpg(rank.pid, number)

    def _doom(self) -> bool:
        first = self._doomed_at is None
        if first:
            self._doomed_at = self._clock()
        return first

    def _tell_ranks(self, rank: int | None, reason: str) -> None:
        """For what their own sockets cannot show: a silent node, or a death before they were connected."""
        with suppress(OSError):
            write_atomically(self._reports / "lost", {"rank": rank, "reason": reason})

    def _look_at(self, rank: _Rank, exited: Exited | None) -> None:
        rank.running = exited is None
        self._check_beat(rank)
        self._check_stop(rank)
        if not rank.ending and (explained := self._read_reason(rank)):
            rank.ending, rank.changed_at = explained, self._clock()
        if exited and not rank.ending and (exited.exit_code or rank.in_fit):
            # Inside fit() every orderly end has a report, so this was os._exit or a library's exit().
            crashed = exited.exit_code < 0 or rank.in_fit
            rank.ending = replace(self._ending(rank, exited.time, exited.exit_code), crashed=crashed)

    def _check_beat(self, rank: _Rank) -> None:
        path, now = self._reports / f"rank{rank.number}.alive", self._clock()
        try:
            beat, timeout = path.stat().st_mtime_ns, float(path.read_text() or "inf")
        except FileNotFoundError:
            if rank.in_fit:
                rank.in_fit, rank.changed_at = False, now
            return
        rank.in_fit = rank.was_in_fit = True
        if beat != rank.beat and not rank.ending:
            rank.beat, rank.changed_at = beat, now
        elif now - rank.changed_at > timeout:
            self._give_up_on(rank, f"It gave no sign of life for {span(timeout)}, and was killed.")

    def _check_stop(self, rank: _Rank) -> None:
        if not (rank.running and _is_stopped(rank.pid)):
            rank.stopped_at = None
        elif rank.stopped_at is None:
            rank.stopped_at = self._clock()
        elif self._clock() - rank.stopped_at > _LONGEST_STOP:
            self._give_up_on(rank, f"It stayed stopped for {span(_LONGEST_STOP)}, and was killed.")

    def _give_up_on(self, rank: _Rank, reason: str) -> None:
        if rank.running and not rank.ending:
            ending = self._ending(rank, time.time(), -signal.SIGKILL)
            rank.ending = replace(ending, reason=reason, crashed=True)
            self._kill(rank)

    def _read_reason(self, rank: _Rank) -> Ending | None:
        for suffix in ("json", "error"):
            path = self._reports / f"rank{rank.number}.{suffix}"
            with suppress(FileNotFoundError):
                report = json.loads(path.read_text())
                return replace(
                    self._ending(rank, path.stat().st_mtime, report["exit_code"]),
                    reason=report["reason"],
                    reported=suffix == "json",
                    crashed=report.get("crashed", False),
                    culprit=report.get("culprit"),
                    step=report.get("step"),
                )
        return None

    def _ending(self, rank: _Rank, when: float, exit_code: int) -> Ending:
        host = socket.gethostname()
        return Ending(rank.number, host, when, exit_code, in_fit=rank.in_fit, induced=rank.signalled)

    def _kill_if_overdue(self, rank: _Rank, doomed_at: float) -> None:
        now = self._clock()
        if rank.ending and rank.ending.crashed:
            patience = _AFTER_CRASH
        elif rank.in_fit or self._forwarded or (rank.ending and rank.ending.reported):
            patience = self._shutdown_timeout
        else:
            patience = _AFTER_FIT if rank.was_in_fit or rank.ending else _BEFORE_FIT
        if now > min(doomed_at + self._shutdown_timeout, max(doomed_at, rank.changed_at) + patience):
            self._kill(rank)

    def _kill(self, rank: _Rank) -> None:
        if rank.killed_at is None:
            rank.killed_at = self._clock()
            self._signal(rank, signal.SIGKILL)

    def _signal(self, rank: _Rank, number: signal.Signals) -> None:
        if rank.running:
            rank.signalled = True
            with suppress(ProcessLookupError):
                os.kill(rank.pid, number)


def _is_stopped(pid: int) -> bool:
    """By a signal. A debugger's stop is another state."""
    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False
