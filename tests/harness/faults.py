"""Faults by place, rank, step and sample. Matches are counted in files, so across processes."""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cloudpickle


@dataclass(frozen=True)
class Fault:
    """`action` runs at `place` when all that is given matches. What it returns replaces the value there."""

    place: str
    action: Callable
    rank: int | None = None
    step: int | None = None
    index: int | None = None
    times: int | None = 1
    skip: int = 0
    """Matches to let pass first."""


@dataclass(frozen=True)
class Plan:
    faults: tuple
    folder: Path

    def __reduce__(self):  # For workers that are spawned.
        return _revive, (cloudpickle.dumps(self.faults), self.folder)

    def at(self, place, value=None, *, step=None, index=None):
        here = {"rank": int(os.environ.get("RANK", 0)), "step": step, "index": index}
        for number, fault in enumerate(self.faults):
            if fault.place == place and all(
                getattr(fault, key) in (None, found) for key, found in here.items()
            ):
                turn = self._take_turn(number) - fault.skip
                if turn >= 0 and (fault.times is None or turn < fault.times):
                    value = fault.action(value)
        return value

    def _take_turn(self, number):
        with open(self.folder / str(number), "ab", buffering=0) as file:
            file.write(b".")
            return file.tell() - 1

    def matches(self, number):
        file = self.folder / str(number)
        return file.stat().st_size if file.exists() else 0

    def unfired(self):
        return [fault for number, fault in enumerate(self.faults) if self.matches(number) <= fault.skip]


def _revive(faults, folder):
    return Plan(cloudpickle.loads(faults), folder)


active = Plan((), Path())


def at(place, value=None, **where):
    """Marks a place for faults in a trainer's code."""
    return active.at(place, value, **where)


def send(number, rank=None, place="forward", *, to_group=False, **when):
    def action(value):
        (os.killpg if to_group else os.kill)(0 if to_group else os.getpid(), number)
        return value

    return Fault(place, action, rank, **when)


def kill(rank=None, place="forward", **when):
    return send(signal.SIGKILL, rank, place, **when)


def raises(error, rank=None, place="forward", **when):
    def action(_):
        raise error

    return Fault(place, action, rank, **when)


def sleep(seconds, rank=None, place="forward", **when):
    def action(value):
        time.sleep(seconds)
        return value

    return Fault(place, action, rank, **when)


def hang(rank=None, place="forward", **when):
    return sleep(3600, rank, place, **when)
