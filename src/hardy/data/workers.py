"""A loader's worker processes, each on a pipe of its own, replaced when it dies or hangs.

A DataLoader's workers share one queue, which a kill can leave half written. Their deaths are raised
from a signal handler, anywhere, and a task cannot be sent again. So hardy runs the loader's parts itself.
"""

import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from hardy import compat
from hardy.data.pipe_timeout import PipeTimeout
from hardy.data.sample_reader import IDLE, WHOLE_BATCH, Reader, Reply, SampleError
from hardy.data.worker_process import MOVES, OFFSET, STARTING, TASKS, WorkerConfig, serve
from hardy.distributed.context import RunContext
from hardy.distributed.signals import DUMP_SIGNAL
from hardy.durations import format_duration
from hardy.errors import Crashed, UsageError
from hardy.faults.classification import is_out_of_handles
from hardy.faults.failures import ErrorKind, Failure
from hardy.forks import delaying_forks
from hardy.progress import Phase
from hardy.reporting import console
from hardy.retry import attempts
from hardy.transfers import raise_if_broken, use_device

_POLL_SECONDS = 0.1
_STOP_AFTER_SECONDS = 2.0


@dataclass
class PendingBatch:
    task: Any
    lane: int
    """Tasks of one lane go to one worker."""
    reply: Reply | None = None
    pinned: Future[Any] | None = None
    serial: int = 0
    """Its number among the tasks sent to its worker; 0 while no worker has it."""


class _Worker:
    def __init__(self, context: Any, reader: Reader, number: int, count: int, task: Any, init: Any) -> None:
        self.waiting: deque[PendingBatch] = deque()
        is_forked = context.get_start_method() == "fork"
        # A fork has nothing to import. If it is slow to start, it has inherited a lock that no thread will release.
        self.counters = context.RawArray("q", [IDLE if is_forked else STARTING, 0, 0])
        self.sent = 0
        self.pipe, theirs = context.Pipe()
        self._stacks, their_stacks = context.Pipe(duplex=False)
        config = WorkerConfig(reader, number, count, task, init, is_forked)
        self.process = context.Process(
            target=serve, args=(config, theirs, their_stacks, self.counters), daemon=True
        )
        with theirs, their_stacks:
            self.process.start()

    def dump_stacks(self) -> None:
        with suppress(OSError):
            os.kill(self.process.pid, DUMP_SIGNAL)
            time.sleep(0.1)

    def end(self, gently: bool = False) -> tuple[int | None, str]:
        """End it, and return its exit code and the stacks that it dumped."""
        if gently and not self.waiting:
            with suppress(OSError):
                self.pipe.send(None)
            self.process.join(2)
        self.process.kill()
        self.process.join(2)  # One that is stuck in the kernel cannot even be killed.
        self.pipe.close()
        with self._stacks:
            stacks = (
                os.read(self._stacks.fileno(), 1 << 16).decode(errors="replace")
                if self._stacks.poll()
                else ""
            )
        return self.process.exitcode, stacks


class Workers:
    """A loader's worker processes. With a count of 0, a task runs in this process when its result is asked for."""

    def __init__(
        self,
        reader: Reader,
        loader: DataLoader[Any],
        context: RunContext,
        in_first_epoch: Callable[[Any, int], Any] | None = None,
    ) -> None:
        """`in_first_epoch` gives a task, for its lane, the seeds of epoch 0. Persistent workers start from those."""
        self.count = loader.num_workers
        self._in_first_epoch = in_first_epoch if loader.persistent_workers else None
        self._reader, self._loader, self._device = reader, loader, context.device
        self._activity, self._stops, self._limits = context.activity, context.stops, context.settings.faults
        self._multiprocessing = loader.multiprocessing_context or multiprocessing.get_context()
        self._workers: dict[int, _Worker] = {}
        self._pins = loader.pin_memory and context.device.type == "cuda"
        self._pinner: ThreadPoolExecutor | None = None
        self._pipe_timeout: PipeTimeout | None = None

    @property
    def prefetch(self) -> int:
        """How many tasks to keep under way."""
        return self.count * (self._loader.prefetch_factor or 2)

    def submit(self, task: Any, lane: int) -> PendingBatch:
        pending = PendingBatch(task, lane)
        if self.count:
            self._send(pending)
        return pending

    def result(self, pending: PendingBatch) -> Reply:
        self._activity.enter(Phase.DATA)
        while pending.reply is None:
            if not self.count:
                pending.reply = self._reader.read(pending.task, self._activity.tick)
                if pending.reply.errors:  # A dataset may use the GPU, whose fault is no sample's.
                    raise_if_broken(self._device)
                self._pin(pending)
            elif not pending.serial:
                self._send(pending)
            else:
                self._await(pending.lane % self.count)
        if self._pins:  # Whatever has arrived is pinned while the step runs.
            for number, worker in list(self._workers.items()):
                if worker.waiting and worker.pipe.poll():
                    self._receive(number)
        if pending.pinned is None:
            return pending.reply
        return pending.reply._replace(data=pending.pinned.result())

    def run(self, task: Any, lane: int) -> Reply:
        return self.result(self.submit(task, lane))

    def peek(self, pending: PendingBatch) -> Any:
        """The data that `result` will give, if a worker has sent it. A failure waits for `result`."""
        while (
            pending.reply is None and pending.serial and self._workers[pending.lane % self.count].pipe.poll()
        ):
            self._receive(pending.lane % self.count)
        if pending.reply is None or (pending.pinned is not None and pending.pinned.exception()):
            return None
        return pending.reply.data if pending.pinned is None else pending.pinned.result()

    def preview(self, pending: PendingBatch) -> Any:
        """The data that `result` will give, or None if it fails or a worker takes long. That is left for `result`."""
        if not self.count:
            return self.result(pending).data
        for _ in attempts(_STOP_AFTER_SECONDS, delay=0.002):
            if (data := self.peek(pending)) is not None or pending.reply is not None or not pending.serial:
                return data
        return None

    def resize(self, count: int) -> None:
        self.stop()
        self.count = count

    def restart(self, lane: int) -> None:
        """End this lane's worker, so that a new one gets its tasks."""
        if self.count and lane % self.count in self._workers:
            self._stop_worker(lane % self.count, gently=True)

    def stop(self) -> None:
        """End the workers. Batches that are still wanted will be sent to new ones."""
        for number in list(self._workers):
            self._stop_worker(number, gently=True)
        if self._pinner is not None:
            self._pinner.shutdown()
            self._pinner = None
        if self._pipe_timeout is not None:
            self._pipe_timeout.close()
            self._pipe_timeout = None

    def _deadline(self, worker: _Worker) -> PipeTimeout:
        self._pipe_timeout = self._pipe_timeout or PipeTimeout(
            self._limits.sample_timeout, self._activity.tick
        )
        return self._pipe_timeout.over(worker.process)

    def _stop_worker(self, number: int, gently: bool = False) -> tuple[int | None, str]:
        worker = self._workers.pop(number)
        for pending in worker.waiting:
            pending.serial = 0
        return worker.end(gently)

    def _send(self, pending: PendingBatch) -> None:
        number = pending.lane % self.count
        if number not in self._workers:
            phase = self._activity.phase
            self._activity.enter(Phase.START)
            try:
                self._workers[number] = _Worker(
                    self._multiprocessing,
                    self._reader,
                    number,
                    self.count,
                    self._in_first_epoch(pending.task, pending.lane)
                    if self._in_first_epoch
                    else pending.task,
                    self._loader.worker_init_fn,
                )
            except OSError as error:
                pending.reply = Reply(errors=[SampleError(IDLE, Failure.of(error, ErrorKind.OUT_OF_HANDLES))])
                return
            except Exception as error:
                raise UsageError(
                    f"A loader worker could not be started by '{self._multiprocessing.get_start_method()}': {error}. "
                    "Define the dataset, collate_fn and worker_init_fn at the top level of a module."
                ) from error
            finally:
                self._activity.enter(phase)
        worker = self._workers[number]
        worker.waiting.append(pending)
        pending.serial = worker.sent = worker.sent + 1
        with suppress(OSError), self._deadline(worker):  # Waiting for the reply finds out what became of it.
            worker.pipe.send(pending.task)

    def _await(self, number: int) -> None:
        """Wait for the worker's oldest task. Polls are counted, not time, which runs on in a suspension."""
        worker, limits = self._workers[number], self._limits
        moves, still, waited = worker.counters[MOVES], 0.0, 0.0
        while not worker.pipe.poll(_POLL_SECONDS) and worker.process.is_alive():
            self._activity.tick()
            waited += _POLL_SECONDS
            if waited > _STOP_AFTER_SECONDS and (error := self._stops.pending()):
                raise error
            still = still + _POLL_SECONDS if worker.counters[MOVES] == moves else 0.0
            moves = worker.counters[MOVES]
            if still > (
                limits.stall_timeout if worker.counters[OFFSET] == STARTING else limits.sample_timeout
            ):
                if console.is_blocked():  # Then it may hang in a print, which is no fault of the sample.
                    raise Crashed(
                        "A loader worker hangs, and the job's output is blocked, so print() never returns. "
                        "Check whatever reads or stores it."
                    )
                worker.dump_stacks()
                self._handle_lost_worker(number, hung_for=still)
                return
        self._receive(number)

    def _receive(self, number: int) -> None:
        worker = self._workers[number]
        try:
            if not worker.pipe.poll():
                raise EOFError
            with self._deadline(worker):
                reply = worker.pipe.recv()
        except Exception as error:
            # A batch's tensors are fetched from the worker, so its death can surface as nearly anything.
            worker.process.join(0 if is_out_of_handles(error) else 1)
            if not worker.process.is_alive():
                self._handle_lost_worker(number)
                return
            reply = Reply(errors=[SampleError.of(WHOLE_BATCH, error)])
        pending = worker.waiting.popleft()
        pending.reply = reply
        self._pin(pending)

    def _handle_lost_worker(self, number: int, hung_for: float = 0.0) -> None:
        worker = self._workers[number]
        # It may have died in a later task, and taken the replies to earlier ones with it.
        pending = next((t for t in worker.waiting if t.serial == worker.counters[TASKS]), worker.waiting[0])
        offset = max(IDLE, worker.counters[OFFSET]) if pending.serial == worker.counters[TASKS] else IDLE
        code, stacks = self._stop_worker(number)
        if hung_for:
            failure = Failure(
                ErrorKind.HANG, f"Hung for {format_duration(hung_for)} in a loader worker", stacks
            )
        else:
            how = signal.Signals(-code).name if code and code < 0 else f"exit code {code}"
            is_out_of_shm = code == -signal.SIGBUS and offset < 0
            kind = ErrorKind.OUT_OF_HANDLES if is_out_of_shm else ErrorKind.CRASH
            failure = Failure(kind, f"A loader worker died ({how})", stacks)
        pending.reply = Reply(errors=[SampleError(offset, failure)])

    def _pin(self, pending: PendingBatch) -> None:
        if self._pins and pending.reply is not None and not pending.reply.errors:
            if self._pinner is None:
                self._pinner = ThreadPoolExecutor(1, "hardy-pin")
            pending.pinned = self._pinner.submit(self._pinned, pending.reply.data)

    def _pinned(self, data: Any) -> Any:
        use_device(self._device)  # As the pool's initializer, a GPU's error would be lost.
        with delaying_forks():
            return compat.pin_memory(data)
