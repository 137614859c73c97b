"""Reading what `configure_optimizers` returned."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from hardy import compat
from hardy.errors import UsageError
from hardy.step.schedulers import SchedulerConfig

_COUNT = re.compile(r"(^|_)(epochs?|steps?|updates?|iters?|iterations?|it|i|t|n)($|_)")
_METRIC = re.compile(r"metric|loss|score|value|acc")
_EXAMPLE = "{'optimizer': optimizer, 'lr_scheduler': {'scheduler': scheduler, 'interval': 'step'}}"


@dataclass
class Update:
    """One loss, and the optimizers that follow it. A batch gets each update in turn."""

    step: Callable[[Any], Any]
    optimizers: list[Optimizer]


@dataclass
class Optimization:
    updates: list[Update] = field(default_factory=list)
    optimizers: list[Optimizer] = field(default_factory=list)
    scheduled: list[SchedulerConfig] = field(default_factory=list)


def read_optimization(
    given: Any, training_step: Callable[[Any], Any], validates: bool, is_manual: bool = False
) -> Optimization:
    entries, schedulers = list(given) if isinstance(given, list | tuple) else [given], []
    if len(entries) == 2 and isinstance(entries[0], list | tuple):
        entries, schedulers = list(entries[0]), entries[1]
        schedulers = list(schedulers) if isinstance(schedulers, list | tuple) else [schedulers]
    found, shared = Optimization(), Update(training_step, [])
    for entry in entries or [None]:
        entry = dict(entry) if isinstance(entry, Mapping) else {"optimizer": entry}
        _check_keys(entry, ("optimizer", "lr_scheduler", "step", "monitor"))
        optimizer = _check_optimizer(entry.get("optimizer"))
        if optimizer not in found.optimizers:
            found.optimizers.append(optimizer)
        if "step" in entry:
            if not callable(entry["step"]):
                raise UsageError("In configure_optimizers(), 'step' must be a method that takes the batch.")
            found.updates.append(Update(entry["step"], [optimizer]))
        else:
            if not shared.optimizers:
                found.updates.append(shared)
            if not is_manual:
                _check_disjoint(optimizer, shared.optimizers)
            shared.optimizers.append(optimizer)
        if entry.get("lr_scheduler") is not None:
            found.scheduled.append(_read_scheduler(entry["lr_scheduler"], entry.get("monitor"), validates))
    found.scheduled += [_read_scheduler(scheduler, None, validates) for scheduler in schedulers]
    # An entry that is listed twice gets two turns, and its scheduler still moves once.
    found.scheduled = list(
        {(id(entry.scheduler), entry.interval): entry for entry in found.scheduled}.values()
    )
    for scheduled in found.scheduled:
        driven = getattr(scheduled.scheduler, "optimizer", None)
        if isinstance(driven, Optimizer) and driven not in found.optimizers:
            raise UsageError(
                f"{type(scheduled.scheduler).__name__} drives an optimizer that configure_optimizers() did not "
                "return. Make it with the optimizer that is returned."
            )
    return found


def _check_disjoint(optimizer: Optimizer, others: list[Optimizer]) -> None:
    def parameters(*subset: Optimizer) -> set[int]:
        return {id(p) for each in subset for group in each.param_groups for p in group["params"]}

    if parameters(optimizer) & parameters(*others):
        raise UsageError(
            "Two optimizers would follow one loss with the same parameters. Give each its own parameters, "
            "or its own loss: {'optimizer': optimizer, 'step': self.method}."
        )


def _check_keys(entry: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for key in entry.keys() - known:
        raise UsageError(f"configure_optimizers() returned the key {key!r}. Known keys: {', '.join(known)}.")


def _check_optimizer(optimizer: Any) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise UsageError(
            f"configure_optimizers() gave {type(optimizer).__name__} where an optimizer belongs. Return an "
            f"optimizer, a list of them, or {_EXAMPLE}."
        )
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise UsageError(f"{type(optimizer).__name__} needs a closure, which cannot be undone after a fault.")
    if compat.updates_in_backward(optimizer):
        raise UsageError(
            "overlap_with_ddp=True updates during backward, which cannot be undone. Leave it out."
        )
    return optimizer


def _read_scheduler(given: Any, monitor: str | None, validates: bool) -> SchedulerConfig:
    entry = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    _check_keys(
        entry, ("scheduler", "interval", "frequency", "monitor", "name", "strict", "reduce_on_plateau")
    )
    scheduler, interval = entry.get("scheduler"), entry.get("interval")
    name, frequency = type(scheduler).__name__, entry.get("frequency", 1)
    if not all(hasattr(scheduler, method) for method in ("step", "state_dict", "load_state_dict")):
        raise UsageError(f"configure_optimizers() gave {name} where a scheduler belongs. Return {_EXAMPLE}.")
    takes_count, needs_metric = _read_arguments(scheduler, entry | {"monitor": entry.get("monitor", monitor)})
    if needs_metric:
        if not (monitor := entry.get("monitor", monitor)):
            raise UsageError(f"{name} needs a metric: {{'scheduler': scheduler, 'monitor': 'val/loss'}}.")
        interval = interval or ("validation" if validates else "epoch")
    else:
        monitor = None
    if interval not in ("step", "epoch", "validation"):
        raise UsageError(f"Say whether {name} moves every 'step' or every 'epoch'. Return {_EXAMPLE}.")
    if not isinstance(frequency, int) or frequency < 1:
        raise UsageError(f"The frequency of {name} must be a whole number from 1, not {frequency!r}.")
    method = _step_method(scheduler, interval) if takes_count else "step"
    return SchedulerConfig(scheduler, interval, frequency, monitor, method, takes_count)


def _read_arguments(scheduler: Any, entry: Mapping[str, Any]) -> tuple[bool, bool]:
    """Whether its `step` needs the count of steps or epochs, and whether it needs a metric after that."""
    name, parameters = type(scheduler).__name__, inspect.signature(scheduler.step).parameters.values()
    positional = (p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    required = [p.name for p in positional if p.default is p.empty]
    takes_count = bool(required and _COUNT.search(required[0]) and not _METRIC.search(required[0]))
    rest = required[takes_count:]
    if len(rest) > 1 or (rest and not _METRIC.search(rest[0]) and not entry.get("monitor")):
        raise UsageError(
            f"{name}.step() needs '{rest[-1]}', and hardy can pass only the count of steps or epochs, and a "
            "'monitor'. Set the learning rate in on_before_update instead."
        )
    # timm's plateau scheduler does nothing without the metric, though that has a default.
    is_plateau = isinstance(scheduler, ReduceLROnPlateau) or (takes_count and "Plateau" in name)
    return takes_count, bool(rest or is_plateau or entry.get("reduce_on_plateau"))


def _step_method(scheduler: Any, interval: str) -> str:
    """timm's schedulers have one method for epochs and one for steps, and ignore the one that is not theirs."""
    if getattr(scheduler, "t_in_epochs", interval != "step") == (interval == "step"):
        raise UsageError(
            f"{type(scheduler).__name__} has t_in_epochs={interval == 'step'}, so with the interval "
            f"'{interval}' it would never move. Change one of the two."
        )
    return "step_update" if interval == "step" and hasattr(scheduler, "step_update") else "step"
