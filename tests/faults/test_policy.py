"""The decisions that are pure functions."""

import errno
import math
from dataclasses import replace

import pytest

from hardy.config.settings import FaultSettings
from hardy.distributed.deadlines import TimeoutClass, choose_timeout, may_be_waiting
from hardy.faults.budget import count_faults
from hardy.faults.classification import Action, Origin, likely_origin
from hardy.faults.failures import ErrorKind, Failure
from hardy.faults.search import separate
from hardy.progress import Phase
from hardy.sample_sets import SampleSet
from hardy.step.errors import StepError
from hardy.step.retries import Recovery, choose_recovery

RETRY, SPLIT, SKIP = Recovery.RETRY, Recovery.SPLIT, Recovery.SKIP
LIMITS = FaultSettings(retries=2, sample_timeout=10, step_timeout=20, stall_timeout=30)


def error(kind, action=Action.RETRY, rank=0, indices=()):
    return StepError(Failure(kind, "summary"), rank, list(indices), action)


@pytest.mark.parametrize(
    "failed, changes, expected",
    [
        (error(ErrorKind.EXCEPTION), {}, [RETRY, RETRY, SKIP]),
        (error(ErrorKind.EXCEPTION), {"retries": 0}, [SKIP]),
        (error(ErrorKind.EXCEPTION, Action.SKIP), {}, [SKIP]),
        (error(ErrorKind.NONFINITE_LOSS), {}, [RETRY, SKIP]),
        (error(ErrorKind.NONFINITE_GRADIENT), {"retries": 0}, [SKIP]),
        (error(ErrorKind.OUT_OF_MEMORY), {}, [RETRY, RETRY, SKIP]),
        (error(ErrorKind.OUT_OF_MEMORY), {"split_on_oom": True}, [RETRY, SPLIT, SPLIT, SPLIT]),
    ],
)
def test_what_follows_each_failed_try(failed, changes, expected):
    limits, tries = replace(LIMITS, **changes), range(1, len(expected) + 1)
    assert [choose_recovery(failed, number, limits, can_split=True) for number in tries] == expected


def test_a_batch_that_cannot_be_split_further_is_skipped():
    limits = replace(LIMITS, split_on_oom=True)
    assert choose_recovery(error(ErrorKind.OUT_OF_MEMORY), 3, limits, can_split=False) is SKIP


def test_the_vote_keeps_the_cause_and_not_its_effect_on_other_ranks():
    cause = error(ErrorKind.NONFINITE_LOSS, rank=1, indices=[7])
    effect = error(ErrorKind.NONFINITE_GRADIENT, rank=0, indices=[1, 2])
    assert cause.merged(effect) == effect.merged(cause) == cause
    assert cause.merged(replace(cause, rank=2, indices=[9])).indices == [7, 9]


@pytest.mark.parametrize(
    "phase, stack, first_step_timeout, expected",
    [
        (Phase.FORWARD, ["train.py"], None, (TimeoutClass.STEPPING, 20)),
        (Phase.FORWARD, [], math.inf, (TimeoutClass.SLOW, 30)),
        (Phase.FORWARD, [], 25, (TimeoutClass.SLOW, 25)),
        (Phase.FORWARD, ["train.py", "<frozen importlib._bootstrap>"], None, (TimeoutClass.PREPARING, 30)),
        (Phase.FORWARD, ["train.py", "/usr/lib/python3/pdb.py"], None, (TimeoutClass.PREPARING, math.inf)),
        (Phase.DATA, [], None, (TimeoutClass.PREPARING, 10)),
        (Phase.REDUCE, [], None, (TimeoutClass.WAITING, 20)),
        (Phase.VALIDATION, [], None, (TimeoutClass.SLOW, 30)),
        (Phase.HOOK, [], None, (TimeoutClass.SLOW, 30)),
        (Phase.SAVE, [], None, (TimeoutClass.SLOW, 30)),
        (Phase.START, [], None, (TimeoutClass.SLOW, 30)),
    ],
)
def test_the_deadline_of_each_kind_of_work(phase, stack, first_step_timeout, expected):
    assert choose_timeout(phase, stack, first_step_timeout, LIMITS) == expected


def test_a_rank_is_not_blamed_while_another_does_slower_work():
    assert may_be_waiting(TimeoutClass.WAITING, TimeoutClass.STEPPING, has_unvoted_error=False)
    assert not may_be_waiting(TimeoutClass.STEPPING, TimeoutClass.STEPPING, has_unvoted_error=False)
    assert not may_be_waiting(TimeoutClass.WAITING, TimeoutClass.SLOW, has_unvoted_error=True)
    assert may_be_waiting(TimeoutClass.WAITING, TimeoutClass.PREPARING, has_unvoted_error=True)


@pytest.mark.parametrize("bad", [{0}, {1023}, {5, 6, 700}, set(range(0, 1024, 250))], ids=str)
def test_the_search_finds_exactly_the_bad_samples(bad):
    failure, probes = Failure(ErrorKind.EXCEPTION, "bad"), []

    def probe(good, group):
        probes.append(group)
        return failure if bad & {*good, *group} else None

    good, groups = separate(range(1024), failure, probe)
    assert sorted(list(group.samples) for group in groups) == [[sample] for sample in sorted(bad)]
    assert set(good) == set(range(1024)) - bad and len(probes) <= 20 * len(bad)


@pytest.mark.parametrize(("bad", "most"), [(range(1024), 14), (range(0, 512, 3), 128)], ids=["all", "many"])
def test_the_search_is_bounded_and_leaves_no_bad_sample_in(bad, most):
    failure, probes = Failure(ErrorKind.EXCEPTION, "bad"), []

    def probe(good, group):
        probes.append(group)
        return failure if set(bad) & set(group) else None

    good, groups = separate(range(1024), failure, probe)
    assert len(probes) == most and not set(good) & set(bad)
    assert sorted([*good, *(sample for group in groups for sample in group.samples)]) == list(range(1024))


@pytest.mark.parametrize(
    ("raised", "origin"),
    [
        (OSError(errno.ESTALE, "Stale file handle"), Origin.IO),
        (BrokenPipeError(), Origin.IO),
        (OSError("Can't read data (errno = 5, error message = 'Input/output error')"), Origin.IO),
        (RuntimeError("503 Server Error: Service Unavailable for url"), Origin.IO),
        (OSError("image file is truncated"), Origin.UNKNOWN),
        (FileNotFoundError(errno.ENOENT, "No such file"), Origin.UNKNOWN),
        (KeyError("lable"), Origin.BUG),
    ],
    ids=repr,
)
def test_what_an_error_reads_like(raised, origin):
    assert likely_origin(raised) is origin


def test_consecutive_bad_samples_count_once_while_the_datasets_budget_holds_them():
    shard = {str(index) for index in range(100, 150)}
    (before := SampleSet()).update(["99"])
    assert count_faults(shard | {"7", "a.jpg"}, SampleSet(), most_in_all=100) == 3
    assert count_faults(shard, before, most_in_all=100) == 0
    assert count_faults(shard, before, most_in_all=50) == 50
