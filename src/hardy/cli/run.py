"""`hardy run`: launch a script, and restart it when a rank is lost."""

import os
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from hardy.cluster import use_granted_gpus
from hardy.launch.event_loop import EventLoop, import_torch
from hardy.launch.flags import parse_flags
from hardy.launch.forkserver.client import ForkServer
from hardy.reporting import console
from hardy.system import require_linux


def main(argv: Sequence[str]) -> int:
    started = time.time()
    require_linux("hardy run", "Start one process with 'python train.py': it resumes by itself.")
    use_granted_gpus(lambda: import_torch().cuda.device_count())
    flags = parse_flags(argv)
    with (
        closing(EventLoop(flags.extra_signals)) as event_loop,
        tempfile.TemporaryDirectory(prefix="hardy-run-", ignore_cleanup_errors=True) as scratch,
        closing(ForkServer(flags, event_loop, Path(scratch), started)) as server,
    ):
        import_torch()  # Only now, so that the launcher and the server import it side by side.
        from hardy import compat

        compat.require()
        from hardy.launch.agent import Agent

        exit_code = Agent(flags, event_loop, server, Path(scratch), uuid.uuid4().hex[:12]).launch()
    if not console.flush() or event_loop.has_running_threads:
        # A thread that returns from a call to the store while the interpreter shuts down aborts the process.
        os._exit(exit_code)
    return exit_code
