"""A loader's worker processes, each on a pipe of its own, replaced when it dies or hangs.

A DataLoader's workers share one queue, which a kill can leave half written. Their deaths are raised
from a signal handler, anywhere, and a task cannot be sent again. So hardy runs the loader's parts itself.
"""

import multiprocessing
import os
import signal
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from hardy import compat
from hardy.data.batch import Surroundings
from hardy.data.reading import IDLE, WHOLE_BATCH, Failure, Reader, Reply
from hardy.data.sentry import Sentry
from hardy.data.worker_process import MOVES, OFFSET, STARTING, TASKS, Assignment, serve
from hardy.errors import UsageError
from hardy.faults.verdicts import Problem, is_out_of_handles
from hardy.process.signals import DUMP_SIGNAL
from hardy.text import span
from hardy.transfers import raise_if_broken, use_device

_POLL_SECONDS = 0.1
_STOP_AFTER_SECONDS = 2.0


@dataclass
class Ticket:
    task: Any
    lane: int
    """Tasks of one lane go to one worker."""
    reply: Reply | None = None
    pinned: Future[Any] | None = None
    serial: int = 0
    """Its number among the tasks sent to its worker; 0 while no worker has it."""


class _Worker:
    def __init__(self, context: Any, reader: Reader, number: int, count: int, key: int, init: Any) -> None:
        self.waiting: deque[Ticket] = deque()
        self.pulse = context.RawArray("q", [STARTING, 0, 0])
        self.sent = 0
        self.pipe, theirs = context.Pipe()
        self._stacks, their_stacks = context.Pipe(duplex=False)
        job = Assignment(reader, number, count, key, init, context.get_start_method() == "fork")
        self.process = context.Process(
            target=serve, args=(job, theirs, their_stacks, self.pulse), daemon=True
        )
        with theirs, their_stacks:
            self.process.start()

    def dump_stacks(self) -> None:
        with suppress(OSError):
            os.kill(self.process.pid, DUMP_SIGNAL)
            time.sleep(0.1)

    def end(self, gently: bool = False) -> tuple[int | None, str]:
        """Returns its exit code, and the stacks that it dumped."""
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
    """With a count of 0, a task runs in this process when its result is asked for."""

    def __init__(self, reader: Reader, loader: DataLoader[Any], around: Surroundings) -> None:
        self.count = loader.num_workers
        self._reader, self._loader, self._around = reader, loader, around
        self._context = loader.multiprocessing_context or multiprocessing.get_context()
        self._workers: dict[int, _Worker] = {}
        self._pins = loader.pin_memory and around.device.type == "cuda"
        self._pinner: ThreadPoolExecutor | None = None
        self._sentry: Sentry | None = None

    @property
    def prefetch(self) -> int:
        """How many tasks to keep under way."""
        return self.count * (self._loader.prefetch_factor or 2)

    def submit(self, task: Any, lane: int) -> Ticket:
        ticket = Ticket(task, lane)
        if self.count:
            self._send(ticket)
        return ticket

    def result(self, ticket: Ticket) -> Reply:
        self._around.activity.enter("data")
        while ticket.reply is None:
            if not self.count:
                ticket.reply = self._reader.read(ticket.task, self._around.activity.tick)
                if ticket.reply.failures:  # A dataset may use the GPU, whose fault is no sample's.
                    raise_if_broken(self._around.device)
                self._pin(ticket)
            elif not ticket.serial:
                self._send(ticket)
            else:
                self._await(ticket.lane % self.count)
        if self._pins:  # Whatever has arrived is pinned while the step runs.
            for number, worker in list(self._workers.items()):
                if worker.waiting and worker.pipe.poll():
                    self._receive(number)
        return ticket.reply if ticket.pinned is None else Reply(ticket.pinned.result())

    def peek(self, ticket: Ticket) -> Any:
        """The data that `result` will give, if a worker has sent it. A failure waits for `result`."""
        while ticket.reply is None and ticket.serial and self._workers[ticket.lane % self.count].pipe.poll():
            self._receive(ticket.lane % self.count)
        if ticket.reply is None or (ticket.pinned is not None and ticket.pinned.exception()):
            return None
        return ticket.reply.data if ticket.pinned is None else ticket.pinned.result()

    def resize(self, count: int) -> None:
        self.stop()
        self.count = count

    def stop(self) -> None:
        """Tickets that are still wanted will be sent again."""
        for number in list(self._workers):
            self._retire(number, gently=True)
        if self._pinner is not None:
            self._pinner.shutdown()
            self._pinner = None
        if self._sentry is not None:
            self._sentry.close()
            self._sentry = None

    def _deadline(self, worker: _Worker) -> Sentry:
        self._sentry = self._sentry or Sentry(self._around.limits.sample_timeout, self._around.activity.tick)
        return self._sentry.over(worker.process)

    def _retire(self, number: int, gently: bool = False) -> tuple[int | None, str]:
        worker = self._workers.pop(number)
        for ticket in worker.waiting:
            ticket.serial = 0
        return worker.end(gently)

    def _send(self, ticket: Ticket) -> None:
        number = ticket.lane % self.count
        if number not in self._workers:
            phase = self._around.activity.phase
            self._around.activity.enter("start")
            try:
                self._workers[number] = _Worker(
                    self._context,
                    self._reader,
                    number,
                    self.count,
                    ticket.task.key,
                    self._loader.worker_init_fn,
                )
            except OSError as error:
                ticket.reply = Reply(failures=[Failure(IDLE, "handles", Problem.of(error))])
                return
            except Exception as error:
                raise UsageError(
                    f"A loader worker could not be started by '{self._context.get_start_method()}': {error}. "
                    "Define the dataset, collate_fn and worker_init_fn at the top level of a module."
                ) from error
            finally:
                self._around.activity.enter(phase)
        worker = self._workers[number]
        worker.waiting.append(ticket)
        ticket.serial = worker.sent = worker.sent + 1
        with suppress(OSError), self._deadline(worker):  # Waiting for the reply finds out what became of it.
            worker.pipe.send(ticket.task)

    def _await(self, number: int) -> None:
        """Settle the worker's oldest ticket. Polls are counted, not time, which runs on in a suspension."""
        worker, limits = self._workers[number], self._around.limits
        moves, still, waited = worker.pulse[MOVES], 0.0, 0.0
        while not worker.pipe.poll(_POLL_SECONDS) and worker.process.is_alive():
            self._around.activity.tick()
            waited += _POLL_SECONDS
            if waited > _STOP_AFTER_SECONDS and (ending := self._around.stop_request()):
                raise ending
            still = still + _POLL_SECONDS if worker.pulse[MOVES] == moves else 0.0
            moves = worker.pulse[MOVES]
            if still > (limits.stall_timeout if worker.pulse[OFFSET] == STARTING else limits.sample_timeout):
                worker.dump_stacks()
                self._lose(number, hung_for=still)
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
                self._lose(number)
                return
            reply = Reply(failures=[Failure.of(WHOLE_BATCH, error)])
        ticket = worker.waiting.popleft()
        ticket.reply = reply
        self._pin(ticket)

    def _lose(self, number: int, hung_for: float = 0.0) -> None:
        worker = self._workers[number]
        # It may have died in a later task, and taken the replies to earlier ones with it.
        ticket = next((t for t in worker.waiting if t.serial == worker.pulse[TASKS]), worker.waiting[0])
        offset = max(IDLE, worker.pulse[OFFSET]) if ticket.serial == worker.pulse[TASKS] else IDLE
        code, stacks = self._retire(number)
        if hung_for:
            failure = Failure(
                offset, "hang", Problem(f"Hung for {span(hung_for)} in a loader worker", stacks)
            )
        else:
            how = signal.Signals(-code).name if code and code < 0 else f"exit code {code}"
            is_shm = how == "SIGBUS" and offset < 0
            failure = Failure(
                offset, "handles" if is_shm else "crash", Problem(f"A loader worker died ({how})", stacks)
            )
        ticket.reply = Reply(failures=[failure])

    def _pin(self, ticket: Ticket) -> None:
        if self._pins and ticket.reply is not None and not ticket.reply.failures:
            if self._pinner is None:
                self._pinner = ThreadPoolExecutor(1, "hardy-pin")
            ticket.pinned = self._pinner.submit(self._pinned, ticket.reply.data)

    def _pinned(self, data: Any) -> Any:
        use_device(self._around.device)  # As the pool's initializer, a GPU's error would be lost.
        return compat.pin_memory(data)
