"""The launcher's side of the fork server: what it preloads, and what to do when that fails or it dies."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import psutil

from hardy.errors import Interrupted, UsageError
from hardy.launch.event_loop import STOP_SIGNALS, EventLoop, say
from hardy.launch.flags import Flags, split_list
from hardy.launch.forkserver.imports import Imports
from hardy.launch.forkserver.preload import CORE, ON_DEMAND, RANK_VARIABLES, PreloadFailure
from hardy.launch.forkserver.server import Exited, ServerConfig, Started, kill_session
from hardy.launch.protocol import RankSpec

# This takes the current folder off the path, and leaves no name in __main__, which becomes the script's.
_SERVE = (
    "import sys; sys.path[:] = filter(None, sys.path); del sys; "
    "__import__('hardy.launch.forkserver.server').launch.forkserver.server.main()"
)
_PRELOAD_SECONDS = 1800
_KILL_SECONDS = 10
_FRESH = "Ranks start as fresh processes, which makes restarts slower."


class ForkServer:
    _channel: Connection
    _started: list[int]
    _preload_failure: PreloadFailure | None

    def __init__(self, flags: Flags, event_loop: EventLoop, scratch: Path, started: float) -> None:
        self.lost = False
        """Whether the server has died under the ranks that it started last."""
        self._flags, self._event_loop, self._scratch = flags, event_loop, scratch
        self._environment = _environment(flags, started)
        self._modules = _modules_to_preload(flags)
        self._on_demand = bool(self._modules)
        self._ranks: set[int] = set()
        self._orphans: set[int] = set()
        """Ranks of a server that is gone, whose exits nobody reports."""
        self._killed: set[int] = set()
        self._exits: list[Exited] = []
        self._spawn()

    @property
    def can_fork(self) -> bool:
        return not (self._preload_failure or self.lost)

    def start(self, specs: list[RankSpec]) -> list[int]:
        """Fork the ranks and return their process ids, or none if a signal comes first."""
        self._read_messages()
        if not self.can_fork:
            self._replace()
        while not self._event_loop.signals:
            self.request(specs)
            deadline = self._event_loop.now() + _PRELOAD_SECONDS
            while not (pids := self.requested_pids()) and self.can_fork:
                if self._event_loop.signals or self._event_loop.now() > deadline:
                    break
                self.wait(1.0)
            if pids:
                return pids
            if self._event_loop.signals:
                self._kill()
                break
            if not self._preload_failure and not self._has_forked:
                if not self._modules:
                    raise Interrupted(
                        "The process that starts the ranks has died. Is this node out of memory?"
                    )
                self._preload_failure = PreloadFailure(
                    "torch", "the server died or hung while it was preloading"
                )
            self._replace()
        return []

    def request(self, specs: list[RankSpec]) -> bool:
        """Ask for ranks without waiting for them. Returns False if the server is known not to fork."""
        if self.can_fork:
            with suppress(ConnectionError):
                self._channel.send(specs)
        return self.can_fork

    def requested_pids(self) -> list[int]:
        """The answer to the last request, once. Empty until it has come."""
        self._read_messages()
        pids, self._started = self._started, []
        return pids

    def kill_requested(self, pids: list[int]) -> None:
        """Kill the ranks of the last request. If `pids` is empty, that is done as soon as they exist."""
        if not (pids := pids or self.requested_pids()):
            self._unwanted_answers += 1
        self._kill_ranks(pids)

    def are_running(self, pids: list[int]) -> bool:
        self._read_messages()
        return self._ranks.issuperset(pids) and all(map(_is_running, pids))

    def exits(self) -> list[Exited]:
        self._read_messages()
        for pid in [pid for pid in self._orphans if not _is_running(pid)]:
            kill_session(pid)
            self._exits.append(Exited(pid, -signal.SIGTERM, time.time()))  # What it got when its parent died.
            self._orphans.remove(pid)
        exits, self._exits = self._exits, []
        return exits

    def wait(self, seconds: float) -> None:
        self._event_loop.wait(seconds, *([] if self.lost else [self._channel.fileno()]))

    def close(self) -> None:
        deadline = time.monotonic() + _KILL_SECONDS
        while (self._killed & self._ranks or self._unwanted_answers) and self.can_fork:
            if time.monotonic() > deadline:
                break
            self.wait(0.1)
            self._read_messages()
        self._channel.close()
        if self._ranks <= self._killed:  # Otherwise the launcher has failed, and the server shuts them down.
            self._kill()

    def _spawn(self) -> None:
        self.lost, self._has_forked = False, False
        self._preload_failure = None
        self._started = []
        self._unwanted_answers = 0
        self._channel, theirs = Pipe()
        program = self._flags.program
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [*STOP_SIGNALS, *self._flags.extra_signals])
        try:
            self._process = subprocess.Popen(
                # The script is named only so that `ps` shows whose ranks these are.
                [sys.executable, "-u", "-c", _SERVE, str(theirs.fileno()), program.target, *program.args],
                env=self._environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            theirs.close()
        config = ServerConfig(
            program, self._modules, self._on_demand, self._scratch, self._flags.shutdown_timeout
        )
        self._channel.send(config)

    def _read_messages(self) -> None:
        try:
            while not self.lost and self._channel.poll():
                self._take(self._channel.recv())
        except (EOFError, ConnectionError):
            self._note_lost()

    def _take(self, message: PreloadFailure | Started | Exited) -> None:
        if isinstance(message, PreloadFailure):
            self._preload_failure = message
        elif isinstance(message, Exited):
            self._exits.append(message)
            self._ranks.discard(message.pid)
            self._killed.discard(message.pid)
        else:
            self._ranks.update(message.pids)
            self._has_forked = True
            if self._unwanted_answers:
                self._unwanted_answers -= 1
                self._kill_ranks(message.pids)
            else:
                self._started = message.pids

    def _kill_ranks(self, pids: list[int]) -> None:
        for pid in (self._ranks | self._orphans).intersection(pids):
            self._killed.add(pid)
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _note_lost(self) -> None:
        self.lost, self._orphans, self._ranks = True, self._orphans | self._ranks, set()

    def _replace(self) -> None:
        self._kill()
        self._channel.close()
        if self._preload_failure:
            self._stop_preloading(self._preload_failure)
        self._spawn()

    def _stop_preloading(self, failure: PreloadFailure) -> None:
        if failure.import_failed and failure.module in self._flags.preload:
            raise UsageError(f"--preload {failure.module} failed: {failure.why}")
        unsafe = f"Forking after importing {failure.module} is not safe: {failure.why}."
        if failure.module in CORE:
            self._modules, self._on_demand = {}, False
            say(f"{unsafe} {_FRESH}")
            return
        self._modules.pop(failure.module, None)
        self._on_demand &= failure.module != ON_DEMAND
        if not failure.import_failed:  # If it fails in the ranks too, they will say why.
            say(f"{unsafe} Each rank imports it by itself.")

    def _kill(self) -> None:
        self._process.kill()
        # It may be stuck in the kernel, importing from a dead disk.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_KILL_SECONDS)
        self._note_lost()


def _environment(flags: Flags, started: float) -> dict[str, str]:
    """What all ranks share. Much of it is read on import, so the server needs it already."""
    environment = {name: value for name, value in os.environ.items() if name not in RANK_VARIABLES}
    environment["HARDY_LAUNCH_STARTED"] = repr(started)
    # Or the order of a set of strings would differ between nodes, and after a requeue.
    environment.setdefault("PYTHONHASHSEED", "0")
    environment.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if flags.ranks > 1:
        environment.setdefault("OMP_NUM_THREADS", "1")
    return environment


def _modules_to_preload(flags: Flags) -> dict[str, set[str]]:
    if flags.fresh or flags.program.command:
        return {}
    imports = Imports.of(flags.program)
    core = split_list(os.environ["HARDY_PRELOAD"]) if "HARDY_PRELOAD" in os.environ else list(CORE)
    early = {name.partition(".")[0] for name in [*imports.early, *flags.preload]}
    if imports.sets_environment and imports.late and "torch" not in early:
        say(
            f"{imports.setup} sets variables before it imports torch, which a preloaded torch would miss. "
            f"{_FRESH} Set them in the shell instead, or pass --preload torch if torch reads them later."
        )
        return {}
    return {name: imports.early.get(name, set()) for name in [*core, *imports.early, *flags.preload]}


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
