"""Writing one checkpoint, with as many ranks as take part. All of them learn how it went."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from xxhash import xxh3_64_hexdigest

from hardy.checkpoint import manifest
from hardy.checkpoint.catalog import Catalog, Name
from hardy.checkpoint.manifest import File, Manifest, Shard, TensorInfo
from hardy.checkpoint.shard_index import block_of_shard, whole_entry, write_index
from hardy.checkpoint.storage_errors import retry_io
from hardy.checkpoint.tensor_files import WRITE_BYTES, checksum_of, write_file
from hardy.distributed.peers import Peers
from hardy.errors import Failed, HardyError
from hardy.faults.classification import is_permanent
from hardy.records import StrEnum, from_json, to_json
from hardy.rundir.ownership import Ownership, Replaced
from hardy.rundir.storage import Folder
from hardy.state.shards import Block
from hardy.tensors import is_finite
from hardy.text import redact

_BYTES_PER_WRITER = 64 << 20


@dataclass(frozen=True)
class WriteRequest:
    """One rank's part in a save."""

    name: Name
    about: dict[str, Any]
    replicated: dict[str, Any] | None
    """The state tree, on the one rank whose copy counts."""
    own: Any
    entries: dict[str, TensorInfo]
    """One that comes from a snapshot has a slice, whose checksum the written bytes must match."""
    fetch: Callable[[str], torch.Tensor]
    weights: set[str]
    memory: memoryview | None = None
    """Where the fetched tensors lie end to end, if they do."""
    known_checksum: Callable[[str], str | None] = lambda key: None
    on_try: Callable[[], None] = lambda: None
    """Called before each try at the storage."""
    write_bytes: int = WRITE_BYTES
    blocks: Mapping[str, Block] = field(default_factory=dict)
    """For those entries that are blocks of sharded tensors: all of one shard's, or none."""


class WriteStatus(StrEnum):
    SAVED = "saved"
    OUTAGE = "outage"
    REFUSED = "refused"
    """By a full disk, say, or for want of permission."""
    BAD_WEIGHTS = "bad weights"
    REPLACED = "replaced"
    """Another job has taken the run over."""


@dataclass(frozen=True)
class WriteResult:
    status: WriteStatus = WriteStatus.SAVED
    detail: str = ""
    """What went wrong, or the name of the tensor that is not finite."""
    cause: str = ""
    size: int = 0

    @property
    def is_saved(self) -> bool:
        return self.status is WriteStatus.SAVED


class _BadWeights(Exception):
    pass


def assign_writers(sizes: Mapping[str, int], ranks: int) -> dict[str, int]:
    """Which rank writes each tensor. More files than the size warrants only burden the file system."""
    writers = max(1, min(ranks, sum(sizes.values()) // _BYTES_PER_WRITER))
    loads, owners = [0] * writers, {}
    for key in sorted(sizes, key=lambda key: (-sizes[key], key)):
        writer = loads.index(min(loads))
        loads[writer] += sizes[key]
        owners[key] = writer * ranks // writers  # Spread over the nodes.
    return owners


class Writer:
    def __init__(
        self,
        ownership: Ownership,
        peers: Peers,
        outage_timeout: float,
        before_commit: Callable[[Name], object],
        deadline: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`deadline` is entered for each try at the storage, and not while waiting for another rank's."""
        self._catalog, self._ownership, self._peers = Catalog(ownership.run), ownership, peers
        self._outage_timeout, self._before_commit, self._deadline = outage_timeout, before_commit, deadline

    def write(self, request: WriteRequest) -> WriteResult:
        """Rank 0 marks the folder, every rank writes its part, and rank 0 commits the manifest."""
        peers, is_first = self._peers, self._peers.rank == 0
        _, result = self._try(request, lambda: self._begin(request.name) if is_first else None)
        result = from_json(WriteResult, peers.broadcast("begun", to_json(result)))
        if result.is_saved:
            part, result = self._try(request, lambda: self._write_part(request))
            reports = peers.collect("written", [to_json(result), part])
            results = (from_json(WriteResult, theirs) for theirs, _ in reports)
            result = next((theirs for theirs in results if not theirs.is_saved), result)
            if is_first and result.is_saved:
                size, result = self._try(
                    request, lambda: self._commit(request, [part for _, part in reports])
                )
                result = replace(result, size=size or 0)
        if is_first and result.status not in (WriteStatus.SAVED, WriteStatus.OUTAGE):
            # The next save, or the next start, removes what is left.
            with suppress(OSError), self._deadline():
                self._catalog.delete(request.name)
        return from_json(WriteResult, peers.broadcast("committed", to_json(result)))

    def _try(self, request: WriteRequest, action: Callable[[], Any]) -> tuple[Any, WriteResult]:
        def once() -> Any:
            request.on_try()
            with self._deadline():
                return action()

        try:
            return retry_io(once, self._outage_timeout, "write a checkpoint"), WriteResult()
        except _BadWeights as error:
            return None, WriteResult(WriteStatus.BAD_WEIGHTS, str(error))
        except HardyError as error:
            status = WriteStatus.REPLACED if isinstance(error, Replaced) else WriteStatus.REFUSED
            return None, WriteResult(status, str(error), error.cause)
        except OSError as error:
            status = WriteStatus.REFUSED if is_permanent(error) else WriteStatus.OUTAGE
            kind = type(error).__name__
            return None, WriteResult(status, redact(f"{kind}: {error}"), kind)

    def _begin(self, name: Name) -> None:
        self._ownership.confirm()
        self._catalog.mark(name)

    def _write_part(self, request: WriteRequest) -> dict[str, Any]:
        def require_finite(key: str, piece: torch.Tensor) -> None:
            if not is_finite(piece):
                raise _BadWeights(key)

        def checksum(key: str, tensor: torch.Tensor) -> str:
            if key in request.weights:
                found = checksum_of(tensor, partial(require_finite, key))
            else:
                found = request.known_checksum(key) or checksum_of(tensor)
            if any(part.checksum != found for part in request.entries[key].slices):
                raise Failed(f"'{key}' in the snapshot does not match its checksum", cause="snapshot")
            return found

        part: dict[str, Any] = {
            "files": {},
            "tensors": {},
            "replicated": request.replicated,
            "own": request.own,
        }
        if request.entries:
            name = f"part-{self._peers.rank:05}.safetensors"
            file, entries = write_file(
                folder := self._catalog.folder(request.name),
                name,
                request.entries,
                request.fetch,
                request.memory,
                checksum,
                request.write_bytes,
            )
            part["files"][name] = vars(file)
            if request.blocks:
                part |= _describe_shard(folder, name, entries, request.blocks)
            part["tensors"] |= {
                k: vars(e) | {"slices": [vars(s) for s in e.slices]}
                for k, e in entries.items()
                if k not in request.blocks
            }
        return part

    def _commit(self, request: WriteRequest, parts: list[dict[str, Any]]) -> int:
        files = {name: File(**file) for part in parts for name, file in part["files"].items()}
        tensors = {key: entry for part in parts for key, entry in part["tensors"].items()}
        replicated = next(part["replicated"] for part in parts if part["replicated"] is not None)
        ranks = [part["own"] for part in parts] if any(part["own"] for part in parts) else []
        shards = sorted((part for part in parts if "shard" in part), key=lambda part: part["shard"][0])
        if len({part["layout"] for part in shards}) > 1:
            raise Failed("The ranks hold different sharded tensors", cause="shards")
        sharded, listed = (
            shards[0]["sharded"] if shards else {},
            [Shard(*part["shard"][1:]) for part in shards],
        )
        data = manifest.dump(
            Manifest(request.name.step, request.about, files, tensors, replicated, ranks, sharded, listed)
        )
        self._ownership.confirm()
        self._before_commit(request.name)
        self._catalog.commit(request.name, data)
        return sum(file.size for file in files.values())


def _describe_shard(
    folder: Folder, file: str, entries: Mapping[str, TensorInfo], blocks: Mapping[str, Block]
) -> dict[str, Any]:
    """Write the shard's index, and return its report. Only the first shard's grows with the number of tensors."""
    keys = sorted(blocks)
    for key, block in blocks.items():
        if entries[key].shape != block_of_shard(block.whole, block.dim, block.index, block.count)[1]:
            raise Failed(f"'{key}' is not divided as torch.chunk would divide it", cause="shards")
    number, shard = blocks[keys[0]].index, write_index(folder, file, [entries[key].slices[0] for key in keys])
    layout = [(key, entries[key].dtype, blocks[key].whole, blocks[key].dim) for key in keys]
    report = {
        "shard": [number, shard.file, shard.index_checksum],
        "layout": xxh3_64_hexdigest(ascii(layout).encode()),
    }
    if number:
        return report
    tensors = {key: vars(whole_entry(entries[key], blocks[key].whole)) for key in keys}
    return report | {"tensors": tensors, "sharded": {key: blocks[key].dim for key in keys}}
