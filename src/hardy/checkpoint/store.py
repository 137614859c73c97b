"""One attempt's checkpoints in the run folder: naming, writing and recording them, and deleting old ones."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count

from hardy.checkpoint.catalog import Catalog, Name
from hardy.checkpoint.retention import Retention
from hardy.checkpoint.schedule import SaveReason, SaveSchedule
from hardy.checkpoint.writer import Writer, WriteRequest, WriteResult, WriteStatus
from hardy.distributed.context import RunContext
from hardy.distributed.links import PeerLost
from hardy.distributed.peers import Peers
from hardy.faults.failures import Failure
from hardy.rundir.events import Event, EventKind
from hardy.rundir.ownership import Ownership


@dataclass(frozen=True)
class Save:
    request: WriteRequest
    why: SaveReason
    position: tuple[object, ...]
    began: float
    pause: Callable[[], float] | None = None
    """Gives the seconds for which training stood still. None if it does throughout."""
    before_commit: Callable[[Name], object] = lambda name: None


class CheckpointStore:
    def __init__(
        self,
        context: RunContext,
        ownership: Ownership,
        schedule: SaveSchedule,
        *,
        writer_peers: Peers,
        after_commit: Callable[[Name], None],
    ) -> None:
        self._context, self._ownership, self.schedule = context, ownership, schedule
        self._writer_peers, self._after_commit = writer_peers, after_commit
        # When the loss spikes, the newest ones may be from after it began.
        keep = max(context.settings.checkpoint.keep, 3 if context.settings.faults.spike_factor else 1)
        self.catalog = Catalog(ownership.run)
        self._retention = Retention(self.catalog, ownership, keep, self._warn_of_pruning)
        self.deadline = partial(context.activity.in_background, "writing a checkpoint")
        self._serials, self._may_have_leftovers = count(1), True
        self._committing, self._committed_serial = threading.Lock(), 0
        self.saved_position: tuple[object, ...] | None = None
        """Of the newest state that this attempt has committed, or has loaded from a checkpoint."""

    def next_name(self, step: int, *, is_best: bool = False, is_milestone: bool = False) -> Name:
        ownership = self._ownership
        return Name(step, ownership.attempt, next(self._serials), ownership.run_id, is_best, is_milestone)

    def write_together(self, save: Save) -> WriteResult:
        """Write a checkpoint, and then delete old ones. Each rank calls this, in a thread of its own."""
        name, is_first = save.request.name, self._context.peers.rank == 0
        if is_first and self._may_have_leftovers:  # They may hold the space that this save needs.
            self._delete_old(lambda: self._retention.sweep(name.serial))
        result = self._write(save, self._writer_peers)
        self._may_have_leftovers = not result.is_saved
        if is_first and result.is_saved:
            self._delete_old(lambda: self._retention.prune(name.step, name))
        return result

    def write_rescue(self, save: Save, peers: Peers) -> WriteResult:
        """Write a checkpoint with these ranks only, and delete nothing."""
        return self._write(save, peers)

    def prune(self, good_step: int) -> None:
        """Apply retention. For rank 0, once a load has shown that this step's checkpoint is good."""
        self._delete_old(lambda: self._retention.prune(good_step))

    def record_death(self, name: Name, error: BaseException) -> None:
        """Record what ended the thread that was writing a checkpoint."""
        if not isinstance(error, PeerLost):  # The watchdog reports that.
            failure, rank = Failure.of(error), self._context.peers.rank
            message = f"Could not save step {name.step}: rank {rank} raised {failure.summary}"
            event = Event.about(failure, EventKind.CHECKPOINT_FAILED, message, step=name.step)
            self._context.recorder.record(event)

    def _write(self, save: Save, peers: Peers) -> WriteResult:
        recorder, activity = self._context.recorder, self._context.activity
        with self.deadline():
            recorder.flush()  # A resumed run does not redo these steps, so it would never log them.
        outage_timeout = self._context.settings.faults.outage_timeout
        writer = Writer(self._ownership, peers, outage_timeout, save.before_commit, self.deadline)
        name, result = save.request.name, writer.write(save.request)
        if not result.is_saved:
            if peers.rank == 0 and result.status in (WriteStatus.OUTAGE, WriteStatus.REFUSED):
                message = (
                    f"Could not save step {name.step}: {result.detail}. The earlier checkpoints are intact."
                )
                with self.deadline():
                    recorder.record(
                        Event(EventKind.CHECKPOINT_FAILED, message, step=name.step, cause=result.cause)
                    )
            return result
        seconds = time.monotonic() - save.began
        activity.save_seconds = max(seconds, 0.5 * activity.save_seconds)
        with self._committing:  # A rescue can overtake the save in flight.
            if name.serial > self._committed_serial:
                self.saved_position, self._committed_serial = save.position, name.serial
                if peers.rank == 0:
                    self._after_commit(name)
        if peers.rank == 0:
            pause = seconds if save.pause is None else min(seconds, save.pause())
            with self.deadline():
                self._record(name, save.why, result.size, pause, seconds)
        return result

    def _record(self, name: Name, why: SaveReason, size: int, pause: float, seconds: float) -> None:
        recorder = self._context.recorder
        details = {"name": str(name), "why": why, "bytes": size, "pause": pause, "seconds": seconds}
        recorder.record(
            Event(EventKind.CHECKPOINT, f"Saved {name}.", step=name.step, details=details), quiet=True
        )
        # The save at the start is no guide: the optimizers have no state yet.
        is_typical = why in (SaveReason.TIME, SaveReason.BEST, SaveReason.STEPS)
        if is_typical and (news := self.schedule.adapt(pause, seconds - pause)):
            recorder.record(Event(EventKind.INTERVAL, news, details={"seconds": self.schedule.interval}))

    def _delete_old(self, delete: Callable[[], None]) -> None:
        with self._context.activity.in_background("deleting old checkpoints"):
            try:
                delete()
            except BaseException as error:
                self._warn_of_pruning(f"Could not remove old checkpoints: {Failure.of(error).summary}")

    def _warn_of_pruning(self, message: str) -> None:
        self._context.recorder.record(Event(EventKind.PRUNE_FAILED, message, cause="prune"))


class SaveInFlight:
    """A checkpoint that a thread is writing."""

    def __init__(self, store: CheckpointStore, save: Save, write: Callable[[Save], WriteResult]) -> None:
        self.name, self.position = save.request.name, save.position
        self.result: WriteResult | BaseException | None = None

        def run() -> None:
            try:
                self.result = write(save)
            except BaseException as error:
                self.result = error
                store.record_death(self.name, error)

        self.thread = threading.Thread(target=run, name="hardy-save", daemon=True)
        self.thread.start()

    @property
    def is_saved(self) -> bool:
        return isinstance(self.result, WriteResult) and self.result.is_saved
