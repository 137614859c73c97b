"""Launching each framework's job the way that recovers best, and watching it from outside."""

import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import psutil

RELEASE = "cbbd88b"
NO_CHECKPOINTS = f"--checkpoint-every={10**8}"

_HERE = Path(__file__).resolve().parent
_ROOT = _HERE.parents[1]
_TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--max-restarts=1000")
# torchft's servers listen on every interface, so they get a network namespace that has only loopback.
_ISOLATED = ("unshare", "--net", "--uts", *(["--map-root-user"] if os.geteuid() else []))
_LONGEST_WAIT = 300


@dataclass(frozen=True)
class Peer:
    name: str
    launcher: tuple[str, ...]
    """The command, up to `--nproc-per-node`."""
    script: Path
    restarts_all_ranks: bool = True

    def with_flag(self, flag: str) -> "Peer":
        return replace(self, name=f"{self.name} {flag}", launcher=(*self.launcher, flag))

    def under(self, *command: str) -> "Peer":
        """The same, started by a command that ends in `exec`."""
        return replace(self, launcher=(*command, *self.launcher))


HARDY = Peer("hardy run", (sys.executable, "-m", "hardy", "run"), _HERE / "hardy_job.py")
STANDBY = HARDY.with_flag("--standby")
LIGHTNING = Peer("Lightning, torchrun", _TORCHRUN, _HERE / "lightning_job.py")
ACCELERATE = Peer("Accelerate, torchrun", _TORCHRUN, _HERE / "accelerate_job.py")
TORCHFT = Peer(
    "torchft, torchrun",
    (sys.executable, str(_HERE / "torchft_launcher.py")),
    _HERE / "torchft_job.py",
    restarts_all_ranks=False,
).under(*_ISOLATED, "env", f"PYTHONPATH={_ROOT / '.venv/torchft'}")
PEERS = {
    "hardy": HARDY,
    "hardy-standby": STANDBY,
    "torchft": TORCHFT,
    "lightning": LIGHTNING,
    "accelerate": ACCELERATE,
}


@contextmanager
def released_hardy() -> Iterator[Peer]:
    """`hardy run` from the source of the last release."""
    with tempfile.TemporaryDirectory(prefix="hardy-release-") as folder:
        source = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=_ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=source, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
        yield replace(HARDY, name=f"hardy run, release {RELEASE}").under("env", f"PYTHONPATH={folder}/src")


@dataclass(frozen=True)
class Step:
    """One rank has finished one step."""

    time: float
    """When its update ended."""
    step: int
    rank: int
    pid: int
    weights: str | None = None


@dataclass(frozen=True)
class Restart:
    killed_at: float
    last: Step
    """The last step of the processes that the kill ended. A survivor may finish it just after the kill."""
    first: Step
    """The first step of those that replaced them."""

    @property
    def steps_redone(self) -> int:
        return max(0, self.last.step - self.first.step + 1)


class Job:
    def __init__(self, peer: Peer, folder: Path, ranks: int, args: Sequence[str] = ()) -> None:
        self.steps: list[Step] = []
        self.run_dir, self.launched_at = folder / "run", time.time()
        self._peer, self._ranks, self._output = peer, ranks, folder / "output.log"
        (folder / "steps.jsonl").touch()
        self._log, self._partial = (folder / "steps.jsonl").open(), ""
        self._pids: dict[int, int] = {}
        self._killed: set[int] = set()
        # Without the second, torchrun's restarts often read a dead rank's address and never recover.
        variables = {"OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        with self._output.open("a") as output:
            self.launcher = psutil.Popen(
                [*peer.launcher, f"--nproc-per-node={ranks}", peer.script, folder, *args],
                env=os.environ | variables | {"TMPDIR": str(folder)},
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def output(self) -> str:
        return self._output.read_text(errors="replace")

    def wait(self, condition: Callable[[], object], seconds: float = _LONGEST_WAIT) -> None:
        deadline = time.monotonic() + seconds
        while True:
            ended = self.launcher.poll() is not None
            self._read()
            if condition():
                return
            if ended or time.monotonic() > deadline:
                tail = self.output()[-3000:]
                raise RuntimeError(f"The job has {'ended' if ended else 'stalled'}. Its last output:\n{tail}")
            time.sleep(0.05)

    def run_until(self, moment: float) -> None:
        self.wait(lambda: time.time() >= moment, moment - time.time() + 1)

    def run_to_step(self, number: int, seconds: float = _LONGEST_WAIT) -> Step:
        """Wait until the job finishes this step for the first time, and return it."""
        self.wait(lambda: self.steps[-1].step >= number, seconds)
        return next(step for step in self.steps if step.step >= number)

    def wait_until_training(self) -> None:
        """Until every rank has finished a step since the last kill."""
        self.wait(lambda: len(set(self._pids.values()) - self._killed) == self._ranks)

    def kill_a_rank(self, choices: random.Random) -> Restart:
        """Send SIGKILL to a random rank, and wait until the job trains again."""
        before, victim = set(self._pids.values()), self._pids[choices.randrange(self._ranks)]
        self._killed = before if self._peer.restarts_all_ranks else {victim}
        known, killed_at = len(self.steps), time.time()
        os.kill(victim, signal.SIGKILL)
        self.wait_until_training()
        last = max((step for step in self.steps if step.pid in self._killed), key=lambda step: step.step)
        first = next(step for step in self.steps[known:] if step.pid not in before)
        return Restart(killed_at, last, first)

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            processes = [self.launcher, *self.launcher.children(recursive=True)]
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(processes, timeout=30)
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


def median_step_seconds(steps: Sequence[Step]) -> float:
    """The median time from the end of one step to the end of the next, on rank 0."""
    own = [step for step in steps if step.rank == 0]
    return statistics.median(b.time - a.time for a, b in pairwise(own) if a.pid == b.pid)


def verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
