"""This node's ranks, from one start until the last of them has ended, and when to kill them."""

import os
import signal
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from hardy.durations import format_duration
from hardy.launch.forkserver.server import Exited
from hardy.launch.protocol import Lost, ReportDir
from hardy.launch.restart_policy import RankExit

# How long a rank that has nothing to save gets to exit by itself, once the attempt is being torn down.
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
    rank_exit: RankExit | None = None
    is_saving: bool = False
    """Whether all that is left for it to do is to write a rescue from memory to storage."""
    signalled: bool = False
    killed_at: float | None = None
    stopped_at: float | None = None
    beat: int = 0
    """When its .alive file was touched, by the file system's clock."""
    changed_at: float = 0.0
    """When it last touched that file, left fit() or gave a reason for ending."""


class LocalRanks:
    def __init__(
        self, pids: Mapping[int, int], reports: Path, clock: Callable[[], float], shutdown_timeout: float
    ) -> None:
        self._ranks = [_Rank(number, pid) for number, pid in pids.items()]
        self._reports, self._clock, self._shutdown_timeout = ReportDir(reports), clock, shutdown_timeout
        self._teardown_began: float | None = None
        self._forwarded: set[signal.Signals] = set()
        self._node_lost = False

    @property
    def rank_exits(self) -> tuple[RankExit, ...]:
        return tuple(rank.rank_exit for rank in self._ranks if rank.rank_exit)

    @property
    def over(self) -> bool:
        return not any(rank.running for rank in self._ranks)

    @property
    def is_only_saving(self) -> bool:
        """Whether the next attempt could begin now. It would finish that save itself."""
        return all(rank.is_saving for rank in self._ranks if rank.running)

    @property
    def is_training(self) -> bool:
        return self._teardown_began is None and all(rank.running and rank.in_fit for rank in self._ranks)

    @property
    def past_training(self) -> bool:
        return any(not rank.in_fit and (rank.was_in_fit or not rank.running) for rank in self._ranks)

    @property
    def unkillable(self) -> int | None:
        """A rank that is stuck in the kernel, and so still holds its device."""
        long_ago = self._clock() - _AFTER_KILL
        stuck = (r for r in self._ranks if r.running and r.killed_at is not None and r.killed_at < long_ago)
        return next((rank.number for rank in stuck), None)

    def update(self, exits: list[Exited]) -> list[RankExit]:
        """Take in what has happened, kill what is overdue, and return the exits that are new."""
        known = {rank_exit.rank for rank_exit in self.rank_exits}
        exited = {one.pid: one for one in exits}
        for rank in self._ranks:
            if rank.running:
                self._look_at(rank, exited.get(rank.pid))
        fresh = [rank_exit for rank_exit in self.rank_exits if rank_exit.rank not in known]
        for rank_exit in sorted(fresh, key=lambda rank_exit: rank_exit.time):
            self.rank_ended(rank_exit)
        for rank in self._ranks:
            if rank.running and self._teardown_began is not None:
                self._kill_if_overdue(rank, self._teardown_began)
        return fresh

    def rank_ended(self, rank_exit: RankExit) -> None:
        """Act on the exit of a rank, on this node or another."""
        if self._begin_teardown():
            self._reports.write_lost(Lost(rank_exit.rank, rank_exit.describe()))
        for rank in self._ranks:
            if rank_exit.crashed and rank.number == rank_exit.culprit and not rank.is_saving:
                self._kill(rank)

    def node_lost(self, reason: str) -> None:
        if not self._node_lost:
            self._node_lost = True
            self._begin_teardown()
            self._reports.write_lost(Lost(None, reason))

    def forward(self, number: signal.Signals) -> None:
        """Pass a signal on, once: schedulers repeat theirs, and a rank quits at once on a second SIGINT."""
        if number not in self._forwarded:
            self._forwarded.add(number)
            self._begin_teardown()
            for rank in self._ranks:
                self._signal(rank, number)
                if rank.stopped_at is not None:  # Or no rank could save.
                    self._signal(rank, signal.SIGCONT)

    def kill_all(self) -> None:
        for rank in self._ranks:
            self._kill(rank)

    def suspend(self, number: signal.Signals) -> None:
        suspend([rank.pid for rank in self._ranks if rank.running], number)

    def _begin_teardown(self) -> bool:
        first = self._teardown_began is None
        if first:
            self._teardown_began = self._clock()
        return first

    def _look_at(self, rank: _Rank, exited: Exited | None) -> None:
        rank.running = exited is None
        self._check_beat(rank)
        self._check_stop(rank)
        if not rank.rank_exit and (explained := self._read_reason(rank)):
            rank.rank_exit, rank.changed_at = explained, self._clock()
        if exited and not rank.rank_exit and (exited.exit_code or rank.in_fit):
            # Inside fit() every orderly end has a report, so this was os._exit or a library's exit().
            crashed = exited.exit_code < 0 or rank.in_fit
            rank.rank_exit = replace(self._rank_exit(rank, exited.time, exited.exit_code), crashed=crashed)

    def _check_beat(self, rank: _Rank) -> None:
        now = self._clock()
        if (alive := self._reports.read_alive(rank.number)) is None:
            if rank.in_fit:
                rank.in_fit, rank.changed_at = False, now
            return
        beat, timeout = alive
        rank.in_fit = rank.was_in_fit = True
        if beat != rank.beat and not rank.rank_exit:
            rank.beat, rank.changed_at = beat, now
        elif now - rank.changed_at > timeout:
            self._give_up_on(rank, f"It sent no heartbeat for {format_duration(timeout)}, and was killed.")

    def _check_stop(self, rank: _Rank) -> None:
        if not (rank.running and is_stopped(rank.pid)):
            rank.stopped_at = None
        elif rank.stopped_at is None:
            rank.stopped_at = self._clock()
        elif self._clock() - rank.stopped_at > _LONGEST_STOP:
            self._give_up_on(rank, f"It stayed stopped for {format_duration(_LONGEST_STOP)}, and was killed.")

    def _give_up_on(self, rank: _Rank, reason: str) -> None:
        if rank.running and not rank.rank_exit:
            rank_exit = self._rank_exit(rank, time.time(), -signal.SIGKILL)
            rank.rank_exit = replace(rank_exit, reason=reason, crashed=True)
            self._kill(rank)

    def _read_reason(self, rank: _Rank) -> RankExit | None:
        for is_uncaught in (False, True):
            if found := self._reports.read_exit(rank.number, is_uncaught=is_uncaught):
                report, when = found
                rank.is_saving = report.is_saving
                return replace(
                    self._rank_exit(rank, when, report.exit_code),
                    reason=report.reason,
                    reported=not is_uncaught,
                    crashed=report.crashed,
                    culprit=report.culprit,
                    step=report.step,
                )
        return None

    def _rank_exit(self, rank: _Rank, when: float, exit_code: int) -> RankExit:
        host = socket.gethostname()
        return RankExit(rank.number, host, when, exit_code, in_fit=rank.in_fit, induced=rank.signalled)

    def _kill_if_overdue(self, rank: _Rank, teardown_began: float) -> None:
        now = self._clock()
        if rank.rank_exit and rank.rank_exit.crashed and not rank.is_saving:
            timeout = _AFTER_CRASH
        elif rank.in_fit or self._forwarded or (rank.rank_exit and rank.rank_exit.reported):
            timeout = self._shutdown_timeout
        else:
            timeout = _AFTER_FIT if rank.was_in_fit or rank.rank_exit else _BEFORE_FIT
        if now > min(teardown_began + self._shutdown_timeout, max(teardown_began, rank.changed_at) + timeout):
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


def suspend(pids: list[int], number: signal.Signals) -> None:
    """Stop or continue ranks, with their loader workers."""
    for pid in pids:
        with suppress(ProcessLookupError):
            os.killpg(pid, number)


def is_stopped(pid: int) -> bool:
    """Whether a signal has stopped it. A debugger's stop is another state."""
    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False
