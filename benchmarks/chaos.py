"""The throughput that is left when a random rank is killed again and again, and whether the weights change.

Each job trains under kills for a fixed time, and then undisturbed up to the same step. Both are timed from
their first step. The machine's speed drifts between the two runs, so a second figure uses only the first: the time
that its steps would have taken at its median step time. That one also counts checkpoints as lost time.
"""

import argparse
import random
import sys
import time
from collections.abc import Sequence

from peers.jobs import PEERS, Peer, Step, median_step_seconds, print_table, running, verdict

TARGET = 0.95
# With a save of 2 s and a kill every 60 s, Young and Daly's best interval is about 15 s, which is 6 steps.
BIG = {"seconds": 180, "every": 60, "startup": 10, "checkpoint_every": 6}
SMALL = {"seconds": 300, "every": 20, "startup": 0, "checkpoint_every": 50}
BIG_PEERS, SMALL_PEERS = ["hardy-standby", "torchft", "lightning"], ["hardy", "lightning", "accelerate"]


def disturbed(
    peer: Peer, ranks: int, seconds: float, every: float, flags: Sequence[str]
) -> tuple[list[Step], int]:
    """The steps, up to the first that ends after the time is up, and the number of kills."""
    choices, kills = random.Random(0), 0
    with running(peer, ranks, *flags) as job:
        began = job.steps[0].time
        while max(due := began + (kills + 0.5) * every, time.time()) < began + seconds:
            job.run_until(due)
            job.kill_a_rank(choices)
            kills += 1
        job.wait(lambda: job.steps[-1].time >= began + seconds, seconds + 300)
        return job.steps[: 1 + sum(step.time < began + seconds for step in job.steps)], kills


def undisturbed(peer: Peer, ranks: int, last_step: int, seconds: float, flags: Sequence[str]) -> list[Step]:
    with running(peer, ranks, *flags) as job:
        job.run_to_step(last_step, 10 * seconds)
        return [step for step in job.steps if step.step <= last_step]


def compare_weights(stormy: list[Step], calm: list[Step]) -> str:
    ours, reference = ({step.step: step.weights for step in run if step.weights} for run in (stormy, calm))
    if (last := max(ours.keys() & reference.keys(), default=None)) is None:
        return "too few steps to tell"
    return f"{'identical' if ours[last] == reference[last] else 'differ'} at step {last}"


def compare(name: str, args: argparse.Namespace) -> tuple[float, list[object]]:
    """The share of the throughput that is left, and the table's row."""
    # On the big job hardy chooses its own interval, as it does by default.
    interval = 0 if name.startswith("hardy") and not args.small else args.checkpoint_every
    flags = ["--size=small", "--digest-every=50"] if args.small else ["--size=big", "--digest-every=5"]
    flags += [f"--startup={args.startup}", f"--checkpoint-every={interval}"]
    peer = PEERS[name]
    stormy, kills = disturbed(peer, args.ranks, args.seconds, args.every, flags)
    calm = undisturbed(peer, args.ranks, stormy[-1].step, args.seconds, flags)
    steps = stormy[-1].step - stormy[0].step
    seconds, calm_seconds = (run[-1].time - run[0].time for run in (stormy, calm))
    left, by_median = calm_seconds / seconds, steps * median_step_seconds(stormy) / seconds
    rates = f"{steps / calm_seconds:.2f}", f"{steps / seconds:.2f}"
    row = [peer.name, kills, *rates, f"{left:.1%}", f"{by_median:.1%}", compare_weights(stormy, calm)]
    print(*row, sep=" | ", file=sys.stderr)
    return left, row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="0.8M parameters instead of 1 GiB of state")
    parser.add_argument("--seconds", type=float, help="how long each job trains under kills")
    parser.add_argument("--every", type=float, help="seconds between kills")
    parser.add_argument("--startup", type=float, help="seconds to build the dataset")
    parser.add_argument("--checkpoint-every", type=int, help="steps between checkpoints")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--peers", nargs="+", choices=PEERS)
    is_small = parser.parse_args().small
    parser.set_defaults(**(SMALL if is_small else BIG), peers=SMALL_PEERS if is_small else BIG_PEERS)
    args = parser.parse_args()
    results = {name: compare(name, args) for name in args.peers}
    job = "0.8M parameters" if args.small else "1 GiB of state"
    print(f"{job}, and a start-up of {args.startup:g} s.", end=" ")
    print(f"A random one of {args.ranks} CPU ranks killed every {args.every:g} s for {args.seconds:g} s.\n")
    header = [
        "",
        "Kills",
        "Steps/s undisturbed",
        "Steps/s with kills",
        "Throughput left",
        "By the median step",
    ]
    print_table([*header, "Weights"], [row for _, row in results.values()])
    others = [left for name, (left, _) in results.items() if not name.startswith("hardy")]
    for name, (left, _) in results.items():
        if name.startswith("hardy"):
            lead = f" The lead: {verdict(left > max(others))}." if others else ""
            print(f"\n{PEERS[name].name}, at least {TARGET:.0%}: {verdict(left >= TARGET)}.{lead}")


if __name__ == "__main__":
    main()
