"""The stack of a rank that a segfault or an abort ends, kept in the run folder for the next attempt."""

import faulthandler
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from hardy.rundir.storage import Folder

_MOST_BYTES = 4000


def _name(attempt: int) -> str:
    return f"attempts/{attempt:06}.crash"


@contextmanager
def capturing_crash_traceback(run: Folder, attempt: int) -> Iterator[None]:
    """Point `faulthandler` at a file that all ranks share. A handler that the user has enabled is left alone."""
    with ExitStack() as undo:
        with suppress(OSError):
            if run.is_local and not faulthandler.is_enabled():
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
                descriptor = os.open(f"{run.path}/{_name(attempt)}", flags, 0o644)
                undo.callback(os.close, descriptor)
                faulthandler.enable(descriptor, all_threads=False)
                undo.callback(faulthandler.disable)
        yield


def read_crash_traceback(run: Folder, attempt: int) -> str:
    with suppress(OSError):
        if run.is_local:
            with run.open(_name(attempt)) as file:
                text = (file.read(_MOST_BYTES) or b"").decode(errors="replace")
            return text.partition("\nExtension modules:")[0].strip()
    return ""
