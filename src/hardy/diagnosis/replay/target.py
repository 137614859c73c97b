"""Choosing what to replay, from the run's record. It imports no torch."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hardy.config.credentials import HIDDEN
from hardy.errors import UsageError
from hardy.launch.flags import Program, parse_flags
from hardy.record.history import read_attempts, read_events, read_json
from hardy.record.journal import Row
from hardy.record.liveness import is_alive
from hardy.storage import Folder
from hardy.text import some

DROPS = ("sample_dropped", "sample_quarantined")
_LASTING = (*DROPS, "step_skipped", "failed")
_PASSING = ("sample_retried", "step_retried", "step_split")


@dataclass(frozen=True)
class Target:
    run: Folder
    step: int
    loader: str
    ranks: int
    is_sharded: bool
    faults: tuple[Row, ...]
    """What the run recorded about this step and loader."""

    def samples(self, *kinds: str, rank: int | None = None) -> list[Any]:
        chosen = (f for f in self.faults if (not kinds or f["kind"] in kinds) and rank in (None, f["rank"]))
        return [index for fault in chosen for index in fault.get("indices") or ()]


class Record:
    def __init__(self, run: Folder) -> None:
        self._run, self._status = run, read_json(run, "status.json")
        self._events = sorted(read_events(run), key=lambda event: (event["attempt"], event["time"]))
        self._starts = {event["attempt"]: event for event in self._events if event["kind"] == "start"}
        self.faults = sorted(self._find_faults(), key=lambda fault: (fault["attempt"], fault["step"]))

    def _find_faults(self) -> list[Row]:
        faults = [event for event in self._events if event["kind"] in _LASTING + _PASSING]
        reached = {fault["attempt"]: fault["step"] for fault in faults}
        # An attempt that is still running has no end either.
        ended = self._status.get("attempt", 0) + 1 - self._is_running()
        for attempt in read_attempts(self._run, self._events, ended):
            kind, step = "died", attempt.died_in_step
            if attempt.state == "failed" and attempt.number in self._starts:
                kind, step = "failed", attempt.ended_at_step
            if step is not None and (kind == "died" or reached.get(attempt.number, -1) < step):
                fault = {"kind": kind, "attempt": attempt.number, "step": step, "rank": None}
                faults.append(fault | {"loader": "train", "message": attempt.reason})
        return faults

    def _is_running(self) -> bool:
        return self._status.get("state") == "running" and is_alive(self._status.get("owner") or {}) is True

    def target(self, step: int | None, loader: str | None, number: int | None) -> Target:
        """`number` counts the faults from 1. With neither it nor a step: the latest fault."""
        if not self._starts:
            raise UsageError(f"{self._run} never began to train. See: hardy status {self._run}")
        if step is None:
            fault = self._latest(loader) if number is None else self._numbered(number)
            step, loader, attempt = fault["step"], fault["loader"], fault["attempt"]
        else:
            loader = loader or "train"
            attempt = self._attempt_at(step, loader)
        start = self._starts.get(attempt) or self._starts[max(self._starts)]
        alike = {n for n, other in self._starts.items() if other["world_size"] == start["world_size"]}
        faults = [
            f for f in self.faults if (f["step"], f["loader"]) == (step, loader) and f["attempt"] in alike
        ]
        is_sharded = any(
            event["attempt"] in alike | (set(range(max(alike))) - self._starts.keys())
            and event["message"].startswith(f"The {loader} loader differs between ranks")
            for event in self._events
            if event["kind"] == "notice"
        )
        return Target(self._run, step, loader, start["world_size"], is_sharded, tuple(faults))

    def _latest(self, loader: str | None) -> Row:
        faults = [fault for fault in self.faults if loader in (None, fault["loader"])]
        if not faults:
            where = f" in the loader '{loader}'" if loader else ""
            raise UsageError(f"{self._run} has recorded no fault{where}. Name a batch with --step N.")
        return ([fault for fault in faults if fault["kind"] in _LASTING] or faults)[-1]

    def _numbered(self, number: int) -> Row:
        if not 1 <= number <= len(self.faults):
            raise UsageError(
                f"There is no fault {number}: the run has {len(self.faults)}. --list shows them."
            )
        return self.faults[number - 1]

    def _attempt_at(self, step: int, loader: str) -> int:
        total = self._status.get("total_steps")
        last = None if total is None else total - (loader == "train")
        if step < 0 or (last is not None and step > last):
            steps = "count from 0" if last is None else f"are 0 to {last}"
            raise UsageError(f"There is no step {step}: this run's steps {steps}.")
        faulty = [f["attempt"] for f in self.faults if (f["step"], f["loader"]) == (step, loader)]
        before = [number for number, start in self._starts.items() if start["step"] <= step]
        return int(max(faulty or before or [min(self._starts)]))

    def enter_program(self, given: Sequence[str]) -> Program:
        """The script to run. For the recorded one, this moves into the folder in which it ran."""
        if given:
            return parse_flags(["--standalone", *given]).program
        command, cwd = self._status.get("command"), self._status.get("cwd")
        instead = f"Give the script yourself: hardy replay {shlex.quote(str(self._run))} -- train.py [args]"
        if not command or not cwd or command[0] in ("", "-", "-c") or "ipykernel" in " ".join(command[:2]):
            raise UsageError(f"The run was not started from a script. {instead}")
        if hidden := [argument for argument in command if HIDDEN in argument]:
            raise UsageError(f"The recorded command has its credentials hidden: {some(hidden)}. {instead}")
        if not os.path.isdir(cwd) or not (
            command[0] == "-m" or os.path.exists(os.path.join(cwd, command[0]))
        ):
            raise UsageError(f"The run's script, {command[0]} in {cwd}, is not there. {instead}")
        os.chdir(cwd)
        return parse_flags(["--standalone", *command]).program
