"""The steps that a kill loses when no survivor has the whole state, and the time that snapshots take.

The job has 0.8M parameters, steps of 0.4 s and no periodic checkpoints. The snapshots' share of the time is measured
from outside: the job logs when each step ends, with them and with `hardy run --no-snapshots`. The two take turns,
since the machine's drift over a minute is as large as the share.
"""

import argparse
import math
import random
import statistics
import time
from dataclasses import dataclass

from peers.jobs import HARDY, NO_CHECKPOINTS, Peer, print_table, released_hardy, running, verdict

STEP_SECONDS, WARM_UP_STEPS, STEPS_A_TURN = 0.4, 5, 18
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


def mean_step_seconds(peer: Peer, case: Case) -> float:
    first, last = WARM_UP_STEPS, WARM_UP_STEPS + STEPS_A_TURN
    with running(peer, case.ranks, *case.args) as job:
        job.run_to_step(last)
    began, ended = (min(step.time for step in job.steps if step.step == at) for at in (first, last))
    return (ended - began) / STEPS_A_TURN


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


def share_row(case: Case, rounds: int) -> list[object]:
    peers = HARDY, HARDY.with_flag("--no-snapshots")
    turns = [[mean_step_seconds(peer, case) for peer in peers] for _ in range(rounds)]
    shares = [1 - off / on for on, off in turns]
    share, error = statistics.mean(shares), statistics.stdev(shares) / math.sqrt(rounds)
    means = [f"{1000 * statistics.mean(seconds):.1f} ms" for seconds in zip(*turns, strict=True)]
    target = f"at most {LARGEST_SHARE:.0%}: {verdict(share <= LARGEST_SHARE)}"
    return [case.title, *means, f"{share:.2%} ({error:.2%})", target]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--kills", type=int, default=6, help="0 leaves that table out")
    parser.add_argument("--rounds", type=int, default=6, help="at least 2; 0 leaves that table out")
    args = parser.parse_args()
    cases = [CASES[key] for key in args.cases]
    if args.kills:
        with released_hardy() as release:
            rows = [redone_row(case, release, args.kills) for case in cases]
        print("The most steps that a kill made the job do again.\n")
        print_table(["", HARDY.name, release.name, "Target"], rows)
    if args.rounds:
        rows = [share_row(case, args.rounds) for case in cases]
        print(f"\nThe mean step, over {args.rounds} turns of {STEPS_A_TURN} steps each.\n")
        print_table(["", "With snapshots", "Without", "Their share (standard error)", "Target"], rows)


if __name__ == "__main__":
    main()
