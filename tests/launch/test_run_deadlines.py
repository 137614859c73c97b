"""The launcher's long deadlines, on real processes and a clock that the test moves."""

import signal

import psutil
import pytest
from launch.launching import until

from hardy.launch.local_ranks import LocalRanks
from hardy.launch.restart_policy import RankExit


class Watched:
    """One rank that does nothing."""

    def __init__(self, reports):
        self.now, self.alive = 0.0, reports / "rank0.alive"
        self.process = psutil.Popen(["sleep", "300"])
        self.attempt = LocalRanks({0: self.process.pid}, reports, lambda: self.now, shutdown_timeout=1800)

    def at(self, now):
        self.now = now
        return self.attempt.update([])

    def stop(self):
        self.process.suspend()
        until(lambda: self.process.status() == psutil.STATUS_STOPPED)

    def cause_of_death(self):
        """SIGKILL if the launcher has killed it by now."""
        self.process.terminate()
        return -self.process.wait(100)


@pytest.fixture
def rank(tmp_path):
    rank = Watched(tmp_path)
    yield rank
    if rank.process.poll() is None:
        rank.process.kill()
        rank.process.wait()


@pytest.mark.parametrize("in_fit", [False, True])
def test_a_stopped_rank_is_killed_long_before_slow_work_would_be(rank, in_fit):
    if in_fit:
        rank.alive.write_text("3600")
    assert not rank.at(0) and not rank.at(1000)
    rank.stop()
    assert not rank.at(1001) and not rank.at(1050)
    [rank_exit] = rank.at(1070)
    assert rank_exit.crashed and "stayed stopped" in rank_exit.reason
    assert rank.cause_of_death() == signal.SIGKILL


def test_a_stopped_rank_is_woken_to_take_a_signal(rank):
    rank.stop()
    rank.at(0)
    rank.attempt.forward(signal.SIGUSR1)
    assert rank.process.wait(100) == -signal.SIGUSR1


@pytest.mark.parametrize(
    ("in_fit", "seconds", "cause"),
    [(True, 1700, signal.SIGTERM), (True, 1900, signal.SIGKILL), (False, 1, signal.SIGKILL)],
)
def test_only_a_survivor_inside_fit_gets_time_to_save(rank, in_fit, seconds, cause):
    if in_fit:
        rank.alive.write_text("3600")
    rank.at(0)
    rank.attempt.rank_ended(RankExit(1, "other", 0, -9, crashed=True))
    rank.at(seconds)
    assert rank.cause_of_death() == cause


def test_a_rank_that_outlasts_its_kill_is_named(rank):
    rank.attempt.kill_all()
    assert rank.attempt.unkillable is None
    rank.at(200)  # No exit has been reported.
    assert rank.attempt.unkillable == 0
