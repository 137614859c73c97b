"""From killing a rank to the next finished step."""

import argparse
import random
import statistics
import time

from peers.jobs import PEERS, Peer, print_table, running


def measure(peer: Peer, ranks: int, kills: int, *args: str) -> tuple[list[float], list[int]]:
    """The seconds that each restart took, and the steps that it had to do again."""
    choices, seconds, redone = random.Random(0), [], []
    with running(peer, ranks, "--startup=0", *args) as job:
        for _ in range(kills):
            job.run_until(time.time() + choices.uniform(2, 3))
            restart = job.kill_a_rank(choices)
            seconds.append(restart.first.time - restart.killed_at)
            redone.append(restart.steps_redone)
    return seconds, redone


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=7)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=["hardy", "lightning"])
    args = parser.parse_args()
    rows = []
    for job, flags in (("Tiny MLP", ["--size=tiny"]), ("0.8M parameters", [])):
        baseline = None
        for peer in map(PEERS.get, args.peers):
            seconds, redone = measure(peer, args.ranks, args.kills, *flags)
            figures = seconds[0], statistics.median(seconds), max(seconds)
            baseline = baseline or figures
            times = [f"{own:.2f} s ({own / base:.0f}x)" for own, base in zip(figures, baseline, strict=True)]
            rows.append([job, peer.name, *times, f"{statistics.mean(redone):.1f}"])
    print(f"Kill to next finished step: {args.kills} kills, {args.ranks} CPU ranks.\n")
    print_table(["Job", "", "First restart", "Median", "Slowest", "Steps redone per kill"], rows)


if __name__ == "__main__":
    main()
