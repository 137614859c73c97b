from itertools import islice

import pytest

from hardy import retry


@pytest.fixture
def pauses(monkeypatch):
    """A clock that moves only by the pauses in this list."""
    pauses = []
    monkeypatch.setattr(retry, "time", type("Clock", (), {"monotonic": lambda: sum(pauses)}))
    return pauses


def test_pauses_double_up_to_their_limit_and_the_last_try_is_at_the_deadline(pauses):
    assert list(retry.attempts(12, delay=1, max_delay=4, sleep=pauses.append)) == [1, 2, 3, 4, 5, 6]
    assert pauses == [1, 2, 4, 4, 1]


def test_without_a_limit_the_pause_is_fixed(pauses):
    assert list(islice(retry.attempts(delay=2, sleep=pauses.append), 4)) == [1, 2, 3, 4]
    assert pauses == [2, 2, 2]


def test_there_is_always_one_try(pauses):
    assert (list(retry.attempts(0, delay=1, sleep=pauses.append)), pauses) == ([1], [])
