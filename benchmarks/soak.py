"""A seeded storm of real faults on three ranks under `hardy run --standby`, compared with an undisturbed run.

It passes if every fault fires, nothing hangs, no process stays behind, no sample is dropped, and the weights,
buffers, optimizer, EMA, state and every step's metrics are bit-identical. The seed fixes the faults, not the races
they cause. With ZeRO the ranks take snapshots, and without it every rescue goes by way of memory.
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
import threading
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
IN_A_RESCUE = ["rescue copied", "rescue in memory", "rescue begun", "rescue written", "rescue committed"]
IN_A_SNAPSHOT = ["snapshot begun", "snapshot copied", "snapshot committed"]
STANDBY_SHARE = 0.6
"""Of the faults: those that wait for a standby to be ready."""

ACTIONS = {  # How often, the signal, who gets it, and whether it ends the attempt.
    "kill": (46, "SIGKILL", "rank", True),
    "kill soon": (14, "SIGALRM", "rank", True),
    "kill job": (6, "SIGKILL", "job", True),
    "kill standby": (8, "SIGKILL", "standby", False),
    "kill worker": (12, "SIGKILL", "worker", False),
    "freeze": (6, "SIGSTOP", "rank", True),
    "freeze worker": (1, "SIGSTOP", "worker", False),
    "pause": (5, "SIGSTOP", "rank", False),
    "TERM": (2, "SIGTERM", "rank", True),
    "USR1": (2, "SIGUSR1", "rank", True),
    "TERM job": (2, "SIGTERM", "job", True),
    "USR1 launcher": (2, "SIGUSR1", "launcher", True),
    "kill launcher": (1, "SIGKILL", "launcher", True),
    "outage": (4, None, "data", False),
    "partial outage": (4, None, "data", False),
    "slow storage": (3, None, "storage", False),
    "stuck storage": (2, None, "storage", True),
    "blocked log": (3, None, "log", False),
    "blocked print": (1, None, "log", False),
}
OUTSIDE_SHARE = 0.1
"""Of the faults: a SIGKILL from outside the job, to a rank or a worker, at a random time."""
LONGEST_DELAY = 3.0
DECISIONS = ("sample_dropped", "sample_quarantined", "step_skipped", "step_split")


class SoakFailed(Exception):
    pass


def plan_faults(count, seed, zero):
    """Each fault in training may be followed by one in the rescue, the last save or the restart it causes."""
    choices, decks, faults, step = random.Random(seed), {}, [], 0

    def deal(kind, cards):
        """Without putting back, so that even a short soak comes to most of them."""
        decks[kind] = decks.get(kind) or choices.sample(cards, len(cards))
        return decks[kind].pop()

    def add(action, places, when):
        place = deal((action, when, len(places)), places)
        rank = (
            0
            if place in [*ON_RANK_0, "save fsync"]
            else None
            if when == "rescue"
            else choices.randrange(RANKS)
        )
        fault = dict(zip(("signal", "victim", "is_fatal"), ACTIONS[action][1:], strict=True))
        fault |= {"number": len(faults), "action": action, "place": place, "rank": rank, "when": when}
        fault |= {"step": step, "awaits_standby": choices.random() < STANDBY_SHARE}
        faults.append(fault | {"delay": choices.uniform(0.001, 0.03)})

    while len(faults) < count:
        step += STEPS_BETWEEN_FAULTS
        action = deal("actions", [name for name, (often, *_) in ACTIONS.items() for _ in range(often)])
        # Some faults need a later rescue or standby to strike.
        has_time = count - len(faults) > min(20, count // 2)
        action = "kill worker" if action == "kill standby" and not has_time else action
        places = {"storage": ["save fsync"], "log": IN_A_STEP, "standby": IN_A_STEP}.get(ACTIONS[action][2])
        add(action, places or IN_A_STEP + BETWEEN_STEPS + ON_RANK_0 + IN_A_SNAPSHOT * 2 * zero, "training")
        luck, left = choices.random(), count - len(faults)
        if action == "kill" and not zero and luck < 0.25 and has_time:
            add("kill", IN_A_RESCUE, "rescue")
        elif action in ("TERM", "USR1") and luck < 0.5 and left:
            add("kill", ["save"], "stopping")
        elif ACTIONS[action][3] and luck > 0.8 and left:
            add(deal("at start", ["kill"] * 8 + ["TERM"]), AT_START if has_time else ["start"], "restart")
    return faults, step + 25


class OutsideKiller:
    """Strikes a random time after some of the planned faults, wherever the job is by then."""

    def __init__(self, count, planned, seed):
        self._choices = random.Random(f"outside {seed}")
        self._after = sorted(self._choices.sample(range(planned * 9 // 10), count))
        self._at, self.count, self.strikes = None, count, 0

    def poll(self, fired, launcher):
        if self._at is None and self.strikes < self.count and fired > self._after[self.strikes]:
            self._at = time.monotonic() + self._choices.uniform(0, LONGEST_DELAY)
        if self._at is not None and time.monotonic() > self._at:
            with suppress(psutil.Error, IndexError):  # Between two attempts it waits for the next.
                servers = psutil.Process(launcher.pid).children()
                victims = [victim for server in servers for victim in server.children(recursive=True)]
                self._choices.choice([v for v in victims if v.status() != psutil.STATUS_ZOMBIE]).kill()
                self._at, self.strikes = None, self.strikes + 1


def copy_log(pipe, folder):
    """Reads the job's output, except while a fault has blocked it."""
    with open(pipe, "rb", buffering=0) as source, open(folder / "log", "ab", buffering=0) as log:
        while data := source.read(1 << 16):
            log.write(data.replace(b"\0", b""))
            with suppress(FileNotFoundError):
                time.sleep(max(0, (folder / "log-blocked-until").stat().st_mtime - time.time()))


class Run:
    def __init__(self, folder, faults, steps, zero, killer):
        self._killer = killer
        self.folder, self.faults, self.launches = folder, faults, 0
        self._run, self._fired, self._paused = open_folder(folder / "run"), {}, []
        (folder / "fired").mkdir(parents=True)
        timeouts = TIMEOUTS if faults else {}
        (folder / "plan.json").write_text(
            json.dumps({"faults": faults, "steps": steps, "timeouts": timeouts, "zero": zero})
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
        if self._killer.strikes < self._killer.count:
            raise SoakFailed(
                f"The run ended after {self._killer.strikes} of {self._killer.count} outside kills."
            )
        if lost := [event for event in read_event_rows(self._run) if event["kind"] in DECISIONS]:
            raise SoakFailed(
                f"Healthy samples were lost {len(lost)} time(s). The first: {lost[0]['message']}"
            )
        return self

    def _launch(self):
        self.launches += 1
        command = [sys.executable, "-m", "hardy", "run", f"--nproc-per-node={RANKS}"]
        command += ["--standby" if self.faults else "--no-snapshots"]
        command += [Path(__file__).with_name("soak_job.py"), self.folder]
        environment = os.environ | {"SOAK": str(self.folder), "GLOO_SOCKET_IFNAME": "lo"}
        reading, writing = os.pipe()
        threading.Thread(target=copy_log, args=(reading, self.folder), daemon=True).start()
        with open(writing, "wb") as log:
            launcher = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

        def has_ended():
            self._killer.poll(len(self._fired), launcher)
            return launcher.poll() is not None

        self._wait(has_ended, "The job hangs")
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
        waits = sum(event["kind"] == "outage" for event in events)
        from_memory = sum(bool(event.get("snapshot")) for event in events)
        promoted = len(list(self.folder.glob("promoted-*")))
        if not (from_memory and promoted):
            raise SoakFailed(
                f"{from_memory} attempts resumed from a snapshot, and {promoted} were a standby."
            )
        return (
            f"{attempts} attempts under {self.launches} launchers: {promoted} were a standby, and {from_memory} "
            f"resumed from a snapshot. {rescues} rescue checkpoints, {waits} waits for data"
        )


def soak(count, seed, zero, folder):
    """Raises SoakFailed. Returns the faults."""
    outside = int(OUTSIDE_SHARE * count)
    faults, steps = plan_faults(count - outside, seed, zero)
    began = time.monotonic()
    run = Run(folder / "faults", faults, steps, zero, OutsideKiller(outside, len(faults), seed)).finish()
    seconds = time.monotonic() - began
    stormy, calm = (
        run.results(),
        Run(folder / "undisturbed", [], steps, zero, OutsideKiller(0, 0, seed)).finish().results(),
    )
    if differing := [name for name in calm | stormy if calm.get(name) != stormy.get(name)]:
        raise SoakFailed(f"{len(differing)} of {len(calm)} results differ: {', '.join(differing[:12])}")
    for key in ("action", "place"):
        print(", ".join(f"{name}: {n}" for name, n in Counter(fault[key] for fault in faults).most_common()))
    print(f"{count} faults, {outside} of them kills from outside, in {steps} steps and {seconds:.0f} s.")
    print(f"{run.summary()}.")
    print("Bit-identical to the undisturbed run, with no hang, no orphan and no sample dropped.")
    return faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--optimizer", choices=["plain", "zero"], default="zero")
    args = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="hardy-soak-"))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the job is ended too.
    try:
        soak(args.faults, args.seed, args.optimizer == "zero", folder)
    except SoakFailed as failure:
        sys.exit(f"FAILED: {failure}\nThe runs, their logs and the faults that fired are in {folder}.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
