"""What a rank knows about the program that started it, and what it tells that program."""

import os
import socket
import time

import psutil

from hardy.errors import Crashed
from hardy.launch.protocol import Lost, NodeSlots, ReportDir, StartUpCost
from hardy.launch.standby.rank import Standby
from hardy.system import is_interactive, process_age

_LONGEST_START_UP = 900.0


class LauncherClient:
    _fitted_in: int | None = None
    _first_started = 0.0

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._parent = os.getppid()
        self._reports = ReportDir.from_environment()
        self.is_hardy_run = self._reports is not None
        self._touched = (0.0, 0.0)
        self.is_elastic = "TORCHELASTIC_RUN_ID" in os.environ
        self.is_restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
        self.is_first_session, LauncherClient._fitted_in = self._fitted_in != os.getpid(), os.getpid()
        self.process_started = self._process_started()
        self.seconds_before_session = time.time() - self.process_started
        if self.is_elastic:
            agent = psutil.Process(self._parent)
            self.id = f"{socket.gethostname()}:{agent.pid}:{agent.create_time():.0f}"
            self.started = agent.create_time()
        else:
            self.id = f"{socket.gethostname()}:{os.getpid()}:{time.time():.3f}"
            self.started = self.process_started
        self.id = os.environ.get("HARDY_LAUNCH_ID", self.id)
        self.started = float(os.environ.get("HARDY_LAUNCH_STARTED", self.started))
        if self.is_first_session or is_interactive():
            LauncherClient._first_started = self.started
        self.script_started = LauncherClient._first_started
        """As `started`, but without a launcher too it counts the script's earlier calls."""

    def _process_started(self) -> float:
        """When this attempt began. Imports count, but not a notebook's past or an earlier trainer's time."""
        if not self.is_first_session or is_interactive():
            return time.time()
        if Standby.current and Standby.current.promoted_at:
            return Standby.current.promoted_at
        age = process_age()
        return time.time() - (age if 0 < age < _LONGEST_START_UP else 0)

    @property
    def is_gone(self) -> bool:
        return self.is_elastic and os.getppid() != self._parent

    def launcher_killed(self) -> Crashed | None:
        """The error for the ranks of a `hardy run` that was killed. Other nodes may continue without this one."""
        if self._reports and self._reports.is_orphaned():
            return Crashed(f"The launcher on {socket.gethostname()} was killed.")
        return None

    def heartbeat(self, timeout: float) -> None:
        """Promise to call this again within `timeout`. Otherwise `hardy run` restarts the rank."""
        when, promised = self._touched
        if self._reports and (timeout != promised or time.monotonic() - when > min(1.0, timeout / 8)):
            self._touched = time.monotonic(), timeout
            self._reports.write_alive(self._rank, timeout)

    def lost(self) -> Lost | None:
        """The rank or the node that `hardy run` knows to be gone."""
        return self._reports.read_lost() if self._reports else None

    def slots(self) -> NodeSlots | None:
        """The shared memory that `hardy run` keeps for snapshots."""
        return self._reports.read_slots() if self._reports else None

    def report_first_step(self, cost: StartUpCost) -> None:
        if self._reports:
            self._reports.write_started(self._rank, cost)

    def leave(self) -> None:
        if self._reports:
            self._reports.clear_alive(self._rank)
