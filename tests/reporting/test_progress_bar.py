"""Progress on a terminal and in a batch log."""

import os
import pty
import re

from harness import sleep


def test_a_terminal_gets_a_bar_with_an_eta(job):
    ours, theirs = pty.openpty()
    name = os.ttyname(theirs)

    def use_terminal():
        os.dup2(os.open(name, os.O_WRONLY | os.O_NOCTTY), 2)

    attempt = job.start(
        1, [sleep(0.05, times=None)], before=use_terminal, env={"TERM": "xterm", "COLUMNS": "150"}
    )
    shown = b""
    while b"Finished" not in shown:
        shown += os.read(ours, 1 << 16)
    assert attempt.wait().code == 0
    assert re.search("━.* step \\d+/39 .*train/loss .* ETA \\d", shown.decode())
    os.close(ours)
    os.close(theirs)


def test_a_batch_log_gets_plain_lines(job):
    def hurry():
        from hardy.reporting import progress_bar

        progress_bar._LINE_SECONDS = 0.3

    log = job.run(2, [sleep(0.08, times=None)], before=hurry).log
    assert len(re.findall(r"^hardy: step \d+/21  epoch \d .*ETA", log, re.MULTILINE)) >= 2
    assert "\x1b" not in log and "\r" not in log
