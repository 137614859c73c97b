"""Riding out storage that fails for a while."""

import time
from collections.abc import Callable
from typing import TypeVar

from hardy.faults.verdicts import is_permanent
from hardy.record.progress_bar import say

T = TypeVar("T")


def persist(action: Callable[[], T], patience: float, what: str) -> T:
    """Try again until `patience` seconds have passed, unless the error is of a kind that stays."""
    deadline, delay = time.monotonic() + patience, 0.1
    while True:
        try:
            return action()
        except OSError as error:
            if is_permanent(error) or time.monotonic() + delay > deadline:
                raise
            if delay == 0.1:
                say(f"Could not {what}, and will try again: {error}")
        time.sleep(delay)
        delay = min(2 * delay, 5.0)
