"""What runs inside a loader worker."""

import faulthandler
import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from hardy import compat, seeds
from hardy.data.reading import IDLE, WHOLE_BATCH, Failure, Reader, Reply
from hardy.faults.verdicts import Problem
from hardy.process.signals import DUMP_SIGNAL, STOP_SIGNALS
from hardy.system import signal_on_parent_death

STARTING = -3
OFFSET, MOVES, TASKS = range(3)
"""The cells of a worker's pulse: where it is in its task, and counts of its signs of life and its tasks."""


@dataclass(frozen=True)
class Assignment:
    reader: Reader
    worker_id: int
    workers: int
    key: int
    init: Callable[[int], None] | None
    is_forked: bool


def serve(job: Assignment, pipe: Connection, stacks: Connection, pulse: Any) -> None:
    # A signal to the whole job must leave the rank its workers until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    _follow_parent(job.is_forked)
    faulthandler.enable(stacks.fileno())
    faulthandler.register(DUMP_SIGNAL, stacks.fileno())
    torch.set_num_threads(1)
    # Another thread hands each tensor over, in several exchanges. By default each waits 5 ms for the GIL.
    sys.setswitchinterval(1e-4)
    job.reader.pack = _round_trip

    def mark(offset: int) -> None:
        pulse[OFFSET] = offset
        pulse[MOVES] += 1

    unfit = _initialise(job)
    # A large reply would block until it is read, and stall the prefetching.
    outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_deliver, args=(outbox, pipe), daemon=True).start()
    while True:
        mark(IDLE)
        try:
            task = pipe.recv()
        except (EOFError, OSError):
            return
        if task is None:
            return
        pulse[TASKS] += 1
        mark(WHOLE_BATCH)
        _introduce(job, task.key)
        try:
            outbox.put(ForkingPickler.dumps(unfit or job.reader.read(task, mark)))  # type: ignore[arg-type]
        except Exception as error:
            outbox.put(pickle.dumps(Reply(failures=[Failure.of(WHOLE_BATCH, error)])))


def _initialise(job: Assignment) -> Reply | None:
    _introduce(job, job.key)
    seeds.seed_all(seeds.at(job.key, job.worker_id))
    try:
        if job.init is not None:
            job.init(job.worker_id)
    except Exception as error:
        return Reply(failures=[Failure(IDLE, "start", Problem.of(error), error)])
    return None


def _introduce(job: Assignment, key: int) -> None:
    """Make `torch.utils.data.get_worker_info()` work as it does in a DataLoader's worker."""
    seed = seeds.at(key, job.worker_id) >> 1
    compat.set_worker_info(job.worker_id, job.workers, seed, job.reader.dataset)


def _round_trip(data: Any) -> Any:
    return pickle.loads(pickle.dumps(data))


def _deliver(outbox: "queue.SimpleQueue[bytes]", pipe: Connection) -> None:
    with suppress(OSError):
        while True:
            pipe.send_bytes(outbox.get())


def _follow_parent(is_forked: bool) -> None:
    """An orphan would hold the rank's sockets open, and its memory."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    if is_forked and signal_on_parent_death(signal.SIGKILL):
        if os.getppid() != parent.pid:
            os._exit(1)
        return

    def wait() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
