"""Whether a job should run again. Job scripts call this when their launcher has ended.

    python -m hardy.launch.requeue [--max-idle N] LAUNCHER_EXIT_CODE

It exits 75 for "again", and otherwise with the code that the job should end with. It prints the nodes to
avoid, separated by commas. It reads the run's status and never calls the scheduler, so it works inside a
container, and behind torchrun, which exits 1 for everything.
"""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from hardy.errors import UsageError, exit_on_error
from hardy.process.faulty_nodes import take_faulty_nodes
from hardy.process.scheduler import Job, current_job
from hardy.record.journal import Row, read_all
from hardy.storage import open_folder
from hardy.text import printable

AGAIN = 75
MAX_IDLE_REQUEUES = 5
_CRASHES_TO_EXCLUDE = 2
_FINAL_CODES = {"failed": 1, "stopped": 130}


@dataclass(frozen=True)
class Round:
    """What the ranks left behind in one allocation. All defaults: they never reached `fit()`."""

    state: str | None = None
    folder: str | None = None
    saved_step: int = 0
    time: float = 0.0
    """Of the status."""
    started_over: bool = False
    """They trained from scratch, though an earlier round had saved an unfinished run."""
    failing_nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class History:
    """What a job remembers across requeues."""

    folder: str | None = None
    saved_step: int = 0
    time: float = 0.0
    idle_rounds: int = 0

    def after(self, latest: Round) -> "History":
        if latest.state is None:
            return replace(self, idle_rounds=self.idle_rounds + 1)
        earlier_step = self.saved_step if latest.folder == self.folder else 0
        advanced = latest.saved_step > earlier_step and not latest.started_over
        return History(latest.folder, latest.saved_step, latest.time, 0 if advanced else self.idle_rounds + 1)


@dataclass(frozen=True)
class Verdict:
    exit_code: int
    reason: str


def decide(launcher_code: int, latest: Round, idle_rounds: int, max_idle: int) -> Verdict:
    if launcher_code == 0:
        return Verdict(0, "The script has finished.")
    if launcher_code == 130:
        return Verdict(130, "The run was stopped.")
    if latest.state in _FINAL_CODES:
        return Verdict(_FINAL_CODES[latest.state], f"The run in {latest.folder} ended as {latest.state}.")
    unfinished = latest.state in ("running", "interrupted")
    killed = launcher_code > 128
    if launcher_code == 2 or not (unfinished or killed or launcher_code == AGAIN):
        when = "after" if latest.state == "finished" else "before"
        # Grid Engine gives a job's exit codes 99 and 100 a meaning, so the script's own are not passed on.
        code = 2 if launcher_code == 2 else 1
        return Verdict(code, f"The script exited {launcher_code} {when} training. Its error is above.")
    if idle_rounds > max_idle:
        return Verdict(
            1, f"Giving up: {idle_rounds} allocations in a row made no progress. {_why_idle(latest)}"
        )
    if idle_rounds:
        return Verdict(AGAIN, f"No progress ({idle_rounds} of {max_idle} allowed). {_why_idle(latest)}")
    return Verdict(AGAIN, f"The run in {latest.folder} is saved at step {latest.saved_step}.")


def _why_idle(latest: Round) -> str:
    if latest.started_over:
        return (
            f"Training started again from step 0 in {latest.folder}. Set trainer.run_dir to a folder that "
            "has no timestamp in its name and that all nodes share."
        )
    if latest.state is None:
        return "The script did not get as far as training: allow more time, or see what holds up its start."
    return f"There is no new checkpoint. Run: hardy events {latest.folder}"


def failing_nodes(events: Iterable[Row], job: Job) -> tuple[str, ...]:
    """The nodes whose ranks were the cause of repeated crashes in this job."""
    hosts: dict[int, list[str]] = {}
    ends: dict[int, Row] = {}
    for event in events:
        if event.get("kind") == "start" and (event.get("job") or {}).get("id") == job.id:
            hosts[event["attempt"]] = event["hosts"]
        elif event.get("kind") == "end":
            ends[event["attempt"]] = event
    crashes: Counter[str] = Counter()
    for attempt, by_rank in hosts.items():
        end = ends.get(attempt, {"crashed": True})  # An attempt that is killed whole has no end.
        culprit = 0 if len(set(by_rank)) == 1 else end.get("culprit")
        if end.get("crashed") and culprit is not None:
            crashes[by_rank[culprit]] += 1
    return tuple(sorted(node for node, count in crashes.items() if count >= _CRASHES_TO_EXCLUDE))


def read_round(location: str, history: History, job: Job) -> Round:
    status = _read_status(location)
    # The status may be another job's, or may date from before this round.
    if status.get("owner", {}).get("job") != job.id or status["time"] == history.time:
        return Round()
    events = list(read_all(open_folder(location) / "events"))
    fresh = any(row.get("kind") == "start" and row["fresh"] and row["time"] > history.time for row in events)
    # A script may train several runs in turn, each from scratch.
    moved_on = history.folder != location and _read_status(history.folder).get("state") == "finished"
    return Round(
        state=status["state"],
        folder=location,
        saved_step=status["checkpoint_step"] or 0,
        time=status["time"],
        started_over=fresh and history.saved_step > 0 and not moved_on,
        failing_nodes=failing_nodes(events, job),
    )


def _read_status(location: str | None) -> Row:
    with suppress(FileNotFoundError):
        if location:
            return dict(json.loads(open_folder(location).read("status.json")))
    return {}


def _read_history(path: Path, job: Job) -> History:
    with suppress(OSError, ValueError, TypeError):
        if job.requeued:  # Otherwise the file is that of an old job with the same number.
            return History(**json.loads(path.read_text()))
    return History()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m hardy.launch.requeue", description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("code", type=int, help="the exit code of hardy run, srun or torchrun")
    parser.add_argument("--max-idle", type=int, default=MAX_IDLE_REQUEUES, help="requeues without progress")
    arguments = parser.parse_args(argv)
    job, note = current_job(), os.environ.get("HARDY_RUN_DIR_FILE")
    if job is None or not note:
        raise UsageError(
            "This runs in a SLURM or Grid Engine job script that exports HARDY_RUN_DIR_FILE. "
            "A container must pass the job's environment on."
        )
    history_file = Path(f"{note}.json")
    history = _read_history(history_file, job)
    try:
        location = Path(note).read_text().rstrip("\n") if os.path.exists(note) else ""
        latest = read_round(location, history, job)
    except (OSError, ValueError) as error:
        _say(f"The run's status cannot be read, so the exit code decides: {error}")
        latest = Round()
    history, avoided = history.after(latest), sorted(take_faulty_nodes().union(latest.failing_nodes))
    verdict = decide(arguments.code, latest, history.idle_rounds, arguments.max_idle)
    _say(verdict.reason)
    if verdict.exit_code != AGAIN:
        for path in (history_file, Path(note)):
            with suppress(OSError):
                path.unlink()
        return verdict.exit_code
    try:
        open_folder(history_file.parent).write(history_file.name, json.dumps(asdict(history)).encode())
    except OSError as error:
        raise UsageError(f"Not requeueing, because requeues cannot be counted: {error}") from None
    if avoided:
        _say(
            f"Ranks keep crashing, or a GPU has failed, on {', '.join(avoided)}. Avoiding that, if there is a choice."
        )
        print(",".join(avoided))
    return AGAIN


def _say(message: str) -> None:
    print(f"hardy: {printable(message)}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    with exit_on_error():
        sys.exit(main())
