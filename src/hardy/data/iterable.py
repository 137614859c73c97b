"""The batches of a loader with an iterable dataset: a stream.

Each worker's stream is a lane, and the lanes take turns to supply a whole step. Unless the stream is
already sharded, every rank reads every lane and keeps its own micro-batches.
"""

import copy
import time
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from hardy import seeds
from hardy.data import order
from hardy.data.batch import Batch, Drop, Layout, Loaded, MicroBatch, count_samples
from hardy.data.outage import Outage, pause_before_retry
from hardy.data.stream_reader import StreamPart, StreamReader, StreamTask
from hardy.data.workers import PendingBatch, Workers
from hardy.distributed.context import RunContext
from hardy.distributed.placement import DataRank
from hardy.errors import Failed, HardyError, StopTraining, UsageError
from hardy.faults.classification import Action, Classifier, choose_action
from hardy.faults.failures import ErrorKind
from hardy.faults.skip_log import SkipLog
from hardy.progress import Phase
from hardy.rundir.events import DropEvent, Event, EventKind
from hardy.transfers import copy_for_upload


@dataclass
class _Lane:
    number: int = 0
    """Micro-batches consumed."""
    state: Any = None
    has_ended: bool = False


def _start(workers: int) -> dict[str, Any]:
    return {"workers": workers, "turn": 0, "lanes": [vars(_Lane()) for _ in range(workers or 1)]}


class IterableSource:
    def __init__(
        self,
        name: str,
        loader: DataLoader[Any],
        layout: Layout,
        data_rank: DataRank,
        pad: bool,
        context: RunContext,
        *,
        classify: Classifier,
        skip_log: SkipLog,
    ) -> None:
        self.layout = layout
        self.position: Any = _start(loader.num_workers)
        self.advance = layout.advance
        self._name, self._loader, self._pad, self._context = name, loader, pad, context
        self._classify, self._skip_log = classify, skip_log
        self._own, self._data_rank = data_rank, DataRank() if layout.sharded else data_rank
        self._reader = StreamReader(loader)
        self._workers = Workers(self._reader, loader, context)
        self._next_pending: PendingBatch | None = None
        size = order.length(loader)
        # Each lane may end on a short step, and a schedule must not run out before the epoch does.
        steps = size and -(-size // self.advance) + max(0, loader.num_workers - 1)
        if layout.sharded:
            every = context.peers.gather("steps", steps)
            steps = None if None in every else max(count or 0 for count in every)
        self.steps_per_epoch = steps

    def close(self) -> None:
        self._workers.stop()

    def first_micro_batch(self) -> Any:
        """Read the start of the stream. It is the same on all ranks unless their streams are sharded."""
        task = StreamTask(
            0, seeds.derive(self._context.settings.seed, "look"), 0, 1, DataRank(), False, (0, None)
        )
        self._reader.set_epoch(0)
        try:
            return [data for data, *_ in self._load_with_retries(self._workers.submit(task, 0)).kept]
        finally:
            self.close()
            if not self._workers.count:
                self._reader.rewind()

    def batches(self, epoch: int, cursor: int) -> Generator[Batch, None, None]:
        position = self.position if cursor else _start(self._loader.num_workers)
        parts = self._parts(epoch, position)
        try:
            while True:
                found, counts = self._next_on_all_ranks(parts)
                if not any(counts) or (self._pad and len(set(counts)) > 1):
                    return
                part, position = found or (StreamPart(0, [], [], None, True), position)
                samples = sum(counts) * (self._loader.batch_size or 1)
                numbers = [number for *_, numbers in part.kept for number in numbers]
                load = partial(self._load, part, epoch, position)
                yield Batch(samples, numbers, load, position=position, peek_next=self._peek)
        finally:
            self._next_pending = None
            if not self._loader.persistent_workers:
                self.close()

    def _peek(self) -> Any:
        arrived = self._next_pending and self._workers.peek(self._next_pending)
        return next((data for data, *_ in StreamPart(*arrived).kept), None) if arrived else None

    def _next_on_all_ranks(
        self, parts: Iterator[tuple[StreamPart, Any]]
    ) -> tuple[tuple[StreamPart, Any] | None, list[int]]:
        """This rank's part and position, and the number of micro-batches from each shard."""
        found, problem = None, None
        try:
            found = next(parts, None)
        except HardyError as error:
            problem = error.to_json()
        self._context.activity.enter(Phase.REDUCE)
        every: list[Any] = self._context.peers.gather("stream", [found[0].found if found else 0, problem])
        if problem := next((problem for _, problem in every if problem), None):
            raise StopTraining(HardyError.from_json(problem))
        counts = [count for count, _ in every]
        if not self.layout.sharded and len(set(counts)) > 1:
            raise StopTraining(
                UsageError(
                    f"The {self._name} stream ends earlier on rank {counts.index(min(counts))} than on others. "
                    "If each rank has data of its own, set trainer.sharded_by_rank=true."
                )
            )
        return found, counts if self.layout.sharded else counts[:1]

    def _parts(self, epoch: int, position: Any) -> Iterator[tuple[StreamPart, Any]]:
        # The samples of a stream depend on the number of workers, so an epoch keeps the one it began with.
        workers, turn = position["workers"], position["turn"]
        if workers != self._workers.count:
            self._workers.resize(workers)
        # Hugging Face keeps the epoch in shared memory, where workers that all move it would race.
        self._reader.set_epoch(epoch)
        lanes = [_Lane(**lane) for lane in position["lanes"]]
        queues: list[deque[PendingBatch]] = [deque() for _ in lanes]
        shard = self._own.rank * self.layout.sharded

        def top_up(index: int) -> None:
            lane, queue = lanes[index], queues[index]
            while not lane.has_ended and len(queue) < max(1, self._workers.prefetch // len(lanes)):
                key = seeds.derive(self._context.settings.seed, self._name, epoch, shard, index)
                first = lane.number + len(queue) * self.advance
                task = StreamTask(
                    epoch, key, first, self.advance, self._data_rank, self._pad, (lane.number, lane.state)
                )
                queue.append(self._workers.submit(task, index))

        for index in range(len(lanes)):
            top_up(index)
        while not all(lane.has_ended for lane in lanes):
            index, turn = turn, (turn + 1) % len(lanes)
            if lanes[index].has_ended:
                continue
            pending = queues[index].popleft()
            part = self._load_with_retries(pending)
            if pending.reply is not None and pending.reply.errors:
                queues[index].clear()  # They were meant for a reader that has lost its place.
            lanes[index] = _Lane(lanes[index].number + part.found, part.state, part.has_ended)
            top_up(index)
            if part.found:
                in_turn = (n % len(lanes) for n in range(turn, turn + len(lanes)))
                self._next_pending = next((queues[n][0] for n in in_turn if not lanes[n].has_ended), None)
                yield part, {"workers": workers, "turn": turn, "lanes": [vars(lane) for lane in lanes]}

    def _load_with_retries(self, pending: PendingBatch) -> StreamPart:
        """Get a part. A stream that has raised cannot continue past the bad sample, so it is opened again."""
        context, began, outage, tries = self._context, time.monotonic(), None, 0
        while errors := (reply := self._workers.result(pending)).errors:
            error, tries = errors[0], tries + 1
            may_retry = (
                error.exception is None or choose_action(error.exception, self._classify) is Action.RETRY
            )
            if may_retry and tries <= max(2, context.settings.faults.retries):
                kind = (
                    EventKind.SAMPLE_RETRIED
                    if error.kind is ErrorKind.EXCEPTION
                    else EventKind.WORKER_REPLACED
                )
                message = f"Opening the {self._name} stream again: {error.failure.summary}"
                context.recorder.record(Event.about(error.failure, kind, message, loader=self._name))
                pause_before_retry(context.activity, tries)
            elif error.kind is ErrorKind.OUT_OF_HANDLES:
                raise Failed(
                    f"The {self._name} stream's workers are out of shared memory or file descriptors. Raise that "
                    f"limit, or lower prefetch_factor.\n{error.failure.full_text}"
                )
            elif may_retry and error.may_be_outage:
                outage = outage or Outage(context, error.failure, began)
                outage.wait()
            else:
                raise Failed(
                    f"The {self._name} stream keeps failing at its micro-batch {pending.task.first}, and a stream "
                    f"cannot be read past an error. Have it yield None for a bad sample.\n{error.failure.full_text}"
                )
            if error.kind is ErrorKind.WORKER_INIT:
                self.close()
            pending = self._workers.submit(pending.task, pending.lane)
        return StreamPart(*reply.data)

    def _record_drops(self, part: StreamPart, epoch: int, position: Any) -> list[Drop]:
        pass_number = epoch if self._name == "train" else self._context.progress.step
        shard, lanes = self._own.rank if self.layout.sharded else None, len(position["lanes"])
        drops = []
        for number, failure in part.dropped:
            place = number * lanes + (position["turn"] - 1) % lanes
            label = str(place) if shard is None else f"{place} of rank {shard}"
            drops.append(Drop(label, replace(failure, traceback="")))
            if place not in self._skip_log.dropped(self._name, pass_number):
                event = DropEvent.about(
                    failure,
                    EventKind.SAMPLE_DROPPED,
                    f"Dropped sample {number} of the {self._name} stream: {failure.summary}",
                    loader=self._name,
                    indices=[number],
                    error_kind=failure.kind,
                    summary=failure.summary,
                    shard=shard,
                    pass_number=pass_number,
                    position=place,
                )
                self._context.recorder.record(event)
                self._skip_log.drop_sample(event.decision)
        return drops

    def _load(self, part: StreamPart, epoch: int, position: Any, pieces: int) -> Loaded:
        loaded = Loaded([], self._record_drops(part, epoch, position) if part.dropped else [])
        fresh = copy_for_upload if self._context.device.type == "cuda" else copy.deepcopy
        for data, size, slot, numbers in part.kept:
            size = size if self._loader.batch_size or not size else count_samples(data)
            slot = slot * self._own.ranks + self._own.rank if self.layout.sharded else slot
            loaded.micro_batches.append(MicroBatch(fresh(data), size, slot, numbers))
        return loaded
