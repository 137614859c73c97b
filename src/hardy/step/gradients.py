"""The gradients of one update, and the reducer that averages them over the ranks."""

import operator

import torch
from torch import nn
from torch.optim import Optimizer

from hardy import compat
from hardy.fsdp_compat import local_of
from hardy.parallel.strategy import Reducer, Strategy
from hardy.state.attributes import Attributes
from hardy.transfers import Number


class Gradients:
    def __init__(self, optimizers: list[Optimizer], strategy: Strategy, attributes: Attributes) -> None:
        self._optimizers, self._strategy, self._attributes = optimizers, strategy, attributes
        self.parameters: list[nn.Parameter] = []
        self.reducer, self._is_open = Reducer(), False

    def follow_optimizers(self) -> bool:
        """Take in layers that were frozen, unfrozen or added. Returns whether there were any."""
        trained = [
            parameter
            for optimizer in self._optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
            if parameter.requires_grad
        ]
        is_same = len(trained) == len(self.parameters) and all(map(operator.is_, trained, self.parameters))
        if is_same and self._is_open:
            return False
        self.close()
        self.parameters, self._is_open = trained, True
        if trained or self._strategy.shards > 1:  # A forward pass needs the other ranks even so.
            self.reducer = self._strategy.wrap(trained, self._attributes.unique_submodules())
        return True

    def close(self) -> None:
        """Discard the reducer. The next step makes a new one."""
        self.reducer.close()
        self.parameters, self.reducer, self._is_open = [], Reducer(), False

    def norm(self, *, to_clip: bool) -> Number:
        return self.reducer.gradient_norm(self.parameters, to_clip=to_clip)

    def scale(self, factor: float) -> None:
        if factor != 1 and (grads := [local_of(p.grad) for p in self.parameters if p.grad is not None]):
            compat.foreach_mul_(grads, factor)

    def clip(self, max_norm: float, norm: torch.Tensor) -> None:
        self._strategy.clip_gradients(self.parameters, max_norm, norm)
