"""The thread that holds every deadline, and acts while the training thread is stuck.

Each rank watches its own progress and its neighbours' heartbeats, and passes any alarm along the tree.
"""

import math
import selectors
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from hardy.cluster import node_name
from hardy.distributed.alarm import Alarm
from hardy.distributed.context import RunContext
from hardy.distributed.deadlines import (
    SLOW_PHASES,
    TimeoutClass,
    allowed_silence,
    choose_timeout,
    is_slow_work,
    is_step_overdue,
    may_be_waiting,
    waits_for_run_folder,
)
from hardy.distributed.gpu import GpuMonitor
from hardy.distributed.links import Link, PeerLost
from hardy.distributed.stalls import GpuReport, explain_stall
from hardy.durations import format_duration
from hardy.errors import Crashed, HardyError
from hardy.faults.failures import AlarmKind, Failure
from hardy.launch.client import LauncherClient
from hardy.progress import Phase
from hardy.records import from_json, to_json
from hardy.reporting import console
from hardy.rundir.process_id import ProcessId, is_stopped, this_process

_TICKS_FOR_GPU_REPORTS = 20
"""There and back through the deepest tree, and the wait for a GPU that does not answer."""


@dataclass(frozen=True)
class Heartbeat:
    timeout_class: TimeoutClass = TimeoutClass.SLOW
    """The slowest among the sender and the ranks behind it."""
    allowed_silence: float = math.inf
    process: ProcessId = field(default_factory=ProcessId)
    stop: HardyError | None = None
    """A rank that waits for data holds no vote, so a request to stop reaches it this way."""
    gpus: list[GpuReport] = field(default_factory=list)


class Watchdog:
    """A thread that runs until `close`. It calls `on_alarm`, at most once."""

    def __init__(
        self,
        context: RunContext,
        links: list[Link],
        gpu: GpuMonitor,
        launcher: LauncherClient,
        on_alarm: Callable[[Alarm], None],
    ) -> None:
        self._links, self._gpu, self._launcher, self._on_alarm = links, gpu, launcher, on_alarm
        self._rank, self._size, self._process = context.peers.rank, context.peers.size, this_process()
        self._activity, self._stops = context.activity, context.stops
        self._limits = limits = context.settings.faults
        self._tick = min(1.0, limits.step_timeout / 8, limits.sample_timeout / 8)
        self._training_thread = threading.get_ident()
        self._heard = dict.fromkeys(links, Heartbeat(allowed_silence=limits.stall_timeout))
        """The last heartbeat of each neighbour that has not said goodbye."""
        self._silence = dict.fromkeys(links, 0.0)
        self._moves, self._stalled, self._timeout = -1, 0.0, 0.0
        self._gpu_reports: dict[int, GpuReport] = {}
        """Empty until a rank's deadline has passed. Then each adds its own, and the heartbeats spread them."""
        self._overdue: tuple[Alarm, float] | None = None
        """This rank's alarm and timeout, held back while the reports come in."""
        self._ticks_overdue = 0
        self._sending, self._beating = threading.Lock(), threading.Lock()
        self._wake, self._woken = socket.socketpair()
        self._has_alarm = False
        self.alarmed = threading.Event()
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # A live host's kernel acknowledges heartbeats however busy the process is.
            milliseconds = int(min(30.0, limits.step_timeout) * 1000)
            for link in links:
                link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        self._thread = threading.Thread(target=self._watch, name="hardy-watchdog", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._send_all(lambda _: {"bye": True})
        self._wake.send(b"x")
        self._thread.join()
        self._activity.watch((), lambda: None)
        self._wake.close()
        self._woken.close()

    def raise_alarm(self, alarm: Alarm) -> bool:
        """Send it to every rank. Returns False if this rank already has one."""
        with self._sending:
            if self._has_alarm:
                return False
            self._has_alarm = True
        self._send_all(lambda _: {"alarm": to_json(alarm)})
        self.alarmed.set()
        return True

    def _send_all(self, message: Callable[[Link], object]) -> None:
        with self._sending:
            for link in self._links:
                with suppress(PeerLost):  # Reading from the link will say so, after any last message.
                    link.send(message(link))

    def _watch(self) -> None:
        try:
            alarm = self._wait_for_alarm()
        except BaseException as error:  # Without this thread, nothing has a deadline.
            failure = Failure.of(error)
            reason = f"The watchdog of rank {self._rank} raised {failure.summary}\n{failure.traceback}"
            alarm = Alarm(AlarmKind.ERROR, Crashed(reason), blameless=True)
        if alarm is not None and self.raise_alarm(alarm):
            self._on_alarm(alarm)

    def _wait_for_alarm(self) -> Alarm | None:
        """Returns None when closed."""
        with selectors.DefaultSelector() as selector:
            selector.register(self._woken, selectors.EVENT_READ)
            for link in self._links:
                selector.register(link, selectors.EVENT_READ, link)
            last, alarm = time.monotonic() - self._tick, None
            while alarm is None:
                for key, _ in selector.select(last + self._tick - time.monotonic()):
                    if key.data is None:
                        return None
                    alarm = alarm or self._receive(key.data)
                    if key.data not in self._heard:
                        selector.unregister(key.data)
                if alarm is None and (now := time.monotonic()) >= last + self._tick:
                    # Time in which this thread did not run is no evidence: the whole job may be suspended.
                    alarm = self._check(min(now - last, 2 * self._tick))
                    last = now
        return alarm

    def _receive(self, link: Link) -> Alarm | None:
        try:
            link.read_some()
        except PeerLost as lost:
            return Alarm(AlarmKind.LOST, lost, lost.rank, blameless=lost.is_unreachable)
        self._silence[link] = 0.0
        while link.has_message():
            message = link.receive()
            if "alarm" in message:
                return from_json(Alarm, message["alarm"])
            if "bye" in message:
                del self._heard[link]
                break
            self._heard[link] = heartbeat = from_json(Heartbeat, message)
            self._gpu_reports |= {report.rank: report for report in heartbeat.gpus}
            if heartbeat.stop:
                self._stops.request(heartbeat.stop)
        return None

    def _check(self, elapsed: float) -> Alarm | None:
        """One tick: send a heartbeat, and look at the neighbours and at this rank."""
        activity = self._activity
        has_moved, self._moves = activity.moves != self._moves, activity.moves
        timeout_class, timeout = self._choose_timeout(is_stalled=not has_moved)
        self._stops.look_for_signals()
        if (self._overdue or self._gpu_reports) and self._rank not in self._gpu_reports:
            self._gpu_reports[self._rank] = self._gpu.report(activity.phase, timeout=4 * self._tick)
        self._send_heartbeat(timeout_class, timeout)
        network_failure = None if has_moved else self._check_network()
        if alarm := self._check_nodes() or network_failure or self._check_neighbours(elapsed):
            return alarm
        if alarm := self._check_background(elapsed):
            return alarm
        if self._overdue:
            alarm = self._blame_by_gpu_reports(*self._overdue)
        else:
            alarm = self._check_own_progress(elapsed, has_moved, timeout_class, timeout)
        return self._blame_blocked_write(alarm) if alarm and alarm.kind is AlarmKind.HANG else alarm

    def _check_nodes(self) -> Alarm | None:
        """Ask the launcher for a lost node. A rank's death closes its sockets, and a node's does not."""
        if (lost := self._launcher.lost()) and lost.rank is None:
            return Alarm(AlarmKind.LOST, Crashed(lost.reason), blameless=True)
        return None

    def _check_network(self) -> Alarm | None:
        """Ask NCCL for an error. It raises nothing in the training thread, whose stream just stops."""
        if (error := self._gpu.network_error()) is None:
            return None
        reason = (
            f"NCCL has reported {error} on rank {self._rank} on {node_name()}: the network between the GPUs "
            "has failed.\n  torch has logged the details, and NCCL_DEBUG=WARN gives more."
        )
        return Alarm(AlarmKind.ERROR, Crashed(reason), blameless=True)

    def _check_neighbours(self, elapsed: float) -> Alarm | None:
        for link, heard in self._heard.items():
            silence = self._silence[link] = self._silence[link] + elapsed
            if silence > heard.allowed_silence or (
                silence > self._limits.step_timeout and is_stopped(heard.process)
            ):
                error = Crashed(
                    f"Rank {link.rank} has stopped responding: its process is suspended or frozen."
                )
                return Alarm(AlarmKind.NO_HEARTBEAT, error, link.rank, frozen_process=heard.process)
        return None

    def _check_background(self, elapsed: float) -> Alarm | None:
        """A thread that is stuck in a system call cannot be ended, so only a restart brings its work back."""
        limits = self._limits
        for work in self._activity.background.copy():
            before, work.seconds = work.seconds, work.seconds + elapsed
            if work.seconds > limits.stall_timeout:
                reason = (
                    f"Rank {self._rank} hung for {format_duration(limits.stall_timeout)} while {work.what}.\n"
                    "  Check the run folder's storage. If it is only slow, raise trainer.faults.stall_timeout."
                )
                return Alarm(AlarmKind.HANG, Crashed(reason), blameless=True)
            if before <= max(limits.outage_timeout, limits.step_timeout) < work.seconds:
                console.say(
                    f"WARNING: rank {self._rank} has been {work.what} for {format_duration(work.seconds)}. "
                    f"After {format_duration(limits.stall_timeout)} that counts as a hang."
                )
        return None

    def _check_own_progress(
        self, elapsed: float, has_moved: bool, timeout_class: TimeoutClass, timeout: float
    ) -> Alarm | None:
        slowest_other = max(
            (heard.timeout_class for heard in self._heard.values()), default=TimeoutClass.WAITING
        )
        unvoted = self._activity.unvoted_error if timeout_class is TimeoutClass.WAITING else None
        has_left_slow_work, self._timeout = self._timeout > timeout, timeout  # As when a compilation ends.
        if (
            has_moved
            or has_left_slow_work
            or may_be_waiting(timeout_class, slowest_other, unvoted is not None)
        ):
            self._stalled = 0.0
            return None
        self._stalled += elapsed
        if unvoted and self._stalled > unvoted.timeout:
            reason = (
                f"Rank {self._rank} raised an error, and the others wait for it in the step's own collective."
            )
            return Alarm(AlarmKind.BLOCKED, Crashed(f"{reason}\n{unvoted.text}"))
        if self._is_stop_held_up_by_console():
            timeout = min(timeout, self._stalled)
        elif self._stalled <= timeout:
            return None
        alarm = self._hang_alarm(self._activity.phase, format_duration(timeout))
        if not self._gpu.is_open:
            return alarm
        self._overdue = alarm, timeout
        return None

    def _is_stop_held_up_by_console(self) -> bool:
        """Whether a `print` keeps the step from its vote. A scheduler would not wait for `step_timeout`."""
        is_overdue = is_step_overdue(self._activity.phase, self._stalled, self._activity.step_seconds)
        return is_overdue and self._stops.pending() is not None and console.is_blocked()

    def _blame_blocked_write(self, alarm: Alarm) -> Alarm:
        """A hang in a write would recur at the same step, and get a healthy batch skipped."""
        if waits_for_run_folder(self._training_stack()):
            cause = "It was waiting for the run folder. Check that storage."
        elif console.is_blocked():
            cause = (
                "The job's output is blocked, so print() never returns. Check whatever reads or stores it."
            )
        else:
            return alarm
        return replace(alarm, error=Crashed(f"{alarm.error}\n  {cause}"), blameless=True)

    def _hang_alarm(self, phase: Phase, how_long: str) -> Alarm:
        if phase is Phase.REDUCE:
            reason = f"All ranks have waited for each other for {how_long}: a collective never returned."
            return Alarm(AlarmKind.HANG, Crashed(reason))
        reason = f"Rank {self._rank} hung in phase '{phase}' for {how_long}."
        if phase is Phase.DATA:
            reason += " With num_workers > 0, hardy would find the sample that hangs and continue without it."
        return Alarm(AlarmKind.HANG, Crashed(reason), self._rank)

    def _blame_by_gpu_reports(self, own_alarm: Alarm, timeout: float) -> Alarm | None:
        """Find the culprit. On GPUs, the rank whose deadline has passed may only be waiting for another."""
        self._ticks_overdue += 1
        if len(self._gpu_reports) < self._size:
            return own_alarm if self._ticks_overdue > _TICKS_FOR_GPU_REPORTS else None
        stall = explain_stall(list(self._gpu_reports.values()), format_duration(timeout))
        if stall is None or (stall.culprit == self._rank and not stall.faulty_host):
            return own_alarm
        blameless = not stall.may_be_the_batch
        return Alarm(AlarmKind.HANG, Crashed(stall.reason), stall.culprit, blameless, stall.faulty_host)

    def _send_heartbeat(self, timeout_class: TimeoutClass, timeout: float) -> None:
        silence = allowed_silence(timeout_class, timeout, self._limits)
        # Slow work may silence the heartbeats, so the training thread sends one as it begins and as it ends.
        announced = (Phase.FORWARD,) if is_slow_work(timeout_class, timeout, self._limits) else SLOW_PHASES
        if self._activity.unvoted_error and timeout_class is TimeoutClass.WAITING:
            # The others may be stuck because of it. This rank will say so, and not they.
            timeout_class = TimeoutClass.SLOW
        stop, gpus = self._stops.pending(), list(self._gpu_reports.copy().values())

        def heartbeat_for(link: Link) -> object:
            behind = [heard.timeout_class for other, heard in self._heard.copy().items() if other is not link]
            return to_json(Heartbeat(max([timeout_class, *behind]), silence, self._process, stop, gpus))

        with self._beating:
            self._activity.watch(announced, self._announce_phase)
            self._launcher.heartbeat(silence)
            self._send_all(heartbeat_for)

    def _announce_phase(self) -> None:
        self._send_heartbeat(*self._choose_timeout(is_stalled=False))

    def _choose_timeout(self, is_stalled: bool) -> tuple[TimeoutClass, float]:
        phase = Phase.HOOK if self._activity.is_in_hook else self._activity.phase
        stack = self._training_stack() if is_stalled else []
        return choose_timeout(phase, stack, self._activity.first_step_timeout, self._limits)

    def _training_stack(self) -> list[str]:
        frames = traceback.walk_stack(sys._current_frames().get(self._training_thread))
        return [frame.f_code.co_filename for frame, _ in frames]
