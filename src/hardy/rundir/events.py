"""The events that a run records. Their writer and all their readers use these classes.

docs/run-folder.md explains the kinds and the fields. A field's name is its stored key, and must not change.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, TypeVar

from hardy.cluster import Job
from hardy.errors import RunState
from hardy.faults.failures import AlarmKind, ErrorKind, Failure
from hardy.faults.restarts import BatchId, InFlight, Stage
from hardy.faults.skip_log import DroppedSample
from hardy.records import StrEnum, from_json, stored_key, to_json
from hardy.rundir.journal import Row, read_all
from hardy.rundir.migrations import upgrade_events
from hardy.rundir.storage import Folder

E = TypeVar("E", bound="Event")

CURRENT_STEP = -1


class EventKind(StrEnum):
    START = "start"
    END = "end"
    CHECKPOINT = "checkpoint"
    TIMING = "timing"
    SAMPLE_RETRIED = "sample_retried"
    SAMPLE_DROPPED = "sample_dropped"
    SAMPLE_QUARANTINED = "sample_quarantined"
    WORKER_REPLACED = "worker_replaced"
    WORKERS_REDUCED = "workers_reduced"
    OUTAGE = "outage"
    STEP_RETRIED = "step_retried"
    STEP_SKIPPED = "step_skipped"
    STEP_SPLIT = "step_split"
    SKIPS_REVERTED = "skips_withdrawn"
    ROLLBACK = "rollback"
    HANG = "hang"
    CHECKPOINT_FAILED = "checkpoint_failed"
    CHECKPOINT_DAMAGED = "checkpoint_damaged"
    PRUNE_FAILED = "prune_failed"
    REPLICAS_DIFFER = "replicas_differ"
    STRAGGLER = "straggler"
    LOGGER_FAILED = "logger_failed"
    CONFIG_CHANGED = "config_changed"
    INTERVAL = "interval"
    NOTICE = "notice"


@dataclass(frozen=True)
class Event:
    """Kinds with further fields that hardy reads back have a subclass. The recorder fills in time and place."""

    kind: EventKind
    message: str = ""
    _: KW_ONLY
    time: float = 0.0
    attempt: int = 0
    step: int = CURRENT_STEP
    epoch: int | None = None
    cursor: int | None = None
    rank: int | None = None
    """For something that all ranks know: the one that records it."""
    cause: str | None = None
    traceback: str | None = None
    stacks: str | None = None
    loader: str | None = None
    indices: list[Any] | None = None
    details: Mapping[str, Any] = field(default_factory=dict)
    """Further keys, which only people read."""

    @classmethod
    def about(cls: type[E], failure: Failure, kind: EventKind, message: str, **fields: Any) -> E:
        return cls(kind, message, cause=failure.cause, traceback=failure.traceback, **fields)

    @property
    def is_durable(self) -> bool:
        """Whether it must be on the disk before the run continues."""
        return self.kind is EventKind.SKIPS_REVERTED

    def to_row(self) -> Row:
        row: Row = to_json(self)
        details: Row = row.pop("details")
        return {
            key: value for key, value in row.items() if value is not None or key not in _OPTIONAL
        } | details


_OPTIONAL = {field.name for field in fields(Event)}


def notice(message: str, traceback: str | None = None) -> Event:
    """A remark to the user, which rank 0 alone records."""
    return Event(EventKind.NOTICE, message, rank=0, traceback=traceback)


@dataclass(frozen=True, kw_only=True)
class StartEvent(Event):
    began: float | None = None
    world_size: int = 1
    hosts: list[str] = field(default_factory=list)
    job: Job | None = None
    launch: str | None = None
    fresh: bool = False
    checkpoint: str | None = None
    snapshot: str | None = None
    updates: int | None = None
    sharded_loaders: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class EndEvent(Event):
    state: RunState | None = None
    exit_code: int | None = None
    crashed: bool = True
    culprit: int | None = None
    alarm: AlarmKind | None = None
    blameless: bool = False
    """Whether the batch in flight is known not to be the cause."""
    in_step: int | None = None
    """The training step that was running."""
    in_flight: InFlight | None = None
    """The same in more detail, or a validation batch."""

    @property
    def died_in(self) -> InFlight | None:
        """The batch that may have caused this end."""
        running = self.in_flight or (None if self.in_step is None else InFlight(BatchId(self.in_step)))
        is_deliberate = running is not None and running.stage is Stage.CLEARED
        return running if self.crashed and (is_deliberate or not self.blameless) else None

    @property
    def is_durable(self) -> bool:
        return self.alarm is None  # After an alarm there is no time for an fsync.


@dataclass(frozen=True, kw_only=True)
class TimingEvent(Event):
    seconds: dict[str, float] = field(default_factory=dict)
    """By phase, summed since the attempt began."""
    host: str = ""
    steps: int = 0
    first_step: float | None = None


@dataclass(frozen=True, kw_only=True)
class RollbackEvent(Event):
    to_step: int


@dataclass(frozen=True, kw_only=True)
class DropEvent(Event):
    """A sample was dropped or quarantined."""

    error_kind: ErrorKind = ErrorKind.EXCEPTION
    summary: str = ""
    shard: int | None = None
    pass_number: int = field(default=0, metadata={"key": "pass"})
    position: int = 0
    part: int | None = None
    """Set if the sample could be loaded, and a step failed on it."""
    is_repeat: bool = field(default=False, metadata={"key": "repeat"})
    """Whether the sample is known to be bad. If this record were lost, it would be dropped again."""

    @property
    def is_durable(self) -> bool:
        return not self.is_repeat

    @property
    def decision(self) -> DroppedSample:
        return DroppedSample(
            loader=self.loader or "train",
            pass_number=self.pass_number,
            position=self.position,
            label=str(self.indices[0] if self.indices else None),
            failure=Failure(self.error_kind, self.summary),
            is_quarantined=self.kind is EventKind.SAMPLE_QUARANTINED,
            shard=self.shard,
            step=self.step,
            part=self.part,
        )


@dataclass(frozen=True, kw_only=True)
class SkipEvent(Event):
    """A training step or a validation batch was skipped."""

    part: int | None = None

    @property
    def is_durable(self) -> bool:
        return True


_CLASSES: dict[str, type[Event]] = {
    EventKind.START: StartEvent,
    EventKind.END: EndEvent,
    EventKind.TIMING: TimingEvent,
    EventKind.ROLLBACK: RollbackEvent,
    EventKind.SAMPLE_DROPPED: DropEvent,
    EventKind.SAMPLE_QUARANTINED: DropEvent,
    EventKind.STEP_SKIPPED: SkipEvent,
}


def read_event_rows(run: Folder) -> list[Row]:
    """The events as they are stored, including any of a kind that this hardy does not know."""
    return [row for row in read_all(run / "events") if is_event(row)]


def is_event(row: Row) -> bool:
    return {"kind", "attempt", "step", "time"} <= row.keys()


def read_events(run: Folder) -> list[Event]:
    """Every event of the run. A restart reads `EventIndex` instead."""
    return to_events(read_event_rows(run))


def to_events(rows: list[Row]) -> list[Event]:
    events = []
    for row in upgrade_events(rows):
        with suppress(TypeError, ValueError):  # From a newer hardy.
            kind = _CLASSES.get(row["kind"], Event)
            known = {stored_key(field) for field in fields(kind)}
            events.append(
                from_json(kind, row | {"details": {k: v for k, v in row.items() if k not in known}})
            )
    return events


def last_of(kind: type[E], events: Iterable[Event]) -> E | None:
    return next((event for event in reversed(list(events)) if isinstance(event, kind)), None)
