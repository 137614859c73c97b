"""Which rank saves after an alarm. One tries, and two stand by in case it fails, blocks or dies.

The ranks' links may be gone by now, so they agree through files in the run folder.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from hardy.checkpoint.ownership import Ownership
from hardy.checkpoint.saver import ShowProgress
from hardy.loop.heartbeat import Repeater
from hardy.record.history import read_json

TURNS = 3
SILENCE_SECONDS = 15.0
"""A rescuer that has not written its note for this long is taken for dead."""
_LONGEST_PAUSE = 0.25

Rescue = Callable[[int, ShowProgress], bool]
"""Saves alone, in the turn of this number, and returns whether it did."""


class RescueTurn:
    """One rank's place in the queue of rescuers."""

    def __init__(self, owned: Ownership, number: int) -> None:
        self.number = number
        self._owned, self._note = owned, f"attempts/{owned.attempt:06}.rescuing"
        self._beats = count()
        self._repeater: Repeater | None = None

    @classmethod
    def claim(cls, owned: Ownership, rank: int) -> "RescueTurn | None":
        for number in range(TURNS):
            if owned.elect(f"rescue-{number}" if number else "rescue", rank):
                return cls(owned, number)
        return None

    def wait(self, show_life: Callable[[], None]) -> bool:
        """Until the ranks before this one are done. Returns whether the state is still unsaved."""
        last, silence, pause = {}, 0.0, 0.002
        while self.number:
            if pause == _LONGEST_PAUSE:
                self._owned.confirm()  # It also makes NFS look at the folder again.
            note = read_json(self._owned.run, self._note)
            if note.get("state") == "saved":
                return False
            last, silence = note, silence + pause if note == last else 0.0
            still_to_try = self.number - note.get("turn", 0) - (note.get("state") == "failed")
            if silence >= still_to_try * SILENCE_SECONDS:
                break
            show_life()
            time.sleep(pause)
            pause = min(_LONGEST_PAUSE, 1.1 * pause)
        return True

    def begin(self) -> None:
        self._repeater = Repeater("hardy-rescuing", 1.0, lambda: self._write("working"))

    def end(self, is_saved: bool) -> bool:
        """Tell the ranks that stand by. Returns False if this rank was not at work."""
        if (repeater := self._repeater) is None:
            return False
        self._repeater = None
        repeater.close(patience=1)
        self._write("saved" if is_saved else "failed")
        return True

    def _write(self, state: str) -> None:
        note = {"turn": self.number, "state": state, "beat": next(self._beats)}
        with suppress(OSError):
            self._owned.run.write(self._note, json.dumps(note).encode(), sync=False)
