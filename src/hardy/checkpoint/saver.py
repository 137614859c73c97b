"""How a run saves: one checkpoint in flight, written in the background."""

import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch

from hardy.attributes import Before
from hardy.checkpoint.catalog import Catalog, Name
from hardy.checkpoint.interval import Timetable
from hardy.checkpoint.ownership import Ownership, Replaced
from hardy.checkpoint.replicas import Divergence, find_divergence
from hardy.checkpoint.retention import Retention
from hardy.checkpoint.snapshot import DirectFetcher, Snapshot
from hardy.checkpoint.state import Captured, RunState
from hardy.checkpoint.tensor_files import describe, in_file_order
from hardy.checkpoint.writer import Order, Outcome, Writer, share_out
from hardy.config.settings import Settings
from hardy.errors import Failed, HardyError, Interrupted
from hardy.process.activity import Activity
from hardy.process.peers import Halt, Peers
from hardy.process.world import World
from hardy.progress import Progress
from hardy.record.recorder import Recorder
from hardy.text import some
from hardy.transfers import use_device

_MOST_FAILURES_IN_A_ROW = 3
_SLOWEST_BYTES_A_SECOND = 10e6

ShowProgress = Callable[[float], None]
"""Says that a rescue is getting on, and how many seconds more than usual its next piece may take."""


class CannotSave(Halt):
    """Ends the run without one more try at saving."""


class BadWeights(Exception):
    """Raised on all ranks together. `culprit` is the step that spoiled them, if that is known."""

    def __init__(self, name: str, culprit: int | None = None) -> None:
        super().__init__(f"{name} is no longer finite")
        self.culprit = culprit


@dataclass(frozen=True)
class Office:
    """Where a saver works, and whom it tells."""

    ownership: Ownership
    world: World
    activity: Activity
    recorder: Recorder
    on_commit: Callable[[Name], None]
    earlier_uptime: float
    earlier_failures: int


class Saver:
    def __init__(
        self, state: RunState, progress: Progress, settings: Settings, about: dict[str, Any], office: Office
    ) -> None:
        self._state, self._progress, self._settings, self._about = state, progress, settings, about
        self._office, self._world, self._recorder = office, office.world, office.recorder
        self._catalog = Catalog(office.ownership.run)
        self.snapshot = Snapshot(self._world.device, self._world.place.local_size)
        self._direct = DirectFetcher(self._world.device)
        self._serials = count(1)
        self._thread: threading.Thread | None = None
        self._pruner: threading.Thread | None = None
        self._result: Outcome | BaseException | None = None
        self._failures = 0
        self._timetable = Timetable(settings.checkpoint, office.earlier_uptime, office.earlier_failures)
        # When the loss spikes, the newest ones may be from after it began.
        keep = max(settings.checkpoint.keep, 3 if settings.faults.spike_factor else 1)
        self._retention = Retention(self._catalog, office.ownership, keep, self._warn_of_pruning)
        self._may_have_leftovers = True
        self._was_direct = False
        self._committing, self._committed_serial = threading.Lock(), 0
        self.saved_position: object = None
        self._begun_position: object = None
        self.seconds = 0.0
        """How long the slowest recent save took, from start to durable."""
        self.divergence: Divergence | None = None
        """Set by a save that found the ranks to differ. They should load what it wrote."""

    def is_due_by_steps(self) -> bool:
        return self._progress.part == 0 and self._timetable.is_due_at(self._progress.step)

    def needs_attention(self) -> bool:
        """Rank 0's clock and its knowledge of the writer decide. The vote tells the others."""
        if self._world.rank or (self._thread is not None and self._thread.is_alive()):
            return False
        return self._result not in (None, _SAVED) or self._timetable.is_time()

    def attend(self) -> bool:
        """Act on the last save, and say whether the next is due."""
        self.finish()
        return self._world.peers.broadcast("due", self._timetable.is_time())

    def _next_name(self) -> Name:
        progress, ownership = self._progress, self._office.ownership
        is_best = progress.part == 0 and progress.best_step == progress.step
        is_milestone = progress.part == 0 and self._timetable.is_milestone(progress.step)
        return Name(
            progress.step, ownership.attempt, next(self._serials), ownership.run_id, is_best, is_milestone
        )

    def save(self, why: str) -> None:
        """Returns once the state is copied. Does nothing if this state is saved, or being saved."""
        if self._progress.position == self._begun_position:
            self._timetable.restart_clock()
            return
        self.finish()
        self._timetable.restart_clock()
        began, name, position = time.monotonic(), self._next_name(), self._progress.position
        captured, mine, holds_tree = self._divide()
        order = self._order(name, captured, mine, holds_tree)
        if fits := all(self._world.peers.gather("room", self.snapshot.make_room(mine))):
            self.snapshot.take(mine, captured.stable)
            order = replace(order, fetch=self.snapshot.fetch, memory=self.snapshot.memory())
        else:
            self._prepare_direct_save()
        self._begun_position, pause = position, time.monotonic() - began

        def write() -> None:
            try:
                use_device(self._world.device)
                if fits:
                    self.snapshot.complete()
                self._result = self._write_and_prune(order, why, position, began, pause if fits else None)
            except BaseException as error:
                self._result = error

        self._thread = threading.Thread(target=write, name="hardy-save", daemon=True)
        self._thread.start()
        # A rescue could carry the run past a checkpoint that is to be kept, and it would never be made again.
        is_kept = (name.is_best or name.is_milestone) and self._world.size > 1
        if not fits or is_kept or self.divergence:
            self.finish()

    def _prepare_direct_save(self) -> None:
        self.snapshot.close()
        if not self._was_direct:
            message = "A copy of the state does not fit in memory, so training waits for each save."
            self._recorder.announce("notice", message)
        self._was_direct = True
        if self._world.device.type == "cuda":
            torch.cuda.synchronize(self._world.device)

    def _divide(self) -> tuple[Captured, dict[str, torch.Tensor], bool]:
        """The state, the tensors that this rank writes, and whether its tree is the one that counts."""
        world = self._world
        captured = world.peers.agree("capture", self._state.capture)
        if divergence := find_divergence(captured, world.peers):
            self._report(divergence)
            self._progress.mark_inexact(self._progress.step)
            captured, self.divergence = self._state.capture(), divergence
            owners = dict.fromkeys(captured.shared_tensors, divergence.trusted_rank)
        else:
            owners = share_out(
                {key: tensor.nbytes for key, tensor in captured.shared_tensors.items()}, world.size
            )
        mine = {
            key: t for key, t in captured.shared_tensors.items() if owners[key] == world.rank
        } | captured.own_tensors
        holds_tree = world.rank == (divergence.trusted_rank if divergence else 0)
        return captured, in_file_order(mine), holds_tree

    def _report(self, divergence: Divergence) -> None:
        self._recorder.announce(
            "replicas_differ",
            f"At step {self._progress.step}, rank {some(divergence.ranks)} differs from rank {divergence.trusted_rank} "
            f"in {some(divergence.names, 4)}. All ranks go on from rank {divergence.trusted_rank}'s state. Suspect "
            "that rank's hardware, or state that changes per rank and belongs in self.rank_state.",
            cause=f"Replicas differ in {divergence.names[0]}",
            ranks=divergence.ranks,
            tensors=divergence.names[:100],
        )

    def _order(
        self, name: Name, captured: Captured, mine: Mapping[str, torch.Tensor], holds_tree: bool
    ) -> Order:
        """To write the live tensors."""
        entries = {key: describe(tensor) for key, tensor in mine.items()}
        shared = captured.shared if holds_tree else None
        return Order(
            name,
            self._about,
            shared,
            captured.own,
            entries,
            lambda key: self._direct(mine[key]),
            captured.weights,
        )

    def _write_and_prune(
        self, order: Order, why: str, position: object, began: float, pause: float | None
    ) -> Outcome:
        is_first = self._world.rank == 0
        if is_first and self._may_have_leftovers:  # They may hold the space that this save needs.
            self._retention.sweep(order.name.serial)
        outcome = self._write(order, self._world.save_peers, why, position, began, pause)
        self._may_have_leftovers = outcome is not _SAVED
        if is_first and outcome is _SAVED:
            self._retention.prune(order.name.step, order.name)
        return outcome

    def _write(
        self, order: Order, peers: Peers, why: str, position: object, began: float, pause: float | None
    ) -> Outcome:
        """Without `pause`, training stands still throughout."""
        self._recorder.flush()  # A resumed run does not redo these steps, so it would never log them.
        writer = Writer(self._catalog, self._office.ownership, peers, self._settings.faults.outage_timeout)
        name, outcome = order.name, writer.write(order)
        if outcome.kind != "saved":
            if peers.rank == 0 and outcome.kind in ("outage", "refused"):
                message = f"Could not save step {name.step}: {outcome.detail}. The earlier checkpoints stand."
                cause = outcome.detail.partition(":")[0]
                self._recorder.tell("checkpoint_failed", message, step=name.step, cause=cause)
            return outcome
        seconds = time.monotonic() - began
        self.seconds = max(seconds, 0.5 * self.seconds)
        with self._committing:  # A rescue can overtake the save in flight.
            if name.serial > self._committed_serial:
                self.saved_position, self._committed_serial = position, name.serial
                if peers.rank == 0:
                    self._office.on_commit(name)
        if peers.rank == 0:
            pause = seconds if pause is None else min(seconds, pause + self.snapshot.later_wait)
            self._record(name, why, outcome.size, pause, seconds)
        return _SAVED

    def _record(self, name: Name, why: str, size: int, pause: float, seconds: float) -> None:
        details: dict[str, Any] = {"why": why, "bytes": size, "pause": pause, "seconds": seconds}
        self._recorder.note("checkpoint", f"Saved {name}.", step=name.step, name=str(name), **details)
        # The save at the start is no guide: the optimizers have no state yet.
        if why in ("time", "best", "steps") and (news := self._timetable.adapt(pause, seconds - pause)):
            self._recorder.tell("interval", news, seconds=self._timetable.interval)

    def finish(self, *, must_succeed: bool = False) -> None:
        """Wait for the save in flight, and act on how it went. All ranks call this together."""
        self._office.activity.enter("save")
        self._await_pruning()
        if self._thread is None:
            return
        self._thread.join()
        result, self._thread, self._result = self._result, None, None
        if result is _SAVED:
            self._failures = 0
            return
        self._begun_position = self.divergence = None
        if not isinstance(result, Outcome):
            raise result or AssertionError("a save ended without a result")
        if result.kind == "bad weights":
            raise BadWeights(result.detail)
        if result.kind == "replaced":
            raise CannotSave(Replaced(result.detail))
        self._failures += 1
        if must_succeed or self._failures >= _MOST_FAILURES_IN_A_ROW:
            raise CannotSave(self._ending(result))

    def _ending(self, outcome: Outcome) -> HardyError:
        what = "The checkpoint" if self._failures == 1 else f"{self._failures} checkpoints in a row"
        problem = f"{what} could not be saved in {self._catalog.root}: {outcome.detail}."
        if outcome.kind == "outage":
            return Interrupted(f"{problem} Run it again when the storage is back.")
        return Failed(f"{problem} Free some space or mend the permissions, then run it again.")

    def save_and_wait(self, why: str, *, must_succeed: bool = False) -> None:
        self.finish()
        self.save(why)
        self.finish(must_succeed=must_succeed)
        if must_succeed and self.saved_position != self._progress.position:
            raise CannotSave(
                Failed(f"The checkpoint could not be saved in {self._catalog.root}; see the warning above.")
            )

    def note_restored(self) -> None:
        self.saved_position = self._begun_position = self._progress.position
        self.divergence = None

    def rescue(self, before: Before, turn: int, show_progress: ShowProgress) -> bool:
        """Save alone, with no collective, while the gate is frozen. Returns whether this state is saved."""
        if self._progress.position == self.saved_position:
            return True
        began, fetched = time.monotonic(), 0
        with self._direct.on_own_stream():  # A `state_dict` may copy, and the training stream may be stuck.
            captured = self._state.capture(before)
        everything = in_file_order(captured.shared_tensors | captured.own_tensors)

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
        order = self._order(name, captured, everything, holds_tree=True)
        order = replace(order, fetch=fetch, on_try=allow_for_storage)
        self._write(order, Peers(), "rescue", self._progress.position, began, None)
        return self._progress.position == self.saved_position

    def prune(self) -> None:
        """On rank 0, after a load has shown that the checkpoint of this step is good."""
        self._pruner = threading.Thread(
            target=self._retention.prune, args=(self._progress.step,), name="hardy-prune", daemon=True
        )
        self._pruner.start()

    def _await_pruning(self) -> None:
        if self._pruner is not None:
            self._pruner.join()

    def _warn_of_pruning(self, message: str) -> None:
        self._recorder.tell("prune_failed", message, cause="prune")

    def close(self) -> None:
        self._await_pruning()
        if self._thread is not None:
            self._thread.join()
        self.snapshot.close()


_SAVED = Outcome()
