"""The vote: what each rank tells the others before anything lasting changes."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from hardy.data.batch import plain_index
from hardy.errors import Failed, HardyError, pack
from hardy.faults import verdicts
from hardy.faults.verdicts import Classifier, Problem
from hardy.process.activity import Activity
from hardy.process.peers import Peers

_BY_SEVERITY = ("bad gradient", "no weight", "bad loss", "out of memory", "retry", "skip", "halt")


@dataclass(frozen=True)
class Objection:
    kind: str
    rank: int
    summary: str
    traceback: str = ""
    indices: list[Any] = field(default_factory=list)
    ending: list[str] | None = None
    """For `halt`: how the run ends."""
    in_backward: bool = False

    @property
    def problem(self) -> Problem:
        return Problem(self.summary, self.traceback)

    @classmethod
    def to(cls, error: Exception, rank: int, indices: Sequence[Any], classify: Classifier) -> "Objection":
        """Raises the error again if no vote can be held on it."""
        if verdicts.is_lost_peer(error) or verdicts.is_broken_device(error):
            raise error
        problem, listed = Problem.of(error), plain_index(list(indices))
        try:
            verdict = "stop" if isinstance(error, HardyError) else verdicts.judge(error, classify)
        except HardyError as misuse:
            verdict, error = "stop", misuse
        if verdict == "stop":
            ending = (
                error
                if isinstance(error, HardyError)
                else Failed(f"The step raised an error.\n{problem.story}")
            )
            return cls("halt", rank, problem.summary, problem.traceback, listed, pack(ending))
        kind = "out of memory" if verdict == "retry" and verdicts.is_out_of_memory(error) else verdict
        return cls(kind, rank, problem.summary, problem.traceback, listed)

    def merged(self, other: "Objection") -> "Objection":
        worst = max(self, other, key=lambda objection: _BY_SEVERITY.index(objection.kind))
        indices = self.indices + other.indices if self.kind == other.kind else worst.indices
        return replace(worst, indices=indices, in_backward=self.in_backward or other.in_backward)


@dataclass
class Ballot:
    objection: Objection | None = None
    weight: float = 0.0
    has_own_weight: bool = False
    sums: dict[str, list[float]] = field(default_factory=dict)
    """For each metric, its weighted sum and its weight."""
    unused: list[int] = field(default_factory=list)
    """Parameters that no rank has used."""
    drops: list[Any] = field(default_factory=list)
    buffers_resized: bool = False
    stop: list[str] | None = None
    attend_to_saves: bool = False

    def merged(self, other: "Ballot") -> "Ballot":
        sums = other.sums | self.sums
        for name in self.sums.keys() & other.sums.keys():
            sums[name] = [a + b for a, b in zip(self.sums[name], other.sums[name], strict=True)]
        mine, theirs = self.objection, other.objection
        return Ballot(
            objection=mine.merged(theirs) if mine and theirs else mine or theirs,
            weight=self.weight + other.weight,
            has_own_weight=self.has_own_weight or other.has_own_weight,
            sums=sums,
            unused=sorted(set(self.unused).intersection(other.unused)),
            drops=self.drops + other.drops,
            buffers_resized=self.buffers_resized or other.buffers_resized,
            stop=self.stop or other.stop,
            attend_to_saves=self.attend_to_saves or other.attend_to_saves,
        )


class Vote:
    """Anything that reads a clock or a signal reaches the loop through here, so all ranks act alike."""

    def __init__(
        self, peers: Peers, activity: Activity, stop_request: Callable[[], HardyError | None]
    ) -> None:
        self.saves_need_attention: Callable[[], bool] = lambda: False
        self._peers, self._activity, self._stop_request = peers, activity, stop_request

    def __call__(self, ballot: Ballot) -> Ballot:
        if ending := self._stop_request():
            ballot.stop = pack(ending)
        ballot.attend_to_saves = self.saves_need_attention()
        if self._peers.size > 1:
            self._activity.enter("reduce")
            merged = self._peers.reduce(
                "vote", _write(ballot), lambda a, b: _write(_read(a).merged(_read(b)))
            )
            ballot = _read(merged)
        self._activity.failure = None
        return ballot


def _write(ballot: Ballot) -> dict[str, Any]:
    return vars(ballot) | {"objection": ballot.objection and asdict(ballot.objection)}


def _read(fields: dict[str, Any]) -> Ballot:
    ballot = Ballot(**fields)
    ballot.objection = fields["objection"] and Objection(**fields["objection"])
    return ballot
