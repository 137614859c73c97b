"""Signals to `hardy run`. The ranks are stand-ins."""

import os
import signal
from contextlib import suppress

import pytest

SLOW_SAVE = """
    enter_fit()
    wait(lambda: received)
    note("saving")
    wait(lambda: told("saved"))
    note("saved", received=received)
    end(130 if "SIGINT" in received else 75, f"Received {received[0]}.")
"""


@pytest.mark.parametrize(
    ("sent", "received", "exit_code"),
    [
        ("SIGTERM", "SIGTERM", 75),
        ("SIGUSR1", "SIGUSR1", 75),
        ("SIGUSR2", "SIGUSR2", 75),
        ("SIGHUP", "SIGTERM", 75),
        ("SIGINT", "SIGINT", 130),
    ],
)
def test_a_signal_reaches_each_rank_once_and_nothing_is_restarted(site, sent, received, exit_code):
    site.script(SLOW_SAVE)
    launch = site.start("--nproc-per-node=2", "train.py")
    site.await_notes(2, "fit")
    launch.signal(signal.Signals[sent])
    site.await_notes(2, "saving")
    if sent != "SIGINT":
        launch.signal(signal.Signals[sent])
    site.tell("saved")
    assert launch.expect(exit_code).output == f"hardy run: Received {received}.\n"
    assert [note["received"] for note in site.notes("saved")] == [[received]] * 2


def test_a_second_ctrl_c_does_not_wait_for_the_save(site):
    site.script(SLOW_SAVE)
    launch = site.start("train.py")
    site.await_notes(1, "fit")
    launch.signal(signal.SIGINT)
    site.await_notes(1, "saving")
    site.until(lambda: launch.exit_code is not None or launch.signal(signal.SIGINT))
    launch.expect(130)
    site.assert_nothing_is_left()


def test_a_signal_to_every_process_of_the_job_lets_the_ranks_save(site):
    site.script("train()")
    launch = site.start("--nproc-per-node=2", "train.py")
    site.await_notes(2, "fit")
    for pid in sorted(site.processes(), reverse=True):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    launch.expect(75)
    assert len(site.notes("saved")) == 2


def test_a_crash_after_a_signal_is_not_restarted(site):
    site.script("enter_fit()\nwait(lambda: received)\ndie()")
    launch = site.start("train.py")
    site.await_notes(1, "fit")
    launch.signal(signal.SIGUSR1)
    launch.expect(75)
    assert len(site.notes("fit")) == 1


@pytest.mark.parametrize(("number", "exit_code"), [(signal.SIGUSR1, 75), (signal.SIGINT, 130)])
@pytest.mark.parametrize("flags", [[], ["--preload=slow"]], ids=["script", "preloading"])
def test_a_signal_before_fit_ends_the_job_without_a_traceback(site, flags, number, exit_code):
    site.write("slow.py", "import pathlib, time\npathlib.Path('importing').touch()\ntime.sleep(300)")
    site.script("import slow")
    launch = site.start(*flags, "train.py")
    site.until((site.folder / "importing").exists)
    launch.signal(number)
    assert launch.expect(exit_code).output == f"hardy run: Stopped by {number.name}.\n"
    site.assert_nothing_is_left()


def test_nohup_is_respected(site):
    site.script("enter_fit()\nwait(lambda: received)\nend(75, str(received))")
    launch = site.start("train.py", nohup=True)
    site.await_notes(1, "fit")
    launch.signal(signal.SIGHUP)
    launch.signal(signal.SIGUSR2)
    assert launch.expect(75).output == "hardy run: ['SIGUSR2']\n"
