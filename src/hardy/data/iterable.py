"""The batches of a loader with an iterable dataset: a stream.

Each worker's stream is a lane, and the lanes take turns to supply a whole step. Unless the stream is
already sharded, every rank reads every lane and keeps its own micro-batches.
"""

import copy
import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from hardy import seeds
from hardy.data import order
from hardy.data.adapters import WrappedLoader
from hardy.data.batch import Batch, Drop, Layout, Loaded, MicroBatch, count_samples
from hardy.data.fingerprint import Fingerprint, fingerprint
from hardy.data.outage import Outage, pause_before_retry
from hardy.data.sample_reader import base_seed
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
    carried: dict[str, Any] | None = None
    moved: dict[str, Any] | None = None
    """What the last epoch has left in the dataset, and what this one has so far."""


def _start(workers: int, carried: Sequence[Any] = ()) -> dict[str, Any]:
    lanes = [vars(_Lane(carried=own)) for own in carried or [None] * (workers or 1)]
    return {"workers": workers, "turn": 0, "lanes": lanes, "has_base_seed": True}


def _first_data(part: StreamPart) -> Any:
    return part.kept[0][0] if part.kept else None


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
        self._workers = Workers(self._reader, loader, context, self._in_first_epoch)
        self._carries_state = loader.persistent_workers or not loader.num_workers
        self._seeded_alike: tuple[str, ...] | None = None
        self.has_changed = False
        """Set on all ranks when a stream that was read again has given other samples."""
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
        if isinstance(self._loader.dataset, WrappedLoader):  # That ends the loader's own workers.
            self._reader.rewind()

    def first_micro_batch(self) -> Any:
        """Read the start of the stream. It is the same on all ranks unless their streams are sharded."""
        key = seeds.derive(self._context.settings.seed, "look")
        task = StreamTask(0, key, 0, 1, DataRank(), False, (0, None), base_seed(key))
        return [data for data, *_ in self._read_start(task, 0).kept]

    @property
    def is_from_release(self) -> bool:
        return bool(self.position) and "has_base_seed" not in self.position

    def continues_otherwise_than_release(self, epoch: int) -> bool:
        """Whether a position that release 1 saved leads to other samples now, or lacks what earlier epochs left."""
        lane = max(0, self._workers.count - 1)
        task = self._task(epoch, lane, _Lane(), 0, has_base_seed=True)._replace(
            data_rank=DataRank(), pad=False
        )
        new, old = (self._read_start(one, lane) for one in (task, task._replace(base_seed=None)))
        is_same = fingerprint([kept[0] for kept in new.kept]) == fingerprint([kept[0] for kept in old.kept])
        return not is_same or bool(epoch and self._carries_state and new.moved)

    def _read_start(self, task: StreamTask, lane: int) -> StreamPart:
        self._set_epoch(task.epoch)
        try:
            return self._load_with_retries(self._workers.submit(task, lane))
        finally:
            self.close()
            if not self._workers.count:
                self._reader.reset()

    def batches(self, epoch: int, cursor: int) -> Generator[Batch, None, None]:
        position = self.position if cursor else _start(self._loader.num_workers, self._carried_into(epoch))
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
                preview = partial(_first_data, part)
                yield Batch(samples, numbers, load, position=position, peek_next=self._peek, preview=preview)
        finally:
            self._next_pending = None
            if not self._loader.persistent_workers:
                self.close()

    def _carried_into(self, epoch: int) -> list[Any]:
        last = self.position if epoch and self._carries_state else None
        is_known = last and last["workers"] == self._loader.num_workers
        return [lane.get("moved") for lane in last["lanes"]] if last and is_known else []

    def _peek(self) -> Any:
        arrived = self._next_pending and self._workers.peek(self._next_pending)
        return _first_data(StreamPart(*arrived)) if arrived else None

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
        moved = found and found[0].moved and fingerprint(found[0].moved)
        every = self._context.peers.gather(
            "stream", [found[0].found if found else 0, problem, self.has_changed, moved]
        )
        counts, problems, changes, moves = map(list[Any], zip(*every, strict=True))
        if problem := next(filter(None, problems), None):
            raise StopTraining(HardyError.from_json(problem))
        self.has_changed = any(changes)
        if found and not self.layout.sharded and any(theirs != moves[0] for theirs in moves):
            self._carries_state = False  # Unseeded generators. All ranks must hold one and the same position.
            for lane in found[1]["lanes"]:
                lane["moved"] = None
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
        self._set_epoch(epoch)
        lanes = [_Lane(**lane) for lane in position["lanes"]]
        queues: list[deque[PendingBatch]] = [deque() for _ in lanes]
        last_seen: list[Fingerprint | None] = [None for _ in lanes]
        has_base_seed = position.get("has_base_seed", False)

        def position_now() -> dict[str, Any]:
            now: dict[str, Any] = position | {"turn": turn, "lanes": [vars(lane) for lane in lanes]}
            return now

        def top_up(index: int) -> None:
            lane, queue = lanes[index], queues[index]
            while not lane.has_ended and len(queue) < max(1, self._workers.prefetch // len(lanes)):
                task = self._task(epoch, index, lane, len(queue), has_base_seed)
                queue.append(self._workers.submit(task._replace(last_seen=last_seen[index]), index))

        for index in range(len(lanes)):
            top_up(index)
        while not all(lane.has_ended for lane in lanes):
            index, turn = turn, (turn + 1) % len(lanes)
            if lanes[index].has_ended:
                continue
            pending = queues[index].popleft()
            # For a reader that has to start over, tell what this rank has seen since the task was sent.
            lane = lanes[index]
            part = self._load_with_retries(
                pending, known=(lane.number, lane.state), last_seen=last_seen[index]
            )
            if pending.reply is not None and pending.reply.errors:
                queues[index].clear()  # They were meant for a reader that has lost its place.
            moved = part.moved if self._carries_state else None
            lanes[index] = _Lane(
                lane.number + part.found, part.state, part.has_ended, lane.carried, moved or None
            )
            last_seen[index], self.has_changed = part.last_seen, self.has_changed or part.has_changed
            top_up(index)
            if part.found:
                in_turn = (n % len(lanes) for n in range(turn, turn + len(lanes)))
                self._next_pending = next((queues[n][0] for n in in_turn if not lanes[n].has_ended), None)
                yield part, position_now()
        if self._name == "train" and any(
            lane.moved for lane in lanes
        ):  # It may count the epoch only at its end.
            self.position = position_now()

    def _set_epoch(self, epoch: int) -> None:
        """Do it here too: Hugging Face keeps the epoch in shared memory, where workers that all move it would race."""
        if self._workers.count:
            self._reader.set_epoch(epoch)

    def _key(self, epoch: int, shard: int, lane: int) -> int:
        return seeds.derive(self._context.settings.seed, self._name, epoch, shard, lane)

    def _task(self, epoch: int, index: int, lane: _Lane, steps_ahead: int, has_base_seed: bool) -> StreamTask:
        task = StreamTask(
            epoch,
            self._key(epoch, self._own.rank * self.layout.sharded, index),
            lane.number + steps_ahead * self.advance,
            self.advance,
            self._data_rank,
            self._pad,
            (lane.number, lane.state),
            base_seed(self._key(epoch, 0, 0)) if has_base_seed else None,
            lane.carried,
        )
        return task._replace(seeded_alike=self._find_seeded_alike(task) if has_base_seed else ())

    def _in_first_epoch(self, task: StreamTask, lane: int) -> StreamTask:
        if task.base_seed is None or not task.epoch:
            return task
        key = self._key(0, self._own.rank * self.layout.sharded, lane)
        return task._replace(key=key, base_seed=base_seed(self._key(0, 0, 0)))

    def _find_seeded_alike(self, task: StreamTask) -> tuple[str, ...]:
        """Ask two workers how `worker_init_fn` has left the generators. Equal ones are to shuffle alike."""
        if self._loader.worker_init_fn is None or self._workers.count < 2:
            return ()
        if self._seeded_alike is None:
            shard = self._own.rank * self.layout.sharded
            tasks = (
                task._replace(key=self._key(task.epoch, shard, lane), micro_batches=0) for lane in (0, 1)
            )
            asked = [self._workers.submit(one, lane) for lane, one in enumerate(tasks)]
            one, other = (self._answer(pending) for pending in asked)
            self._seeded_alike = tuple(name for name in one if one[name] == other[name])
        return self._seeded_alike

    def _load_with_retries(self, pending: PendingBatch, **on_retry: Any) -> StreamPart:
        return StreamPart(*self._answer(pending, **on_retry))

    def _answer(self, pending: PendingBatch, **on_retry: Any) -> Any:
        """Get a part. A stream that has raised cannot continue past the bad sample, so it is opened again."""
        context, began, outage, tries = self._context, time.monotonic(), None, 0
        while errors := (reply := self._workers.result(pending)).errors:
            error, tries = errors[0], tries + 1
            if isinstance(error.exception, HardyError):
                raise error.exception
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
            pending = self._workers.submit(pending.task._replace(**on_retry), pending.lane)
        return reply.data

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
