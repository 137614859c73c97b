"""What a long history costs a restart: python benchmarks/history.py [SCALE ...]

One attempt writes the whole history, and is killed at the worst moment: just before it would have updated
its index and saved. Each figure is from a new process, with the files in the page cache.
"""

import json
import multiprocessing
import os
import resource
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from types import SimpleNamespace

import psutil

from hardy.checkpoint import manifest
from hardy.checkpoint.catalog import Catalog, Name
from hardy.checkpoint.reader import Checkpoint
from hardy.checkpoint.tensor_files import describe, write_file
from hardy.config.loading import prepare
from hardy.faults.failures import ErrorKind, Failure
from hardy.launch.client import LauncherClient
from hardy.loop.recorded_skips import RecordedSkips
from hardy.loop.resume_plan import ResumePlan, acquire_run
from hardy.progress import Phase, Progress
from hardy.records import from_json, to_json
from hardy.reporting.recorder import Recorder
from hardy.rundir import event_index, ownership
from hardy.rundir.events import DropEvent, EventKind, StartEvent, TimingEvent, read_events
from hardy.rundir.history import read_attempts, skips_in_force
from hardy.rundir.status import Owner
from hardy.rundir.storage import Folder, open_folder
from hardy.state.codec import Encoder
from hardy.state.simple_entries import ProgressEntry

DAY, TIMING_SECONDS, SAVE_SECONDS = 86_400, 30, 600  # A step takes a second.
MOST_SECONDS, MOST_MEGABYTES = 0.5, 50
CONFIG = prepare({"trainer": {"max_epochs": 1}})
FRAME = '  File "/home/user/project/data/images.py", line 120, in load\n    image = Image.open(path).convert("RGB")\n'


@dataclass(frozen=True)
class History:
    ranks: int
    steps: int
    drops: int
    kind: EventKind = EventKind.SAMPLE_DROPPED


def drop_event(index: int, kind: EventKind) -> DropEvent:
    summary = f"OSError: cannot identify image file '/data/train/{index:08}.jpg'"
    return DropEvent.about(
        Failure(ErrorKind.EXCEPTION, summary, FRAME * 8 + summary),
        kind,
        f"Dropped train sample {index}: {summary}",
        loader="train",
        indices=[index],
        summary=summary,
        position=index,
    )


def save(run: Folder, name: Name, progress: Progress) -> None:
    encoder, part = Encoder(), "part-00000.safetensors"
    state = ProgressEntry(progress).encode(encoder.encode, None)
    entries = {key: describe(tensor) for key, tensor in encoder.tensors.items()}
    file, tensors = write_file(Catalog(run).folder(name), part, entries, encoder.tensors.__getitem__)
    saved = manifest.Manifest(name.step, {"config": CONFIG.flat}, {part: file}, tensors, state, [])
    Catalog(run).commit(name, manifest.dump(saved))


def write_run(run: Folder, history: History) -> None:
    os.fsync = lambda descriptor: None  # A million of them would take an hour.
    owned, progress = ownership.claim(run, 0, Owner.of_this_process("launch")), Progress()
    recorders = [Recorder(rank, progress, run, 1) for rank in range(history.ranks)]
    recorders[0].record(StartEvent(EventKind.START, fresh=True, updates=0), quiet=True)
    for step in range(history.steps):
        progress.step = progress.updates = step
        if step == history.steps - SAVE_SECONDS:
            save(run, Name(step, 1, 1, owned.run_id), progress)
        # A job updates it more often, which gives the same index and would only make this slow.
        if step % (history.steps // 20) == 0 or step == history.steps - event_index.UPDATE_SECONDS:
            event_index.update_index(run, 1)
        if step % TIMING_SECONDS == 0:
            seconds = {phase.value: round(step / 7, 4) for phase in Phase}
            for recorder in recorders:
                timing = TimingEvent(EventKind.TIMING, "Time by phase.", seconds=seconds, steps=step)
                recorder.record(timing, quiet=True)
        for index in range(*(done * history.drops // history.steps for done in (step, step + 1))):
            recorders[index % history.ranks].record(drop_event(index, history.kind), quiet=True)
            progress.add_bad_samples("train", [str(index)])
    for recorder in recorders:
        recorder.flush()


def send(plan: ResumePlan) -> int:
    """Do what rank 0 and a receiver do with the plan, and return its size."""
    message = json.dumps(to_json(plan))
    received = from_json(ResumePlan, json.loads(message))
    RecordedSkips(SimpleNamespace(plan=received, context=None, folder=None), data_rank=0)
    return len(message)


def restart(run: Folder) -> int:
    """Take the run over, and load the progress, which names every bad sample."""
    plan = acquire_run(run, CONFIG, LauncherClient(0))
    checkpoint = Checkpoint(Catalog(run).root / plan.checkpoints[0])
    ProgressEntry(Progress()).load(checkpoint.load(checkpoint.replicated), config_changed=False)
    return send(plan)


def read_everything(run: Folder) -> int:
    events = read_events(run)
    drops, steps = map(tuple, skips_in_force(events))
    return send(
        ResumePlan(dropped_samples=drops, skipped_steps=steps, attempts=(*read_attempts(run, events, 2),))
    )


def measure(action, run: Folder) -> tuple[float, float, int]:
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    size = action(run)
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, (peak * (1 if sys.platform == "darwin" else 1024) - before) / 1e6, size


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def median_of(action, run: Folder, repeats: int, *, has_index: bool = True) -> list[float]:
    """Seconds, megabytes and the plan's bytes. Each repeat finds `attempts/` as the killed job left it."""
    attempts, found = f"{run}/attempts", []
    for _ in range(repeats):
        shutil.copytree(attempts, f"{attempts}.kept")
        if not has_index:
            os.remove(f"{attempts}/000001.index")
        found.append(in_new_process(measure, action, run))
        shutil.rmtree(attempts)
        os.rename(f"{attempts}.kept", attempts)
    return [statistics.median(column) for column in zip(*found, strict=True)]


def report(title: str, history: History) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run = open_folder(scratch)
        in_new_process(write_run, run, history)
        usual = median_of(restart, run, 5)
        rows = {"a restart": usual, "the first without an index": median_of(restart, run, 1, has_index=False)}
        if history.steps == DAY:  # At ten times that, it takes 6 GB.
            rows["reading every event"] = median_of(read_everything, run, 1)
    is_met = usual[0] < MOST_SECONDS and usual[1] < MOST_MEGABYTES
    print(f"{title}: under {MOST_SECONDS} s and {MOST_MEGABYTES} MB is {'met' if is_met else 'MISSED'}")
    for name, (seconds, megabytes, size) in rows.items():
        ratios = f"{seconds / usual[0]:.1f} and {megabytes / usual[1]:.1f} times the first"
        plan = f", a plan of {size / 1000:,.1f} kB" if size else ""
        print(f"  {name:<38}{seconds:8.3f} s {megabytes:6.0f} MB   {ratios}{plan}", flush=True)


def main() -> None:
    for scale in map(int, sys.argv[1:] or (1, 10)):
        drops = History(1, DAY * scale, 100_000 * scale)
        report(f"{drops.drops:,} drops", drops)
        report(f"{drops.drops:,} quarantines", replace(drops, kind=EventKind.SAMPLE_QUARANTINED))
        report(f"{scale} day(s) of 64 ranks", History(64, DAY * scale, 0))


if __name__ == "__main__":
    main()
