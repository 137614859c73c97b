"""Saving a run: one checkpoint in flight, written in the background."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from hardy.checkpoint.catalog import Name
from hardy.checkpoint.replicas import find_divergence
from hardy.checkpoint.schedule import SaveReason
from hardy.checkpoint.staging import DirectFetcher, StagingBuffer
from hardy.checkpoint.store import CheckpointStore, Save, SaveInFlight
from hardy.checkpoint.tensor_files import describe, in_file_order
from hardy.checkpoint.writer import WriteRequest, WriteResult, WriteStatus, assign_writers
from hardy.distributed.context import RunContext
from hardy.distributed.peers import Peers
from hardy.errors import Crashed, Failed, HardyError, Interrupted, StopWithoutSaving
from hardy.faults.classification import is_out_of_memory
from hardy.faults.failures import Failure
from hardy.progress import Phase
from hardy.rundir.events import Event, EventKind, notice
from hardy.rundir.ownership import Replaced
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
        store: CheckpointStore,
        *,
        about: Callable[[], dict[str, Any]],
        local_ranks: int,
        before_commit: Callable[[Name], object],
        in_flight: SaveInFlight | None,
    ) -> None:
        """`about` gives what a manifest holds beside the state, such as the config.

        `in_flight` is the last attempt's rescue, if it is on its way from memory to storage.
        """
        self._context, self._peers, self._progress = context, context.peers, context.progress
        self._state, self._store, self._schedule, self._about = state, store, store.schedule, about
        self._before_commit, self._in_flight = before_commit, in_flight
        self._staging = StagingBuffer(context.device, local_ranks)
        self._direct = DirectFetcher(context.device)
        self._pruner: threading.Thread | None = None
        self._failures, self._was_direct = 0, False
        self._begun_position = in_flight.position if in_flight else None
        self.replicas_differ = False
        """Set by a save that found the ranks to differ. They should load what it wrote."""

    def is_due_by_steps(self) -> bool:
        return self._progress.part == 0 and self._schedule.is_due_at(self._progress.step)

    def is_due_or_has_failed(self) -> bool:
        """Whether a save has failed, or it is time for one. The vote tells the other ranks."""
        save = self._in_flight
        # Only this rank knows that its writer has died, and the other writers wait for it.
        if save and isinstance(save.result, BaseException):
            return True
        if self._peers.rank or (save and save.thread.is_alive()):
            return False
        return (save is not None and not save.is_saved) or self._schedule.is_time()

    def is_due_by_time(self) -> bool:
        """Act on the last save, and say whether the next is due. All ranks call this together."""
        self.finish()
        return self._peers.broadcast("due", self._schedule.is_time())

    def is_writing_one_to_keep(self) -> bool:
        """Whether the best checkpoint or a milestone is in flight. A run that resumed past it would never make it."""
        save = self._in_flight
        return save is not None and save.name.is_kept and save.result is None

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
        save = Save(request, why, position, began, before_commit=self._before_commit)
        if fits := all(self._peers.gather("room", self._staging.reserve(mine))):
            self._staging.start_copy(mine, captured.stable)
            self._state.lock.delay_next_change(self._staging.await_copy)
            request = replace(
                request,
                fetch=self._staging.fetch,
                memory=self._staging.memory(),
                known_checksum=self._staging.known_checksum,
            )
            pause = time.monotonic() - began
            save = replace(save, request=request, pause=lambda: pause + self._staging.later_wait)
        else:
            self._prepare_direct_save()

        def write(save: Save) -> WriteResult:
            with self._store.deadline():
                use_device(self._context.device)
                if fits:
                    self._staging.complete()
            return self._store.write_together(save)

        self._begun_position, self._in_flight = position, SaveInFlight(self._store, save, write)
        # A rescue could carry the run past a checkpoint that is to be kept, and it would never be made again.
        if not fits or (name.is_kept and self._peers.size > 1) or self.replicas_differ:
            self.finish()

    def save_and_wait(self, why: SaveReason, *, must_succeed: bool = False) -> None:
        self.finish()
        self.save(why)
        self.finish(must_succeed=must_succeed)
        if must_succeed and self._store.saved_position != self._progress.position:
            problem = (
                f"The checkpoint could not be saved in {self._store.catalog.root}; see the warning above."
            )
            raise StopWithoutSaving(Failed(problem))

    def finish(self, *, must_succeed: bool = False) -> None:
        """Wait for the save in flight, and act on how it went. All ranks call this together."""
        self._context.activity.enter(Phase.SAVE)
        self.join()
        if self._in_flight is None:
            return
        save, self._in_flight = self._in_flight, None
        if save.is_saved:
            self._failures = 0
            return
        self._begun_position, self.replicas_differ = None, False
        if not isinstance(result := save.result, WriteResult):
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
        if self._pruner is not None:
            self._pruner.join()
        if self._in_flight is not None:
            self._in_flight.thread.join()

    def close(self) -> None:
        self.join()
        self._staging.close()

    def note_restored(self) -> None:
        """The present state is that of one of this run's checkpoints, so it needs no saving."""
        self._store.saved_position = self._begun_position = self._progress.position
        self.replicas_differ = False

    def prune(self) -> None:
        """Apply retention in the background. For rank 0, once a load has shown that this step's checkpoint is good."""
        self._pruner = threading.Thread(
            target=self._store.prune, args=(self._progress.step,), name="hardy-prune", daemon=True
        )
        self._pruner.start()

    def is_saved(self) -> bool:
        return self._progress.position == self._store.saved_position

    def capture_for_rescue(self) -> Captured | None:
        """The state before the step in flight, unless it is not fit to save. The state lock must be frozen."""
        with self._direct.on_own_stream():  # A `state_dict` may copy, and the training stream may be stuck.
            why = "the validation had swapped other weights in"
            if self._state.weight_check.allow_rescue(self._direct):
                left_out, has_changed = self._state.frozen.choose_alone()
                if not has_changed or self._state.shards == 1:  # Shards would have to agree on what to save.
                    return self._state.capture(left_out, before_step=True)
                why = "a parameter that the last checkpoint left out as frozen has changed"
        message = f"No rescue checkpoint: {why}."
        self._context.recorder.record(Event(EventKind.CHECKPOINT_FAILED, message, cause="rescue"))
        return None

    def rescue(self, turn: int, show_progress: ShowProgress, first: Callable[[Save], Save]) -> bool:
        """Save alone, with no collective. Returns whether this state is saved.

        `first` is called before anything goes to storage, and returns what to write there.
        """
        if not self.is_saved() and (captured := self.capture_for_rescue()):
            name = self._next_name()
            name = replace(name, serial=name.serial + turn)  # Apart from what an earlier rescuer has left.
            tensors = captured.replicated_tensors | captured.own_tensors
            self._store.write_rescue(
                first(self._rescue(name, captured, tensors, True, show_progress)), Peers()
            )
        return self.is_saved()

    def rescue_shard(
        self, captured: Captured, join: Callable[[Callable[[], None]], Peers], show_progress: ShowProgress
    ) -> bool:
        """Save with one rank for each other shard. `join` takes a function to call whenever they are heard from."""
        size = sum(tensor.nbytes for tensor in captured.shard_tensors.values())
        peers = join(lambda: show_progress(size / _SLOWEST_BYTES_A_SECOND))
        name = self._next_name()
        name = replace(name, serial=peers.reduce("serial", name.serial, max))  # A rank may have begun a save.
        tensors = captured.shard_tensors | ({} if peers.rank else captured.replicated_tensors)
        self._store.write_rescue(self._rescue(name, captured, tensors, peers.rank == 0, show_progress), peers)
        return self.is_saved()

    def _rescue(
        self,
        name: Name,
        captured: Captured,
        tensors: Mapping[str, torch.Tensor],
        holds_tree: bool,
        show_progress: ShowProgress,
    ) -> Save:
        fetched = 0

        def allow_for_storage() -> None:
            show_progress(fetched / _SLOWEST_BYTES_A_SECOND)  # All of it may still be on its way to the disk.

        def fetch(key: str) -> torch.Tensor:
            nonlocal fetched
            show_progress(0)
            tensor = self._direct(tensors[key])
            fetched += tensor.nbytes
            allow_for_storage()
            return tensor

        request = self._request(name, captured, in_file_order(tensors), holds_tree)
        request = replace(request, fetch=fetch, on_try=allow_for_storage)
        return Save(
            request, SaveReason.RESCUE, self._progress.position, time.monotonic(), None, self._before_commit
        )

    def _next_name(self) -> Name:
        progress = self._progress
        is_best = progress.part == 0 and progress.best_step == progress.step
        is_milestone = progress.part == 0 and self._schedule.is_milestone(progress.step)
        return self._store.next_name(progress.step, is_best=is_best, is_milestone=is_milestone)

    def _capture_own_share(self) -> tuple[Captured, dict[str, torch.Tensor], bool]:
        """The state, the tensors that this rank writes, and whether its tree is the one that counts."""
        peers, shards = self._peers, self._state.shards
        shard = peers.rank % shards
        self._state.metrics.pool()
        capture = partial(self._state.capture, self._state.frozen.choose())
        captured = peers.run_on_all("capture", capture)
        if divergence := find_divergence(captured, peers, shards):
            self._context.recorder.record(divergence.as_event(self._progress.step))
            self._progress.mark_inexact("the ranks' states differed")
            captured, self.replicas_differ = capture(), True
            writers = dict.fromkeys(captured.replicated_tensors, divergence.trusted_rank)
            shard_writer = divergence.trusted_for_shards[shard]
        else:
            shard_writer = shard + shards * (shard % (peers.size // shards))  # Spread over the replicas.
            writers = assign_writers(
                {key: t.nbytes for key, t in captured.replicated_tensors.items()}, peers.size
            )
        mine = {
            key: tensor for key, tensor in captured.replicated_tensors.items() if writers[key] == peers.rank
        }
        mine |= captured.shard_tensors if shard_writer == peers.rank else {}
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
            blocks={key: block for key, block in captured.blocks.items() if key in mine},
        )

    def _prepare_direct_save(self) -> None:
        self._staging.close()
        if not self._was_direct:
            message = "A copy of the state does not fit in memory, so training waits for each save."
            self._context.recorder.record(notice(message))
        self._was_direct = True
        if self._context.device.type == "cuda":
            torch.cuda.synchronize(self._context.device)

    def _explain_death(self, error: BaseException) -> Exception:
        """The error for the training thread to raise. Those that would pass for a bug or an exit become a restart."""
        if isinstance(error, Exception) and not is_out_of_memory(error):
            return error
        failure = Failure.of(error)
        reason = f"The checkpoint writer of rank {self._peers.rank} raised {failure.summary}"
        return Crashed(f"{reason}\n{failure.traceback}")

    def _explain(self, result: WriteResult) -> HardyError:
        what = "The checkpoint" if self._failures == 1 else f"{self._failures} checkpoints in a row"
        problem = f"{what} could not be saved in {self._store.catalog.root}: {result.detail}."
        if result.status is WriteStatus.OUTAGE:
            return Interrupted(f"{problem} Run it again when the storage is back.")
        return Failed(f"{problem} Free some space or fix the permissions, then run it again.")
