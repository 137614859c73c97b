"""How an attempt ends: in order, or by a rescue when the ranks can no longer act together."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from hardy.checkpoint.ownership import Ownership, Replaced
from hardy.checkpoint.retrying import persist
from hardy.config.settings import FaultSettings
from hardy.errors import ENDINGS, Crashed, HardyError, Interrupted, Stopped, tell_launcher
from hardy.faults.crashes import cause_of
from hardy.loop.heartbeat import Heartbeat
from hardy.loop.rescue import Rescue, RescueTurn
from hardy.process.activity import Activity
from hardy.process.faulty_nodes import note_faulty_node
from hardy.process.gate import Gate
from hardy.process.launcher import Launcher
from hardy.process.signals import DUMP_SIGNAL
from hardy.process.watchdog import Alarm, all_stacks
from hardy.progress import Progress
from hardy.record.history import Breadcrumb
from hardy.record.liveness import is_alive
from hardy.record.progress_bar import say
from hardy.record.recorder import Recorder
from hardy.record.status_writer import StatusWriter
from hardy.storage import Folder

PATIENCE_SECONDS = 30.0
"""How long the work after an alarm may go without progress."""
_CULPRITS_DELAY = 0.25


@dataclass
class Ending:
    """The fields with defaults are filled in as the run gets far enough to have them."""

    rank: int
    run: Folder
    limits: FaultSettings
    progress: Progress
    activity: Activity
    gate: Gate
    recorder: Recorder
    launcher: Launcher
    processes: list[dict[str, Any]] = field(default_factory=list)
    owned: Ownership | None = None
    status: Callable[[], StatusWriter] | None = None
    heartbeat: Heartbeat | None = None
    breadcrumb: Breadcrumb = field(default_factory=lambda: Breadcrumb(None, 0))
    rescue: Rescue | None = None
    can_rescue: Callable[[], bool] = lambda: False
    _turn: RescueTurn | None = None
    _seconds_left: float = 0.0
    """Until the work after an alarm is abandoned."""

    def in_order(self, ending: HardyError | None) -> None:
        """All ranks are here together. Without `ending`, the run has finished."""
        self._stop_heartbeat(patience=30)
        if self.rank == 0:
            self._record_end(ending, None)
            self._write_status(ending, patience=min(60.0, self.limits.outage_timeout))
        self.recorder.flush()
        if ending is not None:
            self._report(ending, None, aloud=self.rank == 0)

    def by_alarm(self, alarm: Alarm, may_rescue: bool = True) -> HardyError:
        """From any thread. The GPU or the storage may hang too, so the work is done in one that can be abandoned."""
        ending = ENDINGS[alarm.ending](alarm.reason)
        stacks = all_stacks() if alarm.kind in ("hang", "silent", "stuck") else ""
        is_reporter = [self.rank == 0]
        worker = threading.Thread(
            target=self._salvage, args=(alarm, ending, stacks, may_rescue, is_reporter), daemon=True
        )
        self._show_progress(self._change_patience)
        worker.start()
        while worker.is_alive() and self._seconds_left > 0:
            self.launcher.show_life(self.limits.stall_timeout)
            self._seconds_left -= 1
            worker.join(1.0)
        if worker.is_alive():
            farewell = threading.Thread(target=self._abandon_rescue, daemon=True)
            farewell.start()
            farewell.join(5.0)
        self._report(ending, alarm.culprit, aloud=is_reporter[0])
        return ending

    def exit_by_alarm(self, alarm: Alarm, may_rescue: bool = True) -> NoReturn:
        code = Crashed.exit_code
        try:
            code = self.by_alarm(alarm, may_rescue).exit_code
            self.launcher.leave()
            sys.stdout.flush()
        finally:
            os._exit(code)  # Tidying up would wait for a collective or a device that is not coming back.

    @property
    def _change_patience(self) -> float:
        """How long a change of state that is under way gets to finish."""
        return min(10.0, self.limits.step_timeout)

    def _show_progress(self, extra_seconds: float = 0.0) -> None:
        self._seconds_left = min(PATIENCE_SECONDS + extra_seconds, self.limits.stall_timeout)

    def _salvage(
        self, alarm: Alarm, ending: HardyError, stacks: str, may_rescue: bool, is_reporter: list[bool]
    ) -> None:
        is_culprit = alarm.culprit == self.rank
        if alarm.faulty_host and (
            is_culprit or self.rank <= 1
        ):  # The launcher may kill the culprit at any moment.
            note_faulty_node(alarm.faulty_host)
        patience = 0.1 if is_culprit else self._change_patience  # The change may be what hangs.
        is_whole = self.gate.freeze(patience)
        self._stop_heartbeat(patience=1)
        if stacks:
            details: dict[str, Any] = {"phase": self.activity.phase, "stacks": stacks}
            self.recorder.note("hang", f"Rank {self.rank} was in phase '{self.activity.phase}'.", **details)
            if is_culprit or (alarm.culprit is None and self.rank == 0):
                say(f"The stacks of rank {self.rank}:\n{stacks}")
        if is_culprit and len(self.processes) > 1:
            time.sleep(_CULPRITS_DELAY)  # Better a sound rank, which the launcher will not kill half way.
        with suppress(OSError, Replaced):
            if self.owned is not None and not self.owned.is_replaced():
                speaks = (
                    self.rank == 0 or alarm.culprit == 0 or (alarm.kind == "lost" and alarm.culprit is None)
                )
                is_reporter[0] = speaks and self.owned.elect("end", self.rank)
                if is_reporter[0]:
                    self._record_end(ending, alarm)
                    self._write_status(ending, patience=0)  # First, since the rescue may never end.
                self._show_progress(patience)
                can_rescue = is_whole and may_rescue and self.can_rescue()
                if can_rescue and self.gate.await_device(patience):
                    if not is_reporter[0]:  # So that no other rank's status comes after the rescuer's.
                        time.sleep(0.02)
                    self._rescue(self.owned, ending)
        if is_reporter[0] and alarm.kind == "silent" and alarm.culprit is not None:
            self._put_down(alarm.culprit)
        self.recorder.flush()

    def _rescue(self, owned: Ownership, ending: HardyError) -> None:
        if self.rescue is None or (turn := RescueTurn.claim(owned, self.rank)) is None:
            return
        if not turn.wait(self._show_progress):
            return
        self._turn, is_saved = turn, False
        turn.begin()
        try:
            is_saved = self.rescue(turn.number, self._show_progress)
        except Exception as error:
            self.recorder.tell("checkpoint_failed", f"The rescue failed: {error!r}", cause="rescue")
        turn.end(is_saved)
        if is_saved:
            say(f"The state of step {self.progress.step} is saved, so nothing before it is lost.")
            self._write_status(ending, patience=0)

    def _abandon_rescue(self) -> None:
        if self._turn is not None and self._turn.end(is_saved=False):
            message = f"Rank {self.rank} has given up its rescue, which made no progress."
            self.recorder.tell("checkpoint_failed", message, cause="rescue", stacks=all_stacks())
            self.recorder.flush()

    def _put_down(self, rank: int) -> None:
        """A frozen rank of this job would hold its launcher up, and its GPU."""
        if rank < len(self.processes) and is_alive(process := self.processes[rank]):
            with suppress(OSError):
                os.kill(process["pid"], DUMP_SIGNAL)
                threading.Event().wait(0.1)
                if not self.launcher.is_hardys:  # That one reports the cause first, and then kills it.
                    os.kill(process["pid"], signal.SIGKILL)

    def _stop_heartbeat(self, patience: float) -> None:
        if self.heartbeat is not None:
            self.heartbeat.close(patience)
            self.heartbeat.note_timing()

    def _record_end(self, ending: HardyError | None, alarm: Alarm | None) -> None:
        reason = "Finished." if ending is None else str(ending)
        self.recorder.note(
            "end",
            reason,
            durable=alarm is None,
            state="finished" if ending is None else ending.state,
            exit_code=0 if ending is None else ending.exit_code,
            crashed=isinstance(ending, Crashed),
            cause=cause_of(reason),
            culprit=alarm and alarm.culprit,
            alarm=alarm and alarm.kind,
            blameless=alarm is None or alarm.blameless,
            in_step=self.breadcrumb.step,
        )

    def _write_status(self, ending: HardyError | None, patience: float) -> None:
        def write() -> None:
            if self.status is not None and self.owned is not None and not self.owned.is_replaced():
                self.status().write(
                    "finished" if ending is None else ending.state, None if ending is None else str(ending)
                )
                if isinstance(ending, Stopped):
                    self.run.remove("stop")

        try:
            persist(write, patience, "write the run's status")
        except OSError as error:
            say(f"Could not write the run's status: {error}")

    def _report(self, ending: HardyError, culprit: int | None, aloud: bool) -> None:
        is_told = not self.launcher.is_gone and tell_launcher(
            ending, culprit, str(self.run), self.progress.step
        )
        if aloud and not is_told:
            again = (
                "\nhardy: Run the same command again to resume."
                if isinstance(ending, Interrupted | Stopped)
                else ""
            )
            say(f"{ending}{again}")
