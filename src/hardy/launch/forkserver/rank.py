"""How a fork of the server becomes a rank, and runs the user's script as Python itself would."""

import os
import pkgutil
import runpy
import signal
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import TracebackType
from typing import Any

from hardy.launch.flags import Program
from hardy.launch.forkserver import preload
from hardy.launch.protocol import (
    NEW_FOR_EACH_ATTEMPT,
    VARIABLE,
    ExitReport,
    RankSpec,
    ReportDir,
    write_atomically,
)
from hardy.launch.standby.rank import Standby

_specs: list[RankSpec] = []
"""This process's. A standby gets a second one when it is promoted."""


def run_rank(program: Program, rank: RankSpec, demand: Path) -> None:
    """Run the script. `demand` is the file that tells the server that the on-demand module was needed."""
    os.environ.update(rank.environment)
    if rank.cores:
        os.sched_setaffinity(0, rank.cores)
    if rank.standby_methods is None:
        _take_on(rank)
    else:
        Standby(rank, program.target, _take_on)
    if program.command:
        _release_signals()
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which other programs inherit.
            signal.signal(number, signal.SIG_DFL)
        os.execvp(program.command[0], [*program.command, *program.args])
    preload.become_rank()
    if preload.ON_DEMAND not in sys.modules:
        sys.meta_path.insert(0, _DemandFinder(demand))
    _hand_errors_to_launcher()
    _release_signals()
    run_as_main(program)


def _take_on(rank: RankSpec) -> None:
    """Set what differs between a standby and the rank that it becomes."""
    os.environ.update({name: rank.environment[name] for name in NEW_FOR_EACH_ATTEMPT})
    for descriptor, path in ((1, rank.stdout), (2, rank.stderr)):
        if path:
            with open(path, "ab") as file:
                os.dup2(file.fileno(), descriptor)
    _specs.append(rank)


def _release_signals() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def run_as_main(program: Program) -> None:
    # The real __main__ module is used: pickle and multiprocessing look for the script's classes in it.
    sys.argv[:] = [program.target, *program.args]
    sys.orig_argv[:] = [sys.executable, "-u", *["-m"] * program.is_module, *sys.argv]
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    file = os.path.abspath(program.target)
    if program.is_module:
        run_module(program.target)
    elif pkgutil.get_importer(file):  # A folder or a zip file.
        sys.path[0] = file
        run_module("__main__", alter_argv=False)
    else:
        namespace = vars(sys.modules["__main__"])
        namespace.update(__file__=file, __cached__=None, __loader__=SourceFileLoader("__main__", file))
        exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), namespace)


def _hand_errors_to_launcher() -> None:
    """The launcher prints the first traceback, instead of each rank its own."""
    pid, rank = os.getpid(), int(os.environ["RANK"])

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        while frames and frames.tb_frame.f_code.co_filename in _LAUNCHER_FILES:
            frames = frames.tb_next
        text = "".join(traceback.format_exception(kind, error, frames))
        report = ExitReport(130 if kind is KeyboardInterrupt else 1, text)
        reports, also_print = ReportDir(Path(_specs[-1].environment[VARIABLE])), bool(_specs[-1].stderr)
        handed_over = os.getpid() == pid and reports.write_exit(rank, report, is_uncaught=True)
        if also_print or not handed_over:
            sys.stderr.write(text)

    sys.excepthook = hook


_LAUNCHER_FILES = (
    "<string>",
    "<frozen runpy>",
    runpy.__file__,
    __file__,
    str(Path(__file__).with_name("server.py")),
)


class _DemandFinder:
    """Finds nothing. It notes the import, and the variables that were set for it."""

    def __init__(self, note: Path) -> None:
        self._note = note
        self._environment = dict(os.environ)

    def find_spec(self, name: str, *_: Any) -> None:
        if name == preload.ON_DEMAND and self._note.parent.is_dir():
            changes = {key: value for key, value in os.environ.items() if self._environment.get(key) != value}
            write_atomically(self._note, changes)
