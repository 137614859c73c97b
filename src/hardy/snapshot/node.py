"""This node's slots as one rank of a run sees them, and the newest snapshot that the ranks hold between them."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hardy.checkpoint.catalog import Name
from hardy.distributed.peers import Peers
from hardy.errors import DamagedCheckpoint
from hardy.launch.protocol import NodeSlots
from hardy.records import from_json, to_json
from hardy.snapshot.format import Part, PartInfo
from hardy.snapshot.slot import Slot
from hardy.text import abbreviate


@dataclass(frozen=True)
class Found:
    """A complete snapshot, as all ranks know it."""

    info: PartInfo
    holder: int
    """The first rank whose node has it."""
    about: dict[str, Any]
    own: Any
    """The state of the holder alone."""
    updates: int

    @property
    def is_rescue(self) -> bool:
        return self.info.rescuer is not None


class NodeMemory:
    """All ranks make one together. Without `slots`, as under another launcher, it is empty."""

    def __init__(self, peers: Peers, slots: NodeSlots | None, run: str) -> None:
        self._peers, self.run = peers, run
        nodes = peers.gather("nodes", slots.rescue.data.name if slots else None)
        here = [rank for rank, node in enumerate(nodes) if node == nodes[peers.rank]]
        self.local_rank, self.local_size = here.index(peers.rank), len(here)
        self.is_on_all_nodes = all(nodes)
        self.first_ranks = sorted({node: rank for rank, node in reversed(list(enumerate(nodes)))}.values())
        """One for each node."""
        self._by_rank = [[Slot(files) for files in pair] for pair in slots.by_rank] if slots else []
        self.own_slots = self._by_rank[self.local_rank] if slots else []
        """The one to write next comes first."""
        self.rescue_slot = Slot(slots.rescue) if slots else None
        self._unreadable: list[str] = []
        self.rescue = self._read(self.rescue_slot) if self.rescue_slot else None
        """What the rescue slot held at the start."""
        self._own_parts = [part for slot in self.own_slots if (part := self._read(slot))]
        self.newest, self.why_none = self._find_newest() if any(nodes) else (None, None)

    def _read(self, slot: Slot) -> Part | None:
        try:
            part = Part.read(slot)
        except DamagedCheckpoint as error:
            self._unreadable.append(f"that of rank {self._peers.rank} is damaged: its {error}")
            return None
        except OSError:
            return None
        return part if part and part.info.run == self.run else None

    def _find_newest(self) -> tuple[Found | None, str | None]:
        """The snapshot, or why there is none if some rank has a piece of one."""
        peers = self._peers
        own = [p for p in self._own_parts if (p.info.rank, p.info.world_size) == (peers.rank, peers.size)]
        rescues = [self.rescue] if self.rescue and self.local_rank == 0 else []
        problems = self._unreadable + ["the ranks are numbered anew"] * (len(own) < len(self._own_parts))
        names = [[str(part.info.name) for part in parts] for parts in (own, rescues)]
        every = peers.gather("snapshots", [*names, problems[:1]])
        holders = defaultdict[str, set[int]](set)
        for rank, (theirs, _, _) in enumerate(every):
            for name in theirs:
                holders[name].add(rank)
        complete = {name: (0, False) for name, ranks in holders.items() if len(ranks) == peers.size}
        complete |= {name: (rank, True) for rank, (_, theirs, _) in enumerate(every) for name in theirs}
        if not complete:
            why = next((problem for _, _, theirs in every for problem in theirs), None)
            missing = [rank for rank, (theirs, _, _) in enumerate(every) if not theirs]
            if holders and not why:
                why = f"rank {abbreviate(missing)} has none" if missing else "the ranks hold different steps"
            return None, why
        newest = max(complete, key=lambda name: _order(name, complete[name][1]))
        holder, is_rescue = complete[newest]
        found = None
        if peers.rank == holder:
            part = next(p for p in (rescues if is_rescue else own) if str(p.info.name) == newest)
            found = Found(part.info, holder, part.about, part.own, part.replicated["progress"]["updates"])
        return from_json(Found, peers.reduce("newest", to_json(found), lambda a, b: a or b)), None

    def parts_of(self, name: Name) -> list[Part]:
        """This node's parts of a periodic snapshot, by rank. Raises DamagedCheckpoint."""
        parts = []
        for slots in self._by_rank:
            read = (self._read(slot) for slot in slots)
            if (part := next((part for part in read if part and part.info.name == name), None)) is None:
                raise DamagedCheckpoint("a part of it is gone")
            parts.append(part)
        return parts

    def keep_only(self, name: Name | None) -> None:
        """Remove this rank's parts of the run's other periodic snapshots, and write over this one last."""
        for part in self._own_parts:
            if part.info.name == name:
                self.own_slots.sort(key=lambda slot: slot is part.slot)
            else:
                with suppress(FileNotFoundError):
                    part.slot.clear()

    def clear(self) -> None:
        """Remove all that this rank could offer to a later attempt."""
        for slot in self._slots_in_charge():
            with suppress(FileNotFoundError):
                slot.clear()

    def free(self) -> None:
        """Give back the memory that the run has used, now that it is finished."""
        for slot in self._slots_in_charge():
            with suppress(OSError, DamagedCheckpoint):
                if slot.lock() and ((part := Part.read(slot)) is None or part.info.run == self.run):
                    slot.free()
            slot.unlock()

    def _slots_in_charge(self) -> list[Slot]:
        return self.own_slots + ([self.rescue_slot] if self.rescue_slot and self.local_rank == 0 else [])


def _order(name: str, is_rescue: bool) -> tuple[int, ...]:
    parsed = Name.parse(name)
    assert parsed is not None
    return parsed.attempt, parsed.step, is_rescue, parsed.serial
