"""This node's slots as one rank of a run sees them, and the newest snapshot that the ranks hold between them."""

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


@dataclass(frozen=True)
class _Offer:
    """What one rank has found in its slots."""

    periodic: list[Name]
    misplaced: list[Name]
    """Written by another rank, or for another world size."""
    rescue: Name | None
    damage: str | None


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
        self._damage: str | None = None
        self.rescue = self._read(self.rescue_slot) if self.rescue_slot else None
        """What the rescue slot held at the start."""
        self._own_parts = [part for slot in self.own_slots if (part := self._read(slot))]
        self._offers = self._gather_offers() if any(nodes) else []
        self.newest = self._find_newest()

    def _read(self, slot: Slot) -> Part | None:
        try:
            part = Part.read(slot)
        except DamagedCheckpoint as error:
            self._damage = f"that of rank {self._peers.rank} is damaged: its {error}"
            return None
        except OSError:
            return None
        return part if part and part.info.run == self.run else None

    def _gather_offers(self) -> list[_Offer]:
        place, infos = (self._peers.rank, self._peers.size), [part.info for part in self._own_parts]
        own = _Offer(
            periodic=[info.name for info in infos if (info.rank, info.world_size) == place],
            misplaced=[info.name for info in infos if (info.rank, info.world_size) != place],
            rescue=self.rescue.info.name if self.rescue and self.local_rank == 0 else None,
            damage=self._damage,
        )
        return from_json(list[_Offer], self._peers.gather("snapshots", to_json(own)))

    def _find_newest(self) -> Found | None:
        offers, peers = self._offers, self._peers
        periodic = set.intersection(*(set(offer.periodic) for offer in offers)) if offers else set()
        complete = [(name, 0, False) for name in periodic]
        complete += [(offer.rescue, rank, True) for rank, offer in enumerate(offers) if offer.rescue]
        if not complete:
            return None
        name, holder, is_rescue = max(complete, key=lambda one: (one[0].attempt, one[0].step, one[2], one[0]))
        found = None
        if peers.rank == holder:
            part = self.rescue if is_rescue else next(p for p in self._own_parts if p.info.name == name)
            assert part is not None
            found = Found(part.info, holder, part.about, part.own, part.replicated["progress"]["updates"])
        return from_json(Found, peers.reduce("newest", to_json(found), lambda a, b: a or b))

    def why_none_after(self, step: int) -> str | None:
        """Why there is no complete snapshot, if some rank has a part of one that may be later than that step."""
        offers = [] if self.newest else self._offers
        if damage := next((offer.damage for offer in offers if offer.damage), None):
            return damage
        if any(name.step > step for offer in offers for name in offer.misplaced):
            return "the ranks are numbered anew"
        if any(name.step > step for offer in offers for name in offer.periodic):
            missing = [rank for rank, offer in enumerate(offers) if not offer.periodic]
            return f"rank {abbreviate(missing)} has none" if missing else "the ranks hold different steps"
        return None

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
        kept = [part.slot for part in self._own_parts if part.info.name == name]
        self.own_slots.sort(key=lambda slot: slot in kept)
        for part in self._own_parts:
            if part.slot not in kept:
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
