"""Saving a run: one checkpoint in flight, written in the background."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch

from hardy.checkpoint.catalog import Catalog, Name
from hardy.checkpoint.replicas import find_divergence
from hardy.checkpoint.retention import Retention
from hardy.checkpoint.schedule import SaveReason, SaveSchedule
from hardy.checkpoint.staging import DirectFetcher, StagingBuffer
from hardy.checkpoint.tensor_files import describe, in_file_order
from hardy.checkpoint.writer import Writer, WriteRequest, WriteResult, WriteStatus, assign_writers
from hardy.distributed.context import RunContext
from hardy.distributed.links import PeerLost
from hardy.distributed.peers import Peers
from hardy.errors import Crashed, Failed, HardyError, Interrupted, StopWithoutSaving
from hardy.faults.classification import is_out_of_memory
from hardy.faults.failures import Failure
from hardy.progress import Phase
from hardy.rundir.events import Event, EventKind, notice
from hardy.rundir.ownership import Ownership, Replaced
from hardy.state.registry import Captured, StateRegistry
from hardy.transfers import use_device

_MOST_FAILURES_IN_A_ROW = 3
_SLOWEST_BYTES_A_SECOND = 10e6

ShowProgress = Callable[[float], None]
"""Says that a rescue is making progress, and how many seconds more than usual its next piece may take."""


class BadWeights(Exception):
    """Raised on all ranks together. `culprit` is the step that made them non-finite, if that is known."""

    def __init__(self, name: str, culprit: int | None = None) -> None:
        super().__init__(f"{name} is no longer finite")
        self.culprit = culprit


class Saver:
    def __init__(
        self,
        context: RunContext,
        state: StateRegistry,
        ownership: Ownership,
        schedule: SaveSchedule,
        *,
        about: Callable[[], dict[str, Any]],
        writer_peers: Peers,
        local_ranks: int,
        before_commit: Callable[[Name], object],
        after_commit: Callable[[Name], None],
    ) -> None:
        """`about` gives what a manifest holds beside the state, such as the config."""
        self._context, self._peers, self._progress = context, context.peers, context.progress
        self._state, self._ownership, self._schedule, self._about = state, ownership, schedule, about
        self._writer_peers = writer_peers
        self._before_commit, self._after_commit = before_commit, after_commit
        self._staging = StagingBuffer(context.device, local_ranks)
        self._direct = DirectFetcher(context.device)
        # When the loss spikes, the newest ones may be from after it began.
        keep = max(context.settings.checkpoint.keep, 3 if context.settings.faults.spike_factor else 1)
        self._catalog = Catalog(ownership.run)
        self._retention = Retention(self._catalog, ownership, keep, self._warn_of_pruning)
        self._deadline = partial(context.activity.in_background, "writing a checkpoint")
        self._serials = count(1)
        self._thread: threading.Thread | None = None
        self._pruner: threading.Thread | None = None
        self._result: WriteResult | BaseException | None = None
        self._failures, self._may_have_leftovers, self._was_direct = 0, True, False
        self._committing, self._committed_serial = threading.Lock(), 0
        self._saved_position: object = None
        self._begun_position: object = None
        self.replicas_differ = False
        """Set by a save that found the ranks to differ. They should load what it wrote."""

    def is_due_by_steps(self) -> bool:
        return self._progress.part == 0 and self._schedule.is_due_at(self._progress.step)

    def is_due_or_has_failed(self) -> bool:
        """Whether a save has failed, or it is time for one. The vote tells the other ranks."""
        # Only this rank knows that its writer has died, and the other writers wait for it.
        if isinstance(self._result, BaseException):
            return True
        if self._peers.rank or (self._thread is not None and self._thread.is_alive()):
            return False
        return (self._result is not None and not _is_saved(self._result)) or self._schedule.is_time()

    def is_due_by_time(self) -> bool:
        """Act on the last save, and say whether the next is due. All ranks call this together."""
        self.finish()
        return self._peers.broadcast("due", self._schedule.is_time())

    def save(self, why: SaveReason) -> None:
        """Start a save, and return once the state is copied. Does nothing if this state is saved, or being saved."""
        if self._progress.position == self._begun_position:
            self._schedule.restart_clock()
            return
        self.finish()
        self._schedule.restart_clock()
        began, name, position = time.monotonic(), self._next_name(), self._progress.position
        captured, mine, holds_tree = self._capture_own_share()
        request = self._request(name, captured, mine, holds_tree)
        if fits := all(self._peers.gather("room", self._staging.reserve(mine))):
            self._staging.start_copy(mine, captured.stable)
            self._state.lock.delay_next_change(self._staging.await_copy)
            request = replace(request, fetch=self._staging.fetch, memory=self._staging.memory())
        else:
            self._prepare_direct_save()
        self._begun_position, pause = position, time.monotonic() - began

        def write() -> None:
            try:
                with self._deadline():
                    use_device(self._context.device)
                    if fits:
                        self._staging.complete()
                self._result = self._write_and_prune(request, why, position, began, pause if fits else None)
            except BaseException as error:
                self._result = error
                self._record_death(name, error)

        self._thread = _start_thread("hardy-save", write)
        # A rescue could carry the run past a checkpoint that is to be kept, and it would never be made again.
        is_kept = (name.is_best or name.is_milestone) and self._peers.size > 1
        if not fits or is_kept or self.replicas_differ:
            self.finish()

    def save_and_wait(self, why: SaveReason, *, must_succeed: bool = False) -> None:
        self.finish()
        self.save(why)
        self.finish(must_succeed=must_succeed)
        if must_succeed and self._saved_position != self._progress.position:
            problem = f"The checkpoint could not be saved in {self._catalog.root}; see the warning above."
            raise StopWithoutSaving(Failed(problem))

    def finish(self, *, must_succeed: bool = False) -> None:
        """Wait for the save in flight, and act on how it went. All ranks call this together."""
        self._context.activity.enter(Phase.SAVE)
        self.join()
        if self._thread is None:
            return
        result, self._thread, self._result = self._result, None, None
        if _is_saved(result):
            self._failures = 0
            return
        self._begun_position, self.replicas_differ = None, False
        if not isinstance(result, WriteResult):
            raise self._explain_death(result or AssertionError("a save ended without a result"))
        if result.status is WriteStatus.BAD_WEIGHTS:
            raise BadWeights(result.detail)
        if result.status is WriteStatus.REPLACED:
            raise StopWithoutSaving(Replaced(result.detail))
        self._failures += 1
        if must_succeed or self._failures >= _MOST_FAILURES_IN_A_ROW:
            raise StopWithoutSaving(self._explain(result))

    def join(self) -> None:
        """Wait until no background work is left."""
        for thread in (self._pruner, self._thread):
            if thread is not None:
                thread.join()

    def close(self) -> None:
        self.join()
        self._staging.close()

    def note_restored(self) -> None:
        """The present state came from one of this run's checkpoints, so it needs no saving."""
        self._saved_position = self._begun_position = self._progress.position
        self.replicas_differ = False

    def prune(self) -> None:
        """Apply retention in the background. For rank 0, once a load has shown that this step's checkpoint is good."""
        prune = partial(self._retention.prune, self._progress.step)
        self._pruner = _start_thread("hardy-prune", lambda: self._delete_old(prune))

    def rescue(self, turn: int, show_progress: ShowProgress) -> bool:
        """Save alone, with no collective, while the state lock is frozen. Returns whether this state is saved."""
        if self._progress.position == self._saved_position:
            return True
        began, fetched = time.monotonic(), 0
        with self._direct.on_own_stream():  # A `state_dict` may copy, and the training stream may be stuck.
            if not self._state.weight_check.allow_rescue(self._direct):
                message = "No rescue checkpoint: the validation had swapped other weights in."
                self._context.recorder.record(Event(EventKind.CHECKPOINT_FAILED, message, cause="rescue"))
                return False
            captured = self._state.capture(before_step=True)
        everything = in_file_order(captured.replicated_tensors | captured.own_tensors)

        def allow_for_storage() -> None:
            show_progress(fetched / _SLOWEST_BYTES_A_SECOND)  # All of it may still be on its way to the disk.

        def fetch(key: str) -> torch.Tensor:
            nonlocal fetched
            show_progress(0)
            tensor = self._direct(everything[key])
            fetched += tensor.nbytes
            allow_for_storage()
            return tensor

        name = self._next_name()
        name = replace(name, serial=name.serial + turn)  # Apart from what an earlier rescuer has left.
        request = self._request(name, captured, everything, holds_tree=True)
        request = replace(request, fetch=fetch, on_try=allow_for_storage)
        self._write(request, Peers(), SaveReason.RESCUE, self._progress.position, began, None)
        return self._progress.position == self._saved_position

    def _next_name(self) -> Name:
        progress, ownership = self._progress, self._ownership
        is_best = progress.part == 0 and progress.best_step == progress.step
        is_milestone = progress.part == 0 and self._schedule.is_milestone(progress.step)
        return Name(
            progress.step, ownership.attempt, next(self._serials), ownership.run_id, is_best, is_milestone
        )

    def _capture_own_share(self) -> tuple[Captured, dict[str, torch.Tensor], bool]:
        """The state, the tensors that this rank writes, and whether its tree is the one that counts."""
        peers = self._peers
        self._state.metrics.pool()
        captured = peers.run_on_all("capture", self._state.capture)
        if divergence := find_divergence(captured, peers):
            self._context.recorder.record(divergence.as_event(self._progress.step))
            self._progress.mark_inexact("the ranks' states differed")
            captured, self.replicas_differ = self._state.capture(), True
            writers = dict.fromkeys(captured.replicated_tensors, divergence.trusted_rank)
        else:
            writers = assign_writers(
                {key: t.nbytes for key, t in captured.replicated_tensors.items()}, peers.size
            )
        mine = {
            key: tensor for key, tensor in captured.replicated_tensors.items() if writers[key] == peers.rank
        }
        holds_tree = peers.rank == (divergence.trusted_rank if divergence else 0)
        return captured, in_file_order(mine | captured.own_tensors), holds_tree

    def _request(
        self, name: Name, captured: Captured, mine: Mapping[str, torch.Tensor], holds_tree: bool
    ) -> WriteRequest:
        """A request to write the live tensors."""
        return WriteRequest(
            name=name,
            about=self._about(),
            replicated=captured.replicated if holds_tree else None,
            own=captured.own,
            entries={key: describe(tensor) for key, tensor in mine.items()},
            fetch=lambda key: self._direct(mine[key]),
            weights=captured.weights,
        )

    def _prepare_direct_save(self) -> None:
        self._staging.close()
        if not self._was_direct:
            message = "A copy of the state does not fit in memory, so training waits for each save."
            self._context.recorder.record(notice(message))
        self._was_direct = True
        if self._context.device.type == "cuda":
            torch.cuda.synchronize(self._context.device)

    def _write_and_prune(
        self, request: WriteRequest, why: SaveReason, position: object, began: float, pause: float | None
    ) -> WriteResult:
        is_first = self._peers.rank == 0
        if is_first and self._may_have_leftovers:  # They may hold the space that this save needs.
            self._delete_old(lambda: self._retention.sweep(request.name.serial))
        result = self._write(request, self._writer_peers, why, position, began, pause)
        self._may_have_leftovers = not result.is_saved
        if is_first and result.is_saved:
            self._delete_old(lambda: self._retention.prune(request.name.step, request.name))
        return result

    def _delete_old(self, delete: Callable[[], None]) -> None:
        with self._context.activity.in_background("deleting old checkpoints"):
            try:
                delete()
            except BaseException as error:
                self._warn_of_pruning(f"Could not remove old checkpoints: {Failure.of(error).summary}")

    def _write(
        self,
        request: WriteRequest,
        peers: Peers,
        why: SaveReason,
        position: object,
        began: float,
        pause: float | None,
    ) -> WriteResult:
        """Write and record a checkpoint. Without `pause`, training stands still throughout."""
        recorder, activity = self._context.recorder, self._context.activity
        with self._deadline():
            recorder.flush()  # A resumed run does not redo these steps, so it would never log them.
        outage_timeout = self._context.settings.faults.outage_timeout
        writer = Writer(self._ownership, peers, outage_timeout, self._before_commit, self._deadline)
        name, result = request.name, writer.write(request)
        if not result.is_saved:
            if peers.rank == 0 and result.status in (WriteStatus.OUTAGE, WriteStatus.REFUSED):
                message = (
                    f"Could not save step {name.step}: {result.detail}. The earlier checkpoints are intact."
                )
                with self._deadline():
                    recorder.record(
                        Event(EventKind.CHECKPOINT_FAILED, message, step=name.step, cause=result.cause)
                    )
            return result
        seconds = time.monotonic() - began
        activity.save_seconds = max(seconds, 0.5 * activity.save_seconds)
        with self._committing:  # A rescue can overtake the save in flight.
            if name.serial > self._committed_serial:
                self._saved_position, self._committed_serial = position, name.serial
                if peers.rank == 0:
                    self._after_commit(name)
        if peers.rank == 0:
            pause = seconds if pause is None else min(seconds, pause + self._staging.later_wait)
            with self._deadline():
                self._record(name, why, result.size, pause, seconds)
        return result

    def _record(self, name: Name, why: SaveReason, size: int, pause: float, seconds: float) -> None:
        recorder = self._context.recorder
        details = {"name": str(name), "why": why, "bytes": size, "pause": pause, "seconds": seconds}
        recorder.record(
            Event(EventKind.CHECKPOINT, f"Saved {name}.", step=name.step, details=details), quiet=True
        )
        # The save at the start is no guide: the optimizers have no state yet.
        is_typical = why in (SaveReason.TIME, SaveReason.BEST, SaveReason.STEPS)
        if is_typical and (news := self._schedule.adapt(pause, seconds - pause)):
            recorder.record(Event(EventKind.INTERVAL, news, details={"seconds": self._schedule.interval}))

    def _record_death(self, name: Name, error: BaseException) -> None:
        if not isinstance(error, PeerLost):  # The watchdog reports that.
            failure = Failure.of(error)
            message = f"Could not save step {name.step}: rank {self._peers.rank} raised {failure.summary}"
            event = Event.about(failure, EventKind.CHECKPOINT_FAILED, message, step=name.step)
            self._context.recorder.record(event)

    def _explain_death(self, error: BaseException) -> Exception:
        """The error for the training thread to raise. Those that would pass for a bug or an exit become a restart."""
        if isinstance(error, Exception) and not is_out_of_memory(error):
            return error
        failure = Failure.of(error)
        reason = f"The checkpoint writer of rank {self._peers.rank} raised {failure.summary}"
        return Crashed(f"{reason}\n{failure.traceback}")

    def _explain(self, result: WriteResult) -> HardyError:
        what = "The checkpoint" if self._failures == 1 else f"{self._failures} checkpoints in a row"
        problem = f"{what} could not be saved in {self._catalog.root}: {result.detail}."
        if result.status is WriteStatus.OUTAGE:
            return Interrupted(f"{problem} Run it again when the storage is back.")
        return Failed(f"{problem} Free some space or fix the permissions, then run it again.")

    def _warn_of_pruning(self, message: str) -> None:
        self._context.recorder.record(Event(EventKind.PRUNE_FAILED, message, cause="prune"))


def _start_thread(name: str, work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    return thread


def _is_saved(result: WriteResult | BaseException | None) -> bool:
    return isinstance(result, WriteResult) and result.is_saved
