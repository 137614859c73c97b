"""Trying again, with pauses that grow."""

import math
import time
from collections.abc import Callable, Iterator
from itertools import count


def attempts(
    timeout: float = math.inf,
    *,
    delay: float,
    max_delay: float = 0.0,
    sleep: Callable[[float], None] = time.sleep,
) -> Iterator[int]:
    """Yield 1, 2, 3... until `timeout` has passed. The pause between them doubles, from `delay` up to `max_delay`."""
    deadline = time.monotonic() + timeout
    for number in count(1):
        yield number
        if (left := deadline - time.monotonic()) <= 0:
            return
        sleep(min(delay, left))
        delay = max(delay, min(2 * delay, max_delay))
