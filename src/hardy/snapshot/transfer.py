"""Sending a rescue from the node that holds it to the other nodes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from hardy.checkpoint import manifest
from hardy.cluster import node_name
from hardy.distributed.context import RunContext
from hardy.errors import DamagedCheckpoint
from hardy.snapshot.format import Part
from hardy.snapshot.node import Found, NodeMemory
from hardy.snapshot.rescue import lacks_room

_BYTES_AT_ONCE = 64 << 20


@contextmanager
def on_every_node(
    found: Found, memory: NodeMemory, group: dist.ProcessGroup | None, context: RunContext
) -> Iterator[Part | str]:
    """Gives this node's copy, or on all ranks the reason why a node can have none."""
    peers, slot = context.peers, memory.rescue_slot
    if len(memory.first_ranks) == 1:
        yield memory.rescue or "a rank cannot read it"
        return
    is_holder = peers.rank == found.holder
    text = manifest.dump(memory.rescue.manifest).decode() if is_holder and memory.rescue else None
    contents = manifest.parse(str(peers.reduce("rescue", text, lambda a, b: a or b)).encode(), "a snapshot")
    size, problem = sum(file.size for file in contents.files.values()), None
    receives = memory.local_rank == 0 and not is_holder
    try:
        if slot is None:
            problem = f"{node_name()} keeps no snapshots"
        elif memory.local_rank == 0 and (problem := lacks_room(slot, size) if receives else None) is None:
            data = slot.as_tensor(size)
    except (OSError, DamagedCheckpoint) as error:
        problem = f"the launcher's shared memory on {node_name()} cannot be opened ({error})"
    if (problem := peers.reduce("room", problem, lambda a, b: a or b)) or slot is None:
        yield str(problem)
        return
    if memory.local_rank == 0:
        ranks = sorted(memory.first_ranks, key=lambda rank: rank != found.holder)
        source, targets = _neighbours(ranks, peers.rank)
        for piece in data.split(_BYTES_AT_ONCE):
            if source is not None:
                dist.recv(piece, source, group)
            for target in targets:
                dist.send(piece, target, group)
            context.activity.tick()
        del data, piece
    peers.barrier("received")
    yield Part(found.info, contents, slot)
    if receives:
        with suppress(OSError):
            slot.free()


def _neighbours(ranks: list[int], rank: int) -> tuple[int | None, list[int]]:
    """Its parent and children in a binary tree, so that no node's network carries more than two copies."""
    place = ranks.index(rank)
    return ranks[(place - 1) // 2] if place else None, ranks[2 * place + 1 : 2 * place + 3]
