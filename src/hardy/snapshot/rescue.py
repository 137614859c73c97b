"""A rescue by way of memory. One rank copies the state there, and the next attempt restores and saves it."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import replace

import torch
from xxhash import xxh3_128

from hardy.checkpoint.integrity import CHUNK
from hardy.checkpoint.schedule import SaveReason
from hardy.checkpoint.store import CheckpointStore, Save, SaveInFlight
from hardy.checkpoint.tensor_files import raw_bytes
from hardy.checkpoint.writer import WriteRequest, WriteResult
from hardy.cluster import node_name
from hardy.distributed.context import RunContext
from hardy.errors import DamagedCheckpoint
from hardy.memory import free_memory
from hardy.retry import attempts
from hardy.rundir.events import Event, EventKind
from hardy.rundir.process_id import is_alive, this_process
from hardy.snapshot.format import Part, PartInfo, describe_part
from hardy.snapshot.node import Found, NodeMemory
from hardy.snapshot.slot import Slot
from hardy.state.codec import DTYPES
from hardy.text import format_size

LEAST_BYTES = 32 << 20
"""A smaller state goes straight to storage, unless the last saves were slow."""
_SLOW_SAVE_SECONDS = 1.0
_EXIT_SECONDS = 30.0
_WRITE_BYTES = 2 << 20
"""The restart's own small writes queue behind each of these, which matters on slow storage."""


def rescue_to_memory(
    save: Save, memory: NodeMemory, store: CheckpointStore, context: RunContext
) -> Save | None:
    """Copy a rescue to the node's slot, if that will shorten the restart. Returns that copy, if it is there."""
    request, slot = save.request, memory.rescue_slot
    size = sum(entry.nbytes for entry in request.entries.values())
    is_slow = size >= LEAST_BYTES or context.activity.save_seconds > _SLOW_SAVE_SECONDS
    if slot is None or not is_slow or request.name.is_kept or context.progress.ended:
        return None
    try:
        if not store.catalog.list().usable:  # Should the snapshot turn out damaged, one must be there.
            return None
        if (problem := _reason_against(slot, size)) is None:
            info = PartInfo(
                memory.run, request.name, 0, 1, this_process(), save.position, sorted(request.weights)
            )
            slot.commit(manifest := describe_part(info, request, _fill(slot, request)))
            return replace(save, request=_from_memory(request, Part(info, manifest, slot)))
    except (OSError, DamagedCheckpoint) as error:
        problem = f"the launcher's shared memory cannot be used ({error})"
    finally:
        slot.unlock()
    message = f"The restart waits until step {request.name.step} is in storage, because {problem}."
    context.recorder.record(Event(EventKind.NOTICE, message))
    return None


def _reason_against(slot: Slot, size: int) -> str | None:
    if not slot.lock() or slot.read_manifest():
        return "the last rescue is not there yet"
    return lacks_room(slot, size)


def lacks_room(slot: Slot, size: int) -> str | None:
    """Why the slot should not take so many bytes. As many again must stay free, for a save's own copy."""
    if size + max(0, size - slot.allocated()) <= (free := free_memory()):
        return None
    needed = f"a snapshot needs {format_size(size)} on {node_name()} and as much to spare"
    return f"{needed}, and {format_size(free)} is free"


def _fill(slot: Slot, request: WriteRequest) -> dict[str, str]:
    checksums = {}
    with slot.open_data() as file:
        for key in request.entries:
            data, checksum = raw_bytes(request.fetch(key)), xxh3_128()
            while data:
                written = file.write(data[:CHUNK])
                checksum.update(data[:written])
                data = data[written:]
            checksums[key] = checksum.hexdigest()
    return checksums


def end_rescuer(memory: NodeMemory, context: RunContext) -> None:
    """Kill the last attempt's rescuer, which can commit nothing now that the run is taken over."""
    process = memory.rescue.info.rescuer if memory.rescue else None
    if process and process.pid and process != this_process() and is_alive(process):
        with suppress(ProcessLookupError):
            os.kill(process.pid, signal.SIGKILL)
        if context.device.type == "cuda":  # Its GPU's memory is free only when it is gone.
            any(not os.path.exists(f"/proc/{process.pid}") for _ in attempts(_EXIT_SECONDS, delay=0.01))
    context.peers.barrier("rescuer")


def save_rescue(found: Found, memory: NodeMemory, store: CheckpointStore, rank: int) -> SaveInFlight:
    """Start writing a rescue from memory to storage. All ranks call this together."""
    part = memory.rescue if rank == found.holder else None
    request = WriteRequest(
        name=store.next_name(found.info.name.step),
        about=found.about,
        replicated=part.replicated if part else None,
        own=found.own if rank == 0 else None,  # Only a lone rank's rescue has any.
        entries={},
        fetch=_nothing_to_fetch,
        weights=set(found.info.weights),
    )
    if part:
        request = _from_memory(request, part)

    def write(save: Save) -> WriteResult:
        result = store.write_together(save)
        if part and result.is_saved:
            with suppress(FileNotFoundError):
                part.slot.clear()
        return result

    save = Save(request, SaveReason.RESCUE, found.info.position, time.monotonic(), pause=lambda: 0.0)
    return SaveInFlight(store, save, write)


def _from_memory(request: WriteRequest, part: Part) -> WriteRequest:
    """The same request for the part's tensors, which are written with no copy."""
    whole = part.slot.as_tensor(part.size)

    def fetch(key: str) -> torch.Tensor:
        entry = part.manifest.tensors[key]
        start = entry.slices[0].start
        return whole[start : start + entry.nbytes].view(DTYPES[entry.dtype]).view(entry.shape)

    entries, data = part.manifest.tensors, raw_bytes(whole)
    return replace(request, entries=entries, fetch=fetch, memory=data, write_bytes=_WRITE_BYTES)


def _nothing_to_fetch(key: str) -> torch.Tensor:
    raise KeyError(key)
