"""Hooks: their names, the class that bundles some for reuse, and the one dispatch that calls them."""

from collections.abc import Callable, Mapping
from functools import partial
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
    EVALUATION_WEIGHTS = "evaluation_weights"
    """Only callbacks have it."""

    # These are for hardy's own tools, such as the drill, and are never looked up on a trainer.
    SETUP = "setup"
    """Gets the run's context, its state registry, its saver and the training DataLoader."""
    VALIDATION_START = "validation_start"
    """In eval mode, on every rank, whether it will get a batch or not."""
    STEP_START = "step_start"
    BATCH_LOADED = "batch_loaded"
    """Gets the batch and what was loaded, on every try."""
    STEP_END = "step_end"
    TEARDOWN = "teardown"
    """When the loop ends in this process, for whatever reason but an alarm."""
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


class Callback:
    """Hooks to reuse between trainers. Return instances from `configure_callbacks`.

    Each hook is the trainer's own, with the trainer as its first argument. Define `state_dict` and
    `load_state_dict` for anything that carries over between calls.
    """

    @property
    def name(self) -> str:
        """What its state is saved under. Two of one class need different names."""
        return vars(self).get("name") or type(self).__name__

    @name.setter
    def name(self, name: str) -> None:
        vars(self)["name"] = name

    def on_fit_start(self, trainer: Any) -> None: ...
    def on_epoch_start(self, trainer: Any) -> None: ...
    def on_before_update(self, trainer: Any) -> None: ...
    def on_after_update(self, trainer: Any) -> None: ...
    def on_validation_end(self, trainer: Any, metrics: dict[str, float]) -> None: ...
    def on_test_end(self, trainer: Any, metrics: dict[str, float]) -> None: ...
    def on_epoch_end(self, trainer: Any) -> None: ...
    def on_fit_end(self, trainer: Any) -> None: ...

    def evaluation_weights(self, trainer: Any) -> Mapping[str, Any]:
        """Tensors to validate, test and predict with, by their names in the model's `state_dict`."""
        return {}

    def _hardy_hooks(self, trainer: Any) -> Handlers:
        """For hardy's own callbacks, which may use the hooks that are not public."""
        return {}


def overrides(instance: object, base: type, name: str) -> bool:
    return getattr(getattr(instance, name), "__func__", None) is not getattr(base, name)


def hooks_of(instance: object, base: type, split: str) -> dict[Hook, Any]:
    """The hooks that a trainer or a callback overrides. After a test, `on_test_end` is preferred."""
    hooks = {
        hook: getattr(instance, hook.value) for hook in TRAINER_HOOKS if overrides(instance, base, hook.value)
    }
    if split == "test" and overrides(instance, base, "on_test_end"):
        hooks[Hook.VALIDATION_END] = instance.on_test_end  # type: ignore[attr-defined]
    return hooks


def bind_callback(trainer: object, split: str, callback: Callback) -> Handlers:
    hooks = hooks_of(callback, Callback, split)
    if overrides(callback, Callback, "evaluation_weights"):
        hooks[Hook.EVALUATION_WEIGHTS] = callback.evaluation_weights
    return {hook: partial(method, trainer) for hook, method in hooks.items()} | dict(
        callback._hardy_hooks(trainer)
    )


class Callbacks:
    """Calls the listeners in the order given. The trainer comes first."""

    def __init__(self, *listeners: Handlers) -> None:
        self._handlers = {hook: [own[hook] for own in listeners if hook in own] for hook in Hook}

    def has(self, hook: Hook) -> bool:
        return bool(self._handlers[hook])

    def call(self, hook: Hook, *args: Any) -> list[object]:
        """Returns what the listeners returned. No hook but EVALUATION_WEIGHTS should return anything."""
        return [handler(*args) for handler in self._handlers[hook]]
