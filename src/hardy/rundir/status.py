"""status.json: the run's state now. Its writer and all its readers use these classes."""

import os
from contextlib import suppress
from dataclasses import dataclass, field

from hardy import cluster
from hardy.errors import RunState
from hardy.rundir.json_files import dump_record, read_record
from hardy.rundir.process_id import ProcessId, this_process
from hardy.rundir.storage import Folder

NAME = "status.json"
PREDICTION_RUN = "_hardy"
"""The run folder of a prediction, inside its output. pyarrow ignores a name that starts like this."""


@dataclass(frozen=True)
class Owner(ProcessId):
    """Rank 0 of an attempt, and what started it."""

    job: str | None = None
    """The scheduler's id for it."""
    scheduler: str | None = None
    launch: str | None = None
    rendezvous: str | None = None

    @staticmethod
    def of_this_process(launch: str) -> "Owner":
        job = cluster.current_job()
        rendezvous = os.environ.get("TORCHELASTIC_RUN_ID", "none")
        return Owner(
            **vars(this_process()),
            job=job.id if job else None,
            scheduler=job.scheduler if job else None,
            launch=launch,
            rendezvous=None if rendezvous in ("none", "") else rendezvous,
        )

    def describe(self) -> str:
        job = f" (job {self.job})" if self.job else ""
        return f"Process {self.pid} on {self.host}{job}" if self.pid else "Another job"


@dataclass(frozen=True)
class BestMetric:
    metric: str | None
    value: float | None
    step: int


@dataclass(frozen=True)
class Status:
    """The contents of status.json. docs/run-folder.md explains each field."""

    state: RunState
    reason: str | None = None
    step: int = 0
    epoch: int | None = None
    total_steps: int | None = None
    seconds_per_step: float | None = None
    attempt: int | None = None
    world_size: int | None = None
    restarts: dict[str, int] = field(default_factory=dict)
    checkpoint: str | None = None
    checkpoint_step: int | None = None
    skipped_samples: int = 0
    skipped_steps: int = 0
    overflows: int = 0
    inexact_from: int | None = None
    inexact_reason: str | None = None
    edited_files: dict[str, int] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    best: BestMetric | None = None
    time: float | None = None
    beat: int = 0
    beat_seconds: float = 1.0
    owner: Owner = field(default_factory=Owner)
    launch: str | None = None
    command: list[str] | None = None
    cwd: str | None = None
    is_prediction: bool = False
    """Then the steps are samples, and the checkpoint is the last part."""


def is_prediction(run: Folder) -> bool:
    return run.name == PREDICTION_RUN


def read_status(run: Folder) -> Status | None:
    """The status, or None if the file is missing or damaged."""
    return read_record(Status, run, NAME)


def write_status(run: Folder, status: Status) -> None:
    run.write(NAME, dump_record(status, indent=1), sync=status.state is not RunState.RUNNING)


def beat_seconds(run: Folder) -> float:
    """How often a running job writes its status."""
    return 1.0 if run.is_local else 5.0


def request_stop(run: Folder, launch: str) -> None:
    run.write("stop", launch.encode())


def is_stop_requested(run: Folder, launch: str) -> bool:
    with suppress(FileNotFoundError):
        return run.read("stop").decode(errors="replace").strip() == launch
    return False


def clear_stop_request(run: Folder) -> None:
    run.remove("stop")
