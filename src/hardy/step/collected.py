"""What one validation step has passed to `self.collect`."""

from typing import Any

import numpy as np
import torch

from hardy.batches import map_batch
from hardy.errors import Failed
from hardy.tensors import deep_copy

Rows = torch.Tensor | list[Any]
"""One entry for each sample."""


class Collected(dict[str, Rows]):
    """The values of a whole validation."""

    def __missing__(self, name: str) -> Rows:
        raise KeyError(
            f"No step has called self.collect({name!r}, ...). There are: {', '.join(self) or 'none'}."
        )


class CollectedValues:
    def __init__(self) -> None:
        self._values: dict[str, Rows] | None = None

    def begin_step(self) -> None:
        self._values = {}

    def add(self, name: str, values: Any) -> None:
        if self._values is None:
            raise Failed("self.collect works only in validation_step and test_step.")
        if name in self._values:
            raise Failed(f"self.collect({name!r}, ...) was called twice in one step. Use two names.")
        if isinstance(values, np.ndarray):
            values = torch.tensor(values.copy()) if values.dtype.kind in "biuf" else values.tolist()
        if not (values.dim() if isinstance(values, torch.Tensor) else isinstance(values, list | tuple)):
            what = "one number" if isinstance(values, torch.Tensor) else type(values).__name__
            raise Failed(
                f"self.collect({name!r}, ...) takes a tensor or a list with one entry for each sample, not {what}."
            )
        on_host = map_batch(values, torch.is_tensor, _on_host)
        # A copy, since the step may reuse the memory, and a view would keep its whole batch alive.
        self._values[name] = deep_copy(list(on_host) if isinstance(on_host, tuple) else on_host)

    def end_step(self) -> dict[str, Rows]:
        values, self._values = self._values or {}, None
        return values


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    """numpy and scikit-learn have no bf16, and fp32 holds it exactly."""
    return tensor.detach().to("cpu", torch.float32 if tensor.dtype is torch.bfloat16 else None)
