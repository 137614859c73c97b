"""Progress on a terminal and in a batch log."""

import os
import pty
import re
import sys
import termios

from harness import Fault, sleep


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


def test_a_paused_terminal_holds_up_neither_the_run_nor_its_exit(job):
    ours, theirs = pty.openpty()
    name = os.ttyname(theirs)

    def use_terminal():
        from hardy.reporting import console

        console.STALL_SECONDS = console.EXIT_SECONDS = 0.1
        os.dup2(os.open(name, os.O_WRONLY | os.O_NOCTTY), 2)
        sys.stderr = sys.__stderr__ = open(2, "w", closefd=False)  # noqa: SIM115  With a buffer and its lock.

    def press_ctrl_s(loss):
        termios.tcflow(2, termios.TCOOFF)
        return loss

    def fit_and_flush(trainer):
        trainer.fit()
        sys.__stderr__.flush()  # As Python does when it exits.

    faults = [Fault("forward", press_ctrl_s, step=0), sleep(0.5, step=1)]
    outcome = job.attempt(1, faults, before=use_terminal, action=fit_and_flush, env={"TERM": "xterm"})
    assert (outcome.code, job.status["state"]) == (0, "finished")
    os.close(ours)
    os.close(theirs)


def test_a_batch_log_gets_plain_lines(job):
    def hurry():
        from hardy.reporting import progress_bar

        progress_bar._LINE_SECONDS = 0.3

    log = job.run(2, [sleep(0.08, times=None)], before=hurry).log
    assert len(re.findall(r"^hardy: step \d+/21  epoch \d .*ETA", log, re.MULTILINE)) >= 2
    assert "\x1b" not in log and "\r" not in log
