"""How an attempt ends: in order, or after an alarm, when the ranks can no longer act together."""

import os
import signal
import threading
import time
from contextlib import suppress
from typing import NoReturn

from hardy.distributed.alarm import Alarm, all_stacks
from hardy.distributed.context import RunContext
from hardy.distributed.signals import DUMP_SIGNAL
from hardy.errors import Crashed, HardyError, Interrupted, Stopped
from hardy.faults.failures import AlarmKind
from hardy.launch.client import LauncherClient
from hardy.launch.exits import report_to_launcher
from hardy.launch.schedulers.job_files import note_faulty_node
from hardy.loop.owned_run import OwnedRun
from hardy.loop.rescue import Rescuer
from hardy.reporting.console import flush, say
from hardy.reporting.write_queue import WriteQueue
from hardy.rundir.events import Event, EventKind
from hardy.rundir.ownership import Replaced
from hardy.rundir.process_id import ProcessId, is_alive
from hardy.rundir.storage import Folder
from hardy.state.lock import StateLock

STALL_SECONDS = 30.0
"""How long the work after an alarm may go without progress."""
_RECORDING_SECONDS = 2.0
"""How long the rescue waits for the events, the metrics or the status to be written."""
_CULPRITS_DELAY = 0.25
_WITH_STACKS = (AlarmKind.HANG, AlarmKind.NO_HEARTBEAT, AlarmKind.BLOCKED)


class Shutdown:
    """Ends an attempt. `run` and `rescuer` are None if the attempt did not get that far."""

    def __init__(
        self,
        context: RunContext,
        run_dir: Folder,
        *,
        launcher: LauncherClient,
        lock: StateLock,
        run: OwnedRun | None,
        rescuer: Rescuer | None,
    ) -> None:
        self._context, self._rank, self._limits = context, context.peers.rank, context.settings.faults
        self._run_dir, self._launcher, self._lock = run_dir, launcher, lock
        self._run, self._rescuer = run, rescuer
        self._is_reporter = self._rank == 0
        """Whether this rank records the end and prints the reason."""
        self._is_passed_on = False
        """Whether the launcher has the reason. A rescuer reports again, when its attempt's folder may be gone."""
        self._change_timeout = min(10.0, self._limits.step_timeout)
        """How long a change of state that is under way gets to finish."""
        self._recording_timeout = min(_RECORDING_SECONDS, self._limits.stall_timeout / 8)
        self._seconds_left = 0.0
        self._status_writes = WriteQueue("hardy-status", context.recorder.record_thread_error)

    def in_order(self, error: HardyError | None) -> None:
        """End an attempt whose ranks are all here together. Without `error`, the run has finished."""
        if self._run is not None:
            self._run.stop_heartbeat(timeout=30)
            if self._is_reporter:
                self._run.record_end(error, None)
                self._run.write_last_status(error, timeout=min(60.0, self._limits.outage_timeout))
        self._context.recorder.flush()
        if error is not None:
            self._report(error, None)

    def after_alarm(self, alarm: Alarm, may_rescue: bool = True) -> None:
        """Record the end and save what can be saved. The GPU or the storage may hang too, so a thread does that."""
        stacks = all_stacks() if alarm.kind in _WITH_STACKS else ""
        worker = threading.Thread(
            target=self._work, args=(alarm, stacks, may_rescue), name="hardy-shutdown", daemon=True
        )
        self._show_progress(self._change_timeout)
        worker.start()
        while worker.is_alive() and self._seconds_left > 0:
            self._launcher.heartbeat(self._limits.stall_timeout)
            self._seconds_left -= 1
            worker.join(1.0)
        if worker.is_alive() and self._rescuer is not None:
            handover = threading.Thread(target=self._rescuer.abandon, daemon=True)
            handover.start()
            handover.join(5.0)
        self._report(alarm.error, alarm.culprit)

    def exit_after_alarm(self, alarm: Alarm, may_rescue: bool = True) -> NoReturn:
        code = Crashed.exit_code
        try:
            self.after_alarm(alarm, may_rescue)
            code = alarm.error.exit_code
            self._launcher.leave()
            flush()
        finally:
            os._exit(code)  # Cleaning up would wait for a collective or a device that is not coming back.

    def _show_progress(self, extra_seconds: float) -> None:
        self._seconds_left = min(STALL_SECONDS + extra_seconds, self._limits.stall_timeout)

    def _work(self, alarm: Alarm, stacks: str, may_rescue: bool) -> None:
        recorder = self._context.recorder
        try:
            with recorder.waiting_at_most(self._recording_timeout):
                self._record_and_rescue(alarm, stacks, may_rescue)
        except BaseException as error:
            recorder.record_thread_error(error)
        recorder.flush()
        self._status_writes.wait(self._limits.stall_timeout)

    def _record_and_rescue(self, alarm: Alarm, stacks: str, may_rescue: bool) -> None:
        is_culprit = alarm.culprit == self._rank
        # Others note it too, since the launcher may kill the culprit at any moment.
        if alarm.faulty_host and (is_culprit or self._rank <= 1):
            note_faulty_node(alarm.faulty_host)
        timeout = 0.1 if is_culprit else self._change_timeout  # The change may be what hangs.
        if self._rescuer is not None and self._rescuer.is_possible(alarm):
            self._rescuer.let_update_finish(self._change_timeout)
        is_consistent = self._lock.freeze(timeout)
        if self._run is not None:
            self._run.stop_heartbeat(timeout=1)
        if stacks:
            self._record_stacks(stacks, aloud=is_culprit or (alarm.culprit is None and self._rank == 0))
        if is_culprit and self._context.peers.size > 1:
            time.sleep(_CULPRITS_DELAY)  # Better a healthy rank, which the launcher will not kill half way.
        try:
            if self._run is not None and not self._run.ownership.is_replaced():
                self._elect_reporter(self._run, alarm)
                self._show_progress(timeout)
                self._rescue(self._run, alarm, timeout, is_able=is_consistent and may_rescue)
        except Replaced:
            pass
        except OSError as error:
            message = f"Rank {self._rank} can make no rescue checkpoint: {error}"
            self._context.recorder.record(Event(EventKind.CHECKPOINT_FAILED, message, cause="rescue"))
        if self._is_reporter and alarm.frozen_process is not None:
            self._kill_rank(alarm.frozen_process)

    def _record_stacks(self, stacks: str, aloud: bool) -> None:
        phase = self._context.activity.phase
        event = Event(
            EventKind.HANG,
            f"Rank {self._rank} was in phase '{phase}'.",
            stacks=stacks,
            details={"phase": phase},
        )
        self._context.recorder.record(event, quiet=True)
        if aloud:
            say(f"The stacks of rank {self._rank}:\n{stacks}")

    def _elect_reporter(self, run: OwnedRun, alarm: Alarm) -> None:
        may_have_lost_rank_zero = alarm.culprit == 0 or (
            alarm.kind is AlarmKind.LOST and alarm.culprit is None
        )
        self._is_reporter = (self._rank == 0 or may_have_lost_rank_zero) and run.ownership.elect(
            "end", self._rank
        )
        if self._is_reporter:
            run.record_end(alarm.error, alarm)
            self._write_status(run, alarm.error)  # Now, since the rescue may never end.

    def _write_status(self, run: OwnedRun, error: HardyError) -> None:
        self._status_writes.put(lambda: run.write_last_status(error, timeout=0))
        self._status_writes.wait(self._recording_timeout)

    def _rescue(self, run: OwnedRun, alarm: Alarm, timeout: float, is_able: bool) -> None:
        if self._rescuer is None or not self._rescuer.is_possible(alarm):
            return
        if not (is_able and self._lock.wait_for_device(timeout)):
            self._rescuer.decline()
            return
        if not self._is_reporter:  # So that no other rank's status comes after the rescuer's.
            time.sleep(0.02)

        def allow_restart() -> None:
            self._status_writes.wait(self._limits.stall_timeout)  # Or it might replace the next attempt's.
            self._report(alarm.error, alarm.culprit, is_saving=True)

        # After a GPU's failure the next attempt may never get as far as to save what is in memory.
        will_restart = isinstance(alarm.error, Crashed) and not alarm.faulty_host
        if self._rescuer.run(alarm, self._show_progress, allow_restart if will_restart else None):
            say(f"The state of step {self._context.progress.step} is saved, so nothing before it is lost.")
            self._write_status(run, alarm.error)

    def _kill_rank(self, process: ProcessId) -> None:
        """Kill a frozen rank on this machine, which would hold up its launcher and keep its GPU."""
        if process.pid is not None and is_alive(process):
            with suppress(OSError):
                os.kill(process.pid, DUMP_SIGNAL)
                time.sleep(0.1)
                if not self._launcher.is_hardy_run:  # That one reports the cause first, and then kills it.
                    os.kill(process.pid, signal.SIGKILL)

    def _report(self, error: HardyError, culprit: int | None, is_saving: bool = False) -> None:
        step = self._context.progress.step
        self._is_passed_on |= not self._launcher.is_gone and report_to_launcher(
            error, culprit, str(self._run_dir), step, is_saving
        )
        if self._is_reporter and not self._is_passed_on:
            can_resume = isinstance(error, Interrupted | Stopped)
            say(str(error) + "\nhardy: Run the same command again to resume." * can_resume)
