"""Where the wall time went. The parts add up to the whole, whatever the hosts' clocks say."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from hardy.errors import RunState
from hardy.progress import Phase
from hardy.rundir.events import EndEvent, Event, StartEvent, TimingEvent, last_of
from hardy.rundir.history import KILLED
from hardy.rundir.journal import Row
from hardy.rundir.metrics import Metrics, Redone

TRAINING, DATA, RANKS = "Training", "Waiting for data", "Waiting for other ranks"
VALIDATING, SAVING, STARTING = "Validating", "Saving", "Starting"
RESTARTING, REDONE, QUEUED = "Restarting", "Redone", "Queued or not running"
USES = (TRAINING, DATA, RANKS, VALIDATING, SAVING, STARTING, RESTARTING, REDONE, QUEUED)
_USE_OF_PHASE: dict[str, str] = {
    Phase.DATA: DATA,
    Phase.REDUCE: RANKS,
    Phase.VALIDATION: VALIDATING,
    Phase.SAVE: SAVING,
}


@dataclass(frozen=True)
class Piece:
    """A stretch of the timeline. There, `TRAINING` means all the work of an attempt that was kept."""

    use: str
    seconds: float


@dataclass(frozen=True)
class AttemptSpan:
    number: int
    began: float
    first_step: int | None
    last_step: int
    hosts: list[str]
    ending: str
    was_killed: bool
    pieces: list[Piece]
    """In order, from the end of the attempt before."""
    shares: dict[str, float]
    """How its kept work divides over the uses. Empty if it was killed before it reported that."""

    @property
    def seconds(self) -> float:
        return sum(piece.seconds for piece in self.pieces if piece.use != QUEUED)


def attempt_spans(events: list[Event], metrics: Metrics, running: bool) -> list[AttemptSpan]:
    by_attempt = defaultdict(list)
    for event in sorted(events, key=lambda event: event.time):
        by_attempt[event.attempt].append(event)
    spans: list[AttemptSpan] = []
    before: _Attempt | None = None
    for number, own in sorted(by_attempt.items()):
        attempt = _Attempt(own, metrics.last.get(number))
        if before and before.end and before.end.state is RunState.FINISHED and number not in metrics.last:
            continue  # Opening a finished run again, perhaps weeks later, is not part of training it.
        redone = [stretch for stretch in metrics.redone if stretch.attempt == number]
        is_live = running and not attempt.end and number == max(by_attempt)
        spans.append(
            AttemptSpan(
                number=number,
                began=attempt.began,
                first_step=attempt.start.step if attempt.start else None,
                last_step=max((attempt.end or own[-1]).step, attempt.last_row.get("step", 0)),
                hosts=attempt.hosts,
                ending="Still running." if is_live else attempt.end.message if attempt.end else KILLED,
                was_killed=not is_live and attempt.end is None,
                pieces=attempt.lead_in(before) + attempt.work(redone, is_live),
                shares=_shares(own),
            )
        )
        before = attempt
    return spans


def seconds_by_use(spans: list[AttemptSpan]) -> dict[str, float]:
    timed = [span for span in spans if span.shares]
    usual = max(timed, key=lambda span: span.seconds).shares if timed else {TRAINING: 1.0}
    totals = dict.fromkeys(USES, 0.0)
    for span in spans:
        for piece in span.pieces:
            shares = (span.shares or usual) if piece.use == TRAINING else {piece.use: 1.0}
            for use, share in shares.items():
                totals[use] += piece.seconds * share
    return totals


def last_timings(timings: Iterable[TimingEvent]) -> list[TimingEvent]:
    """The last of each attempt and rank. The figures are running sums, so it has them all."""
    return list({(t.attempt, t.rank): t for t in sorted(timings, key=lambda timing: timing.time)}.values())


def _shares(events: list[Event]) -> dict[str, float]:
    seconds: defaultdict[str, float] = defaultdict(float)
    # A report of the first step alone says nothing about the steps that followed.
    for timing in last_timings(e for e in events if isinstance(e, TimingEvent) and e.steps != 1):
        for phase, spent in timing.seconds.items():
            if phase != Phase.START:
                seconds[_USE_OF_PHASE.get(phase, TRAINING)] += spent
    total = sum(seconds.values())
    return {use: spent / total for use, spent in seconds.items()} if total else {}


class _Attempt:
    def __init__(self, events: list[Event], last_row: Row | None) -> None:
        start = self.start = last_of(StartEvent, events)
        self.end, self.last_row = last_of(EndEvent, events), last_row or {}
        self.hosts, self.launch = (start.hosts, start.launch) if start else ([], None)
        # Only what happened on rank 0's host is on the same clock as the start and the metrics.
        self.host = self.hosts[0] if self.hosts else None
        ranks = {rank for rank, host in enumerate(self.hosts) if host == self.host}
        times = [event.time for event in events if not ranks or event.rank in ranks]
        self.ended: float = max([*times, self.last_row.get("time", 0.0)])
        self.ready: float = start.time if start else self.ended
        self.began = min(min(times) if start is None or start.began is None else start.began, self.ready)

    def lead_in(self, before: "_Attempt | None") -> list[Piece]:
        if before is None:
            return [Piece(STARTING, self.ready - self.began)]
        launches = before.launch, self.launch
        # An attempt that died while starting names no launcher.
        relaunched = launches[0] == launches[1] if all(launches) else bool(before.end and before.end.crashed)
        gap = Piece(RESTARTING if relaunched else QUEUED, max(self.began - before.ended, 0.0))
        shares_clock = relaunched or (self.host == before.host and before.ended <= self.ready)
        began = min(max(self.began, before.ended), self.ready) if shares_clock else self.began
        return [gap, Piece(RESTARTING, self.ready - began)]

    def work(self, redone: list[Redone], is_live: bool) -> list[Piece]:
        crashed = self.end.crashed if self.end else not is_live
        marks: list[tuple[str, float]] = []
        for stretch in sorted(redone, key=lambda stretch: stretch.began):
            marks += [(TRAINING, stretch.began), (REDONE, stretch.ended)]
        # After the last step of a crashed attempt comes the time that it took to notice, and to rescue.
        marks += [(TRAINING, self.last_row.get("time", self.ready))]
        marks += [(RESTARTING if crashed else TRAINING, self.ended)]
        pieces, reached = [], self.ready
        for use, until in marks:
            if until > reached:
                pieces.append(Piece(use, until - reached))
                reached = until
        return pieces
