"""The steps that a kill loses when no survivor has the whole state, and the time that snapshots take.

The job has 0.8M parameters, steps of 0.4 s and no periodic checkpoints. The snapshots' share of the time is measured
from outside: the job logs when each step begins and ends, with them and with `hardy run --no-snapshots`.
"""

import argparse
import math
import random
import statistics
import time
from dataclasses import dataclass
from itertools import pairwise

from peers.jobs import HARDY, NO_CHECKPOINTS, Peer, print_table, released_hardy, running, verdict

STEP_SECONDS, WARM_UP_STEPS = 0.4, 3
MOST_REDONE, LARGEST_SHARE = 3, 0.01
RELEASE_KILLS = 3
"""The release goes back to step 0 each time, so many more would be a crash loop."""
JOB = ("--startup=0", f"--step-seconds={STEP_SECONDS}", NO_CHECKPOINTS)


@dataclass(frozen=True)
class Case:
    title: str
    ranks: int
    args: tuple[str, ...]


CASES = {"zero": Case("ZeRO, 2 ranks", 2, (*JOB, "--zero")), "single": Case("A single rank", 1, JOB)}


@dataclass(frozen=True)
class Timing:
    """Means on rank 0, in seconds."""

    between: float
    """From `on_after_update` to the next `training_step`."""
    within: float
    """From `training_step` to `on_after_update`."""
    error: float
    """The standard error of their sum."""

    def __str__(self) -> str:
        return f"{1000 * self.between:.1f} + {1000 * self.within:.1f} ms"

    @property
    def total(self) -> float:
        return self.between + self.within


def time_steps(peer: Peer, case: Case, count: int) -> Timing:
    with running(peer, case.ranks, *case.args) as job:
        job.run_to_step(WARM_UP_STEPS + count, seconds=60 + 10 * count * STEP_SECONDS)
    pairs = list(pairwise(step for step in job.steps if step.rank == 0 and step.step >= WARM_UP_STEPS))
    return Timing(
        between=statistics.mean(b.began - a.time for a, b in pairs),
        within=statistics.mean(b.time - b.began for _, b in pairs),
        error=statistics.stdev(b.time - a.time for a, b in pairs) / math.sqrt(len(pairs)),
    )


def count_redone(peer: Peer, case: Case, kills: int) -> list[int]:
    """The finished steps that each kill lost. It comes at a random moment, 5 to 9 new steps after the last."""
    choices, redone, furthest = random.Random(0), [], 0
    with running(peer, case.ranks, *case.args) as job:
        for _ in range(kills):
            job.run_to_step(furthest + choices.randint(5, 9))
            job.run_until(time.time() + choices.uniform(0, STEP_SECONDS))
            restart = job.kill_a_rank(choices)
            redone.append(restart.steps_redone)
            furthest = restart.last.step
    return redone


def redone_row(case: Case, release: Peer, kills: int) -> list[object]:
    now, before = count_redone(HARDY, case, kills), count_redone(release, case, min(kills, RELEASE_KILLS))
    cells = [
        f"{max(redone)} (mean {statistics.mean(redone):.1f} of {len(redone)})" for redone in (now, before)
    ]
    return [case.title, *cells, f"at most {MOST_REDONE}: {verdict(max(now) <= MOST_REDONE)}"]


def share_row(case: Case, steps: int) -> list[object]:
    on, off = (time_steps(peer, case, steps) for peer in (HARDY, HARDY.with_flag("--no-snapshots")))
    share, error = 1 - off.total / on.total, math.hypot(on.error, off.error) / on.total
    target = f"at most {LARGEST_SHARE:.0%}: {verdict(share <= LARGEST_SHARE)}"
    return [case.title, on, off, f"{share:.2%} ({error:.2%})", target]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--kills", type=int, default=6, help="0 leaves that table out")
    parser.add_argument(
        "--steps", type=int, default=40, help="steps to time in each run; 0 leaves that table out"
    )
    args = parser.parse_args()
    cases = [CASES[key] for key in args.cases]
    if args.kills:
        with released_hardy() as release:
            rows = [redone_row(case, release, args.kills) for case in cases]
        print("The most steps that a kill made the job do again.\n")
        print_table(["", HARDY.name, release.name, "Target"], rows)
    if args.steps:
        rows = [share_row(case, args.steps) for case in cases]
        print(f"\nThe time between two steps + the time in a step: means of {args.steps} steps.\n")
        print_table(["", "With snapshots", "Without", "Their share (standard error)", "Target"], rows)


if __name__ == "__main__":
    main()
