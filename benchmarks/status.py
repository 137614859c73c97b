"""How long the commands that read a run take on a long one: python benchmarks/status.py [STEPS]"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hardy.rundir.journal import Journal
from hardy.rundir.storage import open_folder

RANKS, STEPS_A_SECOND, SECONDS_BETWEEN_TIMINGS = 8, 10, 30


def write_run(path: Path, steps: int) -> None:
    run = open_folder(path)
    began = time.time() - steps / STEPS_A_SECOND
    metrics = Journal(run / "metrics", "000001-rank0")
    events = [Journal(run / "events", f"000001-rank{rank}") for rank in range(RANKS)]
    common = {"attempt": 1, "message": ""}
    hosts = ["node1"] * RANKS
    events[0].add(common | {"kind": "start", "time": began, "step": 0, "rank": 0, "hosts": hosts})
    for step in range(1, steps + 1):
        seconds = step / STEPS_A_SECOND
        moment = {"step": step, "time": began + seconds}
        metrics.add(moment | {"train/loss": step**-0.2 + random.random() / 50, "lr": 1e-3})
        if seconds % SECONDS_BETWEEN_TIMINGS == 0 or step == steps:
            metrics.flush()
            for rank, journal in enumerate(events):
                timing = {"kind": "timing", "host": "node1", "steps": step, "seconds": {"forward": seconds}}
                journal.add(common | moment | timing | {"rank": rank})
    events[0].add(common | moment | {"kind": "end", "rank": 0, "state": "finished", "crashed": False})
    for journal in events:
        journal.flush()
    run.write("status.json", json.dumps(moment | {"state": "finished", "total_steps": steps}).encode())


def median_seconds(arguments: list[object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-m", "hardy", *map(str, arguments)], check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main() -> None:
    steps = int(float(sys.argv[1])) if len(sys.argv) > 1 else 1_000_000
    with tempfile.TemporaryDirectory() as scratch:
        run, page = Path(scratch, "run"), Path(scratch, "report.html")
        write_run(run, steps)
        print(f"A synthetic run of {steps:,} steps on {RANKS} ranks; medians, Python's start included")
        print(f"hardy status  {median_seconds(['status', run], 9):6.2f} s")
        print(f"hardy events  {median_seconds(['events', run], 3):6.2f} s")
        seconds = median_seconds(["report", run, "-o", page], 3)
        print(f"hardy report  {seconds:6.2f} s, {page.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    main()
