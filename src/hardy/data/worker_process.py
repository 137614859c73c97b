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
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from hardy import compat, seeds
from hardy.data.pickling import BatchPickler
from hardy.data.sample_reader import IDLE, WHOLE_BATCH, Mark, Reader, Reply, SampleError
from hardy.distributed.signals import DUMP_SIGNAL, STOP_SIGNALS
from hardy.faults.failures import ErrorKind, Failure
from hardy.system import signal_on_parent_death

STARTING = -3
"""Importing, or in `worker_init_fn`. Either may take far longer than a sample."""
OFFSET, MOVES, TASKS = range(3)
"""A worker's shared counters: where it is in its task, how often it has made progress, and its tasks so far."""


@dataclass(frozen=True)
class WorkerConfig:
    reader: Reader
    worker_id: int
    workers: int
    first_task: Any
    """Gives the seeds for `init`."""
    init: Callable[[int], None] | None
    is_forked: bool


def serve(config: WorkerConfig, pipe: Connection, stacks: Connection, counters: Any) -> None:
    # A signal to the whole job must leave the rank its workers until it has saved.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    _follow_parent(config.is_forked)
    faulthandler.enable(stacks.fileno())
    faulthandler.register(DUMP_SIGNAL, stacks.fileno())
    torch.set_num_threads(1)
    # Another thread hands each tensor over, in several exchanges. By default each waits 5 ms for the GIL.
    sys.setswitchinterval(1e-4)

    def mark(offset: int) -> None:
        counters[OFFSET] = offset
        counters[MOVES] += 1

    init_failure = _initialise(config, mark)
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
        counters[TASKS] += 1
        mark(WHOLE_BATCH)
        _set_worker_info(config, task)
        try:
            outbox.put(BatchPickler.dumps(init_failure or config.reader.read(task, mark)))  # type: ignore[arg-type]
        except Exception as error:
            outbox.put(pickle.dumps(Reply(errors=[SampleError.of(WHOLE_BATCH, error)])))


def _initialise(config: WorkerConfig, mark: Mark) -> Reply | None:
    def init(worker_id: int) -> None:
        if config.init is not None:
            mark(STARTING)
            config.init(worker_id)

    _set_worker_info(config, config.first_task)
    try:
        initialise_worker(config.first_task, config.worker_id, init)
    except Exception as error:
        return Reply(errors=[SampleError(IDLE, Failure.of(error, ErrorKind.WORKER_INIT), error)])
    return None


def initialise_worker(task: Any, worker_id: int, init: Callable[[int], None] | None) -> None:
    seeds.seed_all(seeds.at(task.key, worker_id))
    if not getattr(task, "has_release_seeds", False):
        seeds.set_initial_seed(task.worker_seed(worker_id))
    if init is not None:
        init(worker_id)


def _set_worker_info(config: WorkerConfig, task: Any) -> None:
    """Make `torch.utils.data.get_worker_info()` work as it does in a DataLoader's worker."""
    seed = task.worker_seed(config.worker_id)
    compat.set_worker_info(config.worker_id, config.workers, seed, config.reader.dataset)


def _deliver(outbox: "queue.SimpleQueue[bytes]", pipe: Connection) -> None:
    try:
        while True:
            pipe.send_bytes(outbox.get())
    finally:
        os._exit(1)  # Without this thread the worker is useless, and its death gets it replaced.


def _follow_parent(is_forked: bool) -> None:
    """Exit when the rank does. An orphan would hold the rank's sockets open, and its memory."""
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
