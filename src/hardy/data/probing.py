"""Telling a bad sample from a wider fault, by loading other samples."""

from collections.abc import Callable, Sequence
from typing import Any

from hardy.data.sample_reader import SampleError
from hardy.faults.budget import ALWAYS_ALLOWED
from hardy.faults.patience import Extent

AT_ONCE = 16
THOROUGH = 64
"""With one server in eight down, so many probes miss it once in 5,000 times."""
MOST = 256
_LOST_WORKER_COUNTS_AS = 4
"""Such a probe is slow, and hides the samples after it."""


def find_extent(
    error: SampleError,
    load: Callable[[Sequence[Any]], Sequence[SampleError]],
    others: Sequence[Any],
    recent: Sequence[Any],
    *,
    at_least: int,
    allowed_fraction: float,
) -> Extent:
    """Load `others`, more of them if any fails as `error` did. `recent` ones may come from a cache."""
    allowed = max(ALWAYS_ALLOWED, 2 * allowed_fraction * MOST)
    loaded = alike = 0
    for start in range(0, len(others), AT_ONCE):
        errors = load(group := others[start : start + AT_ONCE])
        loaded += _count_loaded(group, errors)
        alike += sum(_LOST_WORKER_COUNTS_AS if e.kind.is_fatal else 1 for e in errors if e.is_like(error))
        is_clean = not errors if error.kind.is_fatal else not alike and start + AT_ONCE >= at_least
        if (loaded and is_clean) or alike > (allowed if loaded else ALWAYS_ALLOWED):
            break
    if loaded:
        return Extent.MANY if alike > allowed else Extent.FEW
    if all(load([index]) for index in recent):
        return Extent.ALL
    return Extent.UNCACHED if alike else Extent.FEW


def _count_loaded(indices: Sequence[Any], errors: Sequence[SampleError]) -> int:
    if errors and (errors[0].kind.is_fatal or errors[0].offset < 0):
        return max(0, errors[0].offset)
    return len(indices) - len(errors)
