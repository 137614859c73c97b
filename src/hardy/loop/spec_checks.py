"""Mistakes in a trainer that show before it runs. Most are habits from Lightning."""

import dis
import inspect
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from torch.optim import Optimizer

from hardy.data.batch import Layout, Unit
from hardy.errors import UsageError
from hardy.loop.spec import TrainerSpec
from hardy.state.optimizers import is_zero

_LIGHTNING_HOOKS = {
    "on_train_start": "on_fit_start",
    "on_train_end": "on_fit_end",
    "on_train_epoch_start": "on_epoch_start",
    "on_train_epoch_end": "on_epoch_end",
    "on_train_batch_end": "on_after_update",
    "on_before_optimizer_step": "on_before_update",
    "on_after_backward": "on_before_update",
    "on_validation_epoch_end": "on_validation_end",
}


def unsupported_hooks(owner: type) -> list[str]:
    """Warnings of Lightning's hooks. They are no errors, since the class's own code may call them."""
    return [
        f"WARNING: hardy never calls {name}(). Its hook for that is {ours}()."
        for name, ours in _LIGHTNING_HOOKS.items()
        if hasattr(owner, name)
    ]


def check_signatures(spec: TrainerSpec) -> None:
    takes = {"training_step": ["batch"], "validation_step": ["batch"], "on_validation_end": ["metrics"]}
    steps = {"training_step": spec.training_step, "validation_step": spec.validation_step}
    for name, method in (steps | {hook.value: method for hook, method in spec.hooks.items()}).items():
        arguments = takes.get(name, [])
        is_of_test = spec.split == "test" and name in ("validation_step", "on_validation_end")
        check_signature(getattr(method, "__name__", name) if is_of_test else name, method, arguments, "self")


def check_signature(name: str, method: Callable[..., Any], arguments: list[str], trainer: str) -> None:
    """`trainer` is what the method calls it."""
    try:
        inspect.signature(method, follow_wrapped=False).bind(*arguments)
    except TypeError as error:
        raise UsageError(
            f"hardy calls {name}({', '.join(['self', *arguments])}), which does not fit its definition: "
            f"{error}. The place in the run is in {trainer}.step and {trainer}.epoch."
        ) from None


def check_manual(optimizers: list[Optimizer], layout: Layout) -> None:
    """Refuse what does not go with a step that makes its own updates."""
    if any(map(is_zero, optimizers)):
        raise UsageError(
            "ZeroRedundancyOptimizer does not work with manual optimization. Use the one that it wraps."
        )
    size = layout.batch_size if layout.unit is Unit.SAMPLES else 1
    if layout.per_step > layout.world_size * (size or 1):
        advice = "Use more ranks"
        if layout.unit is Unit.SAMPLES:
            advice += f" or a batch_size of {-(-layout.per_step // layout.world_size)}"
        raise UsageError(
            f"A step of this run has {layout.per_step} {layout.unit}, more than one batch on each of "
            f"{layout.world_size} rank(s), and manual optimization cannot accumulate them. {advice}, or set "
            "trainer.global_batch_size to what fits."
        )


def check_returns(steps: Sequence[Callable[[Any], Any]]) -> None:
    """Refuse steps that can only return None. At run time a forgotten return looks just like a warm-up."""
    if all(map(_returns_only_none, steps)):
        raise UsageError("The training step never returns a loss. Is a return missing?")


def _returns_only_none(function: Callable[..., Any]) -> bool:
    if (code := getattr(function, "__code__", None)) is None:
        return False
    is_none = []
    for before, this in pairwise(dis.get_instructions(code)):
        if this.opname == "RETURN_CONST":  # Python 3.12 and 3.13.
            is_none.append(this.argval is None)
        elif this.opname == "RETURN_VALUE":
            is_none.append(
                before.opname == "LOAD_CONST" and before.argval is None and not this.is_jump_target
            )
    return bool(is_none) and all(is_none)
