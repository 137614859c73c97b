"""The fifteen faults. Each is put into code that all frameworks share, so all meet the same one."""

import os
import resource
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

_LARGEST_FILE = 128 << 10
"""Bytes: more than any log, less than the weights."""


@dataclass(frozen=True)
class Fault:
    name: str
    title: str
    in_step: Callable[[], None] | None = None
    """Runs once on each of `ranks`, in the forward pass of the faulty step."""
    ranks: tuple[int, ...] = (1,)
    in_sample: Callable[[torch.Tensor], torch.Tensor] | None = None
    """Runs in the loader's worker, on a sample of the faulty step."""
    always: bool = False
    """Whether that sample is bad in every epoch and attempt, or only once."""
    damage: Callable[[Path, int], None] | None = None
    """Runs before the first restart, given the newest checkpoint's file and the place of a weight in it."""
    ranks_after: int = 2
    val_samples: int = 64


def _send(number: int) -> Callable[..., None]:
    return lambda *_: os.kill(os.getpid(), number)


def _die_in_next_save() -> None:
    """The kernel ends the process as the weights' file grows, whichever library or thread writes it."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (_LARGEST_FILE, _LARGEST_FILE))


def _truncate(file: Path, _: int) -> None:
    os.truncate(file, file.stat().st_size // 2)


def _flip(file: Path, weight: int) -> None:
    data = bytearray(file.read_bytes())
    data[weight + 2] ^= 0xFF  # The float stays finite.
    file.write_bytes(data)


def _unreadable(_: torch.Tensor) -> torch.Tensor:
    raise OSError("image file is truncated")


def _out_of_memory() -> None:
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


_KILL = _send(signal.SIGKILL)
NONE = Fault("none", "Undisturbed")
FAULTS = {
    fault.name: fault
    for fault in (
        Fault("killed-rank", "A rank is killed", _KILL),
        Fault("killed-saving", "Killed during a save", _die_in_next_save, (0,)),
        Fault("truncated", "Truncated checkpoint", _KILL, (0, 1), damage=_truncate),
        Fault("flipped", "Flipped byte in a checkpoint", _KILL, (0, 1), damage=_flip),
        Fault("sample-always", "A sample always fails", in_sample=_unreadable, always=True),
        Fault("sample-once", "A sample fails once", in_sample=_unreadable),
        Fault("odd-shape", "A sample has an odd shape", in_sample=lambda x: x[:-3], always=True),
        Fault("killed-worker", "A loader worker is killed", in_sample=_KILL),
        Fault("hanging-sample", "A sample always hangs", in_sample=lambda _: time.sleep(3600), always=True),
        Fault("out-of-memory", "Out of memory, once", _out_of_memory),
        Fault("nan", "A batch holds a NaN", in_sample=lambda x: x * torch.nan, always=True),
        Fault("stopped-rank", "A rank is stopped", _send(signal.SIGSTOP)),
        Fault("sigterm", "SIGTERM", _send(signal.SIGTERM), (0, 1)),
        Fault("world-size", "Killed, resumed on 4 ranks", _KILL, (0, 1), ranks_after=4),
        Fault("uneven-validation", "Uneven validation set", val_samples=65),
    )
}
