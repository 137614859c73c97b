"""The interface between a step and the way it is spread over ranks. The base classes are for one process."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from hardy.distributed.placement import DataRank
from hardy.parallel.gradients import clip_with_norm, total_norm
from hardy.parallel.refusals import refuse_other_parallelism
from hardy.state.attributes import Attributes
from hardy.state.buffers import Buffers
from hardy.transfers import Number

T = TypeVar("T")


class Reducer:
    """Combines the gradients of one update's parameters over the ranks."""

    def forward(self, step: Callable[[], T], is_last: bool) -> T:
        """Run the user's step on a micro-batch. The backward of the last one is reduced while it runs."""
        return step()

    def before_backward(self, loss: torch.Tensor) -> None:
        """Called between each micro-batch's forward and its backward."""

    def after_backward(self) -> None:
        """Called after each micro-batch's backward."""

    def finish(self) -> list[int]:
        """Complete the reduction, whatever happened on this rank. Returns the parameters that it did not use."""
        return []

    def gradient_norm(self, parameters: list[nn.Parameter], *, to_clip: bool) -> Number:
        """The norm of the whole, reduced gradient. With `to_clip` it is a tensor. Over shards it is a collective."""
        return total_norm(parameters, as_tensor=to_clip)

    def after_sync(self) -> None:
        """Called once the host has waited for the step's work on the device."""

    def close(self) -> None:
        """Remove any hooks from the parameters."""


class Strategy:
    """Owns sharding, reducing, clipping and buffer sync."""

    data_rank = DataRank()
    divisor = 1
    """What the reduction divides the sum of the ranks' gradients by."""
    shards = 1
    """How many neighbouring ranks share one copy of the model."""
    mesh: Any = None

    def shard(self, attributes: Attributes, shard_model: Callable[[Any], object]) -> None:
        """Divide the modules, before they go to the device. All ranks call this together."""
        refuse_other_parallelism(attributes)

    def attach(self, attributes: Attributes) -> None:
        """Take charge of the sharded modules, once they have memory on the device."""

    def check_optimizers(self, optimizers: list[Optimizer]) -> None:
        """Raise UsageError for one that this strategy cannot drive."""

    def close(self) -> None:
        """Leave the modules usable without the job's control channel."""

    def wrap(self, parameters: list[nn.Parameter], modules: Iterable[nn.Module]) -> Reducer:
        """Prepare to train these parameters. It is a collective, and is repeated whenever they change."""
        return Reducer()

    def wrap_alone(self) -> Reducer:
        """For one pass on this rank alone, whose gradients are not reduced."""
        return Reducer()

    def in_step(self) -> AbstractContextManager[None]:
        """Around the user's step. `release` must follow before the weights change."""
        return nullcontext()

    def end_backward(self) -> None:
        """Reduce what a backward has left of the whole parameters' gradients."""

    def release(self) -> None:
        """Free the whole parameters that the user's code has left gathered."""

    def wait_for_ranks(self) -> None:
        """Return once no rank needs this one's shards any more."""

    def whole_tensors(self) -> dict[int, Callable[[], torch.Tensor]]:
        """For each sharded parameter, by its identity, a function that gathers it."""
        return {}

    def count_collectives(self) -> int:
        """A number that grows whenever the user's code talks to other ranks. A step that does cannot run alone."""
        return 0

    def clip_gradients(self, parameters: list[nn.Parameter], max_norm: float, norm: torch.Tensor) -> None:
        clip_with_norm(parameters, max_norm, norm)

    def sync_buffers(self, buffers: Buffers) -> bool:
        """Give all ranks rank 0's buffers. Returns False if this rank's have changed shape, and still differ."""
        return True

    def sync_resized_buffers(self, buffers: Buffers) -> None:
        """Give all ranks rank 0's buffers, whatever shapes their own have."""

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        """Give all ranks rank 0's values."""

    def average(self, tensors: list[torch.Tensor]) -> None:
        """Replace these by their means over the ranks."""

    def gather_objects(self, value: T) -> list[T]:
        """Every rank's value, by rank. Unlike those of `Peers`, it may be large and hold tensors."""
        return [value]

    def sync_initial_state(self, attributes: Attributes) -> None:
        """Make the ranks' models equal at the start of a run."""
