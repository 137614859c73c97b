"""Launching each framework's job the way that recovers best, and watching it from outside."""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_TORCHRUN = ("torch.distributed.run", "--standalone", "--max-restarts=1000")
_LONGEST_WAIT = 300


@dataclass(frozen=True)
class Peer:
    name: str
    launcher: tuple[str, ...]
    """What follows `python -m`."""
    script: Path


HARDY = Peer("hardy run", ("hardy", "run"), Path(__file__).with_name("hardy_job.py"))
LIGHTNING = Peer("Lightning, torchrun", _TORCHRUN, Path(__file__).with_name("lightning_job.py"))
ACCELERATE = Peer("Accelerate, torchrun", _TORCHRUN, Path(__file__).with_name("accelerate_job.py"))
PEERS = {"hardy": HARDY, "lightning": LIGHTNING, "accelerate": ACCELERATE}


@dataclass(frozen=True)
class Step:
    """One rank has finished one step."""

    time: float
    step: int
    rank: int
    pid: int
    weights: str | None


class Job:
    def __init__(self, peer: Peer, folder: Path, ranks: int, args: Sequence[str] = ()) -> None:
        self.steps: list[Step] = []
        self._ranks, self._output = ranks, folder / "output.log"
        (folder / "steps.jsonl").touch()
        self._log, self._partial = (folder / "steps.jsonl").open(), ""
        self._pids: dict[int, int] = {}
        self._killed: set[int] = set()
        # Without the second, torchrun's restarts often read a dead rank's address and never recover.
        variables = {"OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        with self._output.open("a") as output:
            self.launcher = psutil.Popen(
                [
                    sys.executable,
                    "-m",
                    *peer.launcher,
                    f"--nproc-per-node={ranks}",
                    peer.script,
                    folder,
                    *args,
                ],
                env=os.environ | variables | {"TMPDIR": str(folder)},
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def wait(self, condition: Callable[[], object], seconds: float = _LONGEST_WAIT) -> None:
        deadline = time.monotonic() + seconds
        while True:
            ended = self.launcher.poll() is not None
            self._read()
            if condition():
                return
            if ended or time.monotonic() > deadline:
                tail = self._output.read_text()[-3000:]
                raise RuntimeError(f"The job has {'ended' if ended else 'stalled'}. Its last output:\n{tail}")
            time.sleep(0.05)

    def run_until(self, moment: float) -> None:
        self.wait(lambda: time.time() >= moment, moment - time.time() + 1)

    def wait_until_training(self) -> None:
        """Until every rank has finished a step since the last kill."""
        self.wait(lambda: len(set(self._pids.values()) - self._killed) == self._ranks)

    def kill_a_rank(self, choices: random.Random) -> float:
        """Returns when. A job that is still restarting is left alone until it trains again."""
        self.wait_until_training()
        self._killed |= set(self._pids.values())
        moment = time.time()
        os.kill(self._pids[choices.randrange(self._ranks)], signal.SIGKILL)
        return moment

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in [self.launcher, *self.launcher.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self.launcher.wait()
        self._log.close()

    def _read(self) -> None:
        *lines, self._partial = (self._partial + self._log.read()).split("\n")
        for line in lines:
            self.steps.append(step := Step(**json.loads(line)))
            self._pids[step.rank] = step.pid


@contextmanager
def running(peer: Peer, ranks: int, *args: str) -> Iterator[Job]:
    """A new job in a scratch folder, from its first step on."""
    with tempfile.TemporaryDirectory(prefix="hardy-benchmark-", ignore_cleanup_errors=True) as folder:
        job = Job(peer, Path(folder), ranks, args)
        try:
            job.wait_until_training()
            yield job
        finally:
            job.close()


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
