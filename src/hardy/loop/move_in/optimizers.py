"""A file's optimizer state. It knows parameters by position only, so whatever can be checked is."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from hardy.checkpoint.torch_files import Ignored
from hardy.fsdp_compat import is_dtensor
from hardy.state.optimizers import OptimizerState, Settings, is_zero
from hardy.text import abbreviate

_IMPLEMENTATION = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}
"""Keys of a group that stay as configured. The file may come from another device."""
_ADDED_LATER = {"maximize", "decoupled_weight_decay"}
"""Keys that an older torch did not save."""


class Origin(NamedTuple):
    """Where in the file a parameter's value was."""

    label: str
    place: int
    dtype: torch.dtype


class Parameters(NamedTuple):
    """The trainer's parameters, by identity."""

    names: Mapping[int, str]
    origins: Mapping[int, Origin]


def holder_of(optimizer: Any) -> Optimizer:
    holder: Optimizer = optimizer.optim if is_zero(optimizer) else optimizer
    return holder


def why_unfit(optimizer: Optimizer, saved: Mapping[str, Any], parameters: Parameters) -> str | None:
    own, theirs = (
        [len(g["params"]) for g in side] for side in (optimizer.param_groups, saved["param_groups"])
    )
    if own != theirs:
        return f"its groups have {theirs} parameters, and the trainer's have {own}"
    if odd := _settings_of_other_kind(holder_of(optimizer).defaults, saved["param_groups"][0]):
        return f"it is of another kind, and differs in {abbreviate(odd)}"
    for group, other in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        names = [parameters.names.get(id(parameter), "a tensor") for parameter in group["params"]]
        for name, parameter, index in zip(names, group["params"], other["params"], strict=True):
            if (shape := _odd_shape(saved["state"].get(index, {}), parameter)) is not None:
                return (
                    f"it has state of shape {shape} in the place of {name}, of shape {list(parameter.shape)}"
                )
        if why := _why_reordered(group, other, parameters):
            return why
    return None


def _settings_of_other_kind(own: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    """The file does not name the class, but its settings give it away."""
    kinds = (kind for kind in vars(torch.optim).values() if isinstance(kind, type))
    known = {name for kind in kinds for name in inspect.signature(kind).parameters}
    odd = (own.keys() - theirs.keys()) | (theirs.keys() & known - own.keys())
    odd -= _IMPLEMENTATION | _ADDED_LATER
    key = "decoupled_weight_decay"  # All that tells Adam from AdamW.
    if key in own.keys() & theirs.keys() and own[key] != theirs[key]:
        odd.add(key)
    return sorted(odd)


def _odd_shape(state: Mapping[str, Any], parameter: torch.Tensor) -> list[int] | None:
    shapes = {key: value.shape for key, value in state.items() if getattr(value, "ndim", 0) and key != "step"}
    if parameter.shape in shapes.values():
        return None
    for key, shape in shapes.items():
        is_factor = ("row" in key or "col" in key) and set(shape) <= {1, *parameter.shape}  # As in Adafactor.
        if not is_factor:
            return list(shape)
    return None


def _why_reordered(group: Mapping[str, Any], saved: Mapping[str, Any], parameters: Parameters) -> str | None:
    """Shapes cannot show that two layers of one size have changed places, but the order of the weights can."""
    own = [id(parameter) for parameter in group["params"]]
    # torch.distributed.checkpoint puts the names in place of the positions.
    if theirs := saved.get("param_names") or [key for key in saved["params"] if isinstance(key, str)]:
        names = [f".{parameters.names.get(identity)}" for identity in own]
        for place, name in enumerate(theirs):
            places = [n for n, full in enumerate(names) if full.endswith(f".{name}")]
            if places and place not in places:
                return f"it has {name} in the place of {names[place][1:]}"
        return None
    members = set(own)
    if own != [identity for identity in parameters.names if identity in members]:
        return None  # The order was chosen by hand.
    last: dict[str, int] = {}
    for identity in filter(parameters.origins.__contains__, own):
        label, place, _ = parameters.origins[identity]
        if place < last.get(label, 0):
            return (
                f"its model had {parameters.names[identity]} earlier among its parameters than this one has"
            )
        last[label] = place
    return None


def saved_settings(saved: Mapping[str, Any]) -> Settings:
    return [
        {
            key: value
            for key, value in group.items()
            if key not in _IMPLEMENTATION and not isinstance(value, Ignored)
        }
        for group in saved["param_groups"]
    ]


def load_optimizer(
    optimizer: Optimizer, saved: Mapping[str, Any], settings: Settings, parameters: Parameters
) -> None:
    """Load this rank's part of the state, as from a checkpoint."""
    holder, state = holder_of(optimizer), {}
    held = {id(parameter) for group in holder.param_groups for parameter in group["params"]}
    for group, other in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, index in zip(group["params"], other["params"], strict=True):
            if id(parameter) in held and index in saved["state"]:
                origin = parameters.origins.get(id(parameter))
                own = {
                    key: _placed(
                        value, parameter, casts=origin is not None and origin.dtype != parameter.dtype
                    )
                    for key, value in saved["state"][index].items()
                }
                if type(own.get("step")) is int and type(holder).__module__.startswith("torch."):
                    own["step"] = torch.tensor(float(own["step"]))  # Before torch 1.12.
                state[parameters.names[id(parameter)]] = own
    others = saved["state"].keys() - {index for group in saved["param_groups"] for index in group["params"]}
    state |= {f"/{key}": saved["state"][key] for key in sorted(others, key=str)}
    rest = {key: value for key, value in saved.items() if key not in ("state", "param_groups")}
    described = {"is_standard": True, "state": state, "settings": settings, "rest": rest}
    OptimizerState(optimizer).restore(described, parameters.names)


def _placed(value: Any, parameter: Any, casts: bool) -> Any:
    """A copy, since the file may be mapped. `casts` says that the parameter has another type than it had."""
    if not isinstance(value, torch.Tensor):
        return value
    is_like_parameter = value.shape == parameter.shape
    if is_dtensor(parameter) and value.ndim:
        from torch.distributed.tensor import distribute_tensor

        placements: Sequence[Any] | None = parameter.placements if is_like_parameter else None
        value = distribute_tensor(value, parameter.device_mesh, placements, src_data_rank=None)
    is_cast = casts and value.ndim and value.is_floating_point()
    return value.to(parameter.dtype if is_cast else value.dtype, copy=True)
