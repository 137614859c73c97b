"""The parts of Lightning's strategy and precision plugin that a module with manual optimization calls."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from hardy import compat
from hardy.errors import Failed
from hardy.step.manual_updates import ManualUpdates
from hardy.trainer import Trainer


class ManualStrategy:
    def __init__(self, trainer: Trainer, module: Any, call: Callable[..., Any]) -> None:
        """`call` calls a hook of the callbacks and the module."""
        self._trainer, self.lightning_module, self._call = trainer, module, call
        self.optimizers: list[Any] = []
        """What `self.optimizers()` gives the module."""

    def wrap(self, optimizers: list[Optimizer]) -> None:
        home = next(
            base for base in type(self.lightning_module).__mro__[::-1] if hasattr(base, "manual_backward")
        )
        wrapper = sys.modules[home.__module__].LightningOptimizer
        self.optimizers = [wrapper._to_lightning_optimizer(optimizer, self) for optimizer in optimizers]
        for (
            optimizer
        ) in optimizers:  # A resumed run may step a scheduler first, which torch takes for a mistake.
            compat.mark_as_stepped(optimizer)

    def _updates(self, what: str) -> ManualUpdates:
        if (updates := self._trainer._hardy_view().manual) is None:
            raise Failed(f"{what} works only in training_step, where hardy can undo it.")
        return updates

    def backward(self, loss: torch.Tensor, optimizer: None, *args: Any, **kwargs: Any) -> torch.Tensor:
        updates = self._updates("manual_backward()")
        self._call("on_before_backward", loss)
        updates.backward(loss, *args, **kwargs)
        self._call("on_after_backward")
        return loss.detach()

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **kwargs: Any) -> Any:
        updates = self._updates("An optimizer's step()")
        loss = closure()
        updates.step(optimizer, partial(self._call, "on_before_optimizer_step", optimizer), **kwargs)
        self._trainer.state["lightning"]["optimizer_steps"] += 1
        return loss

    def clip_gradients(self, optimizer: Optimizer, limit: float, algorithm: str) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if limit > 0:
            clip = torch.nn.utils.clip_grad_value_ if algorithm == "value" else torch.nn.utils.clip_grad_norm_
            clip(parameters, limit)
