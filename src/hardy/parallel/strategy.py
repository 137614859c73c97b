"""The interface between a step and the way it is spread over ranks. The base classes are for one process."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import nn

from hardy.distributed.placement import DataRank
from hardy.parallel.gradients import clip_with_norm, total_norm
from hardy.state.attributes import Attributes
from hardy.state.buffers import Buffers
from hardy.transfers import Number

T = TypeVar("T")


class Reducer:
    """Averages the gradients of one update's parameters over the ranks."""

    def forward(self, step: Callable[[], T], is_last: bool) -> T:
        """Run the user's step on a micro-batch. The backward of the last one is reduced while it runs."""
        return step()

    def before_backward(self, loss: torch.Tensor) -> None:
        """Called between each micro-batch's forward and its backward."""

    def finish(self) -> list[int]:
        """Complete the reduction, whatever happened on this rank. Returns the parameters that it did not use."""
        return []

    def after_sync(self) -> None:
        """Called once the host has waited for the step's work on the device."""

    def close(self) -> None:
        """Remove any hooks from the parameters."""


class Strategy:
    """Owns wrapping, reducing, the gradient norm and buffer sync."""

    data_rank = DataRank()

    def wrap(self, parameters: list[nn.Parameter], modules: Iterable[nn.Module]) -> Reducer:
        """Prepare to train these parameters. It is a collective, and is repeated whenever they change."""
        return Reducer()

    def count_collectives(self) -> int:
        """A number that grows whenever the user's code talks to other ranks. A step that does cannot run alone."""
        return 0

    def gradient_norm(self, parameters: list[nn.Parameter], *, to_clip: bool) -> Number:
        """The norm of the whole, reduced gradient. With `to_clip` it is a tensor."""
        return total_norm(parameters, as_tensor=to_clip)

    def clip_gradients(self, parameters: list[nn.Parameter], max_norm: float, norm: torch.Tensor) -> None:
        clip_with_norm(parameters, max_norm, norm)

    def sync_buffers(self, buffers: Buffers) -> bool:
        """Give all ranks rank 0's buffers. Returns False if this rank's have changed shape, and still differ."""
        return True

    def sync_resized_buffers(self, buffers: Buffers) -> None:
        """Give all ranks rank 0's buffers, whatever shapes their own have."""

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        """Give all ranks rank 0's values."""

    def sync_initial_state(self, attributes: Attributes) -> None:
        """Make the ranks' models equal at the start of a run."""
