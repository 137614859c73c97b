"""Stepping the learning-rate schedulers, and bringing new ones to where the old ones stood."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from hardy import compat

_NEW_GROUP = "new group"
_MOVED_IN = "moved in"
_PLATEAU_STATE = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
_LISTS_BY_GROUP = ("base_lrs", "max_lrs", "min_lrs", "lr_lambdas", "base_momentums", "max_momentums")


@dataclass(frozen=True)
class SchedulerConfig:
    scheduler: Any
    interval: str
    frequency: int
    monitor: str | None
    method: str = "step"
    takes_count: bool = False
    """Whether its first argument is the number of steps or epochs so far, as in timm."""


class Schedulers:
    def __init__(self, scheduled: list[SchedulerConfig]) -> None:
        self._scheduled = scheduled
        self._ticks: Counter[str] = Counter()
        self._history: list[list[Any]] = []
        """Runs of ticks: the interval, how many, and the metrics that plateau schedulers saw.

        Also new groups, and where plateau schedulers stood when the run came from another program's file.
        """
        self._as_configured = copy.deepcopy(self._scheduler_states())
        self._arguments = dict(numbers_in(self._as_configured, ""))
        driven = (getattr(entry.scheduler, "optimizer", None) for entry in scheduled)
        self._optimizers: list[Any] = list({id(o): o for o in driven if o is not None}.values())
        self._configured_groups = [len(optimizer.param_groups) for optimizer in self._optimizers]
        self._known_groups = list(self._configured_groups)
        self._peaks = [_peak(optimizer.param_groups[0]) for optimizer in self._optimizers]
        for optimizer in self._optimizers:
            compat.mark_as_stepped(optimizer)  # A skipped first step is not the mistake that torch warns of.

    def drives(self, optimizer: object) -> bool:
        return any(getattr(entry.scheduler, "optimizer", None) is optimizer for entry in self._scheduled)

    @property
    def configs(self) -> Sequence[SchedulerConfig]:
        return self._scheduled

    @property
    def monitors(self) -> list[str]:
        return [entry.monitor for entry in self._scheduled if entry.monitor]

    def tick(self, interval: str, metrics: Mapping[str, float]) -> None:
        self._adopt_new_groups()
        self._ticks[interval] += 1
        seen = {}
        for entry in self._scheduled:
            if entry.interval != interval or self._ticks[interval] % entry.frequency:
                continue
            step, count = getattr(entry.scheduler, entry.method), [self._ticks[interval]] * entry.takes_count
            if entry.monitor is None:
                step(*count)
            elif entry.monitor in metrics:
                seen[entry.monitor] = metrics[entry.monitor]
                step(*count, seen[entry.monitor])
        if self._history and self._history[-1][::2] == [interval, seen]:
            self._history[-1][1] += 1
        elif interval == "step" or any(entry.interval == interval for entry in self._scheduled):
            self._history.append([interval, 1, seen])

    def _adopt_new_groups(self) -> None:
        """Schedule parameter groups that were added later like the first. torch's schedulers do not know them."""
        for number, optimizer in enumerate(self._optimizers):
            while self._known_groups[number] < len(optimizer.param_groups):
                index = self._known_groups[number]
                group, first = optimizer.param_groups[index], optimizer.param_groups[0]
                rates = {key: float(value) for key, value in group.items() if is_rate(key)}
                arrival = {"optimizer": number, "rates": rates, "peak": self._peaks[number]}
                self._history.append([_NEW_GROUP, 1, arrival])
                self._known_groups[number] += 1
                share = rates["lr"] / (self._peaks[number] or 1)
                for key, value in first.items():
                    if is_rate(key) or key.endswith("_momentum"):
                        group.setdefault(key, value * share if is_rate(key) else value)
                group.setdefault("initial_lr", rates["lr"])
                for entry in self._scheduled:
                    if getattr(entry.scheduler, "optimizer", None) is optimizer:
                        _extend_lists(entry.scheduler, index, group["initial_lr"], share)

    def _scheduler_states(self) -> list[Any]:
        return [entry.scheduler.state_dict() for entry in self._scheduled]

    def state_dict(self) -> dict[str, Any]:
        kinds = [type(entry.scheduler).__name__ for entry in self._scheduled]
        wrapped = [{name: part.state_dict() for name, part in own.items()} for own in self._wrapped()]
        state = {"kinds": kinds, "schedulers": self._scheduler_states(), "history": self._history}
        return state | {"wrapped": wrapped, "arguments": self._arguments}

    def _wrapped(self) -> list[dict[str, Any]]:
        """The torch schedulers inside those of other libraries. timm's plateau scheduler saves only part of its own."""
        own = (getattr(entry.scheduler, "__dict__", {}) for entry in self._scheduled)
        return [
            {name: part for name, part in parts.items() if isinstance(part, LRScheduler)} for parts in own
        ]

    def is_reconfigured(self, saved: Mapping[str, Any]) -> bool:
        """Whether the schedulers were made with other numbers. Loading their state would bring those back."""
        return any(self._arguments.get(path, old) != old for path, old in saved.get("arguments", {}).items())

    def fits(self, saved: Mapping[str, Any]) -> bool:
        return bool(saved["kinds"] == [type(entry.scheduler).__name__ for entry in self._scheduled])

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._load(saved["schedulers"])
        for parts, states in zip(self._wrapped(), saved.get("wrapped", ()), strict=False):
            for name in parts.keys() & states.keys():
                parts[name].load_state_dict(copy.deepcopy(states[name]))
        self._history = copy.deepcopy(saved["history"])
        self._ticks = Counter()
        self._known_groups = list(self._configured_groups)
        for interval, count, arrival in self._history:
            self._ticks[interval] += count
            if interval == _NEW_GROUP:
                self._known_groups[arrival["optimizer"]] += 1

    def replay(self, saved: Mapping[str, Any]) -> None:
        """Run the schedulers as now configured through the saved run's ticks.

        Loading their state would bring back the old learning rate and the old length. A group that was
        added arrives when it did, in the same ratio to the first. Only those have an `initial_lr` afterwards.
        """
        waiting = []
        for optimizer, configured in zip(self._optimizers, self._configured_groups, strict=True):
            waiting.append(optimizer.param_groups[configured:])
            del optimizer.param_groups[configured:]
            for group in waiting[-1]:
                for key in [key for key in group if key.endswith("_lr")]:
                    del group[key]
        self.load_state_dict({"schedulers": self._as_configured, "history": []})
        for interval, count, details in saved["history"]:
            if interval == _MOVED_IN:
                self._restore_plateau(details)
            elif interval != _NEW_GROUP:
                for _ in range(count):
                    self.tick(interval, details)
            elif (number := details["optimizer"]) < len(waiting) and waiting[number]:
                ratio = self._peaks[number] / details["peak"] if details["peak"] else 1
                group = waiting[number].pop(0)
                group.update({key: rate * ratio for key, rate in details["rates"].items()})
                self._optimizers[number].param_groups.append(group)
                self._adopt_new_groups()
        for optimizer, groups in zip(self._optimizers, waiting, strict=True):
            optimizer.param_groups.extend(groups)

    def adopt_plateau(self, number: int, saved: Mapping[str, Any], rates: Sequence[float]) -> None:
        """Put a plateau scheduler where another program left it. Its metrics are gone, so no replay gets there."""
        scheduler = self._scheduled[number].scheduler
        details = {
            "scheduler": number,
            "kind": type(scheduler).__name__,
            "state": {key: saved[key] for key in _PLATEAU_STATE if key in saved},
            "rates": [
                [float(rate), float(group["lr"])]
                for rate, group in zip(rates, scheduler.optimizer.param_groups, strict=True)
            ],
        }
        self._restore_plateau(details)

    def _restore_plateau(self, details: Mapping[str, Any]) -> None:
        """`rates` has each group's rate in the file, and the one that was configured at that time."""
        self._history.append([_MOVED_IN, 1, details])
        for entry in self._scheduled[details["scheduler"] :][:1]:
            if type(scheduler := entry.scheduler).__name__ == details["kind"]:
                scheduler.load_state_dict(scheduler.state_dict() | details["state"])
                for group, (rate, was) in zip(
                    scheduler.optimizer.param_groups, details["rates"], strict=False
                ):
                    group["lr"] = rate * (group["lr"] / was) if was else rate

    def _load(self, states: list[Any]) -> None:
        for entry, state in zip(self._scheduled, copy.deepcopy(states), strict=True):
            _fit_functions(entry.scheduler, state)
            entry.scheduler.load_state_dict(state)


def numbers_in(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, Counter):  # Milestones.
        yield path, str(sorted(value.elements()))
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from numbers_in(item, f"{path}/{key}")
    elif type(value) in (int, float):
        yield path, str(float(value))


def is_rate(key: str) -> bool:
    return key == "lr" or key.endswith("_lr")


def _peak(group: Mapping[str, Any]) -> float:
    """The learning rate that the user gave."""
    return float(group.get("max_lr", group.get("initial_lr", group.get("lr") or 0)))


def _with_inner(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in compat.inner_schedulers(scheduler):
        yield from _with_inner(inner)


def _extend_lists(scheduler: Any, index: int, initial: float, share: float) -> None:
    for part in _with_inner(scheduler):
        for name in _LISTS_BY_GROUP:
            if isinstance(values := getattr(part, name, None), list) and len(values) == index:
                new = initial if name == "base_lrs" else values[0] * share if name == "max_lrs" else values[0]
                setattr(part, name, [*values, new])


def _fit_functions(scheduler: Any, state: Any) -> None:
    """Give a `LambdaLR` a function for each group that it saved. It saves none, and expects to have them."""
    if isinstance(functions := getattr(scheduler, "lr_lambdas", None), list) and "lr_lambdas" in state:
        wanted = len(state["lr_lambdas"])
        scheduler.lr_lambdas = (functions + functions[:1] * wanted)[:wanted]
    if schedulers := compat.inner_schedulers(scheduler):
        for inner, inner_state in zip(schedulers, compat.inner_scheduler_states(state), strict=False):
            _fit_functions(inner, inner_state)
