"""Optimizer state by parameter name, so that it fits another world size and groups added on the way."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hardy import compat
from hardy.errors import UsageError
from hardy.fsdp_compat import is_dtensor, memory_of
from hardy.state.source import tensor_key
from hardy.text import abbreviate

Settings = list[dict[str, Any]]
GroupCopies = dict[int, dict[str, Any]]
"""Parameter groups as they were before a step, by identity. A step may set a learning rate."""


def settings_of(optimizer: Optimizer, before: GroupCopies | None = None) -> Settings:
    """Each group's learning rate and the like."""
    groups = (before.get(id(group), group) if before else group for group in optimizer.param_groups)
    return [
        {key: copy.deepcopy(value) for key, value in group.items() if key != "params"} for group in groups
    ]


def apply_settings(optimizer: Optimizer, settings: Settings) -> None:
    for group, values in zip(optimizer.param_groups, settings, strict=False):
        group.update(copy.deepcopy(values))


def is_same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Tensor) or isinstance(other, torch.Tensor):
        return bool((torch.as_tensor(one).cpu() == torch.as_tensor(other).cpu()).all())
    return bool(one == other)


def inner_optimizers(optimizer: Optimizer) -> dict[str, Optimizer]:
    return {name: value for name, value in vars(optimizer).items() if isinstance(value, Optimizer)}


def is_zero(optimizer: Optimizer) -> bool:
    """Whether it is a ZeroRedundancyOptimizer, whose `state_dict` is stale unless all shards go to one rank."""
    return hasattr(optimizer, "consolidate_state_dict") and hasattr(optimizer, "optim")


class OptimizerState:
    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.as_configured = settings_of(optimizer)
        self.is_sharded = is_zero(optimizer)
        self._holder: Optimizer = optimizer.optim if self.is_sharded else optimizer  # type: ignore[attr-defined]

    def describe(self, names: Mapping[int, str], before: GroupCopies | None) -> dict[str, Any]:
        """What is the same on all ranks. That includes the parameters' state, unless it is sharded."""
        groups = [[self._name(p, names) for p in group["params"]] for group in self.optimizer.param_groups]
        state, rest = self.split_state(names)
        return {
            "kind": type(self._holder).__name__,
            "groups": groups,
            "settings": settings_of(self.optimizer, before),
            "as_configured": self.as_configured,
            "is_standard": state is not None,
            "rest": rest,
            "state": {} if self.is_sharded or state is None else state,
        }

    def split_state(self, names: Mapping[int, str]) -> tuple[dict[str, Any] | None, dict[str, Any]]:
        """This rank's state by parameter name, or None if `state_dict` has an unusual form, and the rest of that."""
        rest = dict(self._holder.state_dict())
        if "state" not in rest or "param_groups" not in rest:
            return None, rest
        del rest["param_groups"]
        own = [names[id(parameter)] for group in self._holder.param_groups for parameter in group["params"]]
        state = {
            own[key] if type(key) is int else f"/{key}": value for key, value in rest.pop("state").items()
        }
        return dict(sorted(state.items())), rest

    def _name(self, parameter: nn.Parameter, names: Mapping[int, str]) -> str:
        if id(parameter) not in names:
            raise UsageError(
                f"{type(self.optimizer).__name__} trains a tensor of shape {list(parameter.shape)} that would not "
                "be saved. Make it a parameter of the model, or of a module that is an attribute of the trainer, "
                "and do not name it in trainer.checkpoint.exclude."
            )
        return names[id(parameter)]

    def match_groups(
        self, kind: str, groups: list[list[str]], parameters: Mapping[str, nn.Parameter]
    ) -> set[str]:
        """Make the groups those of the checkpoint. Returns the parameters whose state this rank holds."""
        names = {id(parameter): name for name, parameter in parameters.items()}
        current = [[self._name(p, names) for p in group["params"]] for group in self.optimizer.param_groups]
        trained, had = (
            {name for group in side for name in group}
            for side in (current[: len(self.as_configured)], groups)
        )
        if kind != type(self._holder).__name__:
            raise UsageError(f"The checkpoint's optimizer is {kind}, not {type(self._holder).__name__}.")
        if odd := sorted((trained - had) | (had - parameters.keys())):
            raise UsageError(
                f"{kind} does not train the same parameters as in the checkpoint: {abbreviate(odd)}."
            )
        del self.optimizer.param_groups[len(groups) :]  # After a rollback to before they were added.
        if self.is_sharded:
            del self._holder.param_groups[len(groups) :]
            compat.forget_partition(self.optimizer)
        else:
            for group, members in zip(self.optimizer.param_groups, groups, strict=False):
                group["params"] = [parameters[name] for name in members]
        for members in groups[len(current) :]:
            self.optimizer.add_param_group({"params": [parameters[name] for name in members]})
        return {names[id(parameter)] for group in self._holder.param_groups for parameter in group["params"]}

    def reusable_tensors(
        self, saved: Mapping[str, Any], parameters: Mapping[str, nn.Parameter]
    ) -> dict[str, torch.Tensor]:
        """The live tensors to read `saved` into, by their keys in it. Two states may not fit on the GPU."""
        found: dict[object, tuple[str, torch.Tensor]] = {}
        for name in saved.keys() & parameters.keys():
            live = self._holder.state.get(parameters[name])
            for field, tensor in live.items() if isinstance(live, dict) else ():
                key = tensor_key(saved[name].get(field))
                is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
                if (is_plain or is_dtensor(tensor)) and 0 not in tensor.stride() and key is not None:
                    found[memory_of(tensor)] = key, tensor  # Memory that is shared gets one key.
        return dict(found.values())

    def restore(self, saved: Mapping[str, Any], names: Mapping[int, str]) -> None:
        """Load the state. A wrapper, such as Lookahead, goes on sharing with the optimizer inside it."""
        holder = self._holder
        shared = [
            (inner, name)
            for inner in inner_optimizers(holder).values()
            for name in ("param_groups", "state")
            if getattr(inner, name) is getattr(holder, name)
        ]
        self._load(saved, names)
        for inner, name in shared:  # torch replaces these two on loading.
            setattr(inner, name, getattr(holder, name))

    def _load(self, saved: Mapping[str, Any], names: Mapping[int, str]) -> None:
        holder = self._holder
        if not saved["is_standard"]:
            holder.load_state_dict(saved["rest"])
            return
        own = [parameter for group in holder.param_groups for parameter in group["params"]]
        index = {names[id(parameter)]: number for number, parameter in enumerate(own)}
        state = {index.get(key, key.removeprefix("/")): value for key, value in saved["state"].items()}
        groups = [
            values | {"params": [index[names[id(parameter)]] for parameter in group["params"]]}
            for group, values in zip(holder.param_groups, saved["settings"], strict=False)
        ]
        holder.load_state_dict({"state": state, "param_groups": groups, **saved["rest"]})
        if type(holder).load_state_dict is Optimizer.load_state_dict:
            # torch casts all state to the parameter's type, which would round fp32 master weights.
            for key, value in state.items():
                if isinstance(key, int):
                    holder.state[own[key]] = _as_saved(value, holder.state[own[key]])
        apply_settings(self.optimizer, saved["settings"])

    def is_reconfigured(self, saved: Mapping[str, Any]) -> bool:
        return any(self._changes(saved))

    def _changes(self, saved: Mapping[str, Any]) -> list[dict[str, Any]]:
        """For each group, the old value of what is configured differently now."""
        return [
            {
                key: old[key]
                for key in old.keys() & new.keys()
                if not is_same(listed(old[key]), listed(new[key]))
            }
            for old, new in zip(saved["as_configured"], self.as_configured, strict=False)
        ]

    def forget_schedule(self) -> None:
        """Go back to the configured learning rates, because the scheduler is gone."""
        for group, configured in zip(self.optimizer.param_groups, self.as_configured, strict=False):
            group.update({"lr": copy.deepcopy(configured["lr"])} if "lr" in configured else {})

    def reconfigure(self, saved: Mapping[str, Any], scheduled: Settings | None) -> None:
        """Apply the new config, after `restore`. `scheduled` is where the replayed schedulers left the groups."""
        every = self._changes(saved)
        for number, group in enumerate(self.optimizer.param_groups):
            is_added = number >= len(every)
            changes, new = (
                (every[0], self.as_configured[0]) if is_added else (every[number], self.as_configured[number])
            )
            for key, old in changes.items():
                was_moved = key in group and not is_same(listed(group[key]), listed(old))
                if key == "lr" and old and was_moved:
                    group[key] = group[key] * (new[key] / old)
                elif key in group and not (is_added and was_moved):  # An added group keeps what is its own.
                    group[key] = new[key]
            if scheduled and (not is_added or "initial_lr" in scheduled[number]):
                untouched = self.optimizer.defaults if is_added else new
                for key, value in scheduled[number].items():
                    is_rate = key == "lr" or key.endswith("_lr")
                    if is_rate or key not in untouched or not is_same(value, untouched[key]):
                        group[key] = value


def listed(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _as_saved(saved: Any, loaded: Any) -> Any:
    """The saved values, on the devices that torch chose for them."""
    if isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor):
        return saved.to(loaded.device)
    if type(saved) is dict and isinstance(loaded, dict):
        return loaded | {key: _as_saved(value, loaded.get(key)) for key, value in saved.items()}
    if type(saved) in (list, tuple) and isinstance(loaded, list | tuple):
        return type(saved)(_as_saved(*pair) for pair in zip(saved, loaded, strict=True))
    return saved
