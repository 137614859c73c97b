"""A rescue that blocks, fails or dies. Another rank then tries."""

import threading
import time

import pytest
from checkpoint.tools import expose_storage
from harness import Toy, at, hang, kill, raises
from torch import nn

RARE_SAVES = {"trainer.checkpoint.every_steps": 1000}


class Exposed(nn.Module):
    def get_extra_state(self):
        return at("rescue", 0) if threading.current_thread() is not threading.main_thread() else 0

    def set_extra_state(self, state):
        pass


class Rescued(Toy):
    def configure_model(self):
        self.exposed = Exposed()
        return super().configure_model()


def with_short_timeouts():
    from hardy.loop import rescue, shutdown

    shutdown.STALL_SECONDS = rescue.SILENCE_SECONDS = 3
    expose_storage()


def test_the_status_comes_first_and_a_blocked_rescue_is_given_up_on_the_default_settings(jobs):
    job = jobs(Rescued, **RARE_SAVES)
    attempt = job.start(2, [kill(1, step=3), hang(place="rescue")])
    job.wait_until(lambda: not job.plan.unfired())
    assert (job.status["state"], attempt.processes[0].exitcode) == ("interrupted", None)
    assert attempt.wait().codes[0] == 75  # The test waits for two minutes, and stall_timeout is an hour.
    [event] = job.events("checkpoint_failed")
    assert "given up its rescue" in event["message"] and "in get_extra_state" in event["stacks"]


@pytest.mark.parametrize(
    "fault",
    [
        hang(place="rescue"),
        hang(place="create part", step=3),
        raises(RuntimeError("once"), place="rescue"),
        kill(place="write manifest", step=3),
    ],
    ids=["blocks", "blocks in storage", "raises", "dies"],
)
def test_when_the_rescuer_does_not_save_another_rank_does(jobs, fault):
    job = jobs(Rescued, **RARE_SAVES)
    job.attempt(3, [kill(2, step=3), fault], before=with_short_timeouts)
    assert (job.status["state"], job.status["checkpoint_step"]) == ("interrupted", 3)
    assert job.run(3).state == jobs(Rescued).run(3).state
    assert job.events("start")[1]["step"] == 3


def test_when_two_rescuers_fail_a_third_saves(jobs):
    job = jobs(Rescued, **RARE_SAVES)
    job.attempt(4, [kill(3, step=2), raises(RuntimeError("twice"), place="rescue", times=2)])
    assert job.status["checkpoint_step"] == 2


def test_a_slow_rescue_that_gets_on_is_neither_given_up_nor_doubled(jobs):
    def slow_fetches():
        from hardy.checkpoint.staging import DirectFetcher

        with_short_timeouts()
        fetch = DirectFetcher.__call__
        DirectFetcher.__call__ = lambda self, tensor: (time.sleep(0.15), fetch(self, tensor))[1]

    job = jobs(Rescued, **RARE_SAVES)
    job.attempt(3, [kill(2, step=3)], before=slow_fetches)
    [rescue] = [event for event in job.events("checkpoint") if event["why"] == "rescue"]
    assert rescue["seconds"] > 4 and not job.events("checkpoint_failed")
