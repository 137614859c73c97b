"""Ending a process with an explained error: its message and exit code, instead of a traceback."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from hardy.errors import Crashed, HardyError
from hardy.launch.protocol import ExitReport, ReportDir
from hardy.reporting import console
from hardy.system import is_interactive
from hardy.text import redact


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Wraps everything that a user calls."""
    try:
        yield
    except HardyError as error:
        if not report_to_launcher(error):
            console.say(str(error))
        raise SystemExit(error.exit_code) from error


@contextmanager
def exit_despite_blocked_console() -> Iterator[None]:
    """Let the console catch up at the end. If it has stalled, SystemExit would block in Python's last flush."""
    try:
        yield
    except SystemExit as stop:
        if not console.flush() and isinstance(stop.code, int) and not is_interactive():
            os._exit(stop.code)
        raise
    console.drain()


def report_to_launcher(
    error: HardyError,
    culprit: int | None = None,
    run_dir: str | None = None,
    step: int | None = None,
    is_saving: bool = False,
) -> bool:
    """Pass the reason to `hardy run`, which prints it once for all ranks. False if there is no such launcher."""
    if (reports := ReportDir.from_environment()) is None:
        return False
    report = ExitReport(
        error.exit_code, redact(str(error)), isinstance(error, Crashed), culprit, run_dir, step, is_saving
    )
    return reports.write_exit(int(os.environ.get("RANK", 0)), report)
