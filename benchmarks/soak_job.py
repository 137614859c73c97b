"""The trainer of soak.py, with a tripwire in every phase. It takes the soak's folder as its argument."""

import copy
import errno
import hashlib
import json
import os
import random
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, Dataset

import hardy
from hardy.checkpoint.catalog import Catalog
from hardy.checkpoint.reader import Checkpoint
from hardy.checkpoint.saver import Saver
from hardy.distributed.activity import Activity
from hardy.launch.standby.rank import Standby
from hardy.snapshot import rescue, schedule
from hardy.snapshot.periodic import PeriodicSnapshots
from hardy.snapshot.slot import Slot

FOLDER = Path(sys.argv[1])
PLAN = json.loads((FOLDER / "plan.json").read_text())
RANK, RANKS, PID = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), os.getpid()
ATTEMPT = f"{os.environ['HARDY_LAUNCH_STARTED']}/{os.environ['TORCHELASTIC_RESTART_COUNT']}"

rescue.LEAST_BYTES = 0
schedule._AIMED_SHARE = sys.float_info.max  # Otherwise the checkpoints would nearly always be newer.


def is_aside(fault):
    """Not every crash has a rescue or a cold start, nor every attempt a standby. These hold up no other fault."""
    return fault["victim"] == "standby" or fault["place"].startswith(("rescue", "import", "configure"))


def standby_ranks():
    found = []
    for sibling in psutil.Process().parent().children():
        with suppress(OSError):
            found += [sibling] * (Path(f"/proc/{sibling.pid}/oom_score_adj").read_text() == "1000\n")
    return found


class Tripwires:
    """Faults fire in their order, so that no step is hit so often that hardy rightly takes it for poison."""

    def __init__(self):
        self.step = lambda: -1
        self._queue = [fault for fault in PLAN["faults"] if not is_aside(fault)]
        self._aside = [fault for fault in PLAN["faults"] if is_aside(fault)]
        self._has_waited = False
        self._last = {"step": -1, "attempt": None, "is_fatal": False}
        self._lock = threading.RLock()

    def at(self, place):
        if os.getpid() != PID:
            return
        with self._lock:
            while self._queue and (file := FOLDER / "fired" / str(self._queue[0]["number"])).exists():
                self._last = json.loads(file.read_text())
                del self._queue[0]
            waiting = self._queue[:1] + self._aside
            here = [fault for fault in waiting if fault["place"] == place and fault["rank"] in (None, RANK)]
            due = [fault for fault in here if self._is_due(fault)]
            self._aside = [fault for fault in self._aside if fault not in due or not has_fired(fault)]
            fired = [fault for fault in due if not has_fired(fault) and self._fire(fault)]
        for fault in fired:  # Outside the lock, since these block one thread and not the others.
            disturb(fault["action"])

    def await_standby(self):
        """Steps are so short that hardly any fault would find one ready. All ranks wait, which frees the cores."""
        coming = [fault for fault in self._queue[:1] + self._aside if not has_fired(fault)][:2]
        if not self._has_waited and any(f["awaits_standby"] and f["step"] <= self.step() + 3 for f in coming):
            self._has_waited, deadline = True, time.monotonic() + 1.5
            scratch = Path(os.environ["HARDY_REPORT_DIR"]).parent
            while len(list(scratch.glob("standby*/rank*.standby"))) < RANKS and time.monotonic() < deadline:
                time.sleep(0.05)

    def _is_due(self, fault):
        last, is_doomed = self._last, self._last["is_fatal"] and self._last["attempt"] == ATTEMPT
        if is_aside(fault):
            return max(self.step(), last["step"]) >= fault["step"]
        if fault["when"] == "training":
            return not is_doomed and self.step() >= max(fault["step"], last["step"] + 1)
        return not is_doomed if fault["when"] == "restart" else self.step() >= 0

    def _fire(self, fault):
        """Sends the fault's signal. Returns True if it has none, and is for this process to cause."""
        action, me = fault["action"], psutil.Process()
        workers = [child for child in me.children() if child.status() != psutil.STATUS_ZOMBIE]
        standby = standby_ranks() if "standby" in action else []
        if ("worker" in action and not workers) or ("standby" in action and not standby):
            return False
        note = fault | {"step": max(self.step(), self._last["step"]), "attempt": ATTEMPT, "pid": PID}
        draft = FOLDER / f"draft-{PID}"
        draft.write_text(json.dumps(note))
        try:
            os.link(draft, FOLDER / "fired" / str(fault["number"]))
        except FileExistsError:
            return False
        finally:
            draft.unlink()
        if action == "kill soon":  # By the kernel, so at any instruction.
            signal.setitimer(signal.ITIMER_REAL, fault["delay"])
            return False
        if fault["signal"] is None:
            return True
        server = me.parent()
        victims = {
            "rank": lambda: [me],
            "worker": lambda: workers[:1],
            "standby": lambda: [standby[fault["number"] % len(standby)]],
            "job": lambda: sorted(server.children(recursive=True), key=lambda process: process == me),
            "launcher": lambda: [server.parent()],
        }[fault["victim"]]()
        for victim in victims:
            try:
                victim.send_signal(signal.Signals[fault["signal"]])
            except psutil.NoSuchProcess:
                continue
        return False


def has_fired(fault):
    return (FOLDER / "fired" / str(fault["number"])).exists()


def set_end(name, seconds):
    draft = FOLDER / f"draft-{PID}-{name}"
    draft.touch()
    os.utime(draft, (time.time() + seconds,) * 2)
    draft.replace(FOLDER / f"{name}-until")


def lasts(name):
    with suppress(FileNotFoundError):
        return (FOLDER / f"{name}-until").stat().st_mtime > time.time()


def disturb(action):
    if "outage" in action:
        set_end(action, 1.0)
    elif "storage" in action:
        time.sleep(1.5 if action == "slow storage" else 3600)
    else:
        set_end("log-blocked", 4.0)
        with open(os.open("/proc/self/fd/1", os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
            for _ in range(3):  # The reader takes one more piece before it stops.
                while pipe.write(bytes(4096)):
                    pass
                time.sleep(0.02)
        if action == "blocked print":
            print("\0" * 8192, flush=True)


wires = Tripwires()
rescuing = threading.local()


def wire(owner, name, before, after=None):
    """`before` and `after` give the place from the call's arguments."""
    original = getattr(owner, name)

    def wired(*args, **options):
        wires.at(before(*args))
        result = original(*args, **options)
        if after:
            wires.at(after(*args))
        return result

    setattr(owner, name, wired)


def in_save(what):
    return lambda *_: f"{'rescue' if getattr(rescuing, 'now', False) else 'save'} {what}"


def in_memory(of_rescue, of_snapshot):
    return lambda *_: f"rescue {of_rescue}" if getattr(rescuing, "now", False) else f"snapshot {of_snapshot}"


wire(Activity, "enter", lambda _, phase: phase)
wire(Checkpoint, "load", lambda *_: "restore")
wire(Saver, "rescue", lambda *_: setattr(rescuing, "now", True) or "")
wire(Catalog, "mark", lambda *_: "", in_save("begun"))
wire(Catalog, "commit", in_save("written"), in_save("committed"))
wire(PeriodicSnapshots, "_reserve", lambda *_: "", lambda *_: "snapshot begun")
wire(Slot, "commit", in_memory("copied", "copied"), in_memory("in memory", "committed"))
wire(os, "fsync", lambda *_: "save fsync" if threading.current_thread().name == "hardy-save" else "")
wire(Catalog, "delete", lambda *_: "prune")


class Points(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if lasts("outage"):
            raise OSError(errno.EIO, "Input/output error")
        if index % 8 == 3 and lasts("partial outage"):
            raise TimeoutError(errno.ETIMEDOUT, "Connection timed out")
        x = torch.sin(torch.arange(8.0) * (index + 1)).reshape(2, 4)
        return x + 0.05 * (torch.randn(2, 4) + float(np.random.randn()) + random.random()), x.sum()


class Soaked(hardy.Trainer):
    def configure_model(self):
        wires.at("configure")
        layers = nn.Conv1d(2, 16, 1), nn.BatchNorm1d(16), nn.Tanh(), nn.Dropout(0.1), nn.Flatten()
        model = nn.Sequential(*layers, nn.Linear(64, 1), nn.Flatten(0))
        self.ema = copy.deepcopy(model).requires_grad_(False)
        self.state.update(hooks=0, noise=torch.zeros(()))
        return model

    def configure_optimizers(self):
        if PLAN["zero"]:
            optimizer = ZeroRedundancyOptimizer(self.model.parameters(), torch.optim.AdamW, lr=0.01)
        else:
            optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.total_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def train_dataloader(self):
        return DataLoader(Points(110), 4, shuffle=True, num_workers=1, persistent_workers=True)

    def val_dataloader(self):
        return DataLoader(Points(20), 4)

    def on_fit_start(self):
        wires.at("fit start")
        wires.step, self.first_step = lambda: self.step, self.step
        if Standby.current:
            (FOLDER / f"promoted-{ATTEMPT.replace('/', '-')}").touch()

    def training_step(self, batch):
        hidden = self.model[:3](batch[0])
        hidden.register_hook(lambda _: wires.at("mid backward"))
        return nn.functional.mse_loss(self.model[3:](hidden), batch[1])

    def validation_step(self, batch):
        return {"loss": nn.functional.mse_loss(self.ema(batch[0]), batch[1])}

    def on_after_update(self):
        self.state["noise"] += torch.rand(())
        wires.at("mid update")
        if self.step > self.first_step:  # Only then does the launcher start one.
            wires.await_standby()
        with torch.no_grad():
            for average, weight in zip(self.ema.parameters(), self.model.parameters(), strict=True):
                average.lerp_(weight, 0.1)

    def on_epoch_end(self, *_):
        self.state["hooks"] += 1
        wires.at("mid hook")

    on_epoch_start = on_validation_end = on_epoch_end


def digest(value):
    if isinstance(value, dict):
        return {str(key): digest(item) for key, item in value.items()}
    return hashlib.sha256(value.numpy().tobytes()).hexdigest() if torch.is_tensor(value) else repr(value)


if __name__ == "__main__":
    wires.at("import")
    settings = {"run_dir": str(FOLDER / "run"), "accelerator": "cpu", "max_steps": PLAN["steps"]}
    settings |= {"accumulate_grad_batches": 2, "gradient_clip_val": 1.0, "validation": {"every_steps": 4}}
    settings |= {"checkpoint": {"every_steps": 3, "monitor": "val/loss"}, "faults": PLAN["timeouts"]}
    trainer = Soaked({"trainer": settings})
    result = vars(trainer.fit()) | {"run_dir": None}
    [optimizer] = trainer.optimizers
    parts = {"model": trainer.model, "ema": trainer.ema, "optimizer": getattr(optimizer, "optim", optimizer)}
    state = {name: part.state_dict() for name, part in parts.items()} | {"state": trainer.state}
    (FOLDER / f"final-{RANK}.json").write_text(json.dumps(digest(state | {"result": result})))
