"""Snapshots during training, of what no surviving rank could rescue: ZeRO, FSDP, a sharded stream or a lone rank.

Each rank writes what is its own and a share of the rest, so that every node holds all that its ranks need. A rank
has two slots, and overwrites the older only when the vote has shown that all ranks have finished the newer.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import torch

from hardy.checkpoint.catalog import Name
from hardy.checkpoint.replicas import find_divergence
from hardy.checkpoint.staging import StagingBuffer
from hardy.checkpoint.tensor_files import checksum_of, describe, in_file_order
from hardy.checkpoint.writer import WriteRequest, assign_writers
from hardy.cluster import node_name
from hardy.distributed.context import RunContext
from hardy.faults.failures import Failure
from hardy.forks import delaying_forks
from hardy.memory import free_memory
from hardy.progress import Phase
from hardy.rundir.events import notice
from hardy.rundir.ownership import Ownership
from hardy.snapshot.format import PartInfo, describe_part
from hardy.snapshot.node import NodeMemory
from hardy.snapshot.schedule import SnapshotSchedule
from hardy.state.registry import Captured, StateRegistry
from hardy.text import abbreviate, format_size
from hardy.transfers import use_device

_SECONDS_BETWEEN_LOOKS = 1.0
"""While there is nothing to snapshot. A hook may yet fill `rank_state`, and a step may update a metric."""
_BACKGROUND_SHARE_ON_GPU = 0.1
"""How much of the time for copying and hashing counts as lost. On a CPU all does, since training needs the cores."""


class PeriodicSnapshots:
    def __init__(
        self,
        context: RunContext,
        state: StateRegistry,
        memory: NodeMemory,
        ownership: Ownership,
        about: Callable[[], dict[str, Any]],
    ) -> None:
        self._context, self._peers, self._state = context, context.peers, state
        self._memory, self._ownership, self._about = memory, ownership, about
        self._buffers = {
            slot: StagingBuffer(context.device, memory.local_size, slot.map) for slot in memory.own_slots
        }
        self._schedule, self._serials = SnapshotSchedule(time.monotonic()), count(1)
        self._thread: threading.Thread | None = None
        self._problem: str | None = None
        self._is_on, self._is_needed = memory.is_on_all_nodes, context.peers.size == 1 or state.shards > 1

    def is_due(self) -> bool:
        """Whether this rank has finished the last snapshot, and has time for another. The vote asks all ranks."""
        is_time = self._is_on and time.monotonic() >= self._schedule.due_at
        return is_time and not (self._thread and self._thread.is_alive())

    def take(self, prepare: Callable[[], None]) -> None:
        """Start a snapshot, after calling `prepare`. All ranks call this together."""
        peers, activity = self._peers, self._context.activity
        activity.enter(Phase.REDUCE)
        self._state.metrics.pool()
        # Once needed, always: a metric's state is empty for a moment in every epoch.
        self._is_needed = self._is_needed or any(peers.gather("own state", self._state.has_per_rank_state()))
        if not self._is_needed:
            self._schedule.due_at = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            return
        began, loading = time.monotonic(), activity.seconds[Phase.DATA]
        prepare()
        activity.enter(Phase.SAVE)
        left_out = self._state.frozen.choose()
        captured = peers.run_on_all("capture", lambda: self._state.capture(left_out))
        if divergence := find_divergence(
            captured, peers, self._state.shards
        ):  # Their shares would not fit together.
            self._turn_off(f"the ranks differ in {abbreviate(divergence.names, 4)}")
            return
        mine = self._own_share(captured)
        if problem := peers.reduce("room", self._problem or self._reserve(mine), lambda a, b: a or b):
            self._turn_off(problem)
            return
        buffer = self._buffers[self._memory.own_slots[0]]
        buffer.start_copy(mine, captured.stable)
        self._state.lock.delay_next_change(buffer.await_copy)
        ownership, step = self._ownership, self._context.progress.step
        name = Name(step, ownership.attempt, next(self._serials), ownership.run_id)
        entries = {key: describe(tensor) for key, tensor in mine.items()}
        replicated = captured.replicated if self._memory.local_rank == 0 else None
        request = WriteRequest(name, self._about(), replicated, captured.own, entries, buffer.fetch, set())
        request = replace(
            request, blocks={key: block for key, block in captured.blocks.items() if key in mine}
        )
        # The next step would have had to wait for its batch anyway.
        pause = time.monotonic() - began - (activity.seconds[Phase.DATA] - loading)
        self._thread = threading.Thread(
            target=self._finish, args=(request, buffer, began, pause), name="hardy-snapshot", daemon=True
        )
        self._thread.start()

    def discard(self) -> None:
        """Remove every snapshot, since the run is about to go back. All ranks call this together."""
        self._join()
        self._memory.clear()
        self._peers.barrier("discard")

    def close(self) -> None:
        self._join()
        for slot, buffer in self._buffers.items():
            buffer.close()
            slot.unlock()

    def _own_share(self, captured: Captured) -> dict[str, torch.Tensor]:
        shared = captured.replicated_tensors
        writers = assign_writers({key: t.nbytes for key, t in shared.items()}, self._memory.local_size)
        mine = {key: tensor for key, tensor in shared.items() if writers[key] == self._memory.local_rank}
        if (
            self._memory.local_rank < self._state.shards
        ):  # A node's ranks are neighbours, so the rest are replicas.
            mine |= captured.shard_tensors
        return in_file_order(mine | captured.own_tensors)

    def _reserve(self, mine: dict[str, torch.Tensor]) -> str | None:
        """Get the older slot ready for these tensors, or say why that cannot be done."""
        slots, size = self._memory.own_slots, sum(tensor.nbytes for tensor in mine.values())
        try:
            if not all(slot.lock() for slot in slots):
                return f"another trainer on {node_name()} uses the launcher's shared memory"
            slots[0].clear()
            missing = sum(max(0, size - slot.allocated()) for slot in slots)
            # As much again must stay free, for a save's own copy and for the job to grow.
            if (2 * size + missing) * self._memory.local_size > (free := free_memory()):
                wanted = format_size(2 * size * self._memory.local_size)
                return f"they need {wanted} on {node_name()} and as much to spare, and {format_size(free)} is free"
            if not self._buffers[slots[0]].reserve(mine):
                return f"there is too little memory on {node_name()}"
        except OSError as error:
            return (
                f"the launcher's shared memory on {node_name()} cannot be opened ({error.strerror or error})"
            )
        return None

    def _finish(self, request: WriteRequest, buffer: StagingBuffer, began: float, pause: float) -> None:
        context, slots, started = self._context, self._memory.own_slots, time.monotonic()
        try:
            with context.activity.in_background("taking a snapshot"):
                use_device(context.device)
                context.recorder.flush()  # A resumed run does not redo these steps, so it would never log them.
                flushed = time.monotonic()
                buffer.complete()
                checksums = {key: _checksum(buffer, key) for key in request.entries}
                info = PartInfo(self._memory.run, request.name, self._peers.rank, self._peers.size)
                slots[0].commit(describe_part(info, request, checksums))
            slots.reverse()
            share = _BACKGROUND_SHARE_ON_GPU if context.device.type == "cuda" else 1.0
            background = flushed - started + share * (time.monotonic() - flushed)
            size = sum(entry.nbytes for entry in request.entries.values())
            self._schedule.note(began, pause + buffer.later_wait + background, size)
        except BaseException as error:
            self._problem = f"rank {self._peers.rank} raised {Failure.of(error).summary}"

    def _turn_off(self, problem: str) -> None:
        self._is_on = False
        self._state.lock.wait_for_copy()
        for slot, buffer in self._buffers.items():
            buffer.close()
            with suppress(OSError):
                if slot.lock():
                    slot.free()
        message = f"No snapshots are taken, because {problem}. After a crash, the run resumes from its last checkpoint."
        self._context.recorder.record(notice(message))

    def _join(self) -> None:
        if self._thread is not None:
            self._thread.join()


def _checksum(buffer: StagingBuffer, key: str) -> str:
    with delaying_forks():
        return buffer.known_checksum(key) or checksum_of(buffer.fetch(key))
