"""Progress for people: a bar on a terminal, and plain lines now and then in a batch log."""

import sys
import time

from hardy.durations import format_duration
from hardy.reporting.console import is_blocked, say
from hardy.rundir.status import Status
from hardy.text import printable

_LINE_SECONDS = 30.0


def describe(status: Status) -> str:
    step, total, pace = status.step, status.total_steps, status.seconds_per_step
    unit = "sample" if status.is_prediction else "step"
    parts = [f"{unit} {step}/{total}" if total else f"{unit} {step}"]
    parts += [] if status.is_prediction else [f"epoch {status.epoch}"]
    shown = [name for name in status.metrics if name == "train/loss" or name.startswith("val/")]
    parts += [f"{name} {status.metrics[name]:.4g}" for name in shown[:4]]
    if pace:
        parts.append(f"{1 / pace:.1f} {unit}s/s" if pace < 1 else f"{format_duration(pace)}/{unit}")
        if total and step < total:
            parts.append(f"ETA {format_duration((total - step) * pace)}")
    return "  ".join(parts)


class ProgressLines:
    def __init__(self) -> None:
        self._due = time.monotonic() + _LINE_SECONDS / 6

    def show(self, status: Status) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _LINE_SECONDS
            say(describe(status))

    def close(self) -> None:
        """Lines need no tidying."""


class ProgressBar(ProgressLines):
    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        self._bar = Progress(
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
            transient=True,
        )
        self._task = self._bar.add_task("", total=None)
        self._bar.start()
        self._bar.console.show_cursor()  # A killed process could not bring it back.

    def show(self, status: Status) -> None:
        if is_blocked():  # As after Ctrl-S. A thread that is blocked in Python's buffer would block the exit.
            return
        text = printable(describe(status))
        self._bar.update(self._task, description=text, completed=status.step, total=status.total_steps)
        self._bar.refresh()

    def close(self) -> None:
        self._bar.console.quiet = is_blocked()
        self._bar.stop()


def open_display() -> ProgressLines:
    return ProgressBar() if sys.stderr.isatty() else ProgressLines()
