"""From how the ranks ended to what the launcher does next. Pure, so that every node decides the same."""

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

RESTARTS_OUTSIDE_FIT = 3
RESTARTS_AT_ONE_STEP = 20
"""The ranks give up sooner by themselves, unless they crash before they can count."""


@dataclass(frozen=True)
class Limits:
    restarts: int | None = None
    crashes_per_host: int | None = None


@dataclass(frozen=True)
class Ending:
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
        """In one line: hardy's reasons lead with the point, and a traceback ends with it."""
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
class History:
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
class Outcome:
    """One node's account of an attempt."""

    endings: tuple[Ending, ...] = ()
    history: History = field(default_factory=History)
    signals: Sequence[str] = ()
    """The requests to stop that its launcher received."""
    asked_to_save: str | None = None
    """Why its launcher had the ranks save and exit, meaning to start them again."""
    nodes_waiting: bool = False
    gave_up: tuple[int, str] | None = None
    """An exit code and a reason, if the launcher cannot go on."""


@dataclass(frozen=True)
class Verdict:
    exit_code: int | None
    """None to restart."""
    message: str = ""
    about: Ending | None = None
    """The ending that the message describes, if that is all it does."""
    regroup: bool = False
    """Whether the nodes have to meet again first."""
    history: History = field(default_factory=History)


def decide(outcomes: Sequence[Outcome], node_lost: str | None, limits: Limits) -> Verdict:
    endings = sorted((end for outcome in outcomes for end in outcome.endings), key=lambda end: end.time)
    first = next((end for end in endings if not end.induced), None)
    signals = [name for outcome in outcomes for name in outcome.signals]
    asked = next((outcome.asked_to_save for outcome in outcomes if outcome.asked_to_save), None)
    history = max((outcome.history for outcome in outcomes), key=lambda history: history.restarts)
    regroup = bool(node_lost) or any(outcome.nodes_waiting for outcome in outcomes)

    if gave_up := next((outcome.gave_up for outcome in outcomes if outcome.gave_up), None):
        return Verdict(*gave_up)
    if not endings:
        return Verdict(0)
    final = next((end for end in endings if end.reported and end.exit_code != 75), None)
    if final is None and first and not first.reported and not first.crashed:
        final = first  # The script's own error or exit code. After another rank's death it would be an echo.
    if final:
        return Verdict(final.exit_code, final.describe(), final)
    interrupted = next((end for end in endings if end.reported and not end.crashed), None)
    if signals:
        return stopped_by(signals, interrupted)
    if asked:
        return Verdict(None, asked, regroup=regroup, history=history)
    if interrupted:
        return Verdict(75, interrupted.describe(), interrupted)
    cause = first or endings[0]
    history = _count(history, endings, cause, node_lost)
    return _enough(history, limits, node_lost or cause.describe()) or Verdict(
        None, node_lost or cause.summary(), regroup=regroup, history=history
    )


def stopped_by(signals: Sequence[str], report: Ending | None = None) -> Verdict:
    exit_code = 130 if {"SIGINT", "SIGQUIT"} & set(signals) else 75
    return Verdict(exit_code, report.describe() if report else f"Stopped by {signals[0]}.")


def _count(before: History, endings: Sequence[Ending], cause: Ending, node_lost: str | None) -> History:
    steps = [end.step or 0 for end in endings if end.reported]
    step = max(steps, default=before.step)
    at_one_step = (before.at_one_step + 1 if step == before.step else 1) if steps else 0
    outside_fit = 0 if node_lost or cause.in_fit or cause.reported else before.outside_fit + 1
    first_cause = before.first_cause if max(at_one_step, outside_fit) > 1 else node_lost or cause.describe()
    culprit = cause.culprit if cause.reported else cause.rank
    crashes = dict(before.crashes)
    if not (outside_fit or node_lost):
        for host in {end.host for end in endings if end.rank == culprit}:
            crashes[host] = crashes.get(host, 0) + 1
    return History(before.restarts + 1, outside_fit, at_one_step, step, first_cause, crashes)


def _enough(history: History, limits: Limits, cause: str) -> Verdict | None:
    for host, crashes in history.crashes.items():
        if limits.crashes_per_host is not None and crashes >= limits.crashes_per_host:
            return Verdict(75, f"{cause}\nNot restarting: ranks on {host} have caused {crashes} crashes.")
    if limits.restarts is not None:
        used_up = Verdict(75, f"{cause}\nNot restarting: --max-restarts={limits.restarts} is used up.")
        return used_up if history.restarts > limits.restarts else None
    if history.outside_fit > RESTARTS_OUTSIDE_FIT:
        what = f"{history.outside_fit} starts in a row died outside fit()"
    elif history.at_one_step > RESTARTS_AT_ONE_STEP:
        what = f"{history.at_one_step} starts in a row crashed at step {history.step}"
    else:
        return None
    return Verdict(1, f"{what}, so another will not help. The first: {history.first_cause}")
