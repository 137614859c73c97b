"""What the drill asks of its ranks, and the files through which they answer."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hardy.record.journal import Row, read_all
from hardy.storage import Folder

FEWEST_STEPS = 6


@dataclass(frozen=True)
class Fault:
    kind: str
    """`kill`, `preempt`, `damage` or `kill in save`."""
    step: int
    """It strikes here, or at the first chance after."""
    rank: int

    def describe(self) -> str:
        return {
            "kill": f"Rank {self.rank} killed in a step",
            "preempt": "Preempted by TERM, and launched again",
            "damage": f"Rank {self.rank} killed, and the newest checkpoint damaged",
            "kill in save": f"Rank {self.rank} killed in a save",
        }[self.kind]


def plan_faults(first: int, last: int, ranks: int) -> tuple[Fault, ...]:
    """Spread over the steps from `first` to `last`, each in an attempt of its own."""
    kinds = (("kill", ranks - 1), ("preempt", 0), ("damage", 0), ("kill in save", 0))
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

    def write(self) -> None:
        (self.folder / "trace").mkdir(parents=True)
        (self.folder / "plan.json").write_text(json.dumps(asdict(self), default=str))

    @classmethod
    def read(cls, folder: Path) -> "Plan":
        fields: dict[str, Any] = json.loads((folder / "plan.json").read_text())
        faults = tuple(Fault(**fault) for fault in fields["faults"])
        return cls(
            folder, fields["target"], tuple(fields["args"]), fields["is_module"], fields["steps"], faults
        )

    def trace(self) -> list[Row]:
        """Each row has `moment`, `step`, `rank`, and `faults`: how many the run had been through by then."""
        rows = read_all(Folder(str(self.folder / "trace")))
        return sorted(
            rows, key=lambda row: (row["faults"], row["step"], MOMENTS.index(row["moment"]), row["rank"])
        )


MOMENTS = ("start", "before", "batch", "after", "end", "fault")
"""In the order in which they come at one step. A step's `after` has that step's number."""
