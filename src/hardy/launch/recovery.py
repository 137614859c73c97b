"""What a node keeps ready for its next attempt: the memory for snapshots, and a standby."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hardy.durations import format_duration
from hardy.launch.event_loop import EventLoop, say
from hardy.launch.flags import Flags
from hardy.launch.forkserver.client import ForkServer
from hardy.launch.forkserver.server import Exited
from hardy.launch.protocol import RankSpec, ReportDir, StartUpCost
from hardy.launch.shared_memory import SharedMemory
from hardy.launch.standby.keeper import StandbyKeeper
from hardy.memory import count_oom_kills

SLOW_START_UP_SECONDS = 5.0


class Recovery:
    def __init__(self, flags: Flags, server: ForkServer, event_loop: EventLoop, scratch: Path) -> None:
        self._server = server
        self._memory: SharedMemory | None = None
        if flags.snapshots:
            try:
                self._memory = SharedMemory(flags.ranks)
            except OSError as error:
                say(f"There are no snapshots, since {socket.gethostname()} gives no shared memory: {error}")
        self._standby = StandbyKeeper(server, event_loop, scratch) if flags.standby else None
        self._may_suggest = not flags.standby and not flags.program.command
        self._oom_kills = count_oom_kills()
        self._specs: list[RankSpec] = []
        self._reports = ReportDir(scratch)
        self._cost: StartUpCost | None = None

    @property
    def has_memory(self) -> bool:
        return self._memory is not None

    @property
    def standby_pids(self) -> list[int]:
        return self._standby.pids if self._standby else []

    def start_ranks(self, specs: list[RankSpec], reports: ReportDir) -> list[int]:
        """Promote the standby, or else fork new ranks. Returns their process ids, or none after a signal."""
        self._specs, self._reports, self._cost = specs, reports, None
        if self._memory:
            reports.write_slots(self._memory.slots)
        return (self._standby and self._standby.promote(specs)) or self._server.start(specs)

    def update(self, exits: Sequence[Exited], is_training: bool) -> None:
        if (oom_kills := count_oom_kills()) > self._oom_kills:
            self._oom_kills = oom_kills
            self._give_memory_back()
        if self._standby:
            self._standby.update(exits)
            if is_training:
                self._standby.start(self._specs, self._start_up_cost)
        elif self._may_suggest and is_training and (cost := self._start_up_cost()):
            self._may_suggest = False
            if cost.seconds > SLOW_START_UP_SECONDS and self._specs[0].environment["RANK"] == "0":
                say(
                    f"Each restart repeats {format_duration(cost.seconds)} of start-up. If that code is safe to "
                    "run beside the live job, pass --standby to have it done ahead."
                )

    def close(self) -> None:
        if self._standby:
            self._standby.discard()
        if self._memory:
            self._memory.close()

    def _start_up_cost(self) -> StartUpCost | None:
        """That of the whole node, once all its ranks have made a step."""
        if self._cost is None:
            reports = [self._reports.read_started(int(spec.environment["RANK"])) for spec in self._specs]
            if reports and len(costs := list(filter(None, reports))) == len(reports):
                self._cost = StartUpCost(max(c.seconds for c in costs), sum(c.memory for c in costs))
        return self._cost

    def _give_memory_back(self) -> None:
        """A job that fits without them must not go on dying, least of all with a sample taking the blame."""
        why = "the kernel has killed a process for lack of memory"
        if self._standby and self._standby.has_started_one:
            self._standby.turn_off(why)
        with suppress(OSError):
            if self._memory and self._memory.is_in_use():
                self._memory.close()
                self._memory = None
                say(f"There will be no more snapshots on {socket.gethostname()}: {why}.")
