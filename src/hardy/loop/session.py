"""One call such as `fit` or `predict` in this process: joining the job, handling what goes wrong, and leaving it."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch.distributed import ProcessGroup

from hardy.checkpoint.store import SaveInFlight
from hardy.cluster import node_name
from hardy.config.loading import Config
from hardy.distributed.activity import Activity
from hardy.distributed.alarm import Alarm
from hardy.distributed.context import RunContext
from hardy.distributed.control import ControlChannel
from hardy.distributed.gpu import GpuMonitor
from hardy.distributed.groups import ProcessGroups
from hardy.distributed.links import PeerLost
from hardy.distributed.placement import RankInfo
from hardy.distributed.signals import StopRequests
from hardy.distributed.watchdog import Watchdog
from hardy.errors import Crashed, Failed, HardyError, RunState, StopTraining
from hardy.faults import classification
from hardy.faults.crashes import explain_crash, may_be_the_batch
from hardy.faults.failures import AlarmKind, Failure
from hardy.launch.client import LauncherClient
from hardy.launch.exits import exit_despite_blocked_console, exit_on_error
from hardy.launch.schedulers.job_files import note_run_dir
from hardy.loop.limits import request_stop_in_time
from hardy.loop.owned_run import OwnedRun
from hardy.loop.rescue import Rescuer
from hardy.loop.resume_plan import ResumePlan, acquire_run
from hardy.loop.shutdown import Shutdown
from hardy.parallel.choice import choose_strategy
from hardy.parallel.strategy import Strategy
from hardy.progress import Phase, Progress
from hardy.records import from_json, to_json
from hardy.reporting.recorder import Recorder
from hardy.rundir.crash_traceback import capturing_crash_traceback
from hardy.rundir.events import notice
from hardy.rundir.storage import Folder
from hardy.snapshot.node import Found
from hardy.state.lock import StateLock
from hardy.transfers import raise_if_broken

T = TypeVar("T")


def run_in_session(
    config: Config,
    run_dir: Folder,
    place: RankInfo,
    device: torch.device,
    progress: Progress,
    work: "Callable[[Session], T]",
) -> T:
    """Join the job and return what `work` returns, or else end the process with the run's exit code."""
    launcher, activity, timeout = LauncherClient(place.rank), Activity(), config.settings.faults.stall_timeout
    stops = StopRequests(activity.seconds_to_stop, launcher.launcher_killed)

    def reason_not_to_join() -> HardyError | None:
        return Crashed(lost.reason) if (lost := launcher.lost()) else stops.pending()

    with stops.from_signals(), exit_despite_blocked_console(), ExitStack() as stack:
        launcher.heartbeat(timeout)
        stack.callback(launcher.leave)
        with exit_on_error():
            channel = stack.enter_context(closing(ControlChannel(place, timeout, reason_not_to_join)))
        recorder = Recorder(place.rank, progress)
        context = RunContext(config.settings, device, channel.peers, progress, activity, stops, recorder)
        session = stack.enter_context(closing(Session(context, config, run_dir, place, launcher, channel)))
        return session.run(work)


class Session:
    """A joined job, with its watchdog running. What an alarm leads to depends on how far it has come."""

    def __init__(
        self,
        context: RunContext,
        config: Config,
        run_dir: Folder,
        place: RankInfo,
        launcher: LauncherClient,
        channel: ControlChannel,
    ) -> None:
        self.context, self.config, self.run_dir = context, config, run_dir
        self.place, self.channel, self.launcher = place, channel, launcher
        self.lock = StateLock(context.device)
        self.cleanup = ExitStack()
        """Closed while the ranks are still together."""
        self.final_state = RunState.FAILED
        """How the attempt has ended, for the callbacks in `cleanup`."""
        self._run: OwnedRun | None = None
        self._rescuer: Rescuer | None = None
        self._groups: ProcessGroups | None = None
        self._strategy: Strategy | None = None
        self._early_save: SaveInFlight | None = None
        self._own_alarm: Alarm | None = None
        self._gpu = GpuMonitor(place.rank, context.device)
        self._watchdog = Watchdog(
            context,
            channel.watchdog_links,
            self._gpu,
            launcher,
            lambda alarm: self._shutdown().exit_after_alarm(self._own_alarm or alarm),
        )

    def run(self, work: "Callable[[Session], T]") -> T:
        try:
            return self._run_in_order(work)
        except Exception as error:
            self._crash(error)

    def close(self) -> None:
        with ExitStack() as stack:  # Last first, and each even if one before it fails.
            if self._groups is not None:
                stack.callback(self._groups.close)
            if self._strategy is not None:
                stack.callback(self._strategy.close)
            stack.callback(self._gpu.close)
            stack.callback(self._watchdog.close)
            if self._run is not None:
                stack.callback(self._run.close)
            stack.callback(self.cleanup.close)

    def acquire_run(self, snapshot: Found | None) -> OwnedRun:
        """Take a training run's folder over."""
        read_plan = partial(acquire_run, self.run_dir, self.config, self.launcher, snapshot)
        return self.take_over(read_plan, self.launcher.started)

    def take_over(self, claim: Callable[[], ResumePlan], started: float) -> OwnedRun:
        """Have rank 0 `claim` the folder. From here on, the attempt's end is recorded there.

        `trainer.time_limit` counts from `started`.
        """
        peers, stops, launcher = self.context.peers, self.context.stops, self.launcher
        if peers.rank == 0:
            note_run_dir(str(self.run_dir))
            request_stop_in_time(stops, self.context.settings.time_limit, started)

        def acquire() -> Any:
            if launcher.is_restart and (reason := stops.pending()):
                raise reason
            return to_json(claim())

        plan = from_json(ResumePlan, peers.run_on_rank_zero("resume plan", acquire))
        self._run = run = OwnedRun(self.context, self.run_dir, plan, launcher)
        self.cleanup.enter_context(capturing_crash_traceback(self.run_dir, plan.attempt))
        if plan.attempts and (stack := plan.attempts[-1].crash_traceback):
            run.context.recorder.record(
                notice(f"A rank of the last attempt crashed in native code:\n{stack}", stack)
            )
        peers.barrier("owned")  # No rank may fail before rank 0 is able to record it.
        return run

    def connect(self) -> Strategy:
        """Open the GPU and the process groups, unless that is done."""
        if self._strategy is None:
            device, peers, channel = self.context.device, self.context.peers, self.channel
            self._groups = groups = ProcessGroups(device, peers, channel.store, channel.own_addresses)
            self._gpu.open(groups.own)
            self._strategy = choose_strategy(self.context, groups, self._gpu)
        return self._strategy

    @property
    def own_group(self) -> ProcessGroup | None:
        return self._groups.own if self._groups else None

    def finish_before_leaving(self, save: SaveInFlight) -> None:
        """Have an error in the start-up wait for this save, which holds the last attempt's rescue."""
        self._early_save = save
        self.cleanup.callback(save.thread.join)

    def start_training(self, rescuer: Rescuer) -> None:
        """Note that training begins. From here on, an alarm leads to a rescue checkpoint."""
        self._rescuer, self._early_save = rescuer, None

    def _run_in_order(self, work: "Callable[[Session], T]") -> T:
        try:
            result = work(self)
        except StopTraining as stop:
            self._end(stop.error)
            raise SystemExit(stop.error.exit_code) from stop.error
        except SystemExit as error:  # With code 0 it would pass for a finished run.
            advice = "sys.exit() was called during the run. To end a run early, use early stopping or 'hardy stop'."
            raise Failed(f"{advice}\n{Failure.of(error).traceback}") from error
        self._end(None)
        return result

    def _shutdown(self) -> Shutdown:
        run = self._run
        context = run.context if run else self.context
        return Shutdown(
            context, self.run_dir, launcher=self.launcher, lock=self.lock, run=run, rescuer=self._rescuer
        )

    def _end(self, error: HardyError | None) -> None:
        self.context.activity.enter(Phase.SAVE)
        self.final_state = RunState.FINISHED if error is None else error.state
        self.cleanup.close()
        self._shutdown().in_order(error)
        self.context.peers.barrier("end")  # A launcher ends all ranks when the first one exits.

    def _crash(self, error: Exception) -> NoReturn:
        """Handle an error that this rank has alone, and that no step could undo."""
        if isinstance(error, PeerLost) or classification.is_lost_peer(error):
            self._watchdog.alarmed.wait(2)  # It knows which rank went first, and why.
        while self._early_save and self._early_save.thread.is_alive() and not self._watchdog.alarmed.is_set():
            self._early_save.thread.join(0.1)
        error = self._root_cause(error)
        alarm, is_broken = self._alarm_for(error), classification.is_broken_device(error)
        can_clean_up = self.place.world_size == 1 and not is_broken
        if can_clean_up and not self._watchdog.alarmed.is_set():
            # Before the alarm, so that the watchdog still acts if the save in flight never ends.
            self._own_alarm, self.final_state = alarm, alarm.error.state
            self.context.activity.enter(Phase.SAVE)
            self.cleanup.close()
        if not self._watchdog.raise_alarm(alarm):
            threading.Event().wait()  # The watchdog is ending the process.
        if not can_clean_up:
            self._shutdown().exit_after_alarm(alarm, may_rescue=not is_broken)
        self._shutdown().after_alarm(alarm)
        raise SystemExit(alarm.error.exit_code) from error

    def _root_cause(self, error: Exception) -> Exception:
        """The GPU's own error, if it has one. A library that finds it broken raises another, as cuDNN does."""
        try:
            if self._gpu.is_open and not classification.is_faulty_gpu(error):
                raise_if_broken(self.context.device)
        except RuntimeError as found:
            if classification.is_faulty_gpu(found) or not classification.is_broken_device(error):
                return found
        return error

    def _alarm_for(self, error: Exception) -> Alarm:
        rank, progress, phase = self.place.rank, self.context.progress, self.context.activity.phase
        attempts = self._run.plan.attempts if self._run else ()
        is_faulty = classification.is_faulty_gpu(error)
        who = f"Rank {rank}" if self.place.world_size > 1 else "The trainer"
        if classification.is_broken_device(error):
            who = f"{'A GPU has failed. ' * is_faulty}Rank {rank} on {node_name()}"
        has_trained = phase is not Phase.START and progress.updates > 1
        explained = explain_crash(
            error,
            f"{who}, in phase '{phase}'",
            progress.step,
            has_trained,
            attempts[-1] if attempts else None,
        )
        lost_rank = error.rank if isinstance(error, PeerLost) else None
        return Alarm(
            AlarmKind.ERROR,
            explained,
            culprit=rank if is_faulty or classification.is_gpu_segfault(error) else lost_rank,
            blameless=not may_be_the_batch(error),
            faulty_host=node_name() if is_faulty else None,
        )
