"""What the trainer's properties show of a running job."""

from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer

from hardy.progress import Progress
from hardy.step.collected import CollectedValues, Rows
from hardy.step.manual_updates import ManualUpdates
from hardy.step.outputs import LoggedValues


@dataclass
class TrainerView:
    """The trainer reads it, and the loop keeps it current."""

    progress: Progress = field(default_factory=Progress)
    log: LoggedValues = field(default_factory=LoggedValues)
    has_data: bool = False
    steps_per_epoch: int | None = None
    total_steps: int | None = None
    optimizers: list[Optimizer] = field(default_factory=list)
    step_outputs: list[dict[str, Any]] = field(default_factory=list)
    val_name: str | None = None
    batch_number: int = 0
    """In `predict_step`: the batch's place in the loader."""
    global_batch_size: int | None = None
    loggers: list[Any] = field(default_factory=list)
    updated: list[Optimizer] = field(default_factory=list)
    """In `on_after_update`: the optimizers that have just stepped."""
    manual: ManualUpdates | None = None
    """During a step that makes its own updates."""
    collecting: CollectedValues = field(default_factory=CollectedValues)
    collected: dict[str, Rows] | None = None
