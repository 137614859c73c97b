"""The batches of a loader whose dataset is a stream.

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
from hardy.data.batch import Batch, Drop, Layout, Loaded, MicroBatch, Surroundings, count_samples
from hardy.data.outage import Outage, pause
from hardy.data.plan import Share
from hardy.data.reading import Failure
from hardy.data.stream_reading import StreamPart, StreamReader, StreamTask
from hardy.data.workers import Ticket, Workers
from hardy.errors import Failed, HardyError, UsageError, pack, unpack
from hardy.faults.verdicts import judge, may_be_outage
from hardy.process.peers import Halt
from hardy.transfers import copy_for_upload


@dataclass
class _Lane:
    number: int = 0
    """Micro-batches consumed."""
    state: Any = None
    has_ended: bool = False


def _start(workers: int) -> dict[str, Any]:
    return {"workers": workers, "turn": 0, "lanes": [vars(_Lane()) for _ in range(workers or 1)]}


class StreamFeed:
    def __init__(
        self,
        name: str,
        loader: DataLoader[Any],
        layout: Layout,
        share: Share,
        pad: bool,
        around: Surroundings,
    ) -> None:
        self.layout = layout
        self.position: Any = _start(loader.num_workers)
        self.advance = max(1, layout.per_step // share.ranks) if layout.sharded else layout.per_step
        self._name, self._loader, self._pad, self._around = name, loader, pad, around
        self._own, self._share = share, Share() if layout.sharded else share
        self._reader = StreamReader(loader)
        self._workers = Workers(self._reader, loader, around)
        self._next_ticket: Ticket | None = None
        size = order.length(loader)
        # Each lane may end on a short step, and a schedule must not run out before the epoch does.
        steps = size and -(-size // self.advance) + max(0, loader.num_workers - 1)
        if layout.sharded:
            every = around.peers.gather("steps", steps)
            steps = None if None in every else max(count or 0 for count in every)
        self.steps_per_epoch = steps

    def close(self) -> None:
        self._workers.stop()

    def first_micro_batch(self) -> Any:
        """For comparing the ranks' streams. It is the same on all of them unless they are sharded."""
        task = StreamTask(0, seeds.derive(self._around.seed, "look"), 0, 1, Share(), False, (0, None))
        self._reader.set_epoch(0)
        try:
            return [data for data, *_ in self._settle(self._workers.submit(task, 0)).kept]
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
            self._next_ticket = None
            if not self._loader.persistent_workers:
                self.close()

    def _peek(self) -> Any:
        arrived = self._next_ticket and self._workers.peek(self._next_ticket)
        return next((data for data, *_ in StreamPart(*arrived).kept), None) if arrived else None

    def _next_on_all_ranks(
        self, parts: Iterator[tuple[StreamPart, Any]]
    ) -> tuple[tuple[StreamPart, Any] | None, list[int]]:
        """This rank's part and position, and the number of micro-batches from each shard."""
        found, problem = None, None
        try:
            found = next(parts, None)
        except HardyError as error:
            problem = pack(error)
        self._around.activity.enter("reduce")
        every: list[Any] = self._around.peers.gather("stream", [found[0].found if found else 0, problem])
        if problem := next((problem for _, problem in every if problem), None):
            raise Halt(unpack(problem))
        counts = [count for count, _ in every]
        if not self.layout.sharded and len(set(counts)) > 1:
            raise Halt(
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
        queues: list[deque[Ticket]] = [deque() for _ in lanes]
        shard = self._own.rank * self.layout.sharded

        def top_up(index: int) -> None:
            lane, queue = lanes[index], queues[index]
            while not lane.has_ended and len(queue) < max(1, self._workers.prefetch // len(lanes)):
                key = seeds.derive(self._around.seed, self._name, epoch, shard, index)
                first = lane.number + len(queue) * self.advance
                task = StreamTask(
                    epoch, key, first, self.advance, self._share, self._pad, (lane.number, lane.state)
                )
                queue.append(self._workers.submit(task, index))

        for index in range(len(lanes)):
            top_up(index)
        while not all(lane.has_ended for lane in lanes):
            index, turn = turn, (turn + 1) % len(lanes)
            if lanes[index].has_ended:
                continue
            ticket = queues[index].popleft()
            part = self._settle(ticket)
            if ticket.reply is not None and ticket.reply.failures:
                queues[index].clear()  # They were meant for a reader that has lost its place.
            lanes[index] = _Lane(lanes[index].number + part.found, part.state, part.has_ended)
            top_up(index)
            if part.found:
                in_turn = (n % len(lanes) for n in range(turn, turn + len(lanes)))
                self._next_ticket = next((queues[n][0] for n in in_turn if not lanes[n].has_ended), None)
                yield part, {"workers": workers, "turn": turn, "lanes": [vars(lane) for lane in lanes]}

    def _settle(self, ticket: Ticket) -> StreamPart:
        """A stream that has raised cannot go on past the bad sample. It can only be opened again."""
        around, began, outage, tries = self._around, time.monotonic(), None, 0
        while failures := (reply := self._workers.result(ticket)).failures:
            failure, tries = failures[0], tries + 1
            verdict = "retry" if failure.error is None else judge(failure.error, around.classify)
            is_outage = failure.kind == "hang" or (failure.error is not None and may_be_outage(failure.error))
            if verdict == "retry" and tries <= max(2, around.limits.retries):
                self._note_retry(failure)
                pause(around, 0.05 * 3 ** (tries - 1))
            elif verdict == "retry" and is_outage and failure.kind != "handles":
                outage = outage or Outage(around, failure.problem, began)
                outage.wait()
            elif failure.kind == "handles":
                raise Failed(
                    f"The {self._name} stream's workers are out of shared memory or file descriptors. Raise that "
                    f"limit, or lower prefetch_factor.\n{failure.problem.story}"
                )
            else:
                raise Failed(
                    f"The {self._name} stream keeps failing at its micro-batch {ticket.task.first}, and a stream "
                    f"cannot be read past an error. Have it yield None for a bad sample.\n{failure.problem.story}"
                )
            if failure.kind == "start":
                self.close()
            ticket = self._workers.submit(ticket.task, ticket.lane)
        return StreamPart(*reply.data)

    def _note_retry(self, failure: Failure) -> None:
        kind, problem = "sample_retried" if failure.kind == "error" else "worker_replaced", failure.problem
        message = f"Opening the {self._name} stream again: {problem.summary}"
        self._around.recorder.tell(
            kind, message, loader=self._name, cause=problem.cause, traceback=problem.traceback
        )

    def _record_drops(self, part: StreamPart, epoch: int, position: Any) -> list[Drop]:
        around, drops = self._around, []
        pass_number = epoch if self._name == "train" else around.progress.step
        recorded = around.ledger.dropped[self._name, pass_number]
        shard, lanes = self._own.rank if self.layout.sharded else None, len(position["lanes"])
        for number, problem in part.dropped:
            place = number * lanes + (position["turn"] - 1) % lanes
            label = str(place) if shard is None else f"{place} of rank {shard}"
            drops.append(Drop(label, problem.cause, problem.summary))
            if place not in recorded:
                recorded[place] = problem.summary
                decision = {"loader": self._name, "indices": [number], "pass": pass_number, "position": place}
                decision |= {"shard": shard, "cause": problem.cause}
                decision |= {"summary": problem.summary, "traceback": problem.traceback}
                message = f"Dropped sample {number} of the {self._name} stream: {problem.summary}"
                around.recorder.tell("sample_dropped", message, durable=True, **decision)
        return drops

    def _load(self, part: StreamPart, epoch: int, position: Any, pieces: int) -> Loaded:
        loaded = Loaded([], self._record_drops(part, epoch, position) if part.dropped else [])
        fresh = copy_for_upload if self._around.device.type == "cuda" else copy.deepcopy
        for data, size, slot, numbers in part.kept:
            size = size if self._loader.batch_size or not size else count_samples(data)
            slot = slot * self._own.ranks + self._own.rank if self.layout.sharded else slot
            loaded.micro_batches.append(MicroBatch(fresh(data), size, slot, numbers))
        return loaded


def look_into_stream(name: str, loader: DataLoader[Any], layout: Layout, around: Surroundings) -> Any:
    """This rank's first micro-batch, read as if it were alone."""
    return StreamFeed(
        name, loader, replace(layout, sharded=False), Share(), False, around
    ).first_micro_batch()
