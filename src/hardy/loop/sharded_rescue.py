"""The rescue checkpoint of a sharded model: one surviving rank for each shard saves it.

Every rank offers its shard through a file in the run folder. The first to ask chooses the writers, who must all be at
the same point of the run, and they then save as usual, with files in place of the control channel.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from xxhash import xxh3_64_hexdigest

from hardy.checkpoint.saver import ShowProgress
from hardy.distributed.alarm import Alarm
from hardy.distributed.context import RunContext
from hardy.distributed.folder_peers import FolderPeers, look_again, wait_for_file
from hardy.faults.failures import AlarmKind
from hardy.loop.rescue import SILENCE_SECONDS, Rescuer
from hardy.progress import Phase
from hardy.retry import attempts
from hardy.rundir.events import Event, EventKind
from hardy.rundir.ownership import Ownership
from hardy.rundir.storage import Folder

_STILL_SECONDS = 0.25
_NOTHING = "nothing"


class ShardedRescuer(Rescuer):
    def __init__(self, context: RunContext, ownership: Ownership, **parts: Any) -> None:
        super().__init__(context, ownership, **parts)
        self._activity, self._progress = context.activity, context.progress
        self._notes, self._is_committing = self._notes_of(ownership.attempt), False
        if self._rank == 0:
            with suppress(OSError):
                self._notes_of(ownership.attempt - 1).remove_all()

    def _notes_of(self, attempt: int) -> Folder:
        return self._ownership.run / f"attempts/{attempt:06}.shards"

    def let_update_finish(self, timeout: float) -> None:
        """Wait until the training thread stands still. Some ranks may have applied an update, so all should."""
        deadline, moves = time.monotonic() + timeout, -1
        while time.monotonic() < deadline:
            is_about_to = self._activity.phase is Phase.UPDATE and self._state.lock.has_pending_copy
            if moves == self._activity.moves and not is_about_to:
                return
            moves = self._activity.moves
            time.sleep(_STILL_SECONDS)

    def is_possible(self, alarm: Alarm) -> bool:
        is_shard_lost = _has_lost_rank(alarm) and self._state.shards == self._size
        return not is_shard_lost and super().is_possible(alarm)

    def decline(self) -> None:
        self._offer(_NOTHING)

    def run(
        self, alarm: Alarm, show_progress: ShowProgress, allow_restart: Callable[[], None] | None
    ) -> bool:
        """Returns True on the rank that has committed the checkpoint."""
        try:
            captured = None if self._saver.is_saved() else self._saver.capture_for_rescue()
            if captured is None:
                self.decline()
                return False
            self._offer(xxh3_64_hexdigest(repr(self._progress.position).encode()))
            if self._ownership.elect("rescue", self._rank):
                self._notes.write("writers", json.dumps(self._choose_writers(alarm)).encode(), sync=False)
            if self._rank not in (writers := wait_for_file(self._notes, "writers")):
                return False
            if self._rank == writers[0]:
                self._is_committing = True
                self._metrics.flush_late()
                self._recorder.write_recent_metrics()
            join = partial(FolderPeers, self._notes, writers.index(self._rank), len(writers))
            return self._saver.rescue_shard(captured, join, show_progress) and self._is_committing
        except BaseException as error:
            self._record_failure(f"The rescue checkpoint failed: {error!r}")
            return False

    def abandon(self) -> None:
        if self._is_committing:
            self._record_failure("The rescue checkpoint was given up: one of its writers made no progress.")
            self._recorder.flush()

    def _offer(self, position: str) -> None:
        self._notes.write(f"offer-{self._rank}-{position}", b"", sync=False)

    def _choose_writers(self, alarm: Alarm) -> list[int]:
        expected = set(range(self._size)) - ({alarm.culprit} if _has_lost_rank(alarm) else set())
        for _ in attempts(SILENCE_SECONDS, delay=0.005, max_delay=0.25):
            look_again(self._notes)
            names = (name.split("-") for name in self._notes.names() if name.startswith("offer-"))
            offers = {int(rank): position for _, rank, position in names}
            if writers := choose_writers(offers, self._state.shards, alarm.culprit):
                return writers
            if expected <= offers.keys():
                break
        self._record_failure("No rescue checkpoint: the surviving ranks do not hold every shard of one step.")
        return []

    def _record_failure(self, message: str) -> None:
        self._recorder.record(Event(EventKind.CHECKPOINT_FAILED, message, cause="rescue"))


def choose_writers(offers: dict[int, str], shards: int, culprit: int | None) -> list[int]:
    """A rank for each shard, all at one position, or none. `offers` has each rank's position."""
    for position in sorted(set(offers.values()) - {_NOTHING}):
        # The culprit last, since the launcher may kill it.
        ranks = sorted(
            (rank for rank in offers if offers[rank] == position), key=lambda rank: (rank == culprit, rank)
        )
        writers = {rank % shards: rank for rank in reversed(ranks)}
        if len(writers) == shards:
            return [writers[shard] for shard in range(shards)]
    return []


def _has_lost_rank(alarm: Alarm) -> bool:
    return alarm.kind in (AlarmKind.LOST, AlarmKind.NO_HEARTBEAT)
