"""Deciding what becomes of a micro-batch that fails to load: retry, wait, drop a sample, or stop."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader

from hardy import seeds
from hardy.data.batch import Drop, plain_index
from hardy.data.order import length
from hardy.data.outage import Outage, pause, pause_before_retry
from hardy.data.sample_reader import IDLE, WHOLE_BATCH, Mode, SampleError, SampleReader, Task
from hardy.data.workers import PendingBatch, Workers
from hardy.distributed.context import RunContext
from hardy.errors import Failed
from hardy.faults.classification import Action, Classifier, choose_action
from hardy.faults.failures import ErrorKind, Failure
from hardy.faults.skip_log import SkipLog
from hardy.rundir.events import DropEvent, Event, EventKind

_PROBE_SAMPLES = 6
_MOST_IDLE_DEATHS = 5
_QUARANTINED = Failure(ErrorKind.EXCEPTION, "In quarantine: it hung or killed a loader worker")


def epoch_key(seed: int, loader_name: str, epoch: int, shard: int) -> int:
    return seeds.derive(seed, loader_name, epoch, shard)


class SampleLoader:
    """Loads the micro-batches of a map-style dataset, through its workers."""

    def __init__(
        self,
        name: str,
        loader: DataLoader[Any],
        context: RunContext,
        *,
        classify: Classifier,
        skip_log: SkipLog,
        replaces_dropped: bool,
        shard: int | None,
    ) -> None:
        """`shard` is the data-parallel rank, if its positions and indices mean nothing to the others."""
        self.reader, self._dataset = SampleReader(loader, context.settings.seed), loader.dataset
        first_key = epoch_key(context.settings.seed, name, 0, shard or 0)
        self.workers = Workers(self.reader, loader, context, lambda task, _: task._replace(key=first_key))
        self._name, self._context, self._retries = name, context, context.settings.faults.retries
        self._classify, self._skip_log = classify, skip_log
        self._replaces_dropped, self._shard = replaces_dropped, shard
        self._size = length(loader.dataset)
        self._good: deque[Any] = deque(maxlen=_PROBE_SAMPLES)
        """Indices that have loaded lately."""

    def start_epoch(self, epoch: int) -> None:
        """Set the dataset's epoch here, before a sampler asks for its length and before any worker copies it."""
        self.reader.set_epoch(epoch)
        self._size = length(self._dataset)

    def submit(self, task: Task, lane: int, pass_number: int) -> PendingBatch:
        self.reader.set_epoch(task.epoch)  # A validation may have moved a dataset that it shares.
        return self.workers.submit(self._without_dropped(task, pass_number), lane)

    def load(self, task: Task, pending: PendingBatch, pass_number: int) -> tuple[Any, Task, list[Drop]]:
        """Return the batch, the task that gave it, and the samples left out. Raises a HardyError to end the run."""
        failure_counts: defaultdict[int, int] = defaultdict(int)
        data = None
        while True:
            if (wanted := self._without_dropped(task, pass_number)) is not pending.task and (
                wanted.positions != pending.task.positions
                or repr(wanted.indices) != repr(pending.task.indices)
            ):
                pending = self.workers.submit(wanted, pending.lane)
            if not wanted.positions:
                break
            reply = self.workers.result(pending)
            if not reply.errors:
                data = reply.data
                self._good.append(wanted.indices[0])
                break
            self._handle(wanted, reply.errors, pending.lane, failure_counts, pass_number)
            pending = self.submit(task, pending.lane, pass_number)
        return data, wanted, [] if wanted is task else self._drops(task, pass_number)

    def _without_dropped(self, task: Task, pass_number: int) -> Task:
        dropped = self._skip_log.dropped(self._name, pass_number)
        if not dropped and not self._skip_log.quarantined:
            return task
        items = list(zip(task.positions, task.indices, strict=True))
        kept = [item for item in items if item[0] not in dropped and not self._is_quarantined(item[1])]
        if len(kept) == len(items):
            return task
        if self._replaces_dropped and (spares := [index for _, index in kept] or list(self._good)):
            own = dict(kept)
            kept = [(place, own.get(place, spares[place % len(spares)])) for place, _ in items]
        return task._replace(positions=[place for place, _ in kept], indices=[index for _, index in kept])

    def _is_quarantined(self, index: Any) -> bool:
        return (self._name, str(plain_index(index))) in self._skip_log.quarantined

    def _drops(self, task: Task, pass_number: int) -> list[Drop]:
        drops = []
        for offset, (position, index) in enumerate(zip(task.positions, task.indices, strict=True)):
            is_quarantined = self._is_quarantined(index)
            if is_quarantined and position not in self._skip_log.dropped(self._name, pass_number):
                self._drop(task, SampleError(offset, _QUARANTINED), pass_number)
            if dropped := self._skip_log.dropped(self._name, pass_number).get(position):
                drops.append(Drop(str(plain_index(index)), dropped.failure, is_quarantined))
        return drops

    def _handle(
        self,
        task: Task,
        errors: Sequence[SampleError],
        lane: int,
        failure_counts: dict[int, int],
        pass_number: int,
    ) -> None:
        if self._handle_worker_failure(errors, failure_counts):
            return
        if errors[0].offset == WHOLE_BATCH:
            errors = self._find_bad_samples(task, errors[0], lane, failure_counts)
        to_retry: list[SampleError] = []
        to_drop: list[SampleError] = []
        needs_outage_check = False
        for error in errors:
            position = task.positions[error.offset]
            failure_counts[position] += 1
            tries = self._tries_allowed(task, error)
            (to_retry if failure_counts[position] < tries else to_drop).append(error)
            # The last try comes between two checks of the storage, so an outage cannot be mistaken for it.
            is_near_last = tries > 0 and failure_counts[position] >= tries - 1
            needs_outage_check |= is_near_last and error.kind is not ErrorKind.UNBATCHABLE
        if needs_outage_check and self._waited_out_outage(task, errors, lane):
            failure_counts.clear()
            return
        for error in to_drop:
            self._drop(task, error, pass_number)
        for error in to_retry:
            self._record_retry(error.failure, [task.indices[error.offset]])
        if to_retry:
            pause_before_retry(self._context.activity, max(failure_counts.values()))

    def _handle_worker_failure(self, errors: Sequence[SampleError], failure_counts: dict[int, int]) -> bool:
        """Deal with a lost or unusable worker. Returns True if no sample can be to blame."""
        error = next((found for found in errors if found.kind is ErrorKind.OUT_OF_HANDLES), errors[0])
        failure, is_idle = error.failure, error.offset == IDLE
        failure_counts[IDLE] += is_idle
        if error.kind.is_fatal:
            self._record(EventKind.WORKER_REPLACED, f"{failure.summary}. Starting another.", failure)
        elif error.kind is ErrorKind.OUT_OF_HANDLES and self.workers.count:
            self.workers.resize(self.workers.count // 2)
            message = (
                f"Out of shared memory or file descriptors: {failure.summary}. Continuing with "
                f"{self.workers.count} workers. For full speed, enlarge /dev/shm or raise 'ulimit -n'."
            )
            self._record(EventKind.WORKERS_REDUCED, message, failure)
            return True
        if is_idle and failure_counts[IDLE] > (self._retries if error.exception else _MOST_IDLE_DEATHS):
            raise Failed(f"The {self._name} loader's workers cannot start.\n{failure.full_text}")
        if error.kind is ErrorKind.WORKER_INIT:
            self._record(EventKind.WORKER_REPLACED, f"worker_init_fn raised {failure.summary}.", failure)
            self.workers.stop()
        return is_idle

    def _find_bad_samples(
        self, task: Task, error: SampleError, lane: int, failure_counts: dict[int, int]
    ) -> Sequence[SampleError]:
        """Trace an error of the whole batch to its samples. Returns none if it is worth another try."""
        if error.exception is not None and choose_action(error.exception, self._classify) is Action.STOP:
            raise Failed(f"A batch of the {self._name} loader raised an error.\n{error.failure.full_text}")
        found = self.workers.result(
            self.workers.submit(task._replace(mode=Mode.FIND_UNBATCHABLE), lane)
        ).errors
        if found and found[0].offset >= 0:
            return found
        failure_counts[WHOLE_BATCH] += 1
        if failure_counts[WHOLE_BATCH] <= max(2, self._retries):
            self._record_retry(error.failure, task.indices)
            pause(self._context.activity, 0.05 * failure_counts[WHOLE_BATCH])
            return []
        summary = f"Could not be batched: {error.failure.summary}"
        failure = Failure(ErrorKind.UNBATCHABLE, summary, error.failure.traceback)
        return [SampleError(offset, failure) for offset in range(len(task.indices))]

    def _tries_allowed(self, task: Task, error: SampleError) -> int:
        """How often to try the sample. 0 means: drop it without asking whether the storage is up."""
        index = task.indices[error.offset]
        if error.exception is None:
            return {ErrorKind.HANG: 2, ErrorKind.CRASH: max(3, self._retries + 1)}.get(error.kind, 0)
        action = choose_action(error.exception, self._classify)
        if isinstance(error.exception, LookupError) and self._is_out_of_range(index):
            raise Failed(
                f"The {self._name} sampler gave index {index} at position {task.positions[error.offset]}, "
                f"but the dataset's length is {self._size}. Fix the sampler."
            )
        if action is Action.STOP:
            raise Failed(
                f"Sample {index} of the {self._name} loader raised an error.\n{error.failure.full_text}"
            )
        has_failed_before = f"{self._name}:{plain_index(index)}" in self._context.progress.bad_samples
        return 0 if action is Action.SKIP else 1 if has_failed_before else self._retries + 1

    def _is_out_of_range(self, index: Any) -> bool:
        index = plain_index(index)
        return self._size is not None and isinstance(index, int) and not -self._size <= index < self._size

    def _waited_out_outage(self, task: Task, errors: Sequence[SampleError], lane: int) -> bool:
        began, outage, error = time.monotonic(), None, errors[0]
        while not self._others_load(task, errors, lane):
            # An unmounted disk looks like missing files, and so does a wrong path.
            has_worked = self._good or (self._context.progress.step and isinstance(error.exception, OSError))
            if not error.may_be_outage and not has_worked:
                raise Failed(
                    f"No sample of the {self._name} loader can be loaded.\n{error.failure.full_text}"
                )
            outage = outage or Outage(self._context, error.failure, began)
            outage.wait()
        return outage is not None

    def _others_load(self, task: Task, errors: Sequence[SampleError], lane: int) -> bool:
        """Whether any other sample loads. They are picked at random, because recent ones may come from a cache."""
        failed = {repr(task.indices[error.offset]) for error in errors}
        probes = [*self._good, *task.indices][:_PROBE_SAMPLES]
        if self._size and isinstance(plain_index(task.indices[0]), int):
            key = seeds.derive(task.positions[0], "probe")
            probes = [seeds.at(key, number) % self._size for number in range(_PROBE_SAMPLES)] + probes[:1]
        probes = [index for index in probes if repr(index) not in failed and not self._is_quarantined(index)]
        hangs = 0
        for index in probes:
            probe = task._replace(positions=[0], indices=[index], mode=Mode.PROBE)
            if not (found := self.workers.result(self.workers.submit(probe, lane)).errors):
                self._good.append(index)
                return True
            if (hangs := hangs + (found[0].kind is ErrorKind.HANG)) == 2:
                break
        return not probes and len(failed) == 1

    def _drop(self, task: Task, error: SampleError, pass_number: int) -> None:
        index, position = plain_index(task.indices[error.offset]), task.positions[error.offset]
        failure, step = error.failure, self._context.progress.step
        if position in self._skip_log.dropped(self._name, pass_number):
            raise Failed(f"Sample {index}, which replaced a dropped one, failed too.\n{failure.full_text}")
        kind = EventKind.SAMPLE_QUARANTINED if error.kind.is_fatal else EventKind.SAMPLE_DROPPED
        what = "Quarantined" if error.kind.is_fatal else "Dropped"
        event = DropEvent.about(
            failure,
            kind,
            f"{what} {self._name} sample {index} at step {step}: {failure.summary}",
            loader=self._name,
            indices=[index],
            error_kind=failure.kind,
            summary=failure.summary,
            shard=self._shard,
            pass_number=pass_number,
            position=position,
        )
        self._context.recorder.record(event)
        self._skip_log.drop_sample(event.decision)

    def _record_retry(self, failure: Failure, indices: Sequence[Any]) -> None:
        message, listed = f"Loading failed and will be retried: {failure.summary}", plain_index(list(indices))
        event = Event.about(failure, EventKind.SAMPLE_RETRIED, message, loader=self._name, indices=listed)
        self._context.recorder.record(event, quiet=True)

    def _record(self, kind: EventKind, message: str, failure: Failure) -> None:
        self._context.recorder.record(Event.about(failure, kind, message, loader=self._name))
