"""A bad sample costs only itself, and a bug costs nothing: the job stops, and goes on when it is fixed."""

import signal

import pytest
from harness import Fault, hang, kill, raises, send
from prediction.tools import Embedder, without

BAD = ValueError("bad sample")


def dropped(job):
    return sorted({row["indices"][0] for row in job.events("sample_dropped", "sample_quarantined")})


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_only_the_bad_samples_are_left_out(predicting, strategy):
    job = predicting(size=201, num_workers=1, trainer__strategy=strategy)
    in_step = (17, 18, 21, 23, 30, 200)  # Four in one batch, one on the other rank, and a batch of one.
    faults = [raises(BAD, place="predict", index=index, times=None) for index in in_step]
    faults += [raises(BAD, place="sample", index=3, times=None), kill(place="sample", index=90, times=None)]
    faults += [raises(BAD, place="predict", index=60, times=2), raises(BAD, place="sample", index=70)]
    outcome, bad = job.attempt(2, faults), sorted([*in_step, 3, 90])
    assert outcome.code == 0, job.log
    assert (outcome.returned[0].samples, outcome.returned[0].left_out) == (193, 8)
    assert job.indices == without(201, *bad) and dropped(job) == bad
    assert job.table["name"].to_pylist() == [f"n{index}" for index in job.indices]
    assert job.status["skipped_samples"] == 8 and "hardy replay" not in job.log


@pytest.mark.parametrize(
    "fault", [kill(place="predict", index=93, times=None), kill(place="sample", index=93, times=None)]
)
def test_a_sample_that_kills_its_rank_is_found(predicting, fault):
    job = predicting()
    outcome = job.run(2, [fault])
    assert outcome.code == 0 and outcome.returned[0].left_out == 1, job.log
    assert job.indices == without(200, 93) and dropped(job) == [93]


def test_a_step_that_hangs_once_costs_no_sample(predicting):
    job = predicting(trainer__faults__step_timeout=2)
    outcome = job.run(1, [hang(place="predict", index=50)])
    assert (outcome.code, outcome.attempts) == (0, 2) and job.indices == without(200)


def test_a_batch_that_kills_its_rank_whatever_is_in_it_is_left_out(predicting):
    job = predicting()
    for fault in (kill(place="predict", index=48), kill(place="predict", index=48), kill(place="step")):
        job.attempt(1, [fault])
    outcome = job.attempt(1, [])
    assert outcome.code == 0 and outcome.returned[0].left_out == 8, job.log
    assert job.indices == without(200, *range(48, 56))
    assert [row["indices"] for row in job.events("step_skipped")] == [list(range(48, 56))]


def test_a_resumed_job_repeats_a_drop(predicting):
    job = predicting()
    job.attempt(1, [raises(BAD, place="sample", index=50, times=None), kill(place="predict", index=60)])
    assert job.attempt(2, []).returned[0].left_out == 1 and job.indices == without(200, 50)


class Skipping(Embedder):
    def classify_error(self, error):
        return "skip"


def test_classify_error_skips_the_sample_and_not_its_batch(predicting):
    job = predicting(Skipping)
    job.attempt(1, [raises(BAD, place="predict", index=9, times=None)])
    assert job.indices == without(200, 9) and not job.events("step_retried")


def fails_if_short(found):
    return found | {"vector": found["vector"].view(8, 3)}


@pytest.mark.parametrize(
    ("fault", "written"),
    [
        (raises(TypeError("a typo"), place="step", skip=7, times=None), 56),
        (Fault("returned", fails_if_short, times=None), 200),
    ],
)
def test_a_bug_stops_the_job_and_loses_nothing(predicting, fault, written):
    job = predicting(size=203)
    assert job.attempt(1, [fault]).code == 1
    assert f"fails on the batch from sample {written}, and no sample explains" in job.log
    assert "Traceback" in job.status["reason"] and job.indices == without(written)
    assert job.attempt(1, []).code == 0 and job.indices == without(203)


@pytest.mark.parametrize("place", ["sample", "predict"])
def test_too_many_bad_samples_stop_the_job_and_are_written_once_they_are_fixed(predicting, place):
    job = predicting(size=1000, trainer__checkpoint__every_steps=1)
    assert job.attempt(1, [raises(BAD, place=place, index=i, times=None) for i in range(80, 96)]).code == 1
    assert "too many samples" in job.log and "bad sample" in job.status["reason"]
    assert job.attempt(1, []).returned[0].left_out == 0 and job.indices == without(1000)


def test_the_budget_holds_over_all_attempts(predicting):
    job = predicting(size=1000)
    first, second = (
        [raises(BAD, place="sample", index=at + i, times=None) for i in range(6)] for at in (8, 900)
    )
    assert job.attempt(1, [*first, send(signal.SIGTERM, place="predict", index=800)]).code == 75
    assert job.attempt(1, second).code == 1 and "12 of all 1000" in job.log
