"""The two things that pass between a trainer and the loop."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

from hardy.faults.verdicts import Classifier
from hardy.progress import Progress
from hardy.step.outputs import Log

if TYPE_CHECKING:
    from lightning.fabric import Fabric

HOOKS = (
    "on_fit_start",
    "on_epoch_start",
    "on_before_update",
    "on_after_update",
    "on_validation_end",
    "on_epoch_end",
    "on_fit_end",
)


@dataclass(frozen=True)
class Recipe:
    """What the user wrote."""

    kind: type
    namespace: dict[str, Any]
    """The trainer's attributes."""
    configure_model: Callable[[], Any]
    configure_optimizers: Callable[[], Any]
    configure_loggers: Callable[[], Any]
    train_dataloader: Callable[[], Any] | None
    val_dataloader: Callable[[], Any]
    training_step: Callable[[Any], Any]
    validation_step: Callable[[Any], Any]
    classify_error: Classifier
    hooks: Mapping[str, Callable[..., None]]
    """Only those that are overridden."""
    fabric: Callable[[], "Fabric"]
    schedules_before_epoch_end: bool = False
    """Lightning's order."""


@dataclass
class View:
    """What the user can read. The loop keeps it current."""

    progress: Progress = field(default_factory=Progress)
    log: Log = field(default_factory=Log)
    has_data: bool = False
    steps_per_epoch: int | None = None
    total_steps: int | None = None
    optimizers: list[Optimizer] = field(default_factory=list)
    step_outputs: list[dict[str, Any]] = field(default_factory=list)
    val_name: Callable[[], str | None] = lambda: None
