"""What a batch source hands to a step."""

from collections.abc import Callable, Container, Generator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from hardy.faults.failures import Failure
from hardy.records import StrEnum
from hardy.tensors import tensors_in


class MicroBatch(NamedTuple):
    data: Any
    size: int
    """The samples in it that count."""
    slot: int
    indices: Sequence[Any]


@dataclass(frozen=True)
class Drop:
    """A sample that was left out of a batch."""

    label: str
    failure: Failure
    """Without its traceback, since this travels in the vote."""
    is_quarantined: bool = False
    part: int = 0
    """The first of the batch's updates that goes without it."""


class Loaded(NamedTuple):
    micro_batches: list[MicroBatch]
    drops: list[Drop]


class Divisible(Protocol):
    """A micro-batch whose samples can be tried apart. They are named by their position in the epoch."""

    @property
    def indices(self) -> Mapping[int, Any]:
        """Of those that are not dropped, by position."""

    @property
    def can_quarantine(self) -> bool:
        """Whether an index is the same sample in every epoch, and not too many are quarantined yet."""

    def has_failed_before(self, position: int) -> bool: ...
    def load(self, positions: Sequence[int], variant: int = 0) -> MicroBatch | None:
        """These samples, repeats included, or None if they fail to load. Each `variant` has other seeds."""

    def load_others(self, apart_from: Container[str]) -> MicroBatch | None:
        """As many samples from elsewhere in the dataset, without these labels, if there is a way to get them."""

    def drop(self, position: int, failure: Failure, quarantine: bool) -> None: ...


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
    preview: Callable[[], Any] = lambda: None
    """The data of this step's first micro-batch, or None if it has a fault. The first `load` gets the same."""
    regroup: Callable[[], None] | None = None
    """Makes later loads avoid micro-batches of one sample. It is None on all ranks or on none."""
    divide: Callable[[], Sequence[Divisible]] | None = None
    """Gives the micro-batches that have samples left. It too is None on all ranks or on none."""
    wait_for_storage: Callable[[Container[str], int], None] = lambda apart_from, seed: None
    """Returns once random samples, other than those with these labels, can be loaded."""


class Unit(StrEnum):
    """What a step's size and the cursor count."""

    SAMPLES = "samples"
    BATCHES = "batches"
    STREAM_BATCHES = "stream batches"


class ValidationNeeds(Enum):
    """What the code that ends a validation assumes of the ranks' batches. Meeting that may take splitting some."""

    NOTHING = auto()
    A_BATCH_EACH = auto()
    EQUAL_COUNTS = auto()


@dataclass(frozen=True)
class Layout:
    """How the data is divided. A checkpoint keeps it, and a resumed run follows it."""

    unit: Unit
    per_step: int
    batch_size: int | None
    accumulation: int
    dataset_size: int | None
    world_size: int
    sharded: bool
    """Whether each rank's loader holds only that rank's data."""
    split: str | None = None
    """A checksum of the indices, where the dataset is a `Subset`."""
    shares_order: bool | None = None
    """Whether the sampler deals one random order to the ranks, so that all must seed it alike. None if unknown."""

    @property
    def advance(self) -> int:
        """How far one step moves the cursor. With sharded data, the cursor counts within one rank's shard."""
        return max(1, self.per_step // self.world_size) if self.sharded else self.per_step


class BatchSource(Protocol):
    """A DataLoader as hardy runs it: divided over the ranks, resumable, and with retries."""

    layout: Layout
    steps_per_epoch: int | None
    advance: int
    """What one step adds to the cursor."""
    position: Any
    """State beside the cursor. Only streams have any."""

    def batches(self, epoch: int, cursor: int) -> Generator[Batch, None, None]:
        """The rest of an epoch. It ends on all ranks together."""

    def close(self) -> None: ...


def count_samples(data: Any) -> int:
    """The length of the first tensor, for a loader that batches by itself."""
    return next((len(tensor) for tensor in tensors_in(data) if tensor.dim()), 1)


def label_of(index: Any) -> str:
    return str(index if type(index) is int else plain_index(index))


def plain_index(index: Any) -> Any:
    """An index as JSON holds it."""
    index = index.tolist() if hasattr(index, "tolist") else index
    if isinstance(index, list | tuple):
        return [plain_index(part) for part in index]
    return index if isinstance(index, int | str) else repr(index)
