"""Writing one checkpoint, with as many ranks as take part. All of them learn how it went."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import torch

from hardy.checkpoint import manifest
from hardy.checkpoint.catalog import Catalog, Name
from hardy.checkpoint.manifest import Entry, File, Manifest
from hardy.checkpoint.ownership import Ownership, Replaced
from hardy.checkpoint.retrying import persist
from hardy.checkpoint.state import is_finite
from hardy.checkpoint.tensor_files import write_file
from hardy.errors import HardyError
from hardy.faults.verdicts import is_permanent
from hardy.process.peers import Peers
from hardy.text import redact

_BYTES_PER_WRITER = 64 << 20


@dataclass(frozen=True)
class Order:
    """One rank's part in a save."""

    name: Name
    about: dict[str, Any]
    shared: dict[str, Any] | None
    """The state tree, on the one rank whose copy counts."""
    own: Any
    entries: dict[str, Entry]
    fetch: Callable[[str], torch.Tensor]
    weights: set[str]
    memory: memoryview | None = None
    """Where the fetched tensors lie end to end, if they do."""
    on_try: Callable[[], None] = lambda: None
    """Called before each try at the storage."""


@dataclass(frozen=True)
class Outcome:
    kind: str = "saved"
    """Or `outage`, `refused` (a full disk, say), `bad weights`, `replaced`."""
    detail: str = ""
    size: int = 0


class _BadWeights(Exception):
    pass


def share_out(sizes: Mapping[str, int], ranks: int) -> dict[str, int]:
    """Which rank writes each tensor. More files than the size warrants only burden the file system."""
    writers = max(1, min(ranks, sum(sizes.values()) // _BYTES_PER_WRITER))
    loads, owners = [0] * writers, {}
    for key in sorted(sizes, key=lambda key: (-sizes[key], key)):
        writer = loads.index(min(loads))
        loads[writer] += sizes[key]
        owners[key] = writer * ranks // writers  # Spread over the nodes.
    return owners


class Writer:
    def __init__(self, catalog: Catalog, ownership: Ownership, peers: Peers, patience: float) -> None:
        self._catalog, self._ownership, self._peers, self._patience = catalog, ownership, peers, patience

    def write(self, order: Order) -> Outcome:
        peers, is_first = self._peers, self._peers.rank == 0
        _, outcome = self._try(order, lambda: self._begin(order.name) if is_first else None)
        outcome = Outcome(**peers.broadcast("begun", asdict(outcome)))
        if outcome.kind == "saved":
            part, outcome = self._try(order, lambda: self._write_part(order))
            reports = peers.gather("written", [asdict(outcome), part])
            outcome = next((Outcome(**told) for told, _ in reports if told["kind"] != "saved"), outcome)
            if is_first and outcome.kind == "saved":
                size, outcome = self._try(order, lambda: self._commit(order, [part for _, part in reports]))
                outcome = Outcome(outcome.kind, outcome.detail, size or 0)
        if is_first and outcome.kind not in ("saved", "outage"):
            with suppress(OSError):  # The next save, or the next start, sweeps up what is left.
                self._catalog.delete(order.name)
        return Outcome(**peers.broadcast("committed", asdict(outcome)))

    def _try(self, order: Order, action: Callable[[], Any]) -> tuple[Any, Outcome]:
        def once() -> Any:
            order.on_try()
            return action()

        try:
            return persist(once, self._patience, "write a checkpoint"), Outcome()
        except _BadWeights as error:
            return None, Outcome("bad weights", str(error))
        except HardyError as error:
            return None, Outcome("replaced" if isinstance(error, Replaced) else "refused", str(error))
        except OSError as error:
            return None, Outcome(
                "refused" if is_permanent(error) else "outage", redact(f"{type(error).__name__}: {error}")
            )

    def _begin(self, name: Name) -> None:
        self._ownership.confirm()
        self._catalog.mark(name)

    def _write_part(self, order: Order) -> dict[str, Any]:
        def fetch(key: str) -> torch.Tensor:
            tensor = order.fetch(key)
            if key in order.weights and not is_finite(tensor):
                raise _BadWeights(key)
            return tensor

        part: dict[str, Any] = {"files": {}, "tensors": {}, "shared": order.shared, "own": order.own}
        if order.entries:
            name = f"part-{self._peers.rank:05}.safetensors"
            file, entries = write_file(
                self._catalog.folder(order.name), name, order.entries, fetch, order.memory
            )
            part["files"][name] = vars(file)
            part["tensors"] = {
                k: vars(e) | {"slices": [vars(s) for s in e.slices]} for k, e in entries.items()
            }
        return part

    def _commit(self, order: Order, parts: list[dict[str, Any]]) -> int:
        files = {name: File(**file) for part in parts for name, file in part["files"].items()}
        tensors = {key: entry for part in parts for key, entry in part["tensors"].items()}
        shared = next(part["shared"] for part in parts if part["shared"] is not None)
        ranks = [part["own"] for part in parts] if any(part["own"] for part in parts) else []
        data = manifest.dump(Manifest(order.name.step, order.about, files, tensors, shared, ranks))
        self._ownership.confirm()
        self._catalog.commit(order.name, data)
        return sum(file.size for file in files.values())
