"""What one SIGKILL of a rank costs a job with a slow start-up.

The cost is the time from the last step finished before the kill until the job has finished the step after it, less
one ordinary step. So it includes the step that was cut short, and any that are done again. There are no periodic
checkpoints. Before each kill the standby is ready, and the last kill's rescue checkpoint is in the run folder.
"""

import argparse
import math
import random
import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from peers.jobs import (
    HARDY,
    NO_CHECKPOINTS,
    STANDBY,
    Job,
    Peer,
    median_step_seconds,
    print_table,
    released_hardy,
    running,
    verdict,
)
from peers.slow_disk import Speeds, limited_disk, measure_disk

from hardy.rundir.events import read_event_rows
from hardy.rundir.storage import Folder

READY = "A standby is ready"
STEPS_BEFORE, STEPS_AFTER = 4, 5
SLOWER = 10


@dataclass(frozen=True)
class Case:
    size: str
    baseline: str | None = None
    """The case to compare with, or "cold start"."""
    target: float | None = None
    """The most that the ratio may be."""


CASES = {
    "small-standby": Case("small", "cold start", 1 / 20),
    "small": Case("small", "cold start"),
    "big-release": Case("big"),
    "big": Case("big", "big-release"),
    "big-standby": Case("big", "big-release", 1 / 5),
    "big-standby-slow": Case("big", "big-standby", 1),
}
TITLES = {"small": "0.8M parameters", "big": "1 GiB of state"}


@dataclass(frozen=True)
class Kill:
    """In seconds, but for `steps_redone`."""

    cost: float
    slowdown: float
    """What the next `STEPS_AFTER` steps took beyond ordinary ones."""
    ordinary_step: float
    until_saved: float
    """From the kill until the rescue checkpoint was in the run folder."""
    steps_redone: int


@dataclass(frozen=True)
class Result:
    name: str
    cold_start: float
    kills: list[Kill]


def wait_for_checkpoint(job: Job, after: float) -> float:
    """When the first checkpoint since that moment reached the run folder."""

    def times() -> list[float]:
        rows = read_event_rows(Folder(str(job.run_dir)))
        return [row["time"] for row in rows if row["kind"] == "checkpoint" and row["time"] > after]

    job.wait(times)
    return min(times())


def time_ordinary_steps(job: Job) -> float:
    """The median of the next steps: at least `STEPS_BEFORE` of them, and a second's worth."""
    known, began = len(job.steps), time.time()
    job.run_to_step(job.steps[-1].step + 1 + STEPS_BEFORE)
    job.run_until(began + 1)
    return median_step_seconds(job.steps[known:])


def kill_once(job: Job, choices: random.Random, ordinary: float) -> Kill:
    restart = job.kill_a_rank(choices)
    following = job.run_to_step(restart.last.step + 1)
    later = job.run_to_step(following.step + STEPS_AFTER)
    return Kill(
        cost=following.time - restart.last.time - (following.step - restart.last.step) * ordinary,
        slowdown=later.time - following.time - STEPS_AFTER * ordinary,
        ordinary_step=ordinary,
        until_saved=wait_for_checkpoint(job, after=restart.killed_at) - restart.killed_at,
        steps_redone=restart.steps_redone,
    )


def measure(peer: Peer, ranks: int, kills: int, *args: str) -> Result:
    choices, results, standbys = random.Random(0), [], 0
    with running(peer, ranks, NO_CHECKPOINTS, *args) as job:
        wait_for_checkpoint(job, after=job.launched_at)  # The one at the start.
        for _ in range(kills):
            if "--standby" in peer.launcher:
                job.wait(lambda used=standbys: job.output().count(READY) > used)
            ordinary = time_ordinary_steps(job)
            job.run_until(time.time() + choices.uniform(0, ordinary))
            standbys = job.output().count(READY)
            results.append(kill_once(job, choices, ordinary))
            print(f"{peer.name}: {results[-1]}", file=sys.stderr)
        return Result(peer.name, job.steps[0].time - job.launched_at, results)


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} s ({min(values):.2f} to {max(values):.2f})"


def report(results: dict[str, Result]) -> None:
    costs = {key: statistics.median(kill.cost for kill in result.kills) for key, result in results.items()}
    # The first launch may find the libraries outside the page cache, which would flatter the ratio.
    starts = [result.cold_start for key, result in results.items() if CASES[key].size == "small"]
    costs["cold start"] = min(starts, default=math.nan)
    rows = []
    for key, result in results.items():
        case, kills, compared, target = CASES[key], result.kills, "", ""
        if case.baseline in costs:
            ratio = costs[key] / costs[case.baseline]
            compared = f"{ratio:.3f} of {case.baseline} ({costs[case.baseline]:.2f} s)"
            if case.target:
                target = f"at most {case.target:g}: {verdict(ratio <= case.target)}"
        rows.append(
            [
                TITLES[case.size],
                result.name,
                spread([kill.cost for kill in kills]),
                compared,
                target,
                spread([kill.slowdown for kill in kills]),
                max(kill.steps_redone for kill in kills),
                f"{statistics.median(kill.until_saved for kill in kills):.1f} s",
                f"{statistics.median(kill.ordinary_step for kill in kills):.2f} s",
                f"{result.cold_start:.1f} s",
            ]
        )
    header = ["Job", "", "A kill costs (range)", "Ratio", "Target", f"The next {STEPS_AFTER} steps lose"]
    print_table([*header, "Most steps redone", "Rescue on disk after", "A step", "Cold start"], rows)


def slowed(peer: Peer, stack: ExitStack) -> Peer:
    """The same on a disk that is `SLOWER` times slower, until `stack` is closed."""
    usual = measure_disk(1024)
    prefix = stack.enter_context(limited_disk(Speeds(usual.write / SLOWER, usual.read / SLOWER)))
    print(f"The disk {usual}. Slowed, it {measure_disk(256, prefix)}.")
    return replace(peer, name=f"{peer.name}, {SLOWER}x slower disk").under(*prefix)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--startup", type=float, default=10, help="seconds to build the dataset")
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    results = {}
    for key in args.cases:
        with ExitStack() as stack:
            peer = STANDBY if "standby" in key else HARDY
            if "release" in key:
                peer = stack.enter_context(released_hardy())
            if "slow" in key:
                try:
                    peer = slowed(peer, stack)
                except OSError as error:
                    print(f"Left out {key}, which needs root and a cgroup that can limit the disk: {error}")
                    continue
            flags = f"--size={CASES[key].size}", f"--startup={args.startup}"
            results[key] = measure(peer, args.ranks, args.kills, *flags)
    print(
        f"Medians of {args.kills} kills, with {args.ranks} CPU ranks and a start-up of {args.startup:g} s.\n"
    )
    report(results)


if __name__ == "__main__":
    main()
