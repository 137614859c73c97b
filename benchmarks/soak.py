"""A seeded storm of real faults on three ranks under `hardy run`, compared with an undisturbed run.

It passes if every fault fires, nothing hangs, no process stays behind, and the weights, buffers, optimizer,
EMA, state and every step's metrics are bit-identical. The seed fixes the faults, not the races they cause.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from hardy.rundir.events import read_event_rows
from hardy.rundir.journal import read_all
from hardy.rundir.json_files import read_json
from hardy.rundir.storage import open_folder

RANKS = 3
STEPS_BETWEEN_FAULTS = 5
PATIENCE = 120
"""Seconds without a new step or fault that count as a hang."""
STOPS = ("SIGTERM", "SIGUSR1")
TIMEOUTS = {"step_timeout": 2, "sample_timeout": 3, "stall_timeout": 5}

IN_A_STEP = ["data", "forward", "backward", "mid backward", "reduce", "update", "mid update"]
BETWEEN_STEPS = ["validation", "hook", "mid hook", "save"]
ON_RANK_0 = ["save begun", "save written", "save committed", "prune"]
AT_START = ["import", "start", "configure", "restore", "fit start"]
IN_A_RESCUE = ["rescue begun", "rescue written", "rescue committed"]

ACTIONS = {  # How often, the signal, who gets it, and whether it ends the attempt.
    "kill": (46, "SIGKILL", "rank", True),
    "kill soon": (14, "SIGALRM", "rank", True),
    "kill job": (6, "SIGKILL", "job", True),
    "kill worker": (12, "SIGKILL", "worker", False),
    "freeze": (6, "SIGSTOP", "rank", True),
    "freeze worker": (1, "SIGSTOP", "worker", False),
    "pause": (5, "SIGSTOP", "rank", False),
    "TERM": (2, "SIGTERM", "rank", True),
    "USR1": (2, "SIGUSR1", "rank", True),
    "TERM job": (2, "SIGTERM", "job", True),
    "USR1 launcher": (2, "SIGUSR1", "launcher", True),
    "kill launcher": (1, "SIGKILL", "launcher", True),
}


class SoakFailed(Exception):
    pass


def plan_faults(count, seed):
    """Each fault in training may be followed by one in the rescue, the last save or the restart it causes."""
    choices, decks, faults, step = random.Random(seed), {}, [], 0

    def deal(kind, cards):
        """Without putting back, so that even a short soak comes to most of them."""
        decks[kind] = decks.get(kind) or choices.sample(cards, len(cards))
        return decks[kind].pop()

    def add(action, places, when):
        place = deal((action, when), places)
        rank = 0 if place in ON_RANK_0 else None if when == "rescue" else choices.randrange(RANKS)
        fault = dict(zip(("signal", "victim", "is_fatal"), ACTIONS[action][1:], strict=True))
        fault |= {"number": len(faults), "action": action, "place": place, "rank": rank, "when": when}
        faults.append(fault | {"step": step, "delay": choices.uniform(0.001, 0.03)})

    while len(faults) < count:
        step += STEPS_BETWEEN_FAULTS
        action = deal("actions", [name for name, (often, *_) in ACTIONS.items() for _ in range(often)])
        add(action, IN_A_STEP + BETWEEN_STEPS + ON_RANK_0, "training")
        luck, left = choices.random(), count - len(faults)
        if action == "kill" and luck < 0.25 and left >= min(20, count // 2):
            add("kill", IN_A_RESCUE, "rescue")
        elif action in ("TERM", "USR1") and luck < 0.5 and left:
            add("kill", ["save"], "stopping")
        elif ACTIONS[action][3] and luck > 0.8 and left:
            add(deal("at start", ["kill"] * 8 + ["TERM"]), AT_START, "restart")
    return faults, step + 25


class Run:
    def __init__(self, folder, faults, steps):
        self.folder, self.faults, self.launches = folder, faults, 0
        self._run, self._fired, self._paused = open_folder(folder / "run"), {}, []
        (folder / "fired").mkdir(parents=True)
        timeouts = TIMEOUTS if faults else {}
        (folder / "plan.json").write_text(
            json.dumps({"faults": faults, "steps": steps, "timeouts": timeouts})
        )

    def finish(self):
        """Launches again whenever a scheduler would."""
        try:
            while (code := self._launch()) != 0:
                stops = [f for f in self._fired.values() if f["victim"] == "launcher" or f["signal"] in STOPS]
                if code not in (75, -signal.SIGKILL) or self.launches > len(stops):
                    raise SoakFailed(f"hardy run exited with {code}.")
        finally:
            for process in self._processes():
                with suppress(psutil.Error):
                    process.kill()
        if unfired := [fault for fault in self.faults if fault["number"] not in self._fired]:
            raise SoakFailed(f"{len(unfired)} fault(s) never fired. The first: {unfired[0]}")
        return self

    def _launch(self):
        self.launches += 1
        command = [sys.executable, "-m", "hardy", "run", f"--nproc-per-node={RANKS}"]
        command += [Path(__file__).with_name("soak_job.py"), self.folder]
        environment = os.environ | {"SOAK": str(self.folder), "GLOO_SOCKET_IFNAME": "lo"}
        with open(self.folder / "log", "ab") as log:
            launcher = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        self._wait(lambda: launcher.poll() is not None, "The job hangs")
        self._wait(lambda: not self._processes(), "Processes have outlived the launcher")
        return launcher.returncode

    def _wait(self, condition, complaint):
        news, since = None, 0.0
        while True:
            is_met = condition()
            self._follow_faults()
            if is_met:
                return
            if news != (news := (len(self._fired), read_json(self._run, "status.json").get("step"))):
                since = time.monotonic()
            if time.monotonic() - since > PATIENCE:
                left = self._processes()
                states = [(process.pid, process.status()) for process in left]
                for process in left:
                    process.send_signal(signal.SIGURG)  # Their stacks go to the log.
                time.sleep(1)
                raise SoakFailed(f"{complaint}: {states}")
            time.sleep(0.1)

    def _follow_faults(self):
        for pid in self._paused[:]:
            with suppress(psutil.NoSuchProcess):
                if psutil.Process(pid).status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                    continue
                os.kill(pid, signal.SIGCONT)
            self._paused.remove(pid)
        for file in (self.folder / "fired").iterdir():
            if int(file.name) not in self._fired:
                fault = self._fired[int(file.name)] = json.loads(file.read_text())
                self._paused += [fault["pid"]] * (fault["action"] == "pause")
                if len(self._fired) % 20 == 0:
                    print(f"{len(self._fired)} faults so far, at step {fault['step']}", flush=True)

    def _processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("SOAK") == str(self.folder):
                    found.append(process)
        return found

    def results(self):
        found = {}
        for rank in range(RANKS):
            final = json.loads((self.folder / f"final-{rank}.json").read_text())
            found |= {f"rank {rank}'s {name}": value for name, value in final.items()}
        for row in read_all(self._run / "metrics"):
            found |= {f"{name} at step {row['step']}": row[name] for name in row.keys() - {"time", "step"}}
        return found

    def summary(self):
        events = read_event_rows(self._run)
        rescues = sum(event.get("why") == "rescue" for event in events)
        attempts = max(event["attempt"] for event in events)
        return f"{attempts} attempts under {self.launches} launchers, {rescues} rescue checkpoints"


def soak(count, seed, folder):
    """Raises SoakFailed. Returns the faults."""
    faults, steps = plan_faults(count, seed)
    began = time.monotonic()
    run = Run(folder / "faults", faults, steps).finish()
    seconds = time.monotonic() - began
    stormy, calm = run.results(), Run(folder / "undisturbed", [], steps).finish().results()
    if differing := [name for name in calm | stormy if calm.get(name) != stormy.get(name)]:
        raise SoakFailed(f"{len(differing)} of {len(calm)} results differ: {', '.join(differing[:12])}")
    for key in ("action", "place"):
        print(", ".join(f"{name}: {n}" for name, n in Counter(fault[key] for fault in faults).most_common()))
    print(f"{count} faults in {steps} steps and {seconds:.0f} s: {run.summary()}.")
    print("Bit-identical to the undisturbed run, with no hang and no orphan.")
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="hardy-soak-"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the job is ended too.
    try:
        soak(args.faults, args.seed, folder)
    except SoakFailed as failure:
        sys.exit(f"FAILED: {failure}\nThe runs, their logs and the faults that fired are in {folder}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
