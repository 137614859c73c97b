"""The throughput that is left when a random rank is killed again and again, and whether the weights change.

Each job trains under kills for a fixed time, and then undisturbed up to the same step. Both are timed from
their first step.
"""

import argparse
import random
import time

from peers.jobs import PEERS, Peer, Step, print_table, running


def disturbed(peer: Peer, ranks: int, seconds: float, every: float) -> tuple[list[Step], int]:
    choices, kills = random.Random(0), 0
    with running(peer, ranks) as job:
        began = job.steps[0].time
        while (due := began + (kills + 0.5) * every) < began + seconds:
            job.run_until(due)
            job.wait_until_training()
            if time.time() > began + seconds:
                break
            job.kill_a_rank(choices)
            kills += 1
        job.run_until(began + seconds)
        return [step for step in job.steps if step.time <= began + seconds], kills


def undisturbed(peer: Peer, ranks: int, last_step: int, seconds: float) -> list[Step]:
    with running(peer, ranks) as job:
        job.wait(lambda: job.steps[-1].step >= last_step, 10 * seconds)
        return [step for step in job.steps if step.step <= last_step]


def compare(peer: Peer, ranks: int, seconds: float, every: float) -> list[object]:
    stormy, kills = disturbed(peer, ranks, seconds, every)
    reached = stormy[-1].step
    calm = undisturbed(peer, ranks, reached, seconds)
    calm_seconds = calm[-1].time - calm[0].time
    ours, reference = ({step.step: step.weights for step in run if step.weights} for run in (stormy, calm))
    if (last := max(ours.keys() & reference.keys(), default=None)) is None:
        weights = "too few steps to tell"
    else:
        weights = f"{'identical' if ours[last] == reference[last] else 'differ'} at step {last}"
    rates = f"{reached / calm_seconds:.1f}", f"{reached / seconds:.1f}"
    return [peer.name, kills, *rates, f"{calm_seconds / seconds:.0%}", weights]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300, help="how long each job trains under kills")
    parser.add_argument("--every", type=float, default=20, help="seconds between kills")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    args = parser.parse_args()
    rows = [compare(PEERS[name], args.ranks, args.seconds, args.every) for name in args.peers]
    print(f"A random one of {args.ranks} CPU ranks killed every {args.every:g} s for {args.seconds:g} s.\n")
    print_table(
        ["", "Kills", "Steps/s undisturbed", "Steps/s with kills", "Throughput left", "Weights"], rows
    )


if __name__ == "__main__":
    main()
