"""Deciding what becomes of a micro-batch that fails to load: retry, wait, drop a sample, or stop."""

import random
from collections import defaultdict, deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

from torch.utils.data import DataLoader

from hardy import seeds
from hardy.data import probing
from hardy.data.batch import Drop, label_of, plain_index
from hardy.data.drops import Drops
from hardy.data.order import length
from hardy.data.outage import Outage, pause, pause_before_retry
from hardy.data.sample_reader import IDLE, WHOLE_BATCH, Mode, SampleError, SampleReader, Task
from hardy.data.workers import PendingBatch, Workers
from hardy.distributed.context import RunContext
from hardy.errors import Failed
from hardy.faults import patience
from hardy.faults.budget import ALWAYS_ALLOWED
from hardy.faults.classification import Action, Classifier, Origin, choose_action
from hardy.faults.failures import ErrorKind, Failure
from hardy.faults.patience import Extent
from hardy.faults.skip_log import SkipLog
from hardy.rundir.events import Event, EventKind

_MOST_IDLE_DEATHS = 5
_RECENT = 6


def epoch_key(seed: int, loader_name: str, epoch: int, shard: int) -> int:
    return seeds.derive(seed, loader_name, epoch, shard)


@dataclass
class _Trouble:
    """What has gone wrong so far with one micro-batch."""

    lane: int
    pass_number: int
    outage: Outage
    failures: defaultdict[int, int] = field(default_factory=lambda: defaultdict(int))
    """By position, or `IDLE` or `WHOLE_BATCH`."""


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
        self.drops = Drops(name, context, skip_log, shard)
        self._name, self._context, self._limits = name, context, context.settings.faults
        self._classify, self._replaces_dropped = classify, replaces_dropped
        self._size = length(loader.dataset)
        self._good: deque[Any] = deque(maxlen=_RECENT)
        """Indices that have loaded lately."""
        self._lasting: defaultdict[str, set[Extent]] = defaultdict(set)
        """The signatures of errors that waiting has not cured. Further samples are not kept waiting for them."""
        self._probe_numbers = count()

    def start_epoch(self, epoch: int) -> None:
        """Set the dataset's epoch here, before a sampler asks for its length and before any worker copies it."""
        self.reader.set_epoch(epoch)
        self._size = length(self._dataset)

    @property
    def is_quarantine_full(self) -> bool:
        """Repeated drops do not count against the budget, so this keeps the dataset from shrinking without end."""
        allowed = max(ALWAYS_ALLOWED, self._limits.max_skipped_fraction * (self._size or 0))
        return self.drops.quarantine_size >= allowed

    def submit(self, task: Task, lane: int, pass_number: int) -> PendingBatch:
        self.reader.set_epoch(task.epoch)  # A validation may have moved a dataset that it shares.
        return self._submit(self.without_dropped(task, pass_number, is_ahead=True), lane)

    def _submit(self, task: Task, lane: int) -> PendingBatch:
        if not self._replaces_dropped and (doubtful := self.drops.dropped_before(task.indices)):
            task = task._replace(doubtful=doubtful)
        return self.workers.submit(task, lane)

    def load(self, task: Task, pending: PendingBatch, pass_number: int) -> tuple[Any, Task, list[Drop]]:
        """Return the batch, the task that gave it, and the samples left out. Raises a HardyError to end the run."""
        data, trouble = None, None
        while (wanted := self.without_dropped(task, pass_number)).positions:
            if trouble is not None or not wanted.has_same_samples(pending.task):
                pending = self._submit(wanted, pending.lane)
            reply = self.workers.result(pending)
            if not reply.errors:
                for error in reply.left_out:
                    self._tries_allowed(wanted, error)  # It may be an error that stops the run.
                    self._drop(wanted, error, pass_number)
                data, wanted = (
                    reply.data,
                    self.without_dropped(task, pass_number) if reply.left_out else wanted,
                )
                self._good.extend(wanted.indices[:1])
                break
            trouble = trouble or self._new_trouble(pending.lane, pass_number)
            self._handle(wanted, reply.errors, trouble)
        if wanted is task and not self.drops.of_pass(pass_number):
            return data, task, []
        return data, wanted, self.drops.for_vote(task.positions, task.indices, pass_number)

    def _new_trouble(self, lane: int, pass_number: int) -> _Trouble:
        return _Trouble(lane, pass_number, Outage(self._context, f"Loading the {self._name} data"))

    def without_dropped(self, task: Task, pass_number: int, is_ahead: bool = False) -> Task:
        if not (
            left_out := self.drops.left_out(task.positions, task.indices, pass_number, is_ahead=is_ahead)
        ):
            return task
        items = list(zip(task.positions, task.indices, strict=True))
        kept = [item for item in items if item[0] not in left_out]
        if self._replaces_dropped and (spares := [index for _, index in kept] or list(self._good)):
            own = dict(kept)
            kept = [(place, own.get(place, spares[place % len(spares)])) for place, _ in items]
        return task._replace(positions=[place for place, _ in kept], indices=[index for _, index in kept])

    def _handle(self, task: Task, errors: Sequence[SampleError], trouble: _Trouble) -> None:
        failures = trouble.failures
        if self._handle_worker_failure(errors, failures):
            return
        if errors[0].offset == WHOLE_BATCH:
            errors = self._find_bad_samples(task, errors[0], trouble)
        to_retry: list[SampleError] = []
        to_drop: list[SampleError] = []
        in_doubt: list[SampleError] = []
        for error in errors:
            tries, failed = self._tries_allowed(task, error), failures[task.positions[error.offset]] + 1
            (to_retry if failed < tries else to_drop).append(error)
            # The last try comes between two checks of the storage, so an outage cannot be mistaken for it.
            if tries > 0 and failed >= tries - 1:
                in_doubt.append(error)
        extents = self._wait_for_outage(task, in_doubt, trouble)
        if extents is None:
            for error in in_doubt:
                failures[task.positions[error.offset]] = max(0, self._tries_allowed(task, error) - 2)
            return
        for error in errors:
            failures[task.positions[error.offset]] += 1
        for error in to_drop:
            self._drop(task, error, trouble.pass_number)
            if (signature := error.signature) in extents:
                self._lasting[signature].add(extents[signature])
        for error in to_retry:
            self._record_retry(error.failure, [task.indices[error.offset]])
        if new := [error for error in to_retry if error.signature not in self._lasting]:
            pause_before_retry(self._context.activity, max(failures.values()), new[-1].time)
        if to_retry and trouble.outage.pauses:
            self.workers.restart(trouble.lane)

    def _handle_worker_failure(self, errors: Sequence[SampleError], failures: dict[int, int]) -> bool:
        """Deal with a lost or unusable worker. Returns True if no sample can be to blame."""
        error = next((found for found in errors if found.kind is ErrorKind.OUT_OF_HANDLES), errors[0])
        failure, is_idle = error.failure, error.offset == IDLE
        failures[IDLE] += is_idle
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
        if is_idle and failures[IDLE] > (self._limits.retries if error.exception else _MOST_IDLE_DEATHS):
            raise Failed(f"The {self._name} loader's workers cannot start.\n{failure.full_text}")
        if error.kind is ErrorKind.WORKER_INIT:
            self._record(EventKind.WORKER_REPLACED, f"worker_init_fn raised {failure.summary}.", failure)
            self.workers.stop()
        return is_idle

    def _find_bad_samples(self, task: Task, error: SampleError, trouble: _Trouble) -> Sequence[SampleError]:
        """Trace an error of the whole batch to its samples. Returns none if it is worth another try."""
        if error.exception is not None and choose_action(error.exception, self._classify) is Action.STOP:
            raise Failed(f"A batch of the {self._name} loader raised an error.\n{error.failure.full_text}")
        found = self.workers.run(task._replace(mode=Mode.FIND_UNBATCHABLE), trouble.lane).errors
        if found and found[0].offset >= 0:
            return found
        trouble.failures[WHOLE_BATCH] += 1
        if (failed := trouble.failures[WHOLE_BATCH]) <= max(2, self._limits.retries):
            self._record_retry(error.failure, task.indices)
            pause(self._context.activity, 0.05 * failed)
            return []
        summary = f"Could not be batched: {error.failure.summary}"
        failure = Failure(ErrorKind.UNBATCHABLE, summary, error.failure.traceback)
        return [SampleError(offset, failure) for offset in range(len(task.indices))]

    def _tries_allowed(self, task: Task, error: SampleError) -> int:
        """How often to try the sample. 0 means: drop it without asking whether the storage is up."""
        index, retries = task.indices[error.offset], self._limits.retries
        if error.exception is None:
            return {ErrorKind.HANG: 2, ErrorKind.CRASH: max(3, retries + 1)}.get(error.kind, 0)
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
        return 0 if action is Action.SKIP or self.drops.has_failed_before(label_of(index)) else retries + 1

    def _is_out_of_range(self, index: Any) -> bool:
        index = plain_index(index)
        return self._size is not None and isinstance(index, int) and not -self._size <= index < self._size

    def _wait_for_outage(
        self, task: Task, errors: Sequence[SampleError], trouble: _Trouble
    ) -> dict[str, Extent] | None:
        """Pause and return None if any of these errors may yet pass. Otherwise return the extent of each kind."""
        failed, extents = {label_of(task.indices[error.offset]) for error in errors}, {}
        for signature, error in {error.signature: error for error in errors}.items():
            extents[signature] = extent = self._find_extent(task, error, failed, trouble)
            if self._pause_if_worthwhile(error, extent, trouble):
                return None
        return extents

    def _pause_if_worthwhile(self, error: SampleError, extent: Extent, trouble: _Trouble) -> bool:
        outage, failure, origin = trouble.outage, error.failure, error.origin
        # An unmounted disk looks like missing files, and so does a wrong path.
        has_worked = self._good or (self._context.progress.step and isinstance(error.exception, OSError))
        has_never_worked = extent is Extent.ALL and not has_worked and not error.may_be_outage
        has_had_its_time = extent in self._lasting.get(error.signature, ()) or (
            error.kind is ErrorKind.HANG and extent is Extent.FEW
        )
        seconds = patience.seconds_for_sample(origin, extent, self._limits.outage_timeout)
        if not has_never_worked and not has_had_its_time and not outage.has_lasted(seconds):
            if stop := self._context.stops.pending():
                raise stop
            outage.pause(failure, seconds)
            if outage.wants_fresh_worker:
                self.workers.restart(trouble.lane)
            return True
        if not patience.ends_the_attempt(origin, extent):
            return False
        if has_never_worked or origin is Origin.BUG:
            raise Failed(f"No sample of the {self._name} loader can be loaded.\n{failure.full_text}")
        raise outage.giving_up(failure)

    def _find_extent(
        self, task: Task, error: SampleError, failed: Container[str], trouble: _Trouble
    ) -> Extent:
        recent = [index for index in [*self._good, *task.indices] if label_of(index) not in failed]
        others = self.others(task, probing.MOST, failed, next(self._probe_numbers))
        if not recent and not others and len(task.indices) == 1:
            return Extent.FEW
        # A missing file may be one of many next time. A file that cannot be decoded is just that.
        is_routine = error.signature in self._lasting and not error.is_about_storage
        return probing.find_extent(
            error,
            partial(self._probe, task, trouble.lane),
            others,
            recent[:_RECENT],
            at_least=probing.AT_ONCE if is_routine and not trouble.outage.pauses else probing.THOROUGH,
            allowed_fraction=self._limits.max_skipped_fraction,
        )

    def others(self, task: Task, most: int, apart_from: Container[str], seed: int = 0) -> list[int]:
        """Indices from all over the dataset that are not known to be bad, if it has numbers for indices."""
        if not self._size or not isinstance(plain_index(task.indices[0]), int):
            return []
        key = seeds.derive(task.key, task.positions[0], seed, "probe")
        drawn = random.Random(key).sample(range(self._size), min(self._size, 2 * most + len(task.indices)))
        return [i for i in drawn if str(i) not in apart_from and not self.drops.has_failed_before(str(i))][
            :most
        ]

    def _probe(self, task: Task, lane: int, indices: Sequence[Any]) -> Sequence[SampleError]:
        probe = Task(task.epoch, task.key, range(len(indices)), indices, Mode.PROBE)
        return self.workers.run(probe, lane).errors

    def wait_for_storage(self, task: Task, lane: int, apart_from: Container[str], seed: int = 0) -> None:
        """Return once a few random samples load, or fail only as bad samples do."""
        trouble, others = self._new_trouble(lane, 0), self.others(task, probing.AT_ONCE, apart_from, seed)
        while others and (errors := self._probe(task, lane, others)):
            extent = self._find_extent(task, errors[0], apart_from, trouble)
            if not self._pause_if_worthwhile(errors[0], extent, trouble):
                return

    def _drop(self, task: Task, error: SampleError, pass_number: int) -> None:
        index, position, failure = task.indices[error.offset], task.positions[error.offset], error.failure
        if self.drops.is_left_out(position, pass_number):
            raise Failed(
                f"Sample {plain_index(index)}, which replaced a dropped one, failed too.\n{failure.full_text}"
            )
        self.drops.record(position, index, pass_number, failure, quarantine=error.kind.is_fatal)

    def _record_retry(self, failure: Failure, indices: Sequence[Any]) -> None:
        message, listed = f"Loading failed and will be retried: {failure.summary}", plain_index(list(indices))
        event = Event.about(failure, EventKind.SAMPLE_RETRIED, message, loader=self._name, indices=listed)
        self._context.recorder.record(event, quiet=True)

    def _record(self, kind: EventKind, message: str, failure: Failure) -> None:
        self._context.recorder.record(Event.about(failure, kind, message, loader=self._name))
