"""The thread that holds every deadline, and acts while the training thread is stuck.

Each rank watches its own progress and its neighbours' heartbeats, and passes any alarm along the tree.
"""

import selectors
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from enum import IntEnum

from hardy import compat
from hardy.config.settings import FaultSettings
from hardy.errors import pack, unpack
from hardy.process.activity import Activity
from hardy.process.links import Link, PeerLost
from hardy.process.scheduler import node_name
from hardy.process.signals import StopRequests
from hardy.process.stalls import GpuReport, explain_stall
from hardy.process.world import World
from hardy.text import span


@dataclass(frozen=True)
class Alarm:
    kind: str
    """`lost`, `silent` or `hang`: what became of a rank. `error`: one raised. `stuck`: and the others hang."""
    reason: str
    culprit: int | None = None
    ending: str = "Crashed"
    blameless: bool = False
    """Whether the batch in flight is known not to be the cause."""
    faulty_host: str | None = None
    """The culprit's node, if its GPU has failed."""


@dataclass(frozen=True)
class Lookouts:
    on_alarm: Callable[[Alarm], None]
    show_life: Callable[[float], None]
    """Tells the launcher how long this rank may now be silent."""
    lost_node: Callable[[], Alarm | None]
    is_stopped: Callable[[int], bool]
    """Whether a rank is on this machine and has been sent SIGSTOP."""


class Pace(IntEnum):
    """A rank's clock stands still while any other rank is at a slower pace: it may be waiting for that one."""

    WAITING = 0
    STEPPING = 1
    SLOW = 2
    PREPARING = 3


_PACES = {"reduce": Pace.WAITING, "data": Pace.PREPARING} | dict.fromkeys(
    ("forward", "backward", "update"), Pace.STEPPING
)
_SLOW_PHASES = ("start", "validation", "hook", "save")
_PREPARERS = (*compat.COMPILER_FILES, "importlib._bootstrap>")
_TICKS_FOR_REPORTS = (
    20  # There and back through the deepest tree, and the wait for a GPU that does not answer.
)
_DEBUGGERS = ("/bdb.py", "/pdb.py", "/pydevd.py")


class Watchdog:
    def __init__(
        self,
        world: World,
        activity: Activity,
        limits: FaultSettings,
        lookouts: Lookouts,
        stops: StopRequests,
    ) -> None:
        self._links = links = list(world.links["watch"].links)
        self._rank, self._size, self._gpu = world.rank, world.size, world.gpu
        self._activity, self._limits = activity, limits
        self._lookouts, self._stops = lookouts, stops
        self._tick = min(1.0, limits.step_timeout / 8, limits.sample_timeout / 8)
        self._watched_thread = threading.get_ident()
        self._paces = dict.fromkeys(links, Pace.SLOW)
        self._silence = dict.fromkeys(links, 0.0)
        self._allowed_silence = dict.fromkeys(links, limits.stall_timeout)
        self._moves, self._stalled, self._limit = -1, 0.0, 0.0
        self._gpu_reports: dict[int, GpuReport] = {}
        """Empty until a rank's deadline has passed. Then each adds its own, and the heartbeats spread them."""
        self._overdue: tuple[Alarm, float] | None = None
        """This rank's alarm and deadline, held back while the reports come in."""
        self._ticks_overdue = 0
        self._sending, self._beating = threading.Lock(), threading.Lock()
        self._wake, self._woken = socket.socketpair()
        self._thread = threading.Thread(target=self._watch, name="hardy-watchdog", daemon=True)
        self.alarm: Alarm | None = None
        self.alarmed = threading.Event()
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # A live host's kernel acknowledges heartbeats however busy the process is.
            milliseconds = int(min(30.0, limits.step_timeout) * 1000)
            for link in links:
                link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)

    def start(self) -> None:
        self._activity.announce = lambda: self._beat(*self._own_pace(stalled=False))
        self._thread.start()

    def close(self) -> None:
        self._activity.announce = lambda: None
        self._send_all(lambda _: {"bye": True})
        self._wake.send(b"x")
        self._thread.join()
        self._wake.close()
        self._woken.close()

    def sound(self, alarm: Alarm) -> bool:
        """Tell every rank. Returns False if an alarm had already been raised here."""
        with self._sending:
            if self.alarm is not None:
                return False
            self.alarm = alarm
        self._send_all(lambda _: {"alarm": asdict(alarm)})
        self.alarmed.set()
        return True

    def _send_all(self, message: Callable[[Link], object]) -> None:
        with self._sending:
            for link in self._links:
                with suppress(PeerLost):  # Reading from the link will say so, after any last message.
                    link.send(message(link))

    def _watch(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._woken, selectors.EVENT_READ)
            for link in self._links:
                selector.register(link, selectors.EVENT_READ, link)
            last, alarm = time.monotonic() - self._tick, None
            while alarm is None:
                for key, _ in selector.select(last + self._tick - time.monotonic()):
                    if key.data is None:
                        return
                    alarm = alarm or self._listen(key.data)
                    if key.data not in self._silence:
                        selector.unregister(key.data)
                if alarm is None and (now := time.monotonic()) >= last + self._tick:
                    # Time in which this thread did not run is no evidence: the whole job may be suspended.
                    alarm = self._check(min(now - last, 2 * self._tick))
                    last = now
        if self.sound(alarm):
            self._lookouts.on_alarm(alarm)

    def _listen(self, link: Link) -> Alarm | None:
        try:
            link.read_some()
        except PeerLost as lost:
            return Alarm("lost", str(lost), lost.rank, blameless="reached" in str(lost))
        self._silence[link] = 0.0
        while link.has_message():
            message = link.receive()
            if "alarm" in message:
                return Alarm(**message["alarm"])
            if "bye" in message:
                del self._silence[link], self._paces[link]
                break
            self._paces[link], self._allowed_silence[link] = Pace(message["pace"]), message["silence"]
            self._gpu_reports |= {report["rank"]: GpuReport(**report) for report in message["gpus"]}
            if message["stop"]:
                self._stops.request(unpack(message["stop"]))
        return None

    def _check(self, elapsed: float) -> Alarm | None:
        activity, limits = self._activity, self._limits
        moved, self._moves = activity.moves != self._moves, activity.moves
        pace, limit = self._own_pace(stalled=not moved)
        self._stops.look_for_signals()
        if (self._overdue or self._gpu_reports) and self._rank not in self._gpu_reports:
            self._gpu_reports[self._rank] = self._gpu.report(activity.phase, patience=4 * self._tick)
        self._beat(pace, limit)
        if alarm := self._lookouts.lost_node() or (None if moved else self._network_failure()):
            return alarm
        for link in self._silence:
            self._silence[link] += elapsed
            silence, allowed = self._silence[link], self._allowed_silence[link]
            if silence > allowed or (silence > limits.step_timeout and self._lookouts.is_stopped(link.rank)):
                return Alarm(
                    "silent", f"Rank {link.rank} has gone silent: it is stopped or frozen.", link.rank
                )
        if self._overdue:
            return self._explained(*self._overdue)
        others = max(self._paces.values(), default=Pace.WAITING)
        failure = activity.failure if pace == Pace.WAITING else None
        was_patient, self._limit = self._limit > limit, limit  # As when a compilation has just ended.
        if moved or was_patient or others > (Pace.SLOW if failure else pace):
            self._stalled = 0.0
            return None
        self._stalled += elapsed
        if failure and self._stalled > failure[1]:
            reason = f"Rank {self._rank} raised an error in a step that has collectives of its own."
            return Alarm("stuck", f"{reason}\n{failure[0]}")
        if self._stalled <= limit:
            return None
        if not self._gpu.is_open:
            return self._hang(activity.phase, limit)
        self._overdue = self._hang(activity.phase, limit), limit
        return None

    def _explained(self, alarm: Alarm, limit: float) -> Alarm | None:
        """On GPUs, the rank whose deadline has passed may only be waiting for another."""
        self._ticks_overdue += 1
        if len(self._gpu_reports) < self._size:
            return alarm if self._ticks_overdue > _TICKS_FOR_REPORTS else None
        stall = explain_stall(list(self._gpu_reports.values()), span(limit))
        if stall is None or (stall.culprit == self._rank and not stall.faulty_host):
            return alarm
        blameless = not stall.may_be_the_batch
        return Alarm("hang", stall.reason, stall.culprit, blameless=blameless, faulty_host=stall.faulty_host)

    def _network_failure(self) -> Alarm | None:
        """NCCL raises nothing in the training thread, whose stream just stops."""
        if (error := self._gpu.network_error()) is None:
            return None
        reason = (
            f"NCCL has reported {error} on rank {self._rank} on {node_name()}: the network between the GPUs "
            "has failed.\n  torch has logged the details, and NCCL_DEBUG=WARN gives more."
        )
        return Alarm("error", reason, blameless=True)

    def _beat(self, pace: Pace, limit: float) -> None:
        """Slow work may hold the GIL, and so silence the heartbeats. It is announced before it begins."""
        activity, limits = self._activity, self._limits
        is_slow = limit > max(limits.step_timeout, limits.sample_timeout) or pace == Pace.SLOW
        silence = (
            max(limits.step_timeout, min(limit, limits.stall_timeout)) if is_slow else limits.step_timeout
        )
        # A rank that waits for data holds no vote, so a request to stop reaches it this way.
        news: dict[str, object] = {
            "silence": silence,
            "stop": (ending := self._stops.pending()) and pack(ending),
        }
        news["gpus"] = [vars(report) for report in self._gpu_reports.copy().values()]
        if activity.failure and pace == Pace.WAITING:
            pace = Pace.SLOW  # The others may be stuck because of it. This rank will say so, and not they.
        with self._beating:
            activity.newsworthy = ("forward",) if is_slow else _SLOW_PHASES
            self._lookouts.show_life(silence)
            paces = self._paces.copy()
            self._send_all(lambda to: news | {"pace": max([pace, *(paces[o] for o in paces if o is not to)])})

    def _own_pace(self, stalled: bool) -> tuple[Pace, float]:
        activity, limits = self._activity, self._limits
        pace = _PACES.get(activity.phase, Pace.SLOW)
        if stalled:
            frame = sys._current_frames().get(self._watched_thread)
            files = [entry.f_code.co_filename for entry, _ in traceback.walk_stack(frame)]
            if any(name.endswith(_DEBUGGERS) for name in files):
                return Pace.PREPARING, float("inf")
            if any(name.endswith(_PREPARERS) for name in files):
                return Pace.PREPARING, limits.stall_timeout
        if pace == Pace.PREPARING:
            return pace, limits.sample_timeout
        if pace == Pace.STEPPING and activity.warm_up_limit is not None:
            return Pace.SLOW, min(limits.stall_timeout, activity.warm_up_limit)
        return pace, limits.stall_timeout if pace == Pace.SLOW else limits.step_timeout

    def _hang(self, phase: str, limit: float) -> Alarm:
        if phase == "reduce":
            reason = f"All ranks have waited for each other for {span(limit)}: a collective never returned."
            return Alarm("hang", reason)
        reason = f"Rank {self._rank} hung in phase '{phase}' for {span(limit)}."
        if phase == "data":
            reason += " With num_workers > 0, hardy would find the sample that hangs and go on without it."
        return Alarm("hang", reason, self._rank)


def all_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return "\n".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in sys._current_frames().items()
        if ident != threading.get_ident()
    )
