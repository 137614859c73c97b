"""The gradients of one update: who has them, how large they are, and scaling them."""

import math
import operator
from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from hardy import compat
from hardy.step.reduction import Reduction


class Gradients:
    def __init__(
        self, optimizers: list[Optimizer], reduce: Callable[[list[nn.Parameter]], Reduction] | None
    ) -> None:
        self._optimizers, self._make_reduction = optimizers, reduce
        self.parameters: list[nn.Parameter] = []
        self.reduction: Reduction | None = None

    def follow_optimizers(self) -> bool:
        """Take in layers that were frozen, unfrozen or added. Returns whether there were any."""
        groups = (group for optimizer in self._optimizers for group in optimizer.param_groups)
        trained = [parameter for group in groups for parameter in group["params"] if parameter.requires_grad]
        if len(trained) == len(self.parameters) and all(map(operator.is_, trained, self.parameters)):
            return False
        self.close()
        self.parameters = trained
        if self._make_reduction is not None and trained:
            self.reduction = self._make_reduction(trained)
        return True

    def close(self) -> None:
        """The next step starts a new reduction."""
        if self.reduction is not None:
            self.reduction.close()
        self.parameters, self.reduction = [], None

    def _present(self) -> list[torch.Tensor]:
        return [grad for parameter in self.parameters if (grad := parameter.grad) is not None]

    def norm(self, *, to_clip: bool) -> torch.Tensor | float:
        """Only clipping needs it as a tensor, with torch's own rounding."""
        grads = [grad.coalesce().values() if grad.is_sparse else grad for grad in self._present()]
        if not grads:
            return torch.zeros(())
        if any(grad.dtype is torch.float16 for grad in grads):  # Its range is too small for a norm.
            norms = [
                torch.linalg.vector_norm(grad, dtype=torch.promote_types(grad.dtype, torch.float32))
                for grad in grads
            ]
        else:
            norms = list(compat.foreach_norm(grads))
        if not to_clip and norms[0].is_cpu:
            return math.hypot(*map(float, norms))
        return torch.linalg.vector_norm(torch.stack(norms))  # type: ignore[no-any-return]

    def scale(self, factor: float) -> None:
        if factor != 1 and (grads := self._present()):
            compat.foreach_mul_(grads, factor)

    def clip(self, norm: torch.Tensor, most: float) -> None:
        """The arithmetic of `torch.nn.utils.clip_grad_norm_`, so the same bits."""
        factor = torch.clamp(most / (norm + 1e-6), max=1.0)
        grads = self._present()
        if dense := [grad for grad in grads if not grad.is_sparse]:
            compat.foreach_mul_(dense, factor)
        for grad in grads:
            if grad.is_sparse:
                grad.mul_(factor)
