"""The running state of a module's torchmetrics, which `state_dict` leaves out and each rank has its own of."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from hardy import compat
from hardy.transfers import Download

States = dict[str, dict[str, Any]]
"""By the metric's path in the module: its `updates` and its `states`. A metric that is reset is absent."""

_MOST_POOLED_ELEMENTS = 8192
_MERGES: dict[Any, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    dim_zero_sum: torch.add,
    dim_zero_max: torch.maximum,
    dim_zero_min: torch.minimum,
}


class MetricStates:
    """The states of a module's metrics.

    Small counts and extremes are pooled after every step: then any rank can save them, for any world size.

    Rank 0 carries the pooled counts on and the others start from zero, so `compute` still adds up.
    """

    def __init__(self, module: nn.Module, rank: int, world_size: int) -> None:
        self._module, self._rank, self._is_alone = module, rank, world_size == 1
        self.by_path: dict[str, Any] = {}
        self._pooled: set[str] = set()
        self._sent: tuple[list[torch.Tensor], list[int], Download] | None = None
        """The states that are on their way to the host, with their versions."""

    def find(self) -> None:
        modules = self._module.named_modules()
        self.by_path = {path: metric for path, metric in modules if isinstance(metric, Metric)}
        self._pooled = {path for path, metric in self.by_path.items() if _can_be_pooled(metric)}
        for metric in self.by_path.values():
            metric.persistent(False)  # Among the weights, they would pass for replicas that differ.

    def copy(self) -> States:
        return {
            path: {
                "updates": metric._update_count,
                "states": {name: _copy(state, metric._reductions[name]) for name, state in states.items()},
            }
            for path, metric in self.by_path.items()
            if metric.update_called and (states := metric.metric_state)
        }

    def split(self) -> tuple[States, States]:
        """What to send to the other ranks, and what only this one can keep."""
        own = self.copy()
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
                for name, how in self.by_path[path]._reductions.items()
            }
            pooled[path] = {"updates": max(part["updates"] for part in parts), "states": states}
            self._put(path, pooled[path], is_pooled=True)
        return pooled

    def load(self, pooled: Mapping[str, Any], own: Mapping[str, Any]) -> None:
        for path, metric in self.by_path.items():
            Metric.reset(metric)  # A wrapper's own would also reset the metrics inside it.
            # An error in the middle of `forward` leaves these the other way.
            metric._to_sync, metric._should_unsync, metric._enable_grad = metric.sync_on_compute, True, False
            if entry := pooled.get(path) or own.get(path):
                self._put(path, entry, is_pooled=path in pooled)

    def _put(self, path: str, entry: Mapping[str, Any], is_pooled: bool) -> None:
        metric = self.by_path[path]
        metric._update_count, metric._computed = entry["updates"], None
        for name, state in entry["states"].items():
            if isinstance(state, list):
                device = "cpu" if metric.compute_on_cpu else metric.device
                state = [item.to(device) if isinstance(item, torch.Tensor) else item for item in state]
            elif is_pooled and self._rank and metric._reductions[name] is dim_zero_sum:
                state = torch.zeros_like(state, device=metric.device)
            else:
                state = state.to(metric.device, copy=True, non_blocking=metric.device.type == "cuda")
            setattr(metric, name, state)


def _can_be_pooled(metric: Any) -> bool:
    defaults, reductions = metric._defaults, metric._reductions
    if not metric.sync_on_compute or metric.process_group is not None or metric.dist_sync_fn is not None:
        return False
    return (
        all(isinstance(defaults[name], torch.Tensor) and how in _MERGES for name, how in reductions.items())
        and not any(defaults[name].any() for name, how in reductions.items() if how is dim_zero_sum)
        and sum(default.numel() for default in defaults.values()) <= _MOST_POOLED_ELEMENTS
    )


def _copy(state: Any, reduction: object) -> Any:
    if not isinstance(state, list):
        return torch.as_tensor(state).detach().clone()
    # One tensor, since every step copies the state once more in case it must be undone.
    return [dim_zero_cat(state).detach()] if state and reduction is dim_zero_cat else list(state)


def _as_json(tensor: torch.Tensor) -> list[Any]:
    return [tensor.tolist(), str(tensor.dtype).removeprefix("torch.")]


def _from_json(values: Any, dtype: str) -> torch.Tensor:
    return torch.tensor(values, dtype=getattr(torch, dtype))
