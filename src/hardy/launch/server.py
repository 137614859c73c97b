"""The fork server's own process: it preloads, forks ranks, reports their exits and clears up after them.

It starts with the stop signals blocked. So it outlives a signal to the whole job, and a signal to a rank
that has only just been forked waits until the rank is ready for it.
"""

import gc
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

from hardy.launch import preload, worker
from hardy.launch.flags import Program
from hardy.system import adopt_orphans, signal_on_parent_death

# These remove a dead rank's semaphores and shared memory, and then exit by themselves.
_JANITORS = (b"multiprocessing.resource_tracker", b"torch_shm_manager")


@dataclass(frozen=True)
class Plan:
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
    plan: Plan = launcher.recv()
    sys.path.insert(0, plan.program.first_import_path)
    sys.argv[:] = [plan.program.target, *plan.program.args]
    server = _Server(launcher, plan)
    rank = server.serve()
    worker.run(plan.program, rank, server.demand)


def kill_session(session: int) -> None:
    """End what a rank left behind. Its loader workers would hold its sockets and its GPU memory."""
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with suppress(OSError):
            if os.getsid(pid) == session:
                command = Path(f"/proc/{pid}/cmdline").read_bytes()
                if not any(janitor in command for janitor in _JANITORS):
                    os.kill(pid, signal.SIGKILL)


class _Server:
    def __init__(self, launcher: Connection, plan: Plan) -> None:
        self.demand = plan.scratch / "on-demand.json"
        self._launcher, self._plan = launcher, plan
        self._awaits_demand = plan.on_demand
        self._fit = True
        self._ranks: set[int] = set()
        self._child_ended, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def serve(self) -> worker.RankSpec:
        """Returns only in a new rank."""
        adopt_orphans()
        self._preload(self._plan.modules)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        with suppress(EOFError, ConnectionError):
            while True:
                select.select([self._launcher.fileno(), self._child_ended], [], [], 1.0)
                for exited in self._reap():
                    self._launcher.send(exited)
                if self._launcher.poll():
                    specs = self._launcher.recv()
                    if self._fit and (rank := self._fork(specs)):
                        return rank
                elif self._awaits_demand and self.demand.exists():
                    self._awaits_demand = False
                    with preload.environment(json.loads(self.demand.read_text())):
                        self._preload({preload.ON_DEMAND: set()})
        self._outlive_launcher()
        os._exit(0)

    def _preload(self, modules: dict[str, set[str]]) -> None:
        gc.disable()  # Imports make much that lasts and little garbage.
        for module, names in modules.items():
            if unfit := preload.preload(module, names):
                self._fit = self._awaits_demand = False
                with suppress(ConnectionError):
                    self._launcher.send(unfit)
                break
        gc.freeze()  # Or each rank's first collection would copy every page that it shares with the server.
        gc.enable()

    def _fork(self, specs: list[worker.RankSpec]) -> worker.RankSpec | None:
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
        with suppress(OSError):  # So that they do not take the signal for the end of the whole job.
            (self._plan.scratch / "orphaned").touch()
        phases = (signal.SIGTERM, self._plan.shutdown_timeout), (signal.SIGKILL, 10.0)
        for number, seconds in phases:
            for pid in self._ranks:
                os.kill(pid, number)
                os.kill(pid, signal.SIGCONT)
            deadline = time.monotonic() + seconds
            while self._ranks and time.monotonic() < deadline:
                select.select([self._child_ended], [], [], 1.0)
                self._reap()
        shutil.rmtree(self._plan.scratch, ignore_errors=True)
