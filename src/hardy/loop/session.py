"""The life of one call to `fit` or `validate` in this process: joining the job, and leaving it."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from typing import NoReturn, TypeVar

import psutil
import torch

from hardy.checkpoint.ownership import Ownership, identity
from hardy.config.loading import Config
from hardy.errors import ENDINGS, Crashed, Failed, HardyError, exit_on_error, pack
from hardy.faults import verdicts
from hardy.faults.crashes import ending_for, may_be_the_batch
from hardy.loop.briefing import Briefing, take_over
from hardy.loop.ending import Ending
from hardy.loop.heartbeat import Heartbeat
from hardy.loop.time_limit import TimeLimit
from hardy.process.activity import Activity
from hardy.process.gate import Gate
from hardy.process.launcher import Launcher, command_line
from hardy.process.links import PeerLost
from hardy.process.peers import Halt
from hardy.process.placement import Placement
from hardy.process.scheduler import node_name
from hardy.process.signals import StopRequests
from hardy.process.watchdog import Alarm, Lookouts, Watchdog
from hardy.process.world import World
from hardy.progress import Progress
from hardy.record.history import Breadcrumb, read_json
from hardy.record.last_words import keeping_last_words
from hardy.record.liveness import is_alive, this_process
from hardy.record.recorder import Recorder
from hardy.record.status_writer import StatusWriter
from hardy.storage import Folder
from hardy.transfers import raise_if_broken

T = TypeVar("T")


class Session:
    def __init__(
        self, config: Config, run: Folder, place: Placement, device: torch.device, progress: Progress
    ) -> None:
        self.config, self.settings, self.run, self.progress = config, config.settings, run, progress
        self.world = World(place, device)
        self.launcher = Launcher(place.rank)
        self.activity, self.gate, self.stops = Activity(), Gate(device), StopRequests(self.launcher.loss)
        self.recorder = Recorder(place.rank, progress)
        self.briefing = Briefing()
        self.cleanup = ExitStack()
        """Closed while the ranks are still together."""
        self.state = "failed"
        self.time_limit: TimeLimit | None = None
        limits = self.settings.faults
        self.ending = Ending(
            place.rank, run, limits, progress, self.activity, self.gate, self.recorder, self.launcher
        )

    def conduct(self, work: Callable[[], T]) -> T:
        """Return what `work` returns, or end the process with the run's exit code."""
        with self.stops.from_signals(), ExitStack() as leaving:
            self.launcher.show_life(self.settings.faults.stall_timeout)
            leaving.callback(self.launcher.leave)
            leaving.callback(self.world.close)
            with exit_on_error():
                self.world.link(self.settings.faults.stall_timeout, self._reason_not_to_join)
            watchdog = self._start_watchdog()
            leaving.callback(watchdog.close)
            leaving.callback(self._tidy_up)
            try:
                return self._work_in_order(work)
            except Exception as error:
                self._crash(error, watchdog)

    def _work_in_order(self, work: Callable[[], T]) -> T:
        try:
            self.world.make_groups()
            self.ending.processes = self.world.peers.gather("processes", this_process())
            result = work()
        except Halt as halt:
            self._end(halt.ending)
            raise SystemExit(halt.ending.exit_code) from halt.ending
        except SystemExit as error:  # With code 0 it would pass for a finished run.
            advice = "sys.exit() was called during the run. To end one, use early stopping or 'hardy stop'."
            raise Failed(f"{advice}\n{verdicts.Problem.of(error).traceback}") from error
        self._end(None)
        return result

    def _end(self, ending: HardyError | None) -> None:
        self.activity.enter("save")
        self.state = "finished" if ending is None else ending.state
        self.cleanup.close()
        self.ending.in_order(ending)
        self.world.peers.broadcast("end", None)  # A launcher ends all ranks when the first one exits.

    def _tidy_up(self) -> None:
        self.cleanup.close()
        self.ending.breadcrumb.close()
        if self.ending.heartbeat is not None:
            self.ending.heartbeat.close()

    def _reason_not_to_join(self) -> HardyError | None:
        return Crashed(lost["reason"]) if (lost := self.launcher.lost()) else self.stops.first

    def _start_watchdog(self) -> Watchdog:
        def lost_node() -> Alarm | None:
            lost = self.launcher.lost()  # A rank's death closes its sockets. A node's does not.
            return Alarm("lost", lost["reason"], blameless=True) if lost and lost["rank"] is None else None

        def is_stopped(rank: int) -> bool:
            with suppress(IndexError, psutil.Error):
                process = self.ending.processes[rank]
                return (
                    bool(is_alive(process))
                    and psutil.Process(process["pid"]).status() == psutil.STATUS_STOPPED
                )
            return False

        lookouts = Lookouts(self.ending.exit_by_alarm, self.launcher.show_life, lost_node, is_stopped)
        watchdog = Watchdog(self.world, self.activity, self.settings.faults, lookouts, self.stops)
        watchdog.start()
        return watchdog

    def _crash(self, error: Exception, watchdog: Watchdog) -> NoReturn:
        if isinstance(error, PeerLost) or verdicts.is_lost_peer(error):
            watchdog.alarmed.wait(2)  # It knows which rank went first, and why.
        error = self._deepest_cause(error)
        alarm, is_broken = self._alarm_for(error), verdicts.is_broken_device(error)
        if not watchdog.sound(alarm):
            threading.Event().wait()  # The watchdog is ending the process.
        if self.world.size > 1 or is_broken:
            self.ending.exit_by_alarm(alarm, may_rescue=not is_broken)
        self.state = ENDINGS[alarm.ending].state
        self.cleanup.close()
        raise SystemExit(self.ending.by_alarm(alarm).exit_code) from error

    def _deepest_cause(self, error: Exception) -> Exception:
        """A library that finds the GPU broken raises an error of its own, such as cuDNN's INTERNAL_ERROR."""
        try:
            if self.world.gpu.is_open and not verdicts.is_faulty_gpu(error):
                raise_if_broken(self.world.device)
        except RuntimeError as found:
            if verdicts.is_faulty_gpu(found) or not verdicts.is_broken_device(error):
                return found
        return error

    def _alarm_for(self, error: Exception) -> Alarm:
        rank, attempts, progress = self.world.rank, self.briefing.attempts, self.progress
        is_faulty = verdicts.is_faulty_gpu(error)
        who = f"Rank {rank}" if self.world.size > 1 else "The trainer"
        if verdicts.is_broken_device(error):
            who = f"{'A GPU has failed. ' * is_faulty}Rank {rank} on {node_name()}"
        ending = ending_for(
            error,
            f"{who}, in phase '{self.activity.phase}' at step {progress.step},",
            progress.step,
            has_trained=self.activity.phase != "start" and progress.updates > 1,
            last=attempts[-1] if attempts else None,
        )
        culprit = error.rank if isinstance(error, PeerLost) else None
        return Alarm(
            "error",
            str(ending),
            culprit=rank if is_faulty or verdicts.is_gpu_segfault(error) else culprit,
            ending=pack(ending)[0],
            blameless=not may_be_the_batch(error),
            faulty_host=node_name() if is_faulty else None,
        )

    def own_run(self) -> Ownership:
        """Take the run folder over, and start the record."""
        peers, launcher, ending = self.world.peers, self.launcher, self.ending
        if peers.rank == 0:
            launcher.announce(self.run)
            self.stops.out_of_time = self.time_limit = TimeLimit(self.settings.time_limit, launcher.started)

        def begin() -> dict[str, object]:
            if launcher.is_restart and (reason := self.stops.pending()):
                raise reason
            return take_over(self.run, self.config, launcher)

        self.briefing = briefing = Briefing.from_json(peers.decide("briefing", begin))
        owned = Ownership(self.run, briefing.attempt, briefing.run_id)
        self.recorder.open(self.run, owned.attempt)
        self.cleanup.enter_context(keeping_last_words(self.run, owned.attempt))
        if briefing.attempts and (words := briefing.attempts[-1].last_words):
            message = f"A rank of the last attempt crashed in native code:\n{words}"
            self.recorder.announce("notice", message, traceback=words)
        facts = {"attempt": owned.attempt, "world_size": peers.size, "restarts": briefing.restarts}
        facts |= {"launch": launcher.id, "owner": identity(launcher.id), "cwd": psutil.Process().cwd()}

        @cache
        def status() -> StatusWriter:  # Other ranks need one only to report rank 0's death.
            writer = StatusWriter(self.run, self.progress, read_json(self.run, "status.json") | facts)
            writer.facts["command"] = command_line()
            if peers.rank and ending.rescue is not None:
                writer.follow_progress(self.settings.checkpoint.monitor)
            return writer

        ending.owned, ending.status = owned, status
        ending.breadcrumb = Breadcrumb(self.run if peers.rank == 0 else None, owned.attempt)
        own_status = status() if peers.rank == 0 else None
        ending.heartbeat = Heartbeat(owned, own_status, self.recorder, self.activity, self.stops, launcher)
        peers.broadcast("owned", None)  # No rank may fail before rank 0 is able to record it.
        return owned
