"""Made-up runs, for stories whose right answer is known. test_real_runs.py reads what real ones wrote."""

import json
import os
import time
from dataclasses import replace

from hardy.errors import RunState
from hardy.rundir.status import Owner, Status, write_status
from hardy.rundir.storage import open_folder

HERE = Owner.of_this_process("launch-1")
ELSEWHERE = Owner("node7", 1234, 1, "another")
HOSTILE = "<script>document.title='x'</script><img src=x> $\\frac{ [red] \x1b[2J \udc80 損失"


class Run:
    def __init__(self, location):
        self.location, self.folder = str(location), open_folder(location)
        self.attempt = 0

    def status(self, age=0, state="running", **changes):
        status = Status(
            RunState(state), step=40, epoch=0, total_steps=100, seconds_per_step=2.0, attempt=1, world_size=2,
            checkpoint="step-00000030", checkpoint_step=30, metrics={"train/loss": 0.5}, time=time.time() - age,
            beat=1, beat_seconds=0.001, owner=HERE, launch="launch-1", command=["train.py", "lr=0.1"], cwd="/project",
        )  # fmt: skip
        write_status(self.folder, replace(status, **changes))
        if self.folder.is_local:
            os.utime(f"{self.folder}/status.json", (time.time() - age,) * 2)
        return self

    def start(self, began, ready, step=0, launch="launch-1", hosts=("a", "b")):
        self.attempt += 1
        self.event("start", ready, step, began=began, launch=launch, hosts=hosts, world_size=len(hosts))

    def end(self, time, step, state="finished", crashed=False, **details):
        self.event("end", time, step, state=state, crashed=crashed, **details)

    def event(self, kind, time, step, rank=0, **details):
        event = {"kind": kind, "time": time, "attempt": self.attempt, "step": step, "rank": rank}
        self.append("events", rank, [event | {"message": kind} | details])

    def steps(self, first, last, began, loss=1.0, rank=0, name="train/loss"):
        """One a second."""
        steps = range(first, last + 1)
        self.append("metrics", rank, [{"step": n, "time": began + 1 + n - first, name: loss} for n in steps])

    def append(self, journal, rank, rows, tail=""):
        name = f"{journal}/{self.attempt:06}-rank{rank}-00000.jsonl"
        before = self.folder.read(name) if self.folder.size(name) else b""
        text = "".join(json.dumps(row) + "\n" for row in rows) + tail
        self.folder.write(name, before + text.encode(), sync=False)
