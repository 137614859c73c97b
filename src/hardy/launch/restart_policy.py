"""The launcher's restart policy. It is a pure function of how the ranks ended, so every node decides the same."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

RESTARTS_OUTSIDE_FIT = 3
RESTARTS_AT_ONE_STEP = 20
"""The ranks give up sooner by themselves, unless they crash before they can count."""


@dataclass(frozen=True)
class RestartLimits:
    restarts: int | None = None
    crashes_per_host: int | None = None


@dataclass(frozen=True)
class RankExit:
    """How one rank ended, other than by finishing."""

    rank: int
    host: str
    time: float
    exit_code: int
    """Negative for a signal."""
    reason: str | None = None
    reported: bool = False
    """Whether hardy explained it from inside the rank."""
    crashed: bool = False
    """Whether a restart can help."""
    in_fit: bool = False
    induced: bool = False
    """Whether the launcher had signalled the rank, so that this may be an effect rather than a cause."""
    culprit: int | None = None
    step: int | None = None

    def summary(self) -> str:
        """The exit in one line: hardy's reasons lead with the point, and a traceback ends with it."""
        lines = self.describe().splitlines()
        return lines[0] if self.reported or len(lines) == 1 else f"{lines[0]} {lines[-1]}"

    def describe(self) -> str:
        who = f"Rank {self.rank} on {self.host}"
        if self.reason:
            return self.reason.strip() if self.reported else f"{who} failed:\n{self.reason.strip()}"
        if self.exit_code >= 0:
            return f"{who} exited with code {self.exit_code}."
        names = {number.value: number.name for number in signal.Signals}
        return f"{who} was killed by {names.get(-self.exit_code, f'signal {-self.exit_code}')}."


@dataclass(frozen=True)
class RestartHistory:
    restarts: int = 0
    """After faults. A change of nodes that was asked for is not one."""
    outside_fit: int = 0
    """In a row."""
    at_one_step: int = 0
    step: int | None = None
    first_cause: str = ""
    """Of those in a row."""
    crashes: Mapping[str, int] = field(default_factory=dict)
    """Inside fit(), by the host of the rank that caused them."""


@dataclass(frozen=True)
class NodeReport:
    """One node's account of an attempt."""

    rank_exits: tuple[RankExit, ...] = ()
    history: RestartHistory = field(default_factory=RestartHistory)
    signals: list[str] = field(default_factory=list)
    """The requests to stop that its launcher received."""
    asked_to_save: str | None = None
    """Why its launcher had the ranks save and exit, meaning to start them again."""
    nodes_waiting: bool = False
    gave_up: tuple[int, str] | None = None
    """An exit code and a reason, if the launcher cannot go on."""


@dataclass(frozen=True)
class Decision:
    exit_code: int | None
    """None to restart."""
    message: str = ""
    about: RankExit | None = None
    """The exit that the message describes, if that is all it does."""
    new_rendezvous: bool = False
    """Whether the nodes need a new rendezvous first."""
    history: RestartHistory = field(default_factory=RestartHistory)


def decide(reports: Sequence[NodeReport], node_lost: str | None, limits: RestartLimits) -> Decision:
    rank_exits = sorted((end for report in reports for end in report.rank_exits), key=lambda end: end.time)
    first = next((end for end in rank_exits if not end.induced), None)
    signals = [name for report in reports for name in report.signals]
    asked = next((report.asked_to_save for report in reports if report.asked_to_save), None)
    history = max((report.history for report in reports), key=lambda history: history.restarts)
    new_rendezvous = bool(node_lost) or any(report.nodes_waiting for report in reports)

    if gave_up := next((report.gave_up for report in reports if report.gave_up), None):
        return Decision(*gave_up)
    if not rank_exits:
        return Decision(0)
    final = next((end for end in rank_exits if end.reported and end.exit_code != 75), None)
    if final is None and first and not first.reported and not first.crashed:
        final = first  # The script's own error or exit code. After another rank's death it would be an echo.
    if final:
        return Decision(final.exit_code, final.describe(), final)
    interrupted = next((end for end in rank_exits if end.reported and not end.crashed), None)
    if signals:
        return stopped_by(signals, interrupted)
    if asked:
        return Decision(None, asked, new_rendezvous=new_rendezvous, history=history)
    if interrupted:
        return Decision(75, interrupted.describe(), interrupted)
    cause = first or rank_exits[0]
    history = _count(history, rank_exits, cause, node_lost)
    return _check_limits(history, limits, node_lost or cause.describe()) or Decision(
        None, node_lost or cause.summary(), new_rendezvous=new_rendezvous, history=history
    )


def stopped_by(signals: Sequence[str], report: RankExit | None = None) -> Decision:
    exit_code = 130 if {"SIGINT", "SIGQUIT"} & set(signals) else 75
    return Decision(exit_code, report.describe() if report else f"Stopped by {signals[0]}.")


def _count(
    before: RestartHistory, rank_exits: Sequence[RankExit], cause: RankExit, node_lost: str | None
) -> RestartHistory:
    steps = [end.step or 0 for end in rank_exits if end.reported]
    step = max(steps, default=before.step)
    at_one_step = (before.at_one_step + 1 if step == before.step else 1) if steps else 0
    outside_fit = 0 if node_lost or cause.in_fit or cause.reported else before.outside_fit + 1
    first_cause = before.first_cause if max(at_one_step, outside_fit) > 1 else node_lost or cause.describe()
    culprit = cause.culprit if cause.reported else cause.rank
    crashes = dict(before.crashes)
    if not (outside_fit or node_lost):
        for host in {end.host for end in rank_exits if end.rank == culprit}:
            crashes[host] = crashes.get(host, 0) + 1
    return RestartHistory(before.restarts + 1, outside_fit, at_one_step, step, first_cause, crashes)


def _check_limits(history: RestartHistory, limits: RestartLimits, cause: str) -> Decision | None:
    for host, crashes in history.crashes.items():
        if limits.crashes_per_host is not None and crashes >= limits.crashes_per_host:
            return Decision(75, f"{cause}\nNot restarting: ranks on {host} have caused {crashes} crashes.")
    if limits.restarts is not None:
        used_up = Decision(75, f"{cause}\nNot restarting: --max-restarts={limits.restarts} is used up.")
        return used_up if history.restarts > limits.restarts else None
    if history.outside_fit > RESTARTS_OUTSIDE_FIT:
        what = f"{history.outside_fit} starts in a row died outside fit()"
    elif history.at_one_step > RESTARTS_AT_ONE_STEP:
        what = f"{history.at_one_step} starts in a row crashed at step {history.step}"
    else:
        return None
    return Decision(1, f"{what}, so restarting will not help. The first error: {history.first_cause}")
