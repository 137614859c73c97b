"""A callback that keeps an exponential moving average of the weights."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from hardy import compat
from hardy.callbacks import Callback
from hardy.errors import UsageError
from hardy.fsdp_compat import is_dtensor, local_of, own_block
from hardy.state.attributes import plain_name
from hardy.tensors import block_at
from hardy.trainer import Trainer


class EMA(Callback):
    """Averages each parameter after each of its updates, as torch's `AveragedModel` does.

    `decay` may be a function of the step, for a warm-up. Buffers follow the model's, unless `average_buffers`.
    With `validate`, the average is in the model during validation, `test` and `predict`.
    """

    def __init__(
        self,
        decay: float | Callable[[int], float] = 0.999,
        *,
        average_buffers: bool = False,
        validate: bool = True,
        name: str | None = None,
    ) -> None:
        self._decay = decay if callable(decay) else lambda step: decay
        self._averages_buffers, self._validates = average_buffers, validate
        self.name = name or type(self).__name__
        self._weight_at(0)
        self._averages: dict[str, torch.Tensor] = {}

    def state_dict(self) -> dict[str, torch.Tensor]:
        """By the model's names. It lacks the parameters that were never trained."""
        return dict(self._averages)

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        self._averages = dict(state)

    @torch.no_grad()
    def on_after_update(self, trainer: Trainer) -> None:
        groups = (group for optimizer in trainer._hardy_view().updated for group in optimizer.param_groups)
        updated = {id(parameter) for group in groups for parameter in group["params"]}
        made: dict[int, torch.Tensor] = {}
        averages, values = [], []
        for name, live in _tensors_of(trainer.model).items():
            is_parameter = isinstance(live, nn.Parameter)
            if is_parameter and not (id(live) in updated and (live.requires_grad or name in self._averages)):
                continue
            if id(live) in made:  # A tied weight is averaged once.
                self._averages[name] = made[id(live)]
                continue
            is_averaged = (is_parameter or self._averages_buffers) and (
                live.is_floating_point() or live.is_complex()
            )
            if (average := self._fitted(name, live)) is None:
                # In 16 bits, a thousandth of a change would be rounded away.
                dtype = torch.promote_types(live.dtype, torch.float32) if is_averaged else live.dtype
                average = self._averages[name] = live.detach().to(dtype, copy=True)
            elif is_averaged:
                averages.append(local_of(average))
                values.append(local_of(live).to(average.dtype))
            else:
                average.copy_(live)
            made[id(live)] = average
        if averages:
            compat.foreach_lerp_(averages, values, self._weight_at(trainer.step))

    def evaluation_weights(self, trainer: Trainer) -> dict[str, torch.Tensor]:
        live = _tensors_of(trainer.model) if self._validates else {}
        names = [name for name, t in live.items() if self._averages_buffers or isinstance(t, nn.Parameter)]
        return {name: average for name in names if (average := self._fitted(name, live[name])) is not None}

    def _weight_at(self, step: int) -> float:
        if not 0 <= (decay := self._decay(step)) <= 1:
            raise UsageError(f"The decay of an EMA must be between 0 and 1, such as 0.999, not {decay}.")
        return 1 - decay

    def _fitted(self, name: str, live: torch.Tensor) -> torch.Tensor | None:
        """The average, placed as the tensor is now. It may have been saved on another device, or unsharded."""
        average = self._averages.get(name)
        if average is None or average.shape != live.shape:
            return None
        if is_dtensor(live) and not is_dtensor(average):
            whole, average = average, torch.empty_like(live, dtype=average.dtype, requires_grad=False)
            local_of(average).copy_(block_at(whole, *own_block(live)))
        elif average.device != live.device:
            average = average.to(live.device)
        self._averages[name] = average
        return average


def _tensors_of(model: nn.Module) -> dict[str, Any]:
    """The parameters and the saved buffers, under all their names."""
    found: dict[str, Any] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        prefix, unsaved = f"{path}." * bool(path), compat.non_persistent_buffers_of(module)
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if name not in unsaved and tensor.layout is torch.strided:
                found[plain_name(prefix + name)] = tensor
    return found
