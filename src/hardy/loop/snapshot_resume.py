"""Resuming from the snapshot that the resume plan has chosen, or else from storage."""

from contextlib import suppress
from functools import partial

import torch.distributed as dist

from hardy.checkpoint.catalog import Name
from hardy.checkpoint.store import CheckpointStore, SaveInFlight
from hardy.distributed.context import RunContext
from hardy.loop.restore import Restorer
from hardy.loop.resume_plan import ResumePlan
from hardy.rundir.events import notice
from hardy.snapshot.format import Snapshot
from hardy.snapshot.node import Found, NodeMemory
from hardy.snapshot.rescue import end_rescuer, save_rescue
from hardy.snapshot.transfer import on_every_node


class SnapshotResume:
    """Made as soon as the run is taken over, so that a rescue reaches storage even if the start-up then fails."""

    def __init__(
        self, context: RunContext, plan: ResumePlan, memory: NodeMemory, store: CheckpointStore
    ) -> None:
        self._context, self._memory = context, memory
        self._found = found = memory.newest if plan.has_snapshot else None
        self._why_none = memory.why_none_after(plan.skips_from)
        self.checkpoints = plan.checkpoints
        """Those to try if no snapshot is loaded."""
        self.is_saved = found is not None and str(found.info.name) in plan.checkpoints
        """Whether the snapshot is a rescue that its maker has also written to storage."""
        self.in_flight: SaveInFlight | None = None
        """The rescue, on its way to storage."""
        if memory.newest is not None:
            end_rescuer(memory, context)
        memory.keep_only(found.info.name if found and not found.is_rescue else None)
        if found and found.is_rescue and not self.is_saved:
            self.in_flight = save_rescue(found, memory, store, context.peers.rank)
        is_needed = self.in_flight is not None and found is not None and found.holder == context.peers.rank
        if memory.rescue and memory.local_rank == 0 and not is_needed:
            with suppress(FileNotFoundError):
                memory.rescue.slot.clear()

    def restore(self, restorer: Restorer, group: dist.ProcessGroup | None) -> Name | None:
        """Load the snapshot and return its name, or say why that cannot be done."""
        found, why = self._found, self._why_none
        if found and (why := self._load(found, restorer, group)) is None:
            return found.info.name
        if why is not None:
            which = f"The snapshot of step {found.info.name.step}" if found else "The last snapshot"
            self._context.recorder.record(notice(f"{which} cannot be used: {why}. Resuming from storage."))
        if self.in_flight is not None:
            self.in_flight.thread.join()
            if isinstance(self.in_flight.result, BaseException):
                raise self.in_flight.result
            if self.in_flight.is_saved:
                self.checkpoints = (str(self.in_flight.name), *self.checkpoints)
            self.in_flight = None
        if why is not None:
            self._memory.clear()
        return None

    def _load(self, found: Found, restorer: Restorer, group: dist.ProcessGroup | None) -> str | None:
        if not found.is_rescue:
            return restorer.from_snapshot(
                lambda: Snapshot(self._memory.parts_of(found.info.name), found.about)
            )
        with on_every_node(found, self._memory, group, self._context) as part:
            problem = part if isinstance(part, str) else None
            problem = self._context.peers.reduce("copies", problem, lambda a, b: a or b)
            if problem or isinstance(part, str):
                return problem
            return restorer.from_snapshot(partial(Snapshot, [part], found.about))
