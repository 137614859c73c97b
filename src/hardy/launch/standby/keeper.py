"""The launcher's side of the standby: when to start one, whether it is still good, and promoting it."""

import shutil
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from hardy.durations import format_duration
from hardy.launch import protocol
from hardy.launch.event_loop import EventLoop, say
from hardy.launch.forkserver.client import ForkServer
from hardy.launch.forkserver.server import Exited
from hardy.launch.local_ranks import is_stopped
from hardy.launch.protocol import RankSpec, ReportDir, StandbyReport, StartUpCost
from hardy.launch.standby.files import first_edited
from hardy.launch.standby.guards import NO_PORT
from hardy.memory import free_memory
from hardy.text import format_size

_ALL_METHODS = 3
_HEADROOM = 1.25
_LEAST_FREE_SHARE = 0.1
"""Of what a standby needs. With less than that free, it gives way to the live job."""
_MOST_LOST_IN_A_ROW = 3
_FIRST_DELAY_SECONDS, _MOST_DOUBLINGS = 10.0, 9
"""Before each further one, doubling. An edit may have broken the script for a while."""
_MEMORY_SECONDS, _EDIT_SECONDS = 0.25, 2.0


@dataclass
class _Ranks:
    specs: list[RankSpec]
    reports: ReportDir
    memory: int
    pids: list[int] = field(default_factory=list)
    files: dict[str, str] | None = None
    """Set once all of them are ready."""
    edit_check: Future[str | None] | None = None
    memory_checked_at: float = 0.0
    files_checked_at: float = 0.0
    was_good: bool = False
    """Whether a check has found its files unchanged."""

    @property
    def numbers(self) -> list[int]:
        return [int(spec.environment["RANK"]) for spec in self.specs]


class StandbyKeeper:
    def __init__(self, server: ForkServer, event_loop: EventLoop, scratch: Path) -> None:
        self._server, self._event_loop, self._scratch = server, event_loop, scratch
        self._ranks: _Ranks | None = None
        self._numbers, self._methods, self._lost_in_a_row = count(), _ALL_METHODS, 0
        self._not_before = 0.0
        self._promoted: ReportDir | None = None
        self._said: set[str] = set()
        self._is_on, self._is_paused, self.has_started_one = True, False, False

    @property
    def pids(self) -> list[int]:
        return self._ranks.pids if self._ranks else []

    def start(self, live: Sequence[RankSpec], cost: Callable[[], StartUpCost | None]) -> None:
        """Start one for the ranks that are training, if there is none. `cost` is None until their first step."""
        is_paused = self._is_paused or self._event_loop.now() < self._not_before
        if self._ranks or not self._is_on or is_paused or (known := cost()) is None:
            return
        if self._promoted:  # Its ranks have made a step, so they are done with their old folder.
            shutil.rmtree(self._promoted.path, ignore_errors=True)
            self._promoted = None
        if (needed := int(known.memory * _HEADROOM)) > (free := free_memory()):
            self._pause(f"it needs {format_size(needed)}, and {format_size(free)} is free")
            return
        reports = ReportDir(self._scratch / f"standby{next(self._numbers)}")
        specs = [self._spec_like(spec, reports) for spec in live]
        with suppress(OSError):
            reports.path.mkdir()
        if reports.path.is_dir() and self._server.request(specs):
            self._ranks, self.has_started_one = _Ranks(specs, reports, known.memory), True
        else:
            self._pause("no process could be forked for it")

    def _spec_like(self, live: RankSpec, reports: ReportDir) -> RankSpec:
        restarts = int(live.environment["TORCHELASTIC_RESTART_COUNT"]) + 1
        changes = {
            "MASTER_PORT": NO_PORT,
            "TORCHELASTIC_RESTART_COUNT": restarts,
            protocol.VARIABLE: reports.path,
        }
        stdout, stderr = reports.outputs_of(int(live.environment["RANK"]))
        environment = live.environment | {name: str(value) for name, value in changes.items()}
        return RankSpec(environment, str(stdout), str(stderr), live.cores, self._methods)

    def update(self, exits: Sequence[Exited]) -> None:
        """Take in what has happened, and discard a standby that is no good any more."""
        if (ranks := self._ranks) is None:
            return
        ranks.pids = ranks.pids or self._server.requested_pids()
        ended = next((one for one in exits if one.pid in ranks.pids), None)
        reports = [] if ranks.files is not None else list(map(ranks.reports.read_standby, ranks.numbers))
        now = self._event_loop.now()
        if stopped := [report for report in reports if report and not report.is_ready]:
            self._stop_earlier(min(stopped, key=lambda report: report.methods))
        elif ended:
            self._lose(self._describe_end(ranks, ended))
        elif not self._server.can_fork and not ranks.pids:
            self._pause("no process could be forked for it")
        elif now > ranks.memory_checked_at + _MEMORY_SECONDS and self._is_memory_short(ranks, now):
            self._pause("memory has run short")
        elif ranks.files is not None:
            self._watch_files(ranks, now)
        elif all(reports):
            self._note_ready(ranks, [report for report in reports if report], now)

    def promote(self, specs: Sequence[RankSpec]) -> list[int] | None:
        """Make the standby the ranks of a new attempt, and return their process ids. None if it cannot be."""
        ranks, is_expected = self._ranks, self._is_on and not self._is_paused
        self._is_paused, self._not_before = False, 0.0
        if ranks is None:
            if is_expected and specs[0].environment["TORCHELASTIC_RESTART_COUNT"] != "0":
                say(
                    f"There is no standby on {socket.gethostname()} yet, so the ranks start from the beginning."
                )
            return None
        if (why := self._reason_against(ranks, specs)) is None:
            if all(ranks.reports.write_spec(*pair) for pair in zip(ranks.numbers, specs, strict=True)):
                self._ranks, self._lost_in_a_row, self._promoted = None, 0, ranks.reports
                return ranks.pids
            why = "could not be reached"
        say(f"The standby on {socket.gethostname()} {why}, so the ranks start from the beginning.")
        self.discard()
        return None

    def turn_off(self, why: str) -> None:
        self._is_on = self.has_started_one = False
        self.discard()
        say(f"There will be no standby on {socket.gethostname()}: {why}.")

    def discard(self) -> None:
        ranks, self._ranks = self._ranks, None
        if ranks is not None:
            self._server.kill_requested(ranks.pids)
            shutil.rmtree(ranks.reports.path, ignore_errors=True)

    def _reason_against(self, ranks: _Ranks, specs: Sequence[RankSpec]) -> str | None:
        if list(map(_lasting, ranks.specs)) != list(map(_lasting, specs)):
            return "was made for other ranks"
        if (files := ranks.files) is None or any(map(is_stopped, ranks.pids)):
            return "is not ready"
        check = self._event_loop.background(lambda: first_edited(files))
        if not self._event_loop.finish(check, _EDIT_SECONDS):
            return "has files that cannot be checked now"
        if edited := check.result():
            return f"has read an earlier {edited}"
        return None if self._server.are_running(ranks.pids) else "has died"

    def _note_ready(self, ranks: _Ranks, reports: list[StandbyReport], now: float) -> None:
        ranks.files = {path: version for report in reports for path, version in report.files.items()}
        ranks.files_checked_at = now
        if obstacle := next((report.obstacle for report in reports if report.obstacle), None):
            self._say_once(f"The standby waits where {obstacle}. What follows is done at each restart.")
        if 0 in ranks.numbers:
            say("A standby is ready.")

    def _watch_files(self, ranks: _Ranks, now: float) -> None:
        """In a thread, since the user's files may be on a disk that hangs."""
        if ranks.edit_check is None and now > ranks.files_checked_at + _EDIT_SECONDS:
            ranks.edit_check = self._event_loop.background(lambda: first_edited(ranks.files or {}))
        elif ranks.edit_check is not None and ranks.edit_check.done():
            edited, ranks.edit_check = ranks.edit_check.result(), None
            was_good, ranks.files_checked_at = ranks.was_good, now
            if edited is None:
                ranks.was_good, self._lost_in_a_row = True, 0
            elif was_good:
                say(f"{edited} has changed, so the standby starts again.")
                self.discard()
            else:  # The job itself may keep writing it.
                self._lose(f"has read {edited}, which has changed since")

    def _is_memory_short(self, ranks: _Ranks, now: float) -> bool:
        ranks.memory_checked_at = now
        return free_memory() < _LEAST_FREE_SHARE * ranks.memory

    def _stop_earlier(self, report: StandbyReport) -> None:
        self._methods = report.methods
        self.discard()
        self._say_once(
            f"The standby leaves the rest of the start-up to each restart, because {report.obstacle}."
        )

    def _describe_end(self, ranks: _Ranks, ended: Exited) -> str:
        number = ranks.numbers[ranks.pids.index(ended.pid)]
        if found := ranks.reports.read_exit(number) or ranks.reports.read_exit(number, is_uncaught=True):
            return f"has failed with: {found[0].reason.strip().splitlines()[-1]}"
        return "was killed" if ended.exit_code < 0 else f"has exited with code {ended.exit_code}"

    def _lose(self, how: str) -> None:
        self._lost_in_a_row += 1
        self.discard()
        when = ""
        if (further := self._lost_in_a_row - _MOST_LOST_IN_A_ROW) >= 0:
            delay = _FIRST_DELAY_SECONDS * 2 ** min(further, _MOST_DOUBLINGS)
            self._not_before, when = self._event_loop.now() + delay, f" in {format_duration(delay)}"
        if not self._event_loop.signals:  # A scheduler's signal reaches every process.
            say(f"The standby on {socket.gethostname()} {how.removesuffix('.')}. Starting another{when}.")

    def _pause(self, why: str) -> None:
        """Do without one until the next attempt."""
        self._is_paused = True
        self.discard()
        message = f"There is no standby on {socket.gethostname()} for now: {why.removesuffix('.')}."
        self._say_once(message, topic=why.partition(" ")[0])

    def _say_once(self, message: str, topic: str | None = None) -> None:
        if (topic or message) not in self._said:
            self._said.add(topic or message)
            say(message)


def _lasting(spec: RankSpec) -> RankSpec:
    kept = {
        name: value for name, value in spec.environment.items() if name not in protocol.NEW_FOR_EACH_ATTEMPT
    }
    return replace(spec, environment=kept, stdout="", stderr="", standby_methods=None)
