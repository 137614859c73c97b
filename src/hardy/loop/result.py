"""What `fit` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Result:
    """A finished run."""

    step: int
    epoch: int
    metrics: dict[str, float]
    """The latest value of each metric."""
    run_dir: str
    best_step: int | None
    best_value: float | None
    """The best value of `trainer.checkpoint.monitor`."""
    inexact_from: int | None
    """The first step at which something was dropped, split or rolled back, if there is one."""
