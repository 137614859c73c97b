"""The one dispatch through which hardy calls hooks."""

from collections.abc import Callable, Mapping
from typing import Any

from hardy.records import StrEnum


class Hook(StrEnum):
    """The points at which listeners are called.

    A value is the name of the trainer's method, and also labels its seed, so it must not change.
    """

    FIT_START = "on_fit_start"
    EPOCH_START = "on_epoch_start"
    BEFORE_UPDATE = "on_before_update"
    AFTER_UPDATE = "on_after_update"
    VALIDATION_END = "on_validation_end"
    """Gets the metrics."""
    EPOCH_END = "on_epoch_end"
    FIT_END = "on_fit_end"

    # These are for hardy's own tools, such as the drill, and are never looked up on a trainer.
    SETUP = "setup"
    """Gets the run's context, its state registry, its saver and the training DataLoader."""
    VALIDATION_START = "validation_start"
    """In eval mode, on every rank, whether it will get a batch or not."""
    STEP_START = "step_start"
    BATCH_LOADED = "batch_loaded"
    """Gets the batch and what was loaded, on every try."""
    STEP_END = "step_end"
    BEFORE_COMMIT = "before_commit"
    """Gets the checkpoint's name, in the thread that writes it."""


TRAINER_HOOKS = (
    Hook.FIT_START,
    Hook.EPOCH_START,
    Hook.BEFORE_UPDATE,
    Hook.AFTER_UPDATE,
    Hook.VALIDATION_END,
    Hook.EPOCH_END,
    Hook.FIT_END,
)

Handlers = Mapping[Hook, Callable[..., object]]
"""One listener's hooks: only those that it implements, since some cost time just by being there."""


class Callbacks:
    """Calls the listeners in the order given. The trainer comes first."""

    def __init__(self, *listeners: Handlers) -> None:
        self._handlers = {hook: [own[hook] for own in listeners if hook in own] for hook in Hook}

    def has(self, hook: Hook) -> bool:
        return bool(self._handlers[hook])

    def call(self, hook: Hook, *args: Any) -> list[object]:
        """Returns what the listeners returned. No hook should return anything."""
        return [handler(*args) for handler in self._handlers[hook]]
