"""What a step returns and logs, kept on its device until one packed readback."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch

from hardy.data.batch import MicroBatch
from hardy.errors import Failed
from hardy.fsdp_compat import is_dtensor
from hardy.reporting.recorder import Recorder
from hardy.rundir.events import notice
from hardy.tensors import copy_tensors
from hardy.text import abbreviate
from hardy.transfers import Number, Readback


@dataclass(slots=True)
class Output:
    loss: torch.Tensor | None
    weight: Number | None
    values: dict[str, Number]
    """The scalars, by their full names."""
    everything: dict[str, Any]
    unrecorded: Mapping[str, str]
    """What the other values are, by their full names."""
    per_sample: Collection[str] = ()
    """The values that are means over the samples, whatever the weight is."""

    def copy_tensors(self, everything: bool) -> None:
        """Copy the outputs before the next micro-batch. A CUDA graph writes each one's to the same memory."""
        self.weight, self.values = copy_tensors((self.weight, self.values))
        self.everything = copy_tensors(self.everything) if everything else {}


def as_number(value: Any) -> Number | None:
    if isinstance(value, torch.Tensor):
        if (
            is_dtensor(value) and value.numel() == 1
        ):  # Now, since a rank that fails later would not take part.
            return float(value)
        return value.detach() if value.numel() == 1 else None
    return float(value) if isinstance(value, Real) or getattr(value, "shape", None) == () else None


class LoggedValues:
    """Holds what `self.log` was given, until the step or the hook that called it is over."""

    def __init__(self) -> None:
        self._values: dict[str, Number] = {}

    def add(self, name: str, value: Any) -> None:
        if (number := as_number(value)) is None:
            raise Failed(f"self.log({name!r}, ...) takes one number, not {_describe(value)}.")
        # A copy, since the tensor may be a parameter or a counter that changes before it is read.
        self._values[str(name)] = number.clone() if isinstance(number, torch.Tensor) else number

    def take(self) -> dict[str, Number]:
        values, self._values = self._values, {}
        return values


def read_output(returned: Any, logged: Mapping[str, Number], prefix: str, micro: MicroBatch) -> Output:
    # The usual case, quickly.
    if isinstance(returned, torch.Tensor) and not logged and returned.numel() == 1:
        loss = returned.detach()
        return Output(returned, None, {f"{prefix}/loss": loss}, {"loss": loss}, {})
    if returned is None:
        returned = {}
    elif isinstance(returned, torch.Tensor | Real | np.ndarray):
        returned = {"loss": returned}
    elif not isinstance(returned, Mapping):
        raise Failed(f"A step must return a loss, a dict or None, not {type(returned).__name__}.")
    everything = {
        n: v.detach() if isinstance(v, torch.Tensor) else v for n, v in {**logged, **returned}.items()
    }
    values: dict[str, Number] = {}
    unrecorded, per_sample = {}, []
    for name, value in _flattened({**logged, **{n: v for n, v in returned.items() if n != "weight"}}, prefix):
        if (number := as_number(value)) is not None:
            values[name] = number
        elif (number := _mean_of_samples(value, micro)) is not None:
            values[name] = number
            per_sample.append(name)
        elif value is not None:
            unrecorded[name] = _describe(value)
    weight = None
    if "weight" in returned and (weight := as_number(returned["weight"])) is None:
        raise Failed("The 'weight' that a step returns must be one number, such as its count of tokens.")
    return Output(returned.get("loss"), weight, values, everything, unrecorded, per_sample)


def _flattened(values: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping) and not isinstance(
            value, torch.nn.Module
        ):  # Such as a loss for each task.
            yield from _flattened(value, f"{prefix}/{name}")
        else:
            yield full_name(str(name), prefix), value


def _mean_of_samples(value: Any, micro: MicroBatch) -> Number | None:
    """The mean, if the value holds one number for each sample. Those that only pad the batch come last."""
    if isinstance(value, list | tuple) and all(isinstance(item, Real | np.bool_) for item in value):
        value = np.asarray(value, dtype=float)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.astype(float))
    if (
        not isinstance(value, torch.Tensor)
        or value.layout is not torch.strided
        or value.is_nested
        or value.is_complex()
    ):
        return None
    if value.shape[:1] != (value.numel(),) or len(value) not in (
        1,
        micro.size,
        max(micro.size, len(micro.indices)),
    ):
        return None
    return value.detach()[: micro.size or None].double().mean()


def _describe(value: Any) -> str:
    return f"shape {list(value.shape)}" if hasattr(value, "shape") else type(value).__name__


class UnrecordedValues:
    """Warns once of each returned value that is neither a number nor one for each sample."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._found: dict[str, str] = {}
        self._warned: set[str] = set()

    def add(self, unrecorded: Mapping[str, str]) -> None:
        self._found.update(unrecorded)

    def take(self) -> dict[str, str]:
        found, self._found = self._found, {}
        return found

    def warn(self, unrecorded: Mapping[str, str]) -> None:
        if new := [f"{name} ({what})" for name, what in unrecorded.items() if name not in self._warned]:
            self._warned.update(unrecorded)
            message = (
                f"WARNING: {abbreviate(new, 4)} is returned, but not recorded. Return one number, or one for each "
                "sample. Compute a torchmetrics metric in on_validation_end or on_epoch_end, and log that."
            )
            self._recorder.record(notice(message))


def full_name(name: str, prefix: str) -> str:
    if prefix.partition("/")[0] == "test":  # One step or hook may serve both.
        name = name.removeprefix("val/")
    is_whole = name.startswith(f"{prefix}/") or ("/" not in prefix and name.startswith(("train/", "val/")))
    return name if is_whole else f"{prefix}/{name.removeprefix('val/')}"


def read_values(values: Mapping[str, Number]) -> dict[str, float]:
    return dict(zip(values, Readback(list(values.values())).wait(), strict=True))
