"""Whose fault it is when a job on GPUs stands still.

The ranks' phases do not show it. A kernel that hangs on one GPU leaves every host waiting at its next
readback, and every other GPU in a collective. So each rank says how far its GPU has come, and the one that
is behind is holding up the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from hardy.progress import Phase
from hardy.text import abbreviate


class Stage(IntEnum):
    """How much of a step a GPU has done."""

    STARTED = 0
    FORWARD_DONE = 1
    FIRST_LAYER_DONE = 2
    BACKWARD_DONE = 3
    """Its own kernels are done, and only the reduction remains."""
    ALL_DONE = 4


@dataclass(frozen=True)
class GpuReport:
    rank: int
    host: str
    phase: Phase
    """Of the training thread."""
    is_busy: bool
    """Whether the training stream has work that is not done."""
    stage: int
    user_collectives: int
    own_collectives: int
    """How many collectives the rank has launched, in the user's group and in hardy's."""
    collectives_ahead: int = 0
    """FSDP's collectives that the GPU's own work has not reached yet."""

    @property
    def position(self) -> tuple[int, int, int, int, bool]:
        """How far the rank has come. It can be waiting only for one whose position is lower."""
        stage = Stage.ALL_DONE if self.phase == Phase.REDUCE and not self.is_busy else self.stage
        return self.user_collectives, stage, -self.collectives_ahead, self.own_collectives, not self.is_busy


@dataclass(frozen=True)
class Stall:
    reason: str
    culprit: int | None = None
    faulty_host: str | None = None
    """Set if the culprit's GPU has hung."""
    may_be_the_batch: bool = False


def explain_stall(reports: Sequence[GpuReport], how_long: str) -> Stall | None:
    """Find the cause from every rank's report. None if no GPU is busy: then the hosts' phases explain it."""
    if not any(report.is_busy for report in reports):
        return None
    lowest = min(report.position for report in reports)
    behind = sorted((report for report in reports if report.position == lowest), key=lambda r: r.rank)
    first, furthest = behind[0], max(reports, key=lambda report: report.position)
    if lowest[1] >= Stage.BACKWARD_DONE and furthest.user_collectives > first.user_collectives:
        reason = f"Rank {furthest.rank} has waited for {how_long} in a collective that rank {first.rank} never called."
        return Stall(reason, may_be_the_batch=True)
    if not first.is_busy:
        reason = f"Rank {first.rank} hung in phase '{first.phase}' for {how_long}."
        return Stall(reason, first.rank, may_be_the_batch=True)
    if len(behind) > 1 and (len(behind) == len(reports) or any(r.host != first.host for r in behind)):
        ranks = abbreviate([report.rank for report in behind])
        return Stall(f"The GPUs of ranks {ranks} have waited for {how_long}: a collective never returned.")
    reason = f"The GPU of rank {first.rank} on {first.host} hung for {how_long}: a kernel never ended."
    return Stall(reason, first.rank, first.host)
