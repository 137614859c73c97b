"""The backward passes and optimizer steps that a step asks for itself, as under Lightning's manual optimization.

The ranks agree before each of them. So when one rank raises, the others leave the step instead of waiting for it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hardy import compat
from hardy.distributed.context import RunContext
from hardy.distributed.links import PeerLost
from hardy.distributed.peers import Peers
from hardy.errors import Failed
from hardy.parallel.gradients import total_norm
from hardy.parallel.strategy import Strategy
from hardy.progress import Phase
from hardy.step.precision import Precision
from hardy.transfers import Number

END, FAILURE = "the end of the step", "failure"


class Abandoned(BaseException):
    """Leaves a step that has failed on another rank. The user's `except Exception` must not stop it."""


class ManualUpdates:
    """For one try at a step. With `is_probe` it runs on this rank alone, and steps no optimizer."""

    def __init__(
        self,
        context: RunContext,
        strategy: Strategy,
        precision: Precision,
        parameters: list[nn.Parameter],
        optimizers: list[Optimizer],
        *,
        is_probe: bool,
    ) -> None:
        self._activity, self._peers = context.activity, Peers() if is_probe else context.peers
        self._strategy, self._precision, self._is_probe = strategy, precision, is_probe
        self._parameters, self._optimizers = parameters, optimizers
        self._is_over = False
        """Whether the ranks have had their last exchange of this try."""
        self.share = 1.0
        """This rank's samples, relative to an even share."""
        self.is_borrowed = False
        """Whether the batch is another rank's, there only so that this one runs the same updates."""
        self.loss: Number = 0.0
        """The sum of all that backward was called on."""
        self.norm: Number = 0.0
        """It is finite if all gradients were."""
        self.stepped: list[Optimizer] = []
        self.overflows = 0
        self.lost_peer: PeerLost | None = None

    def agree(self, action: str, detail: Any = None) -> list[Any]:
        """Return every rank's detail, once all of them have come to the same action."""
        if self._is_over:
            raise Abandoned
        phase, self._is_over = self._activity.phase, True
        self._activity.enter(Phase.REDUCE)
        try:
            actions, details = zip(*self._peers.gather("manual", [action, detail]), strict=True)
        except PeerLost as lost:
            self.lost_peer = lost
            raise Abandoned from None
        self._activity.enter(phase)
        if FAILURE in actions:
            raise Abandoned
        if odd := next((rank for rank, other in enumerate(actions) if other != actions[0]), None):
            raise Failed(
                f"Rank 0 came to {actions[0]}, and rank {odd} to {actions[odd]}. All ranks must make the same calls "
                "of manual_backward() and step(), or their weights drift apart. Decide from a value that they share."
            )
        self._is_over = action == END
        return list(details)

    def backward(self, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        """Add the mean of the ranks' gradients to those that are there."""
        if self.share:
            self.loss = self.loss + loss.detach().sum()
        is_shared, earlier = self._peers.size > 1, {}
        if is_shared:  # Set aside, which also shows what this pass reaches.
            earlier = {place: p.grad for place, p in enumerate(self._parameters) if p.grad is not None}
            for place in earlier:
                self._parameters[place].grad = None
        self._activity.enter(Phase.BACKWARD)
        factor = self.share * self._precision.loss_scale
        (loss if factor == 1 else loss * factor).backward(*args, **kwargs)
        if is_shared:
            self._average()
        for place, gradient in earlier.items():
            parameter = self._parameters[place]
            parameter.grad = gradient if parameter.grad is None else gradient.add_(parameter.grad)
        if not self._may_overflow:
            self.norm = self.norm + total_norm(self._parameters, as_tensor=False)
        self._activity.enter(Phase.FORWARD)

    @property
    def _may_overflow(self) -> bool:
        """Without a scale above 1, a gradient that is not finite is the batch's fault."""
        return self._precision.loss_scale > 1

    def _average(self) -> None:
        reached = [place for place, parameter in enumerate(self._parameters) if parameter.grad is not None]
        if any(self._parameters[place].grad.is_sparse for place in reached):  # type: ignore[union-attr]
            raise Failed("Manual optimization cannot average sparse gradients over ranks. Set sparse=False.")
        gradients = []
        for place in sorted(set().union(*self.agree("manual_backward()", reached))):
            parameter = self._parameters[place]
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradients.append(parameter.grad)
        self._activity.enter(Phase.REDUCE)
        self._strategy.average(gradients)

    def step(self, optimizer: Optimizer, before: Callable[[], object], **kwargs: Any) -> Any:
        """Step an optimizer, unless its gradients have overflowed. `before` sees them unscaled."""
        self.agree(f"the step() of optimizer {self._optimizers.index(optimizer)}")
        own = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if self._precision.scales_loss and (gradients := [p.grad for p in own if p.grad is not None]):
            compat.foreach_mul_(gradients, 1 / self._precision.loss_scale)
        overflowed = self._may_overflow and not math.isfinite(total_norm(own, as_tensor=False))
        before()
        self._precision.adapt_scale(overflowed)
        self.overflows += overflowed
        if overflowed or self._is_probe:
            return None
        self.stepped.append(optimizer)
        return optimizer.step(**kwargs)
