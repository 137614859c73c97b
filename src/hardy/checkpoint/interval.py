"""How often to save."""

import math

SHORTEST, LONGEST = 30.0, 1800.0
_ASSUMED_UPTIME = 4 * 3600.0
_WRITING_SHARE = 0.1
"""Writing in the background is not free: it competes for cores, memory and the network."""


def best_interval(pause: float, writing: float, uptime: float, failures: int) -> float:
    """Young and Daly's optimum, sqrt(2 x cost x time between failures).

    One assumed stretch of four hours keeps the estimate sane until the run has a history of its own.
    """
    between_failures = (_ASSUMED_UPTIME + uptime) / (1 + failures)
    optimum = math.sqrt(2 * (pause + _WRITING_SHARE * writing) * between_failures)
    return min(LONGEST, max(SHORTEST, optimum, 2 * writing))
