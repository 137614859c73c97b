"""The fork server's own process: it preloads, forks ranks, reports their exits and clears up after them.

It starts with the stop signals blocked. So it outlives a signal to the whole job, and a signal to a rank
that has only just been forked waits until the rank is ready for it.
"""

import json
import os
import select
import shutil
import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from hardy.launch.flags import Program
from hardy.launch.forkserver import preload
from hardy.launch.forkserver.rank import run_rank
from hardy.launch.protocol import RankSpec, mark_orphaned
from hardy.system import adopt_orphans, signal_on_parent_death

# These remove a dead rank's semaphores and shared memory, and then exit by themselves.
_CLEANUP_PROCESSES = (b"multiprocessing.resource_tracker", b"torch_shm_manager")


@dataclass(frozen=True)
class ServerConfig:
    program: Program
    modules: dict[str, set[str]]
    """To preload, each with the names to take from it."""
    on_demand: bool
    scratch: Path
    shutdown_timeout: float


@dataclass(frozen=True)
class Started:
    pids: list[int]


@dataclass(frozen=True)
class Exited:
    pid: int
    exit_code: int
    """Negative for a signal."""
    time: float


def main() -> None:
    launcher = Connection(int(sys.argv[1]))
    os.set_inheritable(launcher.fileno(), False)
    config: ServerConfig = launcher.recv()
    sys.path.insert(0, config.program.first_import_path)
    sys.argv[:] = [config.program.target, *config.program.args]
    server = _Server(launcher, config)
    rank = server.serve()
    run_rank(config.program, rank, server.demand)


def kill_session(session: int) -> None:
    """End what a rank left behind. Its loader workers would hold its sockets and its GPU memory."""
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with suppress(OSError):
            if os.getsid(pid) == session:
                command = Path(f"/proc/{pid}/cmdline").read_bytes()
                if not any(name in command for name in _CLEANUP_PROCESSES):
                    os.kill(pid, signal.SIGKILL)


class _Server:
    def __init__(self, launcher: Connection, config: ServerConfig) -> None:
        self.demand = config.scratch / "on-demand.json"
        self._launcher, self._config = launcher, config
        self._awaits_demand = config.on_demand
        self._can_fork = True
        self._ranks: set[int] = set()
        self._child_ended, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def serve(self) -> RankSpec:
        """Serve the launcher's requests. This returns only in a new rank."""
        adopt_orphans()
        self._preload(self._config.modules)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        with suppress(EOFError, ConnectionError):
            while True:
                select.select([self._launcher.fileno(), self._child_ended], [], [], 1.0)
                for exited in self._reap():
                    self._launcher.send(exited)
                if self._awaits_demand and self.demand.exists():  # First, so that a standby has it too.
                    self._awaits_demand = False
                    with preload.environment(json.loads(self.demand.read_text())):
                        self._preload({preload.ON_DEMAND: set()})
                if self._launcher.poll():
                    specs = self._launcher.recv()
                    if self._can_fork and (rank := self._fork(specs)):
                        return rank
        self._outlive_launcher()
        os._exit(0)

    def _preload(self, modules: dict[str, set[str]]) -> None:
        with preload.lasting_imports():
            for module, names in modules.items():
                if failure := preload.preload(module, names):
                    self._can_fork = self._awaits_demand = False
                    with suppress(ConnectionError):
                        self._launcher.send(failure)
                    break

    def _fork(self, specs: list[RankSpec]) -> RankSpec | None:
        pids = []
        server = os.getpid()
        for spec in specs:
            if (pid := preload.fork()) == 0:
                self._detach(server)
                return spec
            pids.append(pid)
            self._ranks.add(pid)
        self._launcher.send(Started(pids))
        return None

    def _detach(self, server: int) -> None:
        os.setsid()  # A signal to the launcher's group reaches the rank once, through the launcher.
        signal_on_parent_death(signal.SIGTERM)
        if os.getppid() != server:
            os._exit(75)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._launcher.close()
        os.close(self._child_ended)
        os.close(self._wakeup)

    def _reap(self) -> list[Exited]:
        with suppress(BlockingIOError):
            os.read(self._child_ended, 4096)
        exits = []
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self._ranks:
                    exits.append(Exited(ended[0], os.waitstatus_to_exitcode(ended[1]), time.time()))
        for exited in exits:
            self._ranks.remove(exited.pid)
            kill_session(exited.pid)
        return exits

    def _outlive_launcher(self) -> None:
        """Ranks that are still here have lost their launcher. They get to save, and nothing stays behind."""
        # First, so that they do not take the signal for the end of the whole job.
        mark_orphaned(self._config.scratch)
        phases = (signal.SIGTERM, self._config.shutdown_timeout), (signal.SIGKILL, 10.0)
        for number, seconds in phases:
            for pid in self._ranks:
                os.kill(pid, number)
                os.kill(pid, signal.SIGCONT)
            deadline = time.monotonic() + seconds
            while self._ranks and time.monotonic() < deadline:
                select.select([self._child_ended], [], [], 1.0)
                self._reap()
        shutil.rmtree(self._config.scratch, ignore_errors=True)
