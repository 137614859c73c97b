"""What a feed hands to a step."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from hardy.config.settings import FaultSettings
from hardy.errors import HardyError
from hardy.faults.ledger import Ledger
from hardy.faults.verdicts import Classifier
from hardy.process.activity import Activity
from hardy.process.peers import Peers
from hardy.progress import Progress
from hardy.record.recorder import Recorder


class MicroBatch(NamedTuple):
    data: Any
    size: int
    """The samples in it that count."""
    slot: int
    indices: Sequence[Any]


class Drop(NamedTuple):
    """A sample that was left out."""

    label: str
    cause: str
    summary: str
    quarantined: bool = False


class Loaded(NamedTuple):
    micro_batches: list[MicroBatch]
    drops: list[Drop]


class Batch(NamedTuple):
    """This rank's part of one global batch."""

    samples: int
    """Planned over all ranks, before any is dropped."""
    indices: Sequence[Any]
    load: Callable[[int], Loaded]
    """Cuts each micro-batch in so many pieces. Every call gives fresh tensors: a step may change them."""
    can_be_cut: bool = False
    position: Any = None
    """Where a stream stands after this batch."""
    peek_next: Callable[[], Any] = lambda: None
    """The data of the next step's first micro-batch, if a worker has delivered it. Loads nothing itself."""


@dataclass(frozen=True)
class Layout:
    """How the data is divided. A checkpoint keeps it, and a resumed run follows it."""

    unit: str
    """What `per_step` and the cursor count: `samples`, `batches` or `stream batches`."""
    per_step: int
    batch_size: int | None
    accumulation: int
    dataset_size: int | None
    world_size: int
    sharded: bool
    """Whether each rank's loader holds only that rank's data."""
    split: str | None = None
    """A checksum of the indices, where the dataset is a `Subset`."""


class Feed(Protocol):
    layout: Layout
    steps_per_epoch: int | None
    advance: int
    """What one step adds to the cursor."""
    position: Any
    """State beside the cursor. Only streams have any."""

    def batches(self, epoch: int, cursor: int) -> Generator[Batch, None, None]:
        """The rest of an epoch. It ends on all ranks together."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Surroundings:
    """The parts of a run that loading reports to and asks."""

    seed: int
    limits: FaultSettings
    peers: Peers
    progress: Progress
    activity: Activity
    recorder: Recorder
    classify: Classifier
    stop_request: Callable[[], HardyError | None]
    device: torch.device
    ledger: Ledger = field(default_factory=Ledger)


def tensors_in(data: Any) -> Iterator[torch.Tensor]:
    if isinstance(data, torch.Tensor):
        yield data
    elif isinstance(data, Mapping | list | tuple):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from tensors_in(item)


def count_samples(data: Any) -> int:
    """For a loader that batches by itself: the length of the first tensor."""
    return next((len(tensor) for tensor in tensors_in(data) if tensor.dim()), 1)


def plain_index(index: Any) -> Any:
    """An index as JSON holds it."""
    index = index.tolist() if hasattr(index, "tolist") else index
    if isinstance(index, list | tuple):
        return [plain_index(part) for part in index]
    return index if isinstance(index, int | str) else repr(index)
