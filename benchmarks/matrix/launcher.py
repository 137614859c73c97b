"""torchrun's restart policy for ranks forked from this process, so that no framework pays for its imports."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess

from matrix.workload import RANKS, Workload

FRUITLESS_ATTEMPTS = 3
"""So many attempts in a row that get no further are a crash loop."""
HANG_TIMEOUTS = 10
"""So many timeouts without a finished step are a hang."""


@dataclass(frozen=True)
class Ending:
    state: str
    """`finished`, `crash loop` or `hang`."""
    exit_codes: list[list[int]]
    """By attempt and rank."""
    seconds: float


def launch(
    train: Callable[[Workload], None], workload: Workload, before_restart: Callable[[], None]
) -> Ending:
    """Start again until every rank has finished. `before_restart` runs before the first restart only."""
    began, codes, furthest, fruitless, state = time.monotonic(), [], -1, 0, None
    while state is None:
        if len(codes) == 1:
            before_restart()
        ranks = _start(train, workload, workload.fault.ranks_after if codes else RANKS, attempt=len(codes))
        try:
            has_hung = _watch(ranks, workload)
        finally:
            _stop(ranks, grace=workload.timeout)
        codes.append([rank.exitcode for rank in ranks])
        reached = max((note["step"] for note in workload.notes("update")), default=-1)
        furthest, fruitless = max(furthest, reached), 0 if reached > furthest else fruitless + 1
        # Lightning exits with 0 on SIGTERM, so the exit codes alone do not tell.
        if not any(codes[-1]) and workload.notes("end"):
            state = "finished"
        elif has_hung:
            state = "hang"
        elif fruitless == FRUITLESS_ATTEMPTS:
            state = "crash loop"
    return Ending(state, codes, time.monotonic() - began)


def _start(
    train: Callable[[Workload], None], workload: Workload, size: int, attempt: int
) -> list[BaseProcess]:
    with socket.socket() as probe:  # A new store for each attempt, so none reads a dead rank's address.
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": size,
        "GROUP_RANK": 0,
        "TORCHELASTIC_RUN_ID": workload.folder.name,
        "TORCHELASTIC_RESTART_COUNT": attempt,
    }
    fork = multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=_be_rank, args=(train, workload, shared | {"RANK": rank, "LOCAL_RANK": rank}))
        for rank in range(size)
    ]
    for rank in ranks:
        rank.start()
    return ranks


def _be_rank(train: Callable[[Workload], None], workload: Workload, variables: dict[str, object]) -> None:
    os.setpgid(0, 0)  # Not a new session, which on Linux would escape `nice`.
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.chdir(workload.folder)
    tempfile.tempdir = str(workload.folder)
    log = os.open("output.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.argv = ["train.py"]
    train(workload)


def _watch(ranks: list[BaseProcess], workload: Workload) -> bool:
    """Until one rank has failed or all have ended. Returns whether they hung instead."""
    began, updates = time.time(), workload.folder / "update.jsonl"
    while None in (codes := [rank.exitcode for rank in ranks]) and not any(codes):
        last_sign = max(began, updates.stat().st_mtime if updates.exists() else 0)
        if time.time() - last_sign > HANG_TIMEOUTS * workload.timeout:
            return True
        time.sleep(0.02)
    return False


def _stop(ranks: list[BaseProcess], grace: float) -> None:
    """SIGTERM to the process group of each rank that is left, and SIGKILL after the grace."""
    deadline = time.monotonic() + grace
    for rank in ranks:
        if rank.exitcode is None:
            with suppress(ProcessLookupError):
                os.killpg(rank.pid, signal.SIGTERM)
    while any(rank.exitcode is None for rank in ranks) and time.monotonic() < deadline:
        time.sleep(0.02)
    for rank in ranks:
        with suppress(ProcessLookupError):
            os.killpg(rank.pid, signal.SIGKILL)  # Loader workers can outlive their rank.
        rank.kill()
        rank.join()
