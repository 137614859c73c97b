"""A standby rank's own side: waiting where it may go no further, and becoming a real rank."""

import os
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

from hardy.launch.protocol import RankSpec, ReportDir, StandbyReport
from hardy.launch.standby.files import ReadFiles
from hardy.launch.standby.guards import guarding
from hardy.launch.standby.priority import low_priority
from hardy.system import is_users_file

_POLL_SECONDS = 0.01


class Standby:
    current: "Standby | None" = None
    """Set in a process that began as a standby."""

    def __init__(self, spec: RankSpec, script: str, become: Callable[[RankSpec], None]) -> None:
        """`become` takes on a spec's variables and log files."""
        self.methods = spec.standby_methods or 0
        """How many of the trainer's start-up methods to call ahead."""
        self.promoted_at: float | None = None
        self.on_promotion: list[Callable[[], None]] = []
        self._reports, self._rank = ReportDir.from_environment(), int(os.environ["RANK"])
        self._become, self._server, self._pid = become, os.getppid(), os.getpid()
        self._in_method: tuple[int, str] | None = None
        self._waiting = threading.RLock()
        self._undo = undo = ExitStack()
        self._streams = [os.dup(1), os.dup(2)]
        become(spec)
        undo.enter_context(low_priority())
        self._files = undo.enter_context(ReadFiles(script))
        undo.enter_context(guarding(self.stop_at))
        Standby.current = self

    @staticmethod
    def if_waiting() -> "Standby | None":
        """This process's standby, unless it has been promoted."""
        current = Standby.current
        return current if current and current.promoted_at is None else None

    @contextmanager
    def calling(self, number: int, method: str) -> Iterator[None]:
        """For a method of the trainer. It cannot wait half way, since a real rank would have joined the job first."""
        self._in_method = number, method
        try:
            yield
        except Exception as error:
            self._give_up(f"raises {type(error).__name__} there")
        self._in_method = None

    def stop_at(self, action: str) -> None:
        """Call it before something that only a real rank may do. It returns in one, or never."""
        if self.promoted_at is None:
            if self._in_method:
                self._give_up(f"{action}{_where()}")
            self.wait(f"the script {action}{_where()}")

    def wait(self, obstacle: str | None = None) -> None:
        """Report that this rank is ready, and return once it is promoted."""
        assert self._reports is not None
        with self._waiting:
            if self.promoted_at is not None:
                return
            self._reports.write_standby(self._rank, StandbyReport(True, obstacle, files=self._files.versions))
            while (spec := self._reports.read_spec(self._rank)) is None:
                if self._reports.is_orphaned() or (os.getpid() == self._pid and os.getppid() != self._server):
                    os._exit(0)
                time.sleep(_POLL_SECONDS)
            self.promoted_at = time.time()
            self._undo.close()
            self._take_over(spec, self._reports)
        for callback in self.on_promotion:
            callback()

    def _take_over(self, spec: RankSpec, reports: ReportDir) -> None:
        """Show what the start-up has printed, as a restart would have."""
        sys.stdout.flush()
        for descriptor, original in enumerate(self._streams, 1):
            os.dup2(original, descriptor)
            os.close(original)
        self._become(spec)
        for descriptor, path in enumerate(reports.outputs_of(self._rank), 1):
            with suppress(OSError), open(path, "rb") as printed, open(descriptor, "wb", closefd=False) as log:
                shutil.copyfileobj(printed, log)

    def _give_up(self, why: str) -> NoReturn:
        assert self._reports is not None and self._in_method is not None
        number, method = self._in_method
        self._reports.write_standby(self._rank, StandbyReport(False, f"{method}() {why}", number))
        os._exit(0)


def _where() -> str:
    """The innermost line of the user's own code."""
    frames = (frame for frame in reversed(traceback.extract_stack()) if is_users_file(frame.filename))
    return next((f" ({os.path.basename(frame.filename)}, line {frame.lineno})" for frame in frames), "")
