"""Getting the parts of a stream from its workers: under which seeds, and what to do when one fails."""

from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from hardy import seeds
from hardy.data.adapters import WrappedLoader
from hardy.data.outage import Outage, pause_before_retry
from hardy.data.sample_reader import SampleError, base_seed
from hardy.data.stream_reader import StreamPart, StreamReader, StreamTask
from hardy.data.workers import PendingBatch, Workers
from hardy.distributed.context import RunContext
from hardy.distributed.placement import DataRank
from hardy.errors import Failed, HardyError
from hardy.faults import patience
from hardy.faults.classification import Action, Classifier, Origin, choose_action
from hardy.faults.failures import ErrorKind
from hardy.faults.patience import Extent
from hardy.rundir.events import Event, EventKind


@dataclass
class Lane:
    """Where one worker's stream stands."""

    number: int = 0
    """Micro-batches consumed."""
    state: Any = None
    has_ended: bool = False
    carried: dict[str, Any] | None = None
    moved: dict[str, Any] | None = None
    """What the last epoch has left in the dataset, and what this one has so far."""


class StreamLoader:
    def __init__(
        self, name: str, loader: DataLoader[Any], context: RunContext, classify: Classifier, shard: int
    ) -> None:
        self._name, self._loader, self._context, self._classify, self._shard = (
            name,
            loader,
            context,
            classify,
            shard,
        )
        self._reader = StreamReader(loader)
        self.workers = Workers(self._reader, loader, context, self._in_first_epoch)
        self._seeded_alike: tuple[str, ...] | None = None
        self._has_worked = False

    def close(self) -> None:
        self.workers.stop()
        if isinstance(self._loader.dataset, WrappedLoader):  # That ends the loader's own workers.
            self._reader.rewind()

    def set_epoch(self, epoch: int) -> None:
        """Do it before the workers do. Hugging Face keeps the epoch in shared memory, where they would race."""
        if self.workers.count:
            self._reader.set_epoch(epoch)

    def task(self, epoch: int, index: int, lane: Lane, has_base_seed: bool) -> StreamTask:
        """A task for the lane's next micro-batch."""
        seed = base_seed(self._key(epoch, 0, 0)) if has_base_seed else None
        key, known = self._key(epoch, self._shard, index), (lane.number, lane.state)
        task = StreamTask(epoch, key, lane.number, 1, DataRank(), False, known, seed, lane.carried)
        return task._replace(seeded_alike=self._find_seeded_alike(task) if has_base_seed else ())

    def _key(self, epoch: int, shard: int, lane: int) -> int:
        return seeds.derive(self._context.settings.seed, self._name, epoch, shard, lane)

    def _in_first_epoch(self, task: StreamTask, lane: int) -> StreamTask:
        if task.base_seed is None or not task.epoch:
            return task
        return task._replace(key=self._key(0, self._shard, lane), base_seed=base_seed(self._key(0, 0, 0)))

    def _find_seeded_alike(self, task: StreamTask) -> tuple[str, ...]:
        """Ask two workers how `worker_init_fn` has left the generators. Equal ones are to shuffle alike."""
        if self._loader.worker_init_fn is None or self.workers.count < 2:
            return ()
        if self._seeded_alike is None:
            keys = (self._key(task.epoch, self._shard, lane) for lane in (0, 1))
            asked = [
                self.workers.submit(task._replace(key=key, micro_batches=0), n) for n, key in enumerate(keys)
            ]
            one, other = map(self._answer, asked)
            self._seeded_alike = tuple(name for name in one if one[name] == other[name])
        return self._seeded_alike

    def look(self, task: StreamTask, lane: int) -> StreamPart:
        """Read one part, and leave the stream as it was."""
        self.set_epoch(task.epoch)
        try:
            return self.load(self.workers.submit(task, lane))
        finally:
            self.close()
            if not self.workers.count:
                self._reader.reset()

    def load(self, pending: PendingBatch, **on_retry: Any) -> StreamPart:
        """Get a part. `on_retry` replaces fields of a task that has to be sent again."""
        return StreamPart(*self._answer(pending, **on_retry))

    def _answer(self, pending: PendingBatch, **on_retry: Any) -> Any:
        """A stream that has raised cannot continue past the bad sample, so it is opened again."""
        context, outage, tries = self._context, None, 0
        while errors := (reply := self.workers.result(pending)).errors:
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
                pause_before_retry(context.activity, tries, error.time)
            elif error.kind is ErrorKind.OUT_OF_HANDLES:
                raise Failed(
                    f"The {self._name} stream's workers are out of shared memory or file descriptors. Raise that "
                    f"limit, or lower prefetch_factor.\n{error.failure.full_text}"
                )
            elif not may_retry or not self._pause_for_outage(
                outage := outage or Outage(context, f"Reading the {self._name} stream"), error, pending.lane
            ):
                raise Failed(
                    f"The {self._name} stream keeps failing at its micro-batch {pending.task.first}, and a stream "
                    f"cannot be read past an error. Have it yield None for a bad sample.\n{error.failure.full_text}"
                )
            if error.kind is ErrorKind.WORKER_INIT:
                self.close()
            pending = self.workers.submit(pending.task._replace(**on_retry), pending.lane)
        self._has_worked = True
        return reply.data

    def _pause_for_outage(self, outage: Outage, error: SampleError, lane: int) -> bool:
        """Returns False if the error is the stream's own. No other sample can be tried, so its class has to tell."""
        has_worked = self._has_worked or (self._name == "train" and self._context.progress.step > 0)
        is_storage = (
            error.may_be_outage or error.origin is Origin.IO or (has_worked and error.is_about_storage)
        )
        origin = Origin.IO if is_storage else error.origin
        seconds = patience.seconds_for_sample(
            origin, Extent.MANY, self._context.settings.faults.outage_timeout
        )
        if is_storage and outage.has_lasted(seconds):
            raise outage.giving_up(error.failure)
        if outage.has_lasted(seconds) or not (is_storage or has_worked):
            return False
        if stop := self._context.stops.pending():
            raise stop
        outage.pause(error.failure, seconds)
        if outage.wants_fresh_worker:
            self.workers.restart(lane)
        return True
