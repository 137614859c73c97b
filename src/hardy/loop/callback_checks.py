"""Reading what `configure_callbacks` returned, and the mistakes that show in it."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hardy.callbacks import Callback, Hook, hooks_of
from hardy.errors import UsageError
from hardy.loop.spec_checks import check_signature

_STATE_METHODS = ("state_dict", "load_state_dict")


def read_callbacks(configure: Callable[..., Any], warn: Callable[[str], None]) -> list[Callback]:
    """Anything else only gets a warning: a trainer written for an earlier release may have a method of this name."""
    try:
        inspect.signature(configure).bind()
    except TypeError:
        warn("WARNING: configure_callbacks() takes arguments, so hardy does not call it.")
        return []
    given = configure()
    given = given.values() if isinstance(given, Mapping) else given
    every = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    for item in every:
        if isinstance(item, type) and issubclass(item, Callback):
            raise UsageError(
                f"configure_callbacks() gave the class {item.__name__}. Return {item.__name__}()."
            )
        if not isinstance(item, Callback):
            warn(
                f"WARNING: configure_callbacks() gave a {type(item).__name__}, which hardy never calls. Derive it "
                "from hardy.Callback. Lightning's callbacks work with LightningTrainer."
            )
    return [item for item in every if isinstance(item, Callback)]


def callbacks_by_name(callbacks: list[Callback]) -> dict[str, Callback]:
    found: dict[str, Callback] = {}
    for callback in callbacks:
        name, has = callback.name, [hasattr(callback, method) for method in _STATE_METHODS]
        if any(has) and not all(has):
            raise UsageError(
                f"The callback {name} needs both state_dict() and load_state_dict(), or neither."
            )
        if name in found and (any(has) or hasattr(found[name], "state_dict")):
            raise UsageError(
                f"Two callbacks would be saved as '{name}'. Set the attribute 'name' of one to something else."
            )
        while name in found:
            name += "+"
        found[name] = callback
    return found


def check_hooks(callbacks: Iterable[Callback], split: str) -> None:
    for callback in callbacks:
        for hook, method in hooks_of(callback, Callback, split).items():
            arguments = ["trainer", "metrics"] if hook is Hook.VALIDATION_END else ["trainer"]
            name = f"{type(callback).__name__}.{getattr(method, '__name__', hook.value)}"
            check_signature(name, method, arguments, "trainer")
