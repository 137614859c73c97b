"""The running state of torchmetrics, which `state_dict` leaves out and each rank has its own of.

torchmetrics is slow to import, and is not imported here: a trainer that has a metric has done that.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any

import torch
from torch import nn

from hardy import compat
from hardy.distributed.peers import Peers
from hardy.tensors import dtype_name
from hardy.transfers import Download

States = dict[str, dict[str, Any]]
"""By the metric's path: its `updates`, its `states` and any `others`. A metric that is reset is absent."""

_MOST_POOLED_ELEMENTS = 8192
_SUM, _CAT = "dim_zero_sum", "dim_zero_cat"
_MERGES: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    _SUM: torch.add,
    "dim_zero_max": torch.maximum,
    "dim_zero_min": torch.minimum,
}
NamedModules = Iterable[tuple[str, nn.Module]]


def find_metrics(modules: NamedModules) -> dict[str, Any]:
    """Each metric once, under its first path."""
    if (library := sys.modules.get("torchmetrics")) is None:
        return {}
    found: dict[int, tuple[str, nn.Module]] = {}
    for path, module in modules:
        if isinstance(module, library.Metric):
            found.setdefault(id(module), (path, module))
    return dict(found.values())


def state_names(modules: NamedModules) -> set[str]:
    return {f"{path}.{name}" for path, metric in find_metrics(modules).items() for name in metric._defaults}


def _reductions(metric: Any) -> dict[str, str]:
    return {name: getattr(how, "__name__", "") for name, how in metric._reductions.items()}


def even_out_lists(modules: NamedModules, peers: Peers) -> None:
    """Let `compute` work where the ranks have had different numbers of batches, or none.

    It gathers a list state tensor by tensor, or joined into one. So shorter lists get empty tensors.
    """
    lists = {
        f"{path}.{name}": (metric, name)
        for path, metric in (find_metrics(modules) if peers.size > 1 else {}).items()
        for name, state in metric.metric_state.items()
        if isinstance(state, list) and metric.sync_on_compute
    }
    if not lists:
        return
    own = {key: _describe_list(getattr(metric, name)) for key, (metric, name) in lists.items()}
    by_rank = peers.gather("metric lists", own)
    for key, (metric, name) in lists.items():
        length, shape, dtype = max(theirs.get(key, own[key]) for theirs in by_rank)
        is_joined, state = _reductions(metric)[name] == _CAT, getattr(metric, name)
        if dtype and (shape or is_joined):
            device = "cpu" if metric.compute_on_cpu else metric.device
            empty = torch.empty([0, *shape[1:]], dtype=getattr(torch, dtype), device=device)
            state += [empty] * ((1 if is_joined else length) - len(state))
            metric._update_count = metric._update_count or 1  # Or it warns of a missing update.


def _describe_list(state: list[Any]) -> list[Any]:
    first = state[0] if state and isinstance(state[0], torch.Tensor) else None
    return [len(state), [], ""] if first is None else [len(state), list(first.shape), dtype_name(first)]


class MetricStates:
    """The states of the metrics among some modules.

    Small counts and extremes are pooled after every step: then any rank can save them, for any world size.

    Rank 0 carries the pooled counts on and the others start from zero, so `compute` still adds up.
    """

    def __init__(self, modules: Callable[[], NamedModules], rank: int, world_size: int) -> None:
        self._modules, self._rank, self._is_alone = modules, rank, world_size == 1
        self.by_path: dict[str, Any] = {}
        self._pooled: set[str] = set()
        self._first_numbers: dict[str, dict[str, Any]] = {}
        self._sent: tuple[list[torch.Tensor], list[int], Download] | None = None
        """The states that are on their way to the host, with their versions."""

    def find(self) -> None:
        self.by_path = find_metrics(self._modules())
        self._pooled = {path for path, metric in self.by_path.items() if _can_be_pooled(metric)}
        self._first_numbers = {
            path: _numbers(metric) for path, metric in self.by_path.items()
        } | self._first_numbers

    def copy(self) -> States:
        found = {}
        for path, metric in self.by_path.items():
            first = self._first_numbers[path]
            others = {
                name: n for name, n in _numbers(metric).items() if name in first and n is not first[name]
            }
            if others or (metric.update_called and metric.metric_state):
                states = {name: _copy(state) for name, state in metric.metric_state.items()}
                found[path] = {"updates": metric._update_count, "states": states} | (
                    {"others": others} if others else {}
                )
        return found

    def joined(self, states: States) -> States:
        """Make one tensor of each list that the metric would join anyway. Thousands are slow to copy and to save."""
        for path, entry in states.items():
            for name, how in _reductions(self.by_path[path]).items():
                if how == _CAT and isinstance(state := entry["states"][name], list) and len(state) > 1:
                    entry["states"][name] = [torch.cat([torch.atleast_1d(part) for part in state]).detach()]
        return states

    def split(self) -> tuple[States, States]:
        """What to send to the other ranks, and what only this one can keep."""
        own = self.joined(self.copy())
        sent = {path: own.pop(path) for path in list(own) if path in self._pooled}
        if not self._is_alone:
            values = iter(self._states_on_host())
            for entry in sent.values():
                entry["states"] = {name: _as_json(next(values)) for name in entry["states"]}
        return sent, own

    def send_to_host(self) -> None:
        """Start the copies that `split` will need, so that it need not wait for the device."""
        if not self._is_alone:
            states = self._states_to_pool()
            self._sent = states, list(map(compat.version_of, states)), Download(states)

    def _states_to_pool(self) -> list[torch.Tensor]:
        metrics = (metric for path, metric in self.by_path.items() if path in self._pooled)
        return [
            torch.as_tensor(state) for m in metrics if m.update_called for state in m.metric_state.values()
        ]

    def _states_on_host(self) -> list[torch.Tensor]:
        states, sent, self._sent = self._states_to_pool(), self._sent, None
        if (
            sent
            and list(map(id, sent[0])) == list(map(id, states))
            and sent[1] == list(map(compat.version_of, states))
        ):
            return sent[2].collect()
        return Download(states).wait()

    def pool(self, by_rank: list[States]) -> States:
        if self._is_alone:
            return by_rank[0]
        pooled = {}
        for path in sorted({path for sent in by_rank for path in sent}):
            parts = [sent[path] for sent in by_rank if path in sent]
            states = {
                name: reduce(_MERGES[how], [_from_json(*part["states"][name]) for part in parts])
                for name, how in _reductions(self.by_path[path]).items()
            }
            pooled[path] = {"updates": max(part["updates"] for part in parts), "states": states}
            self._put(path, pooled[path], is_pooled=True)
        return pooled

    def load(self, pooled: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        for path, metric in self.by_path.items():
            sys.modules["torchmetrics"].Metric.reset(metric)  # A wrapper's own would reset those inside it.
            vars(metric).update(self._first_numbers[path])
            # An error in the middle of `forward` leaves these the other way.
            metric._to_sync, metric._should_unsync, metric._enable_grad = metric.sync_on_compute, True, False
            # What one rank saved alone counts as pooled. Only the first of several may carry its lists on.
            is_this_ranks = not self._rank or path in self._pooled
            if entry := (is_this_ranks and pooled.get(path)) or own.get(path):
                self._put(path, entry, is_pooled=path in pooled)

    def _put(self, path: str, entry: Mapping[str, Any], is_pooled: bool) -> None:
        metric = self.by_path[path]
        metric._update_count, metric._computed = entry["updates"], None
        vars(metric).update(entry.get("others", {}))
        for name, state in entry["states"].items():
            if isinstance(state, list):
                device = "cpu" if metric.compute_on_cpu else metric.device
                state = [item.to(device) if isinstance(item, torch.Tensor) else item for item in state]
            elif is_pooled and self._rank and _reductions(metric)[name] == _SUM:
                state = torch.zeros_like(state, device=metric.device)
            else:
                state = state.to(metric.device, copy=True, non_blocking=metric.device.type == "cuda")
            setattr(metric, name, state)


def _numbers(metric: Any) -> dict[str, Any]:
    """What a wrapper, such as `Running` or `MinMaxMetric`, may keep beside its states."""
    if not _is_wrapper(metric):
        return {}
    not_its_own = {*metric._defaults, "_update_count", "_computed", "_forward_cache"}
    return {
        name: n
        for name, n in vars(metric).items()
        if type(n) in (int, float, torch.Tensor) and name not in not_its_own
    }


def _is_wrapper(metric: Any) -> bool:
    return any(base.__name__ == "WrapperMetric" for base in type(metric).__mro__)


def _can_be_pooled(metric: Any) -> bool:
    defaults, reductions = metric._defaults, _reductions(metric)
    if _is_wrapper(metric):
        return False
    if not metric.sync_on_compute or metric.process_group is not None or metric.dist_sync_fn is not None:
        return False
    return (
        all(isinstance(defaults[name], torch.Tensor) and how in _MERGES for name, how in reductions.items())
        and not any(defaults[name].any() for name, how in reductions.items() if how == _SUM)
        and sum(default.numel() for default in defaults.values()) <= _MOST_POOLED_ELEMENTS
    )


def _copy(state: Any) -> Any:
    return list(state) if isinstance(state, list) else torch.as_tensor(state).detach().clone()


def _as_json(tensor: torch.Tensor) -> list[Any]:
    return [tensor.tolist(), dtype_name(tensor)]


def _from_json(values: Any, dtype: str) -> torch.Tensor:
    return torch.tensor(values, dtype=getattr(torch, dtype))
