"""A restart reads only the events that it needs, and decides as if it had read them all."""

import math
import os
import random
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from checkpoint.tools import flip_bit, steps_of
from harness import Fault, hang, kill, raises, send

from hardy.progress import Progress
from hardy.reporting.recorder import Recorder
from hardy.rundir import event_index, journal
from hardy.rundir.event_index import EventIndex, update_index
from hardy.rundir.events import (
    DropEvent,
    EndEvent,
    Event,
    EventKind,
    RollbackEvent,
    SkipEvent,
    StartEvent,
    TimingEvent,
    read_events,
)
from hardy.rundir.history import quarantines_in_force, read_attempts, skips_ahead_of, skips_in_force
from hardy.rundir.storage import open_folder

ATTEMPTS = 4


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(params=["disk", "object store"])
def run(request, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "_SEGMENT_BYTES", 2000)
    return open_folder(tmp_path if request.param == "disk" else f"memory://{tmp_path}")


@pytest.fixture
def parsed(monkeypatch):
    """The lines that the index has parsed."""
    lines = []
    monkeypatch.setattr(event_index, "parse_row", lambda line: lines.append(line) or journal.parse_row(line))
    return lines


def drop(position, kind=EventKind.SAMPLE_DROPPED):
    return DropEvent(kind, loader="train", indices=[position], position=position, traceback="A frame.\n" * 9)


def write_history(run, rng):
    """Attempts on three ranks that go back, revert and start afresh, with the index updated at random moments."""
    progress = Progress()
    for attempt in range(1, ATTEMPTS + 1):
        recorders = [Recorder(rank, progress, run, attempt) for rank in range(3)]
        progress.step = rng.randint(0, progress.step)
        start = StartEvent(EventKind.START, fresh=rng.random() < 0.2, updates=progress.step)
        recorders[0].record(start, quiet=True)
        for number in range(60):
            progress.step += rng.choice([0, 1, 9])
            events = [
                drop(100 * attempt + number),
                replace(drop(number % 20, EventKind.SAMPLE_QUARANTINED), shard=rng.choice([None, 1])),
                SkipEvent(EventKind.STEP_SKIPPED, loader=rng.choice(["train", "val"])),
                TimingEvent(EventKind.TIMING, first_step=rng.random()),
                RollbackEvent(EventKind.ROLLBACK, to_step=rng.randint(0, progress.step)),
            ]
            [event] = rng.choices(events, weights=[20, 3, 3, 5, 1])
            rng.choice(recorders).record(event, quiet=True)
            progress.step = event.to_step if isinstance(event, RollbackEvent) else progress.step
            if rng.random() < 0.1:
                update_index(run, attempt)
        if rng.random() < 0.3:
            revert = Event(EventKind.SKIPS_REVERTED, step=rng.randint(0, progress.step))
            recorders[0].record(revert, quiet=True)
        if rng.random() < 0.5:
            rng.choice(recorders).record(EndEvent(EventKind.END, cause="Lost.", in_step=3), quiet=True)
        for recorder in recorders:
            recorder.flush()


def quarantined(index):
    return {(group.common.shard, label) for group in quarantines_in_force(index) for label in group.labels}


def assert_as_if_all_were_read(run):
    index, everything = EventIndex(run), read_events(run)
    key = index.key_events()
    assert read_attempts(run, key, ATTEMPTS + 1) == read_attempts(run, everything, ATTEMPTS + 1)
    assert [e for e in key if isinstance(e, RollbackEvent)] == [
        e for e in everything if isinstance(e, RollbackEvent)
    ]
    drops = skips_in_force(everything)[0]
    assert quarantined(index) == {(drop.shard, drop.label) for drop in drops if drop.is_quarantined}
    for step in range(0, max(event.step for event in everything) + 40, 37):
        wanted = skips_in_force(
            e for e in everything if e.step >= step or not isinstance(e, DropEvent | SkipEvent)
        )
        found = skips_in_force(key + index.skip_events(step))
        assert [sorted(part, key=repr) for part in found] == [sorted(part, key=repr) for part in wanted]


@pytest.mark.parametrize("seed", range(4))
def test_the_index_gives_what_all_events_would(run, seed):
    write_history(run, random.Random(seed))
    assert_as_if_all_were_read(run)


def rewrite(pattern, change):
    def damage(folder):
        files = list(folder.glob(pattern))
        assert files
        for file in files:
            file.unlink() if change is None else file.write_bytes(change(file.read_bytes()))

    return damage


DAMAGE = {
    "no index, as in a release's folder": rewrite("attempts/*.index", None),
    "empty index": rewrite("attempts/*.index", lambda data: b""),
    "half an index": rewrite("attempts/*.index", lambda data: data[: len(data) // 2]),
    "wrong digits in the index": rewrite("attempts/*.index", lambda data: data.replace(b"[1", b"[2")),
    "a journal has lost its end": rewrite("events/*rank0*", lambda data: data[: len(data) // 2]),
    "a journal has other contents": rewrite("events/*", lambda data: data.replace(b'"step": ', b'"step":1')),
    "a journal is gone": rewrite("events/*rank1*", None),
    "half a line": rewrite("events/*", lambda data: data + data[:50]),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_nothing_rests_on_the_index(tmp_path, kind):
    write_history(run := open_folder(tmp_path), random.Random(0))
    EventIndex(run).save(run)
    DAMAGE[kind](tmp_path)
    assert_as_if_all_were_read(run)


def test_a_line_that_was_being_written_is_read_once_it_is_whole(tmp_path):
    run = open_folder(tmp_path)
    Recorder(0, Progress(), run, 1).record(drop(7, EventKind.SAMPLE_QUARANTINED), quiet=True)
    [file] = tmp_path.glob("events/*")
    line = file.read_bytes()
    file.write_bytes(line[:50])
    update_index(run, 1)
    file.write_bytes(line)
    assert quarantined(EventIndex(run)) == {(None, "7")}


def test_a_restart_reads_as_little_after_a_long_attempt_as_after_a_short_one(run, parsed):
    recorder = Recorder(0, progress := Progress(), run, 1)
    for progress.step in range(1500):
        if progress.step % 50 == 0:
            update_index(run, 1)
        kind = EventKind.SAMPLE_QUARANTINED if progress.step % 2 else EventKind.SAMPLE_DROPPED
        recorder.record(drop(progress.step, kind), quiet=True)
        if progress.step + 1 in (500, 1500):
            parsed.clear()
            drops, _ = skips_ahead_of(progress.step - 10, index := EventIndex(run))
            [group] = quarantines_in_force(index)
            assert group.steps == list(range(1, progress.step + 1, 2))
            assert {*range(progress.step - 10, progress.step + 1)} <= {d.position for d in drops}
            assert 50 < len(parsed) < 400


def test_a_running_job_keeps_its_index_up_to_date(job, parsed):
    job.start(2, [hang(step=2, times=2)], before=lambda: setattr(event_index, "UPDATE_SECONDS", 0.05))
    job.wait_until(lambda: not job.plan.unfired())

    def is_all_indexed():
        parsed.clear()
        return EventIndex(open_folder(job.run_dir)).key_events() and not parsed

    job.wait_until(is_all_indexed)


def test_a_restart_indexes_the_attempts_before_it(job, parsed):
    job.run(1, [send(signal.SIGKILL, step=2)], trainer__max_steps=4)
    assert Path(job.run_dir, "attempts/000001.index").exists()
    assert EventIndex(open_folder(job.run_dir), attempt=1).key_events() and not parsed


LONG = {"size": 360, "batch_size": 2, "trainer.max_epochs": 1, "trainer.checkpoint.every_steps": 80}


@pytest.mark.parametrize("why", ["damage", "rollback"])
def test_going_back_to_an_older_checkpoint_repeats_the_skips_after_it(jobs, why):
    def spoil_weights(trainer):
        with torch.no_grad():
            trainer.model.last.bias += math.inf

    job = jobs(trainer__faults__retries=0, **LONG)
    # They fail long before the newest checkpoint, and would work in a later attempt.
    early = [
        raises(ValueError("sample"), 1, "sample", skip=4),
        raises(ValueError("step"), 0, step=5, times=None),
    ]
    assert job.attempt(2, [*early, send(signal.SIGTERM, 0, step=84)]).code == 75
    assert steps_of(job)[0] == 0 and min(steps_of(job)[1:]) == 80
    [dropped], [skipped] = job.events("sample_dropped"), job.events("step_skipped")
    assert max(dropped["step"], skipped["step"]) < 10

    def damage(folders):
        for folder in folders:
            flip_bit(folder / "part-00000.safetensors")

    later = job.checkpoints[1:]
    if why == "damage":
        damage(later)
        outcome = job.attempt(2, [])
    else:
        faults = [
            Fault("fit start", lambda _: damage(later), 0),
            Fault("after update", spoil_weights, 1, step=87),
        ]
        outcome = job.attempt(2, faults)
        assert [event["to_step"] for event in job.events("rollback")] == [0]
    assert outcome.code == 0, job.log
    assert sum(row["step"] == 0 for row in job.trace) == 4, "both ranks have taken the first step twice"
    assert not any(dropped["indices"][0] in row["indices"] for row in job.trace)
    assert (job.status["skipped_samples"], job.status["skipped_steps"]) == (1, 1)
    assert (job.events("sample_dropped"), job.events("step_skipped")) == ([dropped], [skipped])


def test_a_quarantine_holds_long_after_its_step(jobs):
    job = jobs(num_workers=1, trainer__max_epochs=2)
    faults = [kill(place="sample", index=8, times=None), send(signal.SIGTERM, step=12)]
    assert job.attempt(1, faults).code == 75
    assert len(job.events("sample_quarantined")) == 1
    assert job.events("sample_quarantined")[0]["step"] < job.status["checkpoint_step"]
    assert job.attempt(1, []).code == 0
    assert not any(8 in row["indices"] for row in job.trace) and job.status["skipped_samples"] == 2
