"""What the drill asks of its ranks, and the files through which they answer."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from hardy.records import StrEnum, from_json, to_json
from hardy.rundir.journal import Row, read_all
from hardy.rundir.storage import Folder

FEWEST_STEPS = 6


class FaultKind(StrEnum):
    KILL = "kill"
    PREEMPT = "preempt"
    DAMAGE = "damage"
    KILL_IN_SAVE = "kill in save"


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    step: int
    """It is injected here, or at the first chance after."""
    rank: int

    def describe(self) -> str:
        return {
            FaultKind.KILL: f"Rank {self.rank} killed in a step",
            FaultKind.PREEMPT: "Preempted by TERM, and launched again",
            FaultKind.DAMAGE: f"Rank {self.rank} killed, and the newest checkpoint damaged",
            FaultKind.KILL_IN_SAVE: f"Rank {self.rank} killed in a save",
        }[self.kind]


def plan_faults(first: int, last: int, ranks: int) -> tuple[Fault, ...]:
    """Spread the faults over the steps from `first` to `last`, each in an attempt of its own."""
    kinds = (
        (FaultKind.KILL, ranks - 1),
        (FaultKind.PREEMPT, 0),
        (FaultKind.DAMAGE, 0),
        (FaultKind.KILL_IN_SAVE, 0),
    )
    shares = (0.35, 0.5, 0.7, 0.85)
    return tuple(
        Fault(kind, first + int(share * (last - first)), rank)
        for (kind, rank), share in zip(kinds, shares, strict=True)
    )


@dataclass(frozen=True)
class Plan:
    """One run of the script, in a folder of its own."""

    folder: Path
    target: str
    args: tuple[str, ...]
    is_module: bool
    steps: int
    faults: tuple[Fault, ...] = ()
    cuts_epochs: bool = True

    def write(self) -> None:
        (self.folder / "trace").mkdir(parents=True)
        (self.folder / "plan.json").write_text(json.dumps(to_json(self), default=str))

    @classmethod
    def read(cls, folder: Path) -> "Plan":
        return replace(from_json(cls, json.loads((folder / "plan.json").read_text())), folder=folder)

    def trace(self) -> list[Row]:
        """The ranks' rows. Each has `moment`, `step`, `rank`, and `faults`: how many had been injected by then."""
        rows = read_all(Folder(str(self.folder / "trace")))
        return sorted(
            rows, key=lambda row: (row["faults"], row["step"], MOMENTS.index(row["moment"]), row["rank"])
        )


MOMENTS = ("start", "cut", "before", "batch", "after", "end", "fault")
"""In the order in which they come at one step. A step's `after` has that step's number. `cut` ends an epoch early."""
