"""The batches of a loader with a map-style dataset."""

from collections import deque
from collections.abc import Callable, Container, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, islice
from typing import Any

from torch.utils.data import DataLoader

from hardy import seeds
from hardy.data import order
from hardy.data.batch import Batch, Layout, Loaded, MicroBatch, Unit, count_samples
from hardy.data.divisible import DivisibleTask
from hardy.data.partition import Slot, cut, split_batches, split_in_pairs, split_samples
from hardy.data.sample_reader import Task
from hardy.data.sample_retries import SampleLoader, epoch_key
from hardy.data.sampler_history import SamplerHistory
from hardy.data.workers import PendingBatch
from hardy.distributed.context import RunContext
from hardy.distributed.placement import DataRank
from hardy.errors import Failed, HardyError
from hardy.faults.failures import Failure
from hardy.progress import Phase

_PLANNED_AT_ONCE = 32
"""Without workers nothing needs planning ahead. But code that runs once a step finds the CPU's caches cold."""


@dataclass(slots=True)
class _Planned:
    """A step that is being prefetched. The first load uses up its pending batches."""

    samples: int
    slots: list[Slot]
    first_lane: int = 0
    in_pairs: Callable[[], list[Slot]] | None = None
    """Other slots for the same samples, if hardy's own division has left one of them alone."""
    tasks: Sequence[Task] = ()
    pending_batches: Sequence[PendingBatch] = ()
    error: HardyError | None = None


class MapStyleSource:
    position = None

    def __init__(
        self,
        name: str,
        loader: DataLoader[Any],
        layout: Layout,
        data_rank: DataRank,
        pad: bool,
        context: RunContext,
        samples: SampleLoader,
    ) -> None:
        self.layout = layout
        self._name, self._loader, self._pad = name, loader, pad
        self._context, self._samples = context, samples
        self._own_rank, self._data_rank = data_rank.rank, DataRank() if layout.sharded else data_rank
        self.advance = layout.advance
        self._by_sample = layout.unit is Unit.SAMPLES
        self._is_unbatched = loader.batch_sampler is None
        self._sampler = loader.sampler if self._by_sample or self._is_unbatched else loader.batch_sampler
        self.is_same_in_all_epochs = not samples.reader.has_epochs
        self.last_task: Task | None = None
        """Of the first micro-batch of the last step that was loaded."""
        self._history = SamplerHistory(self._sampler)
        # The user's own sampler may depend on the steps so far.
        self._planned_at_once = _PLANNED_AT_ONCE if order.is_replaced(self._sampler) else 0
        size = order.length(self._sampler)
        self._drops_last = self._by_sample and loader.drop_last
        steps = size and (size + (0 if self._drops_last else self.advance - 1)) // self.advance
        if layout.sharded:
            every = context.peers.gather("steps", steps)
            steps = None if None in every else (min if pad else max)(count or 0 for count in every)
        self.steps_per_epoch = steps

    def close(self) -> None:
        self._samples.workers.stop()

    def batches(self, epoch: int, cursor: int) -> Generator[Batch, None, None]:
        key, pass_number = self._key(epoch), self._samples.drops.pass_number(epoch)
        plans, ahead = self._plan(epoch, cursor), deque[_Planned]()
        under_way, can_be_cut = 0, not self._pad and not self._is_unbatched
        peek_next = partial(self._peek, ahead)
        try:
            while True:
                wanted = self._samples.workers.prefetch or (0 if ahead else self._planned_at_once)
                while under_way <= wanted and (new := next(plans, None)):
                    self._submit(new, epoch, key, pass_number)
                    ahead.append(new)
                    under_way += len(new.slots) or 1
                planned = ahead.popleft() if ahead else None
                under_way -= (len(planned.slots) or 1) if planned else 0
                if self.layout.sharded:
                    planned = self._with_other_shards(planned)
                if planned is None:
                    return
                yield Batch(
                    planned.samples,
                    list(chain.from_iterable([slot.indices for slot in planned.slots])),
                    partial(self._load, planned, epoch, key, pass_number),
                    can_be_cut,
                    peek_next=peek_next,
                    preview=partial(self._preview, planned),
                    regroup=partial(self._regroup, planned) if can_be_cut and self._by_sample else None,
                    divide=None if self._pad else partial(self._divide, planned, epoch, key, pass_number),
                    wait_for_storage=partial(self._wait_for_storage, planned),
                )
        finally:
            if not self._loader.persistent_workers:  # New ones see what the hooks did to the dataset.
                self.close()

    def _submit(self, planned: _Planned, epoch: int, key: int, pass_number: int) -> None:
        planned.tasks = [Task(epoch, key, slot.positions, slot.indices) for slot in planned.slots]
        planned.pending_batches = [
            self._samples.submit(task, lane, pass_number)
            for lane, task in enumerate(planned.tasks, planned.first_lane)
        ]

    def _preview(self, planned: _Planned) -> Any:
        if not planned.pending_batches or planned.pending_batches[0].task is not planned.tasks[0]:
            return None
        self._samples.reader.set_epoch(planned.tasks[0].epoch)
        return self._samples.workers.preview(planned.pending_batches[0])

    def read_again(self, task: Task) -> Any:
        """An earlier micro-batch's data, or None if it fails. Call it while no epoch is being read."""
        workers = self._samples.workers
        try:
            return workers.run(task, 0).data
        finally:
            self.close()

    def _divide(self, planned: _Planned, epoch: int, key: int, pass_number: int) -> list[DivisibleTask]:
        every = [
            DivisibleTask(
                self._samples,
                Task(epoch, key, slot.positions, slot.indices),
                slot.number,
                lane,
                pass_number,
                self._is_unbatched,
            )
            for lane, slot in enumerate(planned.slots, planned.first_lane)
        ]
        return [divisible for divisible in every if divisible.indices]

    def _wait_for_storage(self, planned: _Planned, apart_from: Container[str], seed: int) -> None:
        if planned.tasks:
            self._samples.wait_for_storage(planned.tasks[0], planned.first_lane, apart_from, seed)

    def _regroup(self, planned: _Planned) -> None:
        if planned.in_pairs is not None:
            planned.slots, planned.in_pairs = self._numbered(planned.in_pairs()), None

    def _numbered(self, slots: list[Slot]) -> list[Slot]:
        """Make the slots' numbers differ between shards."""
        if not self.layout.sharded:
            return slots
        return [slot._replace(number=slot.number * self.layout.world_size + self._own_rank) for slot in slots]

    def _peek(self, ahead: deque[_Planned]) -> Any:
        return (
            self._samples.workers.peek(ahead[0].pending_batches[0])
            if ahead and ahead[0].pending_batches
            else None
        )

    def _key(self, epoch: int) -> int:
        return epoch_key(self._context.settings.seed, self._name, epoch, self._own_rank * self.layout.sharded)

    def _order_key(self, epoch: int) -> int:
        shard = self._own_rank * self.layout.sharded * (not self.layout.shares_order)
        return seeds.derive(epoch_key(self._context.settings.seed, self._name, epoch, shard), "order")

    def _with_other_shards(self, planned: _Planned | None) -> _Planned | None:
        """Agree on whether the epoch continues. A rank out of data steps with none, unless shapes must be equal."""
        self._context.activity.enter(Phase.REDUCE)
        every = self._context.peers.gather("shard", planned and planned.samples)
        if every.count(None) >= (1 if self._pad else len(every)):
            return None
        planned = planned or _Planned(0, [])
        planned.samples = sum(samples or 0 for samples in every)
        planned.slots = self._numbered(planned.slots)
        return planned

    def _plan(self, epoch: int, cursor: int) -> Iterator[_Planned]:
        position = reached = cursor
        try:
            self._context.activity.enter(Phase.START)  # A sampler may take long before its first index.
            self._samples.start_epoch(epoch)
            start = cursor if self._by_sample else 0
            items = self._history.walk(self._order_key, epoch, start)
            if not self._by_sample:
                items = ([item] if self._is_unbatched else item for item in items)
                position = sum(len(batch) for batch in islice(items, cursor))
            # A step goes to the same workers after a resume, since a dataset can ask which one it is in.
            size, ranks = self._loader.batch_size or 1, self._data_rank.ranks
            each = -(-self.advance // (ranks * size if self._by_sample else ranks))
            for first_lane in count(cursor // self.advance * each, each):
                taken: list[Any] = []
                try:
                    taken.extend(islice(items, self.advance))
                finally:
                    reached += len(taken)
                if len(taken) < (self.advance if self._drops_last else 1):
                    return
                in_pairs = None
                if self._by_sample:
                    samples = len(taken)
                    slots = self._split(taken, position, size)
                    if size > 1 and samples < 2 * each * ranks:
                        in_pairs = partial(split_in_pairs, taken, position, self._data_rank)
                else:
                    samples = sum(len(batch) for batch in taken)
                    slots = split_batches(taken, position, self._data_rank, self._pad)
                yield _Planned(samples, slots, first_lane, in_pairs)
                position += samples
        except Exception as error:
            where = f"The {self._name} sampler raised an error at position {reached} of epoch {epoch}."
            yield _Planned(0, [], error=Failed(f"{where}\n{Failure.of(error).full_text}"))

    def _split(self, indices: list[Any], first: int, size: int) -> list[Slot]:
        return split_samples(indices, first, size, self._data_rank, self._pad)

    def _load(self, planned: _Planned, epoch: int, key: int, pass_number: int, pieces: int) -> Loaded:
        if planned.error:
            raise planned.error
        if pieces > 1:
            planned.pending_batches = ()
            slots = [part for slot in planned.slots for part in cut(slot, pieces)]
            planned = _Planned(planned.samples, slots, planned.first_lane)
        if not planned.pending_batches:
            self._submit(planned, epoch, key, pass_number)
        pending_batches, planned.pending_batches = planned.pending_batches, ()
        loaded, self.last_task = Loaded([], []), planned.tasks[0] if planned.tasks else None
        for slot, task, pending in zip(planned.slots, planned.tasks, pending_batches, strict=True):
            data, kept, drops = self._samples.load(task, pending, pass_number)
            loaded.drops.extend(drops)
            if kept.positions:
                size = count_samples(data) if self._is_unbatched else len(kept.positions)
                size = 0 if slot.padding == len(slot.positions) else size - slot.padding
                loaded.micro_batches.append(MicroBatch(data, size, slot.number, kept.indices))
        return loaded
