"""Whether a job should run again. Job scripts call this when their launcher has ended.

    python -m hardy.launch.requeue [--max-idle N] LAUNCHER_EXIT_CODE

It exits 75 for "again", and otherwise with the code that the job should end with. It prints the nodes to
avoid, separated by commas. It reads the run's status and never calls the scheduler, so it works inside a
container, and behind torchrun, which exits 1 for everything.
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from hardy.cluster import Job, current_job
from hardy.errors import RunState, UsageError
from hardy.launch.exits import exit_on_error
from hardy.launch.schedulers.job_files import job_file, read_run_dir, take_faulty_nodes
from hardy.records import from_json
from hardy.reporting.console import say
from hardy.rundir.event_index import EventIndex
from hardy.rundir.events import EndEvent, Event, EventKind, StartEvent
from hardy.rundir.json_files import dump_record
from hardy.rundir.status import Status, read_status
from hardy.rundir.storage import open_folder

REQUEUE = 75
MAX_IDLE_REQUEUES = 5
_CRASHES_TO_EXCLUDE = 2
_FINAL_CODES = {RunState.FAILED: 1, RunState.STOPPED: 130}


@dataclass(frozen=True)
class Allocation:
    """What the ranks left behind in one allocation. All defaults: they never reached `fit()`."""

    state: RunState | None = None
    folder: str | None = None
    saved_step: int = 0
    time: float = 0.0
    """Of the status."""
    started_over: bool = False
    """They trained from scratch, though an earlier allocation had saved an unfinished run."""
    failing_nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class RequeueHistory:
    """What a job remembers across requeues. A field's name is its stored key."""

    folder: str | None = None
    saved_step: int = 0
    time: float = 0.0
    idle_rounds: int = 0

    def after(self, latest: Allocation) -> "RequeueHistory":
        if latest.state is None:
            return replace(self, idle_rounds=self.idle_rounds + 1)
        earlier_step = self.saved_step if latest.folder == self.folder else 0
        advanced = latest.saved_step > earlier_step and not latest.started_over
        return RequeueHistory(
            latest.folder, latest.saved_step, latest.time, 0 if advanced else self.idle_rounds + 1
        )


@dataclass(frozen=True)
class Decision:
    exit_code: int
    reason: str


def decide(launcher_code: int, latest: Allocation, idle_rounds: int, max_idle: int) -> Decision:
    if launcher_code == 0:
        return Decision(0, "The script has finished.")
    if launcher_code == 130:
        return Decision(130, "The run was stopped.")
    if latest.state in _FINAL_CODES:
        return Decision(_FINAL_CODES[latest.state], f"The run in {latest.folder} ended as {latest.state}.")
    unfinished = latest.state in (RunState.RUNNING, RunState.INTERRUPTED)
    killed = launcher_code > 128
    if launcher_code == 2 or not (unfinished or killed or launcher_code == REQUEUE):
        when = "after" if latest.state is RunState.FINISHED else "before"
        # Grid Engine gives a job's exit codes 99 and 100 a meaning, so the script's own are not passed on.
        code = 2 if launcher_code == 2 else 1
        return Decision(code, f"The script exited {launcher_code} {when} training. Its error is above.")
    if idle_rounds > max_idle:
        return Decision(
            1, f"Giving up: {idle_rounds} allocations in a row made no progress. {_why_idle(latest)}"
        )
    if idle_rounds:
        return Decision(REQUEUE, f"No progress ({idle_rounds} of {max_idle} allowed). {_why_idle(latest)}")
    return Decision(REQUEUE, f"The run in {latest.folder} is saved at step {latest.saved_step}.")


def _why_idle(latest: Allocation) -> str:
    if latest.started_over:
        return (
            f"Training started again from step 0 in {latest.folder}. Set trainer.run_dir to a folder that "
            "has no timestamp in its name and that all nodes share."
        )
    if latest.state is None:
        return "The script did not get as far as training: allow more time, or see what holds up its start."
    return f"There is no new checkpoint. Run: hardy events {latest.folder}"


def failing_nodes(events: Iterable[Event], job: Job) -> tuple[str, ...]:
    """The nodes whose ranks were the cause of repeated crashes in this job."""
    hosts: dict[int, list[str]] = {}
    ends: dict[int, EndEvent] = {}
    for event in events:
        if isinstance(event, StartEvent) and event.job and event.job.id == job.id:
            hosts[event.attempt] = event.hosts
        elif isinstance(event, EndEvent):
            ends[event.attempt] = event
    crashes: Counter[str] = Counter()
    for attempt, by_rank in hosts.items():
        # No end is recorded if all ranks are killed.
        end = ends.get(attempt, EndEvent(EventKind.END, crashed=True))
        culprit = 0 if len(set(by_rank)) == 1 else end.culprit
        if end.crashed and culprit is not None:
            crashes[by_rank[culprit]] += 1
    return tuple(sorted(node for node, count in crashes.items() if count >= _CRASHES_TO_EXCLUDE))


def read_allocation(location: str, history: RequeueHistory, job: Job) -> Allocation:
    status = _read_status(location)
    # The status may be another job's, or may date from before this allocation.
    if status is None or status.owner.job != job.id or status.time == history.time:
        return Allocation()
    events = EventIndex(open_folder(location)).key_events()
    fresh = any(
        isinstance(event, StartEvent) and event.fresh and event.time > history.time for event in events
    )
    # A script may train several runs in turn, each from scratch.
    earlier = _read_status(history.folder) if history.folder != location else None
    moved_on = earlier is not None and earlier.state is RunState.FINISHED
    return Allocation(
        state=status.state,
        folder=location,
        saved_step=status.checkpoint_step or 0,
        time=status.time or 0.0,
        started_over=fresh and history.saved_step > 0 and not moved_on,
        failing_nodes=failing_nodes(events, job),
    )


def _read_status(location: str | None) -> Status | None:
    if not location:
        return None
    run = open_folder(location)
    if (status := read_status(run)) is None and run.size("status.json") is not None:
        raise ValueError(f"{run}/status.json is damaged")
    return status


def _read_history(path: Path, job: Job) -> RequeueHistory:
    with suppress(OSError, ValueError, TypeError):
        if job.requeued:  # Otherwise the file is that of an old job with the same number.
            return from_json(RequeueHistory, json.loads(path.read_text()))
    return RequeueHistory()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m hardy.launch.requeue", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("code", type=int, help="the exit code of hardy run, srun or torchrun")
    parser.add_argument("--max-idle", type=int, default=MAX_IDLE_REQUEUES, help="requeues without progress")
    arguments = parser.parse_args(argv)
    job, note = current_job(), job_file()
    if job is None or not note:
        raise UsageError(
            "This runs in a SLURM or Grid Engine job script that exports HARDY_RUN_DIR_FILE. "
            "A container must pass the job's environment on."
        )
    history_file = Path(f"{note}.json")
    history = _read_history(history_file, job)
    try:
        latest = read_allocation(read_run_dir(), history, job)
    except (OSError, ValueError) as error:
        say(f"The run's status cannot be read, so the exit code decides: {error}")
        latest = Allocation()
    history, avoided = history.after(latest), sorted(take_faulty_nodes().union(latest.failing_nodes))
    decision = decide(arguments.code, latest, history.idle_rounds, arguments.max_idle)
    say(decision.reason)
    if decision.exit_code != REQUEUE:
        for path in (history_file, note):
            with suppress(OSError):
                path.unlink()
        return decision.exit_code
    try:
        open_folder(history_file.parent).write(history_file.name, dump_record(history))
    except OSError as error:
        raise UsageError(f"Not requeueing, because requeues cannot be counted: {error}") from None
    if avoided:
        say(f"Ranks keep crashing, or a GPU has failed, on {', '.join(avoided)}. Excluding that if possible.")
        print(",".join(avoided))
    return REQUEUE


if __name__ == "__main__":
    with exit_on_error():
        sys.exit(main())
