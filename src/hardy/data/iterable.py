"""The batches of a loader with an iterable dataset: a stream.

Each worker's stream is a lane, and the lanes take turns to supply a whole step. Unless the stream is
already sharded, every rank reads every lane and keeps its own micro-batches.
"""

import copy
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from hardy import seeds
from hardy.data import order
from hardy.data.batch import Batch, Drop, Layout, Loaded, MicroBatch, count_samples
from hardy.data.divisible import DivisibleRows, has_one_row_per_sample, select_rows
from hardy.data.drops import Drops
from hardy.data.fingerprint import Fingerprint, fingerprint
from hardy.data.sample_reader import base_seed
from hardy.data.stream_loader import Lane, StreamLoader
from hardy.data.stream_reader import StreamPart, StreamTask
from hardy.data.workers import PendingBatch
from hardy.distributed.context import RunContext
from hardy.distributed.placement import DataRank
from hardy.errors import HardyError, StopTraining, UsageError
from hardy.faults.classification import Classifier
from hardy.faults.failures import Failure
from hardy.faults.skip_log import SkipLog
from hardy.progress import Phase
from hardy.transfers import copy_for_upload

_NO_PART = StreamPart(0, [], [], None, True)


def _start(workers: int, carried: Sequence[Any] = ()) -> dict[str, Any]:
    lanes = [vars(Lane(carried=own)) for own in carried or [None] * (workers or 1)]
    return {"workers": workers, "turn": 0, "lanes": lanes, "has_base_seed": True}


def _place(number: int, position: Any) -> int:
    """A sample's place in the epoch, from its number in the lane that has just had its turn."""
    lanes: int = len(position["lanes"])
    return number * lanes + int(position["turn"] - 1) % lanes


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
        self._shard = data_rank.rank if layout.sharded else None
        self._drops = Drops(name, context, skip_log, self._shard)
        self._is_divisible = not pad and has_one_row_per_sample(loader.collate_fn, loader.batch_size)
        self._own, self._data_rank = data_rank, DataRank() if layout.sharded else data_rank
        self._stream = StreamLoader(name, loader, context, classify, data_rank.rank * layout.sharded)
        self._workers = self._stream.workers
        self._carries_state = loader.persistent_workers or not loader.num_workers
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
        self._stream.close()

    def first_micro_batch(self) -> Any:
        """Read the start of the stream. It is the same on all ranks unless their streams are sharded."""
        key = seeds.derive(self._context.settings.seed, "look")
        return _first_data(
            self._stream.look(StreamTask(0, key, 0, 1, DataRank(), False, (0, None), base_seed(key)), 0)
        )

    @property
    def has_ended(self) -> bool:
        """Whether the position is at the end of an epoch, so that a resumed run reads none of it."""
        return bool(self.position) and all(lane["has_ended"] for lane in self.position["lanes"])

    @property
    def lacks_base_seed(self) -> bool:
        """Whether the first release saved the position."""
        return bool(self.position) and "has_base_seed" not in self.position

    def depends_on_base_seed_or_earlier_epochs(self, epoch: int) -> bool:
        lane = max(0, self._workers.count - 1)  # The first worker's seed is the same either way.
        new, old = (
            self._stream.look(self._stream.task(epoch, lane, Lane(), has), lane) for has in (True, False)
        )
        is_same = fingerprint(_first_data(new)) == fingerprint(_first_data(old))
        return not is_same or bool(epoch and self._carries_state and new.moved)

    def batches(self, epoch: int, cursor: int) -> Generator[Batch, None, None]:
        position = self.position if cursor else _start(self._loader.num_workers, self._carried_into(epoch))
        parts = self._parts(epoch, position)
        try:
            while True:
                found, counts = self._next_on_all_ranks(parts)
                part, position = found or (_NO_PART, position)
                if not any(counts):
                    if any(
                        lane.get("moved") for lane in position["lanes"]
                    ):  # It may count an epoch at its end.
                        self.position = position
                    return
                if self._pad and len(set(counts)) > 1:
                    return
                samples = sum(counts) * (self._loader.batch_size or 1)
                numbers = [number for *_, numbers in part.kept for number in numbers]
                load = partial(self._load, part, epoch, position)
                preview = partial(_first_data, part)
                divide = partial(self._divide, part, epoch, position) if self._is_divisible else None
                yield Batch(
                    samples,
                    numbers,
                    load,
                    position=position,
                    peek_next=self._peek,
                    preview=preview,
                    divide=divide,
                )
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
        if found and not self.layout.sharded and moves.count(moves[0]) < len(moves):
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
        self._stream.set_epoch(epoch)
        lanes = [Lane(**lane) for lane in position["lanes"]]
        queues: list[deque[PendingBatch]] = [deque() for _ in lanes]
        last_seen: list[Fingerprint | None] = [None for _ in lanes]
        has_base_seed = position.get("has_base_seed", False)

        def position_now() -> dict[str, Any]:
            now: dict[str, Any] = position | {"turn": turn, "lanes": [vars(lane) for lane in lanes]}
            return now

        def top_up(index: int) -> None:
            lane, queue = lanes[index], queues[index]
            while not lane.has_ended and len(queue) < max(1, self._workers.prefetch // len(lanes)):
                task = self._stream.task(epoch, index, lane, has_base_seed)._replace(
                    first=lane.number + len(queue) * self.advance,
                    micro_batches=self.advance,
                    data_rank=self._data_rank,
                    pad=self._pad,
                    last_seen=last_seen[index],
                )
                queue.append(self._workers.submit(task, index))

        for index in range(len(lanes)):
            top_up(index)
        while not all(lane.has_ended for lane in lanes):
            index, turn = turn, (turn + 1) % len(lanes)
            if lanes[index].has_ended:
                continue
            pending = queues[index].popleft()
            # For a reader that has to start over, tell what this rank has seen since the task was sent.
            lane = lanes[index]
            part = self._stream.load(pending, known=(lane.number, lane.state), last_seen=last_seen[index])
            if pending.reply is not None and pending.reply.errors:
                queues[index].clear()  # They were meant for a reader that has lost its place.
            moved = part.moved if self._carries_state else None
            lanes[index] = Lane(
                lane.number + part.found, part.state, part.has_ended, lane.carried, moved or None
            )
            last_seen[index], self.has_changed = part.last_seen, self.has_changed or part.has_changed
            top_up(index)
            if part.found:
                in_turn = (n % len(lanes) for n in range(turn, turn + len(lanes)))
                self._next_pending = next((queues[n][0] for n in in_turn if not lanes[n].has_ended), None)
                yield part, position_now()
        yield _NO_PART, position_now()

    def _load(self, part: StreamPart, epoch: int, position: Any, pieces: int) -> Loaded:
        pass_number, micro_batches = self._drops.pass_number(epoch), self._micro_batches(part)
        for number, failure in part.dropped:
            if (place := _place(number, position)) not in self._drops.of_pass(pass_number):
                self._drops.record(place, number, pass_number, failure, is_stream=True)
        if not self._drops.of_pass(pass_number):
            return Loaded(micro_batches, [])
        loaded = Loaded([], [self._drop(number, position, failure) for number, failure in part.dropped])
        for micro in micro_batches:
            places = [_place(number, position) for number in micro.indices]
            known = map(self._drops.of_pass(pass_number).get, places)
            # One that the stream failed to give in an earlier attempt is here after all, and may be used.
            by_steps = {row: drop for row, drop in enumerate(known) if drop and drop.part is not None}
            loaded.drops.extend(
                self._drop(micro.indices[row], position, drop.failure, drop.part or 0)
                for row, drop in by_steps.items()
            )
            left_out = {row for row in by_steps if self._drops.is_left_out(places[row], pass_number)}
            if rows := [row for row in range(len(places)) if row not in left_out]:
                loaded.micro_batches.append(select_rows(micro, rows) if left_out else micro)
        return loaded

    def _drop(self, number: int, position: Any, failure: Failure, part: int = 0) -> Drop:
        place = _place(number, position)
        label = str(place) if self._shard is None else f"{place} of rank {self._shard}"
        return Drop(label, replace(failure, traceback=""), part=part)

    def _micro_batches(self, part: StreamPart) -> list[MicroBatch]:
        micro_batches = []
        fresh = copy_for_upload if self._context.device.type == "cuda" else copy.deepcopy
        for data, size, slot, numbers in part.kept:
            size = size if self._loader.batch_size or not size else count_samples(data)
            slot = slot * self._own.ranks + self._own.rank if self.layout.sharded else slot
            micro_batches.append(MicroBatch(fresh(data), size, slot, numbers))
        return micro_batches

    def _divide(self, part: StreamPart, epoch: int, position: Any) -> list[DivisibleRows]:
        return [
            DivisibleRows(
                micro,
                [_place(number, position) for number in micro.indices],
                self._drops,
                self._drops.pass_number(epoch),
            )
            for micro in self._load(part, epoch, position, 1).micro_batches
        ]
