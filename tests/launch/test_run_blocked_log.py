"""`hardy run` with a log that nobody reads. The ranks are stand-ins."""

import os
import select
import signal
from contextlib import suppress

from launch.launching import until


def test_a_blocked_log_stops_neither_a_restart_nor_a_signal(site):
    site.script("""
        print("a line of the rank\\n" * 20_000)
        if attempt == 0:
            enter_fit()
            die()
        train()
    """)
    os.mkfifo(fifo := site.folder / "log")
    pipe = os.open(fifo, os.O_RDWR | os.O_NONBLOCK)
    with suppress(BlockingIOError):
        while True:
            os.write(pipe, b"." * 4096)
    launch = site.start("--tee=3", "--log-dir=logs", "train.py", log=fifo)
    until(lambda: site.notes("fit", attempt=1))
    launch.signal(signal.SIGTERM)
    until(lambda: launch.exit_code is not None)
    assert launch.exit_code == 75 and site.notes("saved") and not select.select([], [pipe], [], 0)[1]
    os.close(pipe)
