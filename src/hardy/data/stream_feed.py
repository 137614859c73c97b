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
from hardy.errors import Failed
from hardy.faults.verdicts import judge, may_be_outage


@dataclass
class _Lane:
    number: int = 0
    """Micro-batches consumed."""
    state: Any = None
    has_ended: bool = False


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
        self.position: Any = None
        self.advance = max(1, layout.per_step // share.ranks) if layout.sharded else layout.per_step
        self._name, self._loader, self._pad, self._around = name, loader, pad, around
        self._own, self._share = share, Share() if layout.sharded else share
        self._workers = Workers(StreamReader(loader), loader, around)
        size = None if layout.sharded and share.ranks > 1 else order.length(loader)
        self.steps_per_epoch = size and -(-size // self.advance)

    def close(self) -> None:
        self._workers.stop()

    def first_micro_batch(self) -> Any:
        """For comparing the ranks' streams. It is the same on all of them unless they are sharded."""
        task = StreamTask(0, seeds.derive(self._around.seed, "look"), 0, 1, Share(), False, (0, None))
        try:
            return [data for data, *_ in self._settle(self._workers.submit(task, 0)).kept]
        finally:
            self.close()

    def batches(self, epoch: int, cursor: int) -> Generator[Batch, None, None]:
        parts, peers = self._parts(epoch, self.position if cursor else None), self._around.peers
        position = self.position if cursor else None
        try:
            while True:
                found = peers.agree("stream", lambda: self._next(parts))
                part, position = found or (StreamPart(0, [], [], None), position)
                counts = peers.gather("stream", part.found) if self.layout.sharded else [part.found]
                if not any(counts) or (self._pad and len(set(counts)) > 1):
                    return
                samples = sum(counts) * (self._loader.batch_size or 1)
                numbers = [number for *_, numbers in part.kept for number in numbers]
                drops = self._record_drops(part, epoch, position)
                yield Batch(samples, numbers, partial(self._load, part, drops), position=position)
        finally:
            if not self._loader.persistent_workers:
                self.close()

    def _next(self, parts: Iterator[tuple[StreamPart, Any]]) -> tuple[StreamPart, Any] | None:
        try:
            return next(parts, None)
        finally:
            self._around.activity.enter("reduce")

    def _parts(self, epoch: int, position: Any) -> Iterator[tuple[StreamPart, Any]]:
        # The samples of a stream depend on the number of workers, so an epoch keeps the one it began with.
        workers = position["workers"] if position else self._loader.num_workers
        if workers != self._workers.count:
            self._workers.resize(workers)
        lanes = (
            [_Lane(**lane) for lane in position["lanes"]]
            if position
            else [_Lane() for _ in range(workers or 1)]
        )
        turn = position["turn"] if position else 0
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
            part = self._settle(queues[index].popleft())
            lanes[index] = _Lane(lanes[index].number + part.found, part.state, part.found < self.advance)
            top_up(index)
            if part.found:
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
        for number, problem in part.dropped:
            place = number * len(position["lanes"]) + position["turn"]
            drops.append(Drop(str(place), problem.cause, problem.summary))
            if place not in around.ledger.dropped[self._name, pass_number]:
                decision = {"loader": self._name, "indices": [number], "pass": pass_number, "position": place}
                decision |= {"shard": self._own.rank if self.layout.sharded else None, "cause": problem.cause}
                decision |= {"summary": problem.summary, "traceback": problem.traceback}
                message = f"Dropped sample {number} of the {self._name} stream: {problem.summary}"
                around.recorder.tell("sample_dropped", message, durable=True, **decision)
        return drops

    def _load(self, part: StreamPart, drops: list[Drop], pieces: int) -> Loaded:
        loaded = Loaded([], drops)
        for data, size, slot, numbers in part.kept:
            size = size if self._loader.batch_size or not size else count_samples(data)
            slot = slot * self._own.ranks + self._own.rank if self.layout.sharded else slot
            loaded.micro_batches.append(MicroBatch(copy.deepcopy(data), size, slot, numbers))
        return loaded


def look_into_stream(name: str, loader: DataLoader[Any], layout: Layout, around: Surroundings) -> Any:
    """This rank's first micro-batch, read as if it were alone."""
    return StreamFeed(
        name, loader, replace(layout, sharded=False), Share(), False, around
    ).first_micro_batch()
