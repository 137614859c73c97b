"""What a slot holds: one part of a snapshot, described by a checkpoint's manifest.

Only the launch that wrote a snapshot ever reads it, so this format may change freely.
"""

import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from xxhash import xxh3_128_hexdigest

from hardy.checkpoint.catalog import Name
from hardy.checkpoint.manifest import File, Manifest, Slice, TensorInfo
from hardy.checkpoint.reader import Checkpoint
from hardy.checkpoint.shard_index import block_of_shard, whole_entry
from hardy.checkpoint.writer import WriteRequest
from hardy.errors import DamagedCheckpoint
from hardy.records import from_json, to_json
from hardy.rundir.process_id import ProcessId
from hardy.rundir.storage import Folder
from hardy.snapshot.slot import Slot


@dataclass(frozen=True)
class PartInfo:
    run: str
    """The run folder. A script may train several runs."""
    name: Name
    rank: int
    world_size: int
    rescuer: ProcessId | None = None
    """Set if this one part is the whole state. That process may still be writing it to storage."""
    position: tuple[Any, ...] = ()
    weights: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Part:
    info: PartInfo
    manifest: Manifest
    """The trees are under `about`, since they also refer to the tensors of other parts."""
    slot: Slot

    @staticmethod
    def read(slot: Slot) -> "Part | None":
        found = slot.read_manifest()
        return Part(from_json(PartInfo, found.about["info"]), found, slot) if found else None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.manifest.files.values())

    @property
    def about(self) -> dict[str, Any]:
        return dict(self.manifest.about["about"])

    @property
    def replicated(self) -> Any:
        return self.manifest.about["replicated"]

    @property
    def own(self) -> Any:
        return self.manifest.about["own"]


def describe_part(info: PartInfo, request: WriteRequest, checksums: Mapping[str, str]) -> Manifest:
    """The manifest for the request's tensors, which lie end to end in a slot."""
    name, tensors, end = f"part-{info.rank:05}.safetensors", dict[str, TensorInfo](), 0
    for key, entry in request.entries.items():
        stored = Slice(name, end, [0] * len(entry.shape), entry.shape, checksums[key])
        tensors[key] = replace(entry, slices=[stored])
        end += entry.nbytes
    about = {
        "info": to_json(info),
        "about": request.about,
        "replicated": request.replicated,
        "own": request.own,
        "blocks": {key: vars(block) for key, block in request.blocks.items()},
    }
    return Manifest(info.name.step, about, {name: File(end, 0, xxh3_128_hexdigest(b""))}, tensors, {}, [])


def _joined_tensors(parts: Sequence[Part]) -> dict[str, TensorInfo]:
    """A sharded tensor gets a slice for each block that this node holds."""
    tensors: dict[str, TensorInfo] = {}
    for part in parts:
        for key, entry in part.manifest.tensors.items():
            if (block := part.manifest.about["blocks"].get(key)) is None:
                tensors[key] = entry
                continue
            offset, _ = block_of_shard(block["whole"], block["dim"], block["index"], block["count"])
            whole = tensors.setdefault(key, whole_entry(entry, block["whole"]))
            whole.slices.append(replace(entry.slices[0], offset=offset))
    return tensors


class Snapshot(Checkpoint):
    """This node's parts as a `StateSource`. Each tensor is checked as it is read, as a checkpoint's is."""

    def __init__(self, parts: Sequence[Part], about: dict[str, Any]) -> None:
        first, own = parts[0], {part.info.rank: part.own for part in parts}
        whole = Manifest(
            first.manifest.step,
            about,
            {name: file for part in parts for name, file in part.manifest.files.items()},
            _joined_tensors(parts),
            first.replicated,
            [own.get(rank) for rank in range(first.info.world_size)] if any(own.values()) else [],
        )
        super().__init__(Folder("the snapshot"), whole)
        self._slots = {name: part.slot for part in parts for name in part.manifest.files}

    def check_files(self, names: Iterable[str] | None = None) -> None:
        """There are no headers, and a slot may be larger than what it holds."""

    def _open(self, name: str, *, read_ahead: bool = True) -> io.RawIOBase:
        try:
            return self._slots[name].open_data()
        except OSError as error:
            raise DamagedCheckpoint(f"its memory cannot be opened ({error})") from None
