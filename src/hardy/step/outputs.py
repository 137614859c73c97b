"""What a step returns and logs, kept on its device until one packed readback."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from hardy.errors import Failed
from hardy.tensors import copy_tensors
from hardy.transfers import Number, Readback


@dataclass(slots=True)
class Output:
    loss: torch.Tensor | None
    weight: Number | None
    values: dict[str, Number]
    """The scalars, by their full names."""
    everything: dict[str, Any]

    def copy_tensors(self, everything: bool) -> None:
        """Copy the outputs before the next micro-batch. A CUDA graph writes each one's to the same memory."""
        self.weight, self.values = copy_tensors((self.weight, self.values))
        self.everything = copy_tensors(self.everything) if everything else {}


def as_number(value: Any) -> Number | None:
    if isinstance(value, torch.Tensor):
        return value.detach() if value.numel() == 1 else None
    return float(value) if isinstance(value, Real) or getattr(value, "shape", None) == () else None


class LoggedValues:
    """Holds what `self.log` was given, until the step or the hook that called it is over."""

    def __init__(self) -> None:
        self._values: dict[str, Number] = {}

    def add(self, name: str, value: Any) -> None:
        if (number := as_number(value)) is None:
            what = f"shape {list(value.shape)}" if hasattr(value, "shape") else type(value).__name__
            raise Failed(f"self.log({name!r}, ...) takes one number, not {what}.")
        # A copy, since the tensor may be a parameter or a counter that changes before it is read.
        self._values[str(name)] = number.clone() if isinstance(number, torch.Tensor) else number

    def take(self) -> dict[str, Number]:
        values, self._values = self._values, {}
        return values


def read_output(returned: Any, logged: Mapping[str, Number], prefix: str) -> Output:
    # The usual case, quickly.
    if isinstance(returned, torch.Tensor) and not logged and returned.numel() == 1:
        loss = returned.detach()
        return Output(returned, None, {f"{prefix}/loss": loss}, {"loss": loss})
    if returned is None:
        returned = {}
    elif isinstance(returned, torch.Tensor | Real):
        returned = {"loss": returned}
    elif not isinstance(returned, Mapping):
        raise Failed(f"A step must return a loss, a dict or None, not {type(returned).__name__}.")
    values: dict[str, Number] = {}
    everything = {}
    for name, value in (*logged.items(), *returned.items()):
        everything[name] = value.detach() if isinstance(value, torch.Tensor) else value
        if isinstance(value, Mapping):  # Such as a dict of losses, one for each task.
            values |= read_output(value, {}, f"{prefix}/{name}").values
        elif name != "weight" and (number := as_number(everything[name])) is not None:
            values[full_name(str(name), prefix)] = number
    weight = None
    if "weight" in returned and (weight := as_number(returned["weight"])) is None:
        raise Failed("The 'weight' that a step returns must be one number, such as its count of tokens.")
    return Output(returned.get("loss"), weight, values, everything)


def full_name(name: str, prefix: str) -> str:
    is_whole = name.startswith(f"{prefix}/") or ("/" not in prefix and name.startswith(("train/", "val/")))
    return name if is_whole else f"{prefix}/{name.removeprefix('val/')}"


def read_values(values: Mapping[str, Number]) -> dict[str, float]:
    return dict(zip(values, Readback(list(values.values())).wait(), strict=True))
