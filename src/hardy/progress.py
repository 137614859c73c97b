"""How far a run has come."""

from collections.abc import Collection
from dataclasses import dataclass, field

from hardy.records import StrEnum
from hardy.sample_sets import SampleSet


class Phase(StrEnum):
    """What the training thread is doing."""

    START = "start"
    DATA = "data"
    FORWARD = "forward"
    BACKWARD = "backward"
    REDUCE = "reduce"
    """Waiting for the other ranks."""
    UPDATE = "update"
    VALIDATION = "validation"
    HOOK = "hook"
    SAVE = "save"


@dataclass
class Progress:
    """The same on every rank, and part of every checkpoint. A field's name is its stored key."""

    step: int = 0
    """Global batches finished, skipped ones included."""
    part: int = 0
    """Updates done on the current batch, where a batch gets several."""
    part_metrics: dict[str, float] = field(default_factory=dict)
    """What those updates measured."""
    updates: int = 0
    last_update_step: int | None = None
    epoch: int = 0
    cursor: int = 0
    """Samples of this epoch consumed; for a batch sampler or a stream, micro-batches."""

    # What has been done at this point, so that a resumed run does each thing once.
    epoch_started: bool = False
    validated_step: int | None = None
    unjudged: str | None = None
    """Set between a validation and acting on its metrics: `scheduled`, or `last` for the one at the end."""
    ended: bool = False
    end_changed_weights: bool = False
    """Whether `on_fit_end` did, so that a run which is made longer does not go on from the trained ones."""

    metrics: dict[str, float] = field(default_factory=dict)
    validation_lost: int = 0
    validation_changes_weights: bool = False
    best_value: float | None = None
    best_step: int | None = None
    best_lost: int = 0
    """Samples that the best validation had to leave out."""
    patience_value: float | None = None
    stale_validations: int = 0

    weight_scale: float | None = None
    """About the total weight of a step, where steps return their own."""
    loss_level: float | None = None
    spike_start: int | None = None

    skipped_samples: int = 0
    skipped_steps: int = 0
    overflows: int = 0
    """Updates left out because the loss scale of fp16 training was too high."""
    sample_debt: float = 0.0
    step_debt: float = 0.0
    """See `faults/budget.py`."""
    bad_samples: dict[str, SampleSet] = field(default_factory=dict)
    """By loader, the samples that have ever been dropped."""
    inexact_from: int | None = None
    inexact_reason: str | None = None
    has_data_differed: bool = False
    edited_files: dict[str, int] = field(default_factory=dict)
    """The user's source files that have changed, each with the step from which its present text has run."""

    @property
    def position(self) -> tuple[object, ...]:
        """Equal for two moments of a run only if there is nothing new to save between them."""
        stage = self.epoch_started, self.validated_step, self.unjudged, self.ended
        return self.step, self.part, self.epoch, *stage

    def forget_best(self) -> None:
        self.best_value = self.best_step = self.patience_value = None
        self.best_lost = self.stale_validations = 0

    def add_bad_samples(self, loader: str, labels: Collection[str]) -> None:
        if labels:
            self.bad_samples.setdefault(loader, SampleSet()).update(labels)

    def mark_inexact(self, reason: str, step: int | None = None) -> None:
        """Note that from a step on, by default this one, the run may differ from an undisturbed one."""
        step = self.step if step is None else step
        if self.inexact_from is None or step < self.inexact_from:
            self.inexact_from, self.inexact_reason = step, reason
