"""The rescue checkpoint: after an alarm one rank saves alone, and two stand by in case it fails, blocks or dies.

The control channel may be gone by now, so the ranks agree through files in the run folder.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from hardy.checkpoint.saver import Saver, ShowProgress
from hardy.checkpoint.store import Save
from hardy.distributed.alarm import Alarm, all_stacks
from hardy.distributed.context import RunContext
from hardy.loop.step_monitor import StepMonitor
from hardy.periodic import PeriodicThread
from hardy.records import StrEnum
from hardy.rundir.events import Event, EventKind
from hardy.rundir.json_files import dump_record, read_record
from hardy.rundir.ownership import Ownership
from hardy.state.registry import StateRegistry
from hardy.step.metrics import StepMetrics

TURNS = 3
SILENCE_SECONDS = 15.0
"""A rescuer that has not written its note for this long is taken for dead."""
_LONGEST_PAUSE = 0.25
_TAKE_OVER_SECONDS = 1.0
"""By then the next attempt has usually taken a rescue in memory over. Writing it meanwhile would only slow that."""


class _Outcome(StrEnum):
    WORKING = "working"
    SAVED = "saved"
    FAILED = "failed"


@dataclass(frozen=True)
class _Note:
    """What the rank at work tells those that stand by."""

    turn: int = 0
    state: _Outcome = _Outcome.WORKING
    beat: int = -1


class Rescuer:
    def __init__(
        self,
        context: RunContext,
        ownership: Ownership,
        *,
        state: StateRegistry,
        saver: Saver,
        monitor: StepMonitor,
        metrics: StepMetrics,
        to_memory: Callable[[Save], Save | None] | None,
    ) -> None:
        """`to_memory` copies a rescue to the launcher's memory, and returns that copy if it did."""
        self._rank, self._size, self._recorder = context.peers.rank, context.peers.size, context.recorder
        self._ownership, self._state, self._saver = ownership, state, saver
        self._monitor, self._metrics, self._to_memory = monitor, metrics, to_memory
        self._note_name, self._beats = f"attempts/{ownership.attempt:06}.rescuing", count()
        self._turn = 0
        self._writing_notes: PeriodicThread | None = None

    def let_update_finish(self, timeout: float) -> None:
        """Called before the state lock is frozen. Any one rank's state will do here, so there is no wait."""

    def decline(self) -> None:
        """Called instead of `run` on a rank whose state is unusable."""

    def is_possible(self, alarm: Alarm) -> bool:
        has_everything = self._size == 1 or not (
            self._state.has_per_rank_state() or self._state.metrics.is_stale
        )
        return has_everything and not self._monitor.is_skip_unconfirmed()

    def run(
        self, alarm: Alarm, show_progress: ShowProgress, allow_restart: Callable[[], None] | None
    ) -> bool:
        """Take a turn if one is left, and save if the ranks before have not. Returns whether this rank saved.

        With `allow_restart` the state may go to memory first, and then that is called.
        """

        def try_memory(save: Save) -> Save:
            if not (allow_restart and self._to_memory and (in_memory := self._to_memory(save))):
                return save
            self._recorder.flush()
            self._end_turn(_Outcome.SAVED)
            allow_restart()
            time.sleep(_TAKE_OVER_SECONDS)
            return in_memory

        roles = enumerate(f"rescue-{turn}" if turn else "rescue" for turn in range(TURNS))
        turn = next((turn for turn, role in roles if self._ownership.elect(role, self._rank)), None)
        if turn is None or (turn and not self._stand_by(turn, show_progress)):
            return False
        self._turn, is_saved = turn, False
        self._writing_notes = PeriodicThread(
            "hardy-rescuing",
            1.0,
            lambda: self._write_note(_Outcome.WORKING),
            self._recorder.record_thread_error,
        )
        try:
            self._metrics.flush_late()
            self._recorder.write_recent_metrics()
            is_saved = self._saver.rescue(turn, show_progress, try_memory)
        except BaseException as error:
            self._recorder.record(
                Event(EventKind.CHECKPOINT_FAILED, f"The rescue checkpoint failed: {error!r}", cause="rescue")
            )
        self._end_turn(_Outcome.SAVED if is_saved else _Outcome.FAILED)
        return is_saved

    def abandon(self) -> None:
        """Hand over to the next rank, if this one is at work. Call it from another thread."""
        if self._end_turn(_Outcome.FAILED):
            message = f"Rank {self._rank} has given up its rescue checkpoint, which made no progress."
            self._recorder.record(
                Event(EventKind.CHECKPOINT_FAILED, message, cause="rescue", stacks=all_stacks())
            )
            self._recorder.flush()

    def _stand_by(self, turn: int, show_progress: ShowProgress) -> bool:
        """Wait until the ranks before this one are done. Returns whether the state is still unsaved."""
        last, silence, pause = _Note(), 0.0, 0.002
        while True:
            if pause == _LONGEST_PAUSE:
                self._ownership.confirm()  # It also makes NFS look at the folder again.
            note = read_record(_Note, self._ownership.run, self._note_name) or _Note()
            if note.state is _Outcome.SAVED:
                return False
            last, silence = note, silence + pause if note == last else 0.0
            still_to_try = turn - note.turn - (note.state is _Outcome.FAILED)
            if silence >= still_to_try * SILENCE_SECONDS:
                return True
            show_progress(0)
            time.sleep(pause)
            pause = min(_LONGEST_PAUSE, 1.1 * pause)

    def _end_turn(self, outcome: _Outcome) -> bool:
        """Tell the ranks that stand by. Returns False if this rank was not at work."""
        thread, self._writing_notes = self._writing_notes, None
        if thread is None:
            return False
        thread.close(timeout=1)
        self._write_note(outcome)
        return True

    def _write_note(self, outcome: _Outcome) -> None:
        with suppress(OSError):
            note = _Note(self._turn, outcome, next(self._beats))
            self._ownership.run.write(self._note_name, dump_record(note), sync=False)
