"""When a run ends: at its configured length, or early enough to save before the wall time runs out."""

import math

from hardy.cluster import job_deadline
from hardy.config.settings import Settings
from hardy.distributed.signals import StopRequests
from hardy.durations import format_duration
from hardy.progress import Progress
from hardy.reporting.console import say

_EXIT_SECONDS = 5.0
_NO_DEADLINE = (
    "WARNING: the scheduler does not say when this job ends, so the run cannot save ahead of that. "
    "Set trainer.time_limit if this recurs."
)


def is_complete(progress: Progress, settings: Settings) -> bool:
    return (
        progress.step >= (settings.max_steps or math.inf)
        or progress.epoch >= (settings.max_epochs or math.inf)
        or progress.stale_validations >= (settings.early_stopping.patience or math.inf)
    )


def request_stop_in_time(stops: StopRequests, limit: float | None, launched_at: float) -> None:
    """Apply `trainer.time_limit` and the scheduler's own limit."""
    if limit is not None:
        reason = f"The time limit of {format_duration(limit)} is near."
        stops.stop_before(launched_at + limit - min(_EXIT_SECONDS, limit / 5), reason)
    if (deadline := job_deadline(lambda: say(_NO_DEADLINE))) is not None:
        stops.stop_before(deadline - _EXIT_SECONDS, "The job's wall time is nearly over.")
