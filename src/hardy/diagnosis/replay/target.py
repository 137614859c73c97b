"""Choosing what to replay, from the run's record. It imports no torch."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hardy.credentials import HIDDEN
from hardy.errors import RunState, UsageError
from hardy.launch.flags import Program, parse_flags
from hardy.rundir.events import DropEvent, EndEvent, Event, EventKind, StartEvent, read_events
from hardy.rundir.history import read_attempts
from hardy.rundir.liveness import check_owner
from hardy.rundir.status import Status, read_status
from hardy.rundir.storage import Folder
from hardy.text import abbreviate

DROPS = (EventKind.SAMPLE_DROPPED, EventKind.SAMPLE_QUARANTINED)
_LASTING = (*DROPS, EventKind.STEP_SKIPPED)
_PASSING = (EventKind.SAMPLE_RETRIED, EventKind.STEP_RETRIED, EventKind.STEP_SPLIT)


@dataclass(frozen=True)
class Target:
    run: Folder
    step: int
    loader: str
    ranks: int
    is_sharded: bool
    faults: tuple[Event, ...]
    """What the run recorded about this step and loader."""

    def samples(self, *kinds: EventKind, rank: int | None = None) -> list[Any]:
        chosen = (f for f in self.faults if (not kinds or f.kind in kinds) and rank in (None, f.rank))
        return [index for fault in chosen for index in fault.indices or ()]

    def unloadable(self, rank: int) -> list[Any]:
        """The samples that the run dropped before they reached the step."""
        drops = (f for f in self.faults if isinstance(f, DropEvent) and f.part is None and f.rank == rank)
        return [index for drop in drops for index in drop.indices or ()]


class RecordedRun:
    def __init__(self, run: Folder) -> None:
        self._run, self._status = run, read_status(run) or Status(RunState.INTERRUPTED)
        self._events = sorted(read_events(run), key=lambda event: (event.attempt, event.time))
        self._starts = {event.attempt: event for event in self._events if isinstance(event, StartEvent)}
        self.faults = sorted(self._find_faults(), key=lambda fault: (fault.attempt, fault.step))

    def _find_faults(self) -> list[Event]:
        """The recorded faults of samples and steps, and an `EndEvent` for each attempt that a step may have ended."""
        faults = [event for event in self._events if event.kind in _LASTING + _PASSING]
        reached = {fault.attempt: fault.step for fault in faults}
        # An attempt that is still running has no end either.
        ended = (self._status.attempt or 0) + 1 - self._is_running()
        for attempt in read_attempts(self._run, self._events, ended):
            has_failed = attempt.state is RunState.FAILED and attempt.number in self._starts
            batch = attempt.died_in.batch if attempt.died_in and not has_failed else None
            step = attempt.ended_at_step if has_failed else batch.step if batch else None
            if step is not None and (not has_failed or reached.get(attempt.number, -1) < step):
                state = RunState.FAILED if has_failed else RunState.INTERRUPTED
                faults.append(
                    EndEvent(
                        EventKind.END,
                        attempt.reason,
                        attempt=attempt.number,
                        step=step,
                        loader=batch.loader if batch else "train",
                        state=state,
                    )
                )
        return faults

    def _is_running(self) -> bool:
        status = self._status
        return (
            status.state is RunState.RUNNING and check_owner(self._run, status.owner, status.attempt).is_alive
        )

    def target(self, step: int | None, loader: str | None, number: int | None) -> Target:
        """What to replay: a step, the fault of this `number` from 1, or else the latest fault."""
        if not self._starts:
            raise UsageError(f"{self._run} never began to train. See: hardy status {self._run}")
        if step is None:
            fault = self._latest(loader) if number is None else self._numbered(number)
            step, loader, attempt = fault.step, fault.loader or "train", fault.attempt
        else:
            loader = loader or "train"
            attempt = self._attempt_at(step, loader)
        ranks = (self._starts.get(attempt) or self._starts[max(self._starts)]).world_size
        same_size = {n: start for n, start in self._starts.items() if start.world_size == ranks}
        faults = [f for f in self.faults if (f.step, f.loader) == (step, loader) and f.attempt in same_size]
        is_sharded = any(loader in start.sharded_loaders for start in same_size.values())
        return Target(self._run, step, loader, ranks, is_sharded, tuple(faults))

    def _latest(self, loader: str | None) -> Event:
        def has_lasted(fault: Event) -> bool:
            return fault.state is RunState.FAILED if isinstance(fault, EndEvent) else fault.kind in _LASTING

        quarantines = (fault for fault in self.faults if fault.kind is EventKind.SAMPLE_QUARANTINED)
        known = {(fault.loader, str(fault.indices)) for fault in quarantines}
        faults = [
            fault
            for fault in self.faults
            if loader in (None, fault.loader)
            # A later epoch leaves such a sample out without trying it.
            if fault.kind is not EventKind.SAMPLE_DROPPED or (fault.loader, str(fault.indices)) not in known
        ]
        if not faults:
            where = f" in the loader '{loader}'" if loader else ""
            raise UsageError(f"{self._run} has recorded no fault{where}. Name a batch with --step N.")
        return (list(filter(has_lasted, faults)) or faults)[-1]

    def _numbered(self, number: int) -> Event:
        if not 1 <= number <= len(self.faults):
            raise UsageError(
                f"There is no fault {number}: the run has {len(self.faults)}. --list shows them."
            )
        return self.faults[number - 1]

    def _attempt_at(self, step: int, loader: str) -> int:
        total = self._status.total_steps
        last = None if total is None else total - (loader == "train")
        if step < 0 or (last is not None and step > last):
            steps = "count from 0" if last is None else f"are 0 to {last}"
            raise UsageError(f"There is no step {step}: this run's steps {steps}.")
        faulty = [f.attempt for f in self.faults if (f.step, f.loader) == (step, loader)]
        before = [number for number, start in self._starts.items() if start.step <= step]
        return max(faulty or before or [min(self._starts)])

    def enter_program(self, given: Sequence[str]) -> Program:
        """The script to run. For the recorded one, this moves into the folder in which it ran."""
        if given:
            return parse_flags(["--standalone", *given]).program
        command, cwd = self._status.command, self._status.cwd
        instead = f"Give the script yourself: hardy replay {shlex.quote(str(self._run))} -- train.py [args]"
        if not command or not cwd or command[0] in ("", "-", "-c") or "ipykernel" in " ".join(command[:2]):
            raise UsageError(f"The run was not started from a script. {instead}")
        if hidden := [argument for argument in command if HIDDEN in argument]:
            raise UsageError(
                f"The recorded command has its credentials hidden: {abbreviate(hidden)}. {instead}"
            )
        if not os.path.isdir(cwd) or not (
            command[0] == "-m" or os.path.exists(os.path.join(cwd, command[0]))
        ):
            raise UsageError(f"The run's script, {command[0]} in {cwd}, is not there. {instead}")
        os.chdir(cwd)
        return parse_flags(["--standalone", *command]).program
