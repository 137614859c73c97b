"""A job and its run folder. It starts ranks as torchrun does, but never tidies up after them."""

import copy
import json
import multiprocessing
import os
import pickle
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import psutil
import torch
import torch.distributed as dist

from hardy.rundir.events import read_event_rows
from hardy.rundir.journal import read_all
from hardy.rundir.json_files import read_json
from hardy.rundir.storage import open_folder
from harness import rank as rank_module
from harness.faults import Plan
from harness.toy import DEFAULTS, Toy

TESTS = Path(__file__).parents[1]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)]))
ACCELERATOR = os.environ.get("HARDY_TEST_ACCELERATOR", "cpu")
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["harness.rank"])


def configured(base, changes):
    """`trainer__checkpoint__keep=1` and `"trainer.checkpoint.keep": 1` both set a nested key."""
    cfg = copy.deepcopy(base)
    for key, value in changes.items():
        *path, last = key.replace("__", ".").split(".")
        section = cfg
        for name in path:
            section = section.setdefault(name, {})
        section[last] = value
    return cfg


def share_gpus(rank, ranks):
    """The variables for a rank where GPUs are too few. NCCL shares a card between ranks on different hosts."""
    if not 0 < (gpus := torch.cuda.device_count()) < ranks:
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    own = visible[rank % gpus] if visible[0] else str(rank % gpus)
    over_loopback = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return over_loopback | {"CUDA_VISIBLE_DEVICES": own, "NCCL_HOSTID": f"rank{rank}"}


@dataclass
class Outcome:
    codes: list
    """Each rank's exit code in the last attempt."""
    returned: list
    log: str
    attempts: int = 1

    @property
    def code(self):
        assert len(set(self.codes)) == 1, f"The ranks ended differently: {self.codes}\n{self.log}"
        return self.codes[0]

    @property
    def states(self):
        """For each rank: weights, buffers, optimizers, other attributes, `state` and the result."""
        assert self.code == 0, self.log
        return [returned["state"] for returned in self.returned]

    @property
    def state(self):
        assert all(state == self.states[0] for state in self.states), "The ranks ended with different states."
        return self.states[0]

    @property
    def tensors(self):
        assert self.code == 0, self.log
        return self.returned[0]["tensors"]

    @property
    def result(self):
        return self.states[0]["result"]


class Attempt:
    def __init__(self, job, processes):
        self.job, self.processes = job, processes
        self.pids = [process.pid for process in processes]

    def wait(self, timeout=240):  # Beside two other test workers, compiling a tiny GPT-2 can take 2 minutes.
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(0, deadline - time.monotonic()))
        stuck = [rank for rank, process in enumerate(self.processes) if process.exitcode is None]
        if stuck:
            self.signal(signal.SIGURG)  # Their stacks go to the log.
            time.sleep(0.5)
        assert not stuck, f"Ranks {stuck} are stuck.\n{self.job.log}"
        files = [self.job.folder / f"returned-{rank}" for rank in range(len(self.processes))]
        returned = [pickle.loads(file.read_bytes()) if file.exists() else None for file in files]
        return Outcome([process.exitcode for process in self.processes], returned, self.job.log)

    def signal(self, number):
        """To every process of the job, loader workers included."""
        for pid in self.pids:
            with suppress(ProcessLookupError):
                os.killpg(pid, number)

    def survivors(self):
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getpgid(process.pid) in self.pids and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process.pid)
        return found


class Job:
    def __init__(self, folder, trainer=Toy, cfg=None, **changes):
        """`changes` are config keys. Without `cfg`, they change the toy's defaults."""
        self.folder, self.trainer = Path(folder), trainer
        self.folder.mkdir(parents=True, exist_ok=True)
        changes = {"trainer.run_dir": str(self.folder / "run"), "trainer.accelerator": ACCELERATOR} | changes
        self.cfg = configured(DEFAULTS if cfg is None else cfg, changes)
        self.plan = self.arm(())
        self._store, self._attempts = None, []

    def arm(self, faults):
        folder = self.folder / f"faults-{len(list(self.folder.glob('faults-*')))}"
        folder.mkdir()
        self.plan = Plan(tuple(faults), folder)
        return self.plan

    def start(self, ranks=1, faults=None, *, before=None, action=rank_module.fit, env=None, **changes):
        """`before()` runs in each rank first. `action(trainer)` runs instead of `fit`, and may return a value."""
        if faults is not None:
            self.arm(faults)
        for file in self.folder.glob("returned-*"):
            file.unlink()
        payload = cloudpickle.dumps((self.plan, self.trainer, configured(self.cfg, changes), before, action))
        processes = []
        for rank in range(ranks):
            environment = os.environ | (self._placement(rank, ranks) if ranks > 1 else {}) | (env or {})
            processes.append(
                _context.Process(target=rank_module.main, args=(payload, environment, self.folder, rank))
            )
            processes[-1].start()
        self._attempts.append(Attempt(self, processes))
        return self._attempts[-1]

    def _placement(self, rank, ranks):
        # One store for all attempts, with the last one's keys still in it, as under torchrun.
        self._store = self._store or dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        found = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        found |= {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": self._store.port,
            "TORCHELASTIC_USE_AGENT_STORE": True,
        }
        if self.cfg["trainer"]["accelerator"] == "cuda":
            found |= share_gpus(rank, ranks)
        return {key: str(value) for key, value in found.items()} | {"GLOO_SOCKET_IFNAME": "lo"}

    def attempt(self, ranks=1, faults=None, **options):
        """Start once, and wait. Every fault must fire."""
        outcome = self.start(ranks, faults, **options).wait()
        assert faults is None or not self.plan.unfired(), f"Never fired: {self.plan.unfired()}\n{outcome.log}"
        return outcome

    def run(self, ranks=1, faults=(), most_attempts=20, **options):
        """Start again after every crash or interruption, as a launcher or a requeue would."""
        self.arm(faults)
        for attempts in range(1, most_attempts + 1):
            outcome = self.attempt(ranks, **options)
            outcome.attempts = attempts
            if {1, 2, 130} & set(outcome.codes) or not any(outcome.codes):
                break
        assert not self.plan.unfired(), f"Never fired: {self.plan.unfired()}\n{outcome.log}"
        return outcome

    def wait_until(self, condition, timeout=60):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"Waited in vain.\n{self.log}"
            time.sleep(0.02)

    def close(self):
        for attempt in self._attempts:
            if any(process.exitcode is None for process in attempt.processes):
                attempt.signal(signal.SIGKILL)

    @property
    def run_dir(self):
        return self.cfg["trainer"]["run_dir"]

    @property
    def log(self):
        file = self.folder / "log"
        return file.read_text(errors="replace") if file.exists() else ""

    @property
    def status(self):
        return read_json(open_folder(self.run_dir), "status.json")

    def events(self, *kinds):
        found = sorted(read_event_rows(open_folder(self.run_dir)), key=lambda event: event["time"])
        return [event for event in found if not kinds or event["kind"] in kinds]

    def metric(self, name):
        """Step -> the last value recorded."""
        return {
            row["step"]: row[name] for row in read_all(open_folder(self.run_dir) / "metrics") if name in row
        }

    @property
    def checkpoints(self):
        return sorted(Path(self.run_dir).glob("checkpoints/step-*"))

    @property
    def trace(self):
        """Every micro-batch that the toy's training step saw, on any rank, in any attempt."""
        lines = [
            line for file in sorted(self.folder.glob("trace-*")) for line in file.read_text().splitlines()
        ]
        return [json.loads(line) for line in lines]

    @property
    def batches(self):
        """Step -> the indices of its global batch."""
        found = {}
        for row in self.trace:
            found.setdefault(row["step"], set()).update(row["indices"])
        return found
