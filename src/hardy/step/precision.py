"""Number formats, through Fabric, and putting modules and batches on the device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from hardy.batches import map_batch
from hardy.fsdp_compat import is_dtensor
from hardy.state.metrics import find_metrics
from hardy.transfers import Uploader

if TYPE_CHECKING:
    from lightning.fabric import Fabric

_LARGEST_SCALE = torch.finfo(torch.float32).max


class Precision:
    def __init__(self, name: str, device: torch.device, fabric: Callable[[], "Fabric"]) -> None:
        self._device = device
        self._plugin = None if name == "32-true" else fabric().strategy.precision
        self.uploader = Uploader(device)
        # Under autocast the inputs are left alone: cast to bf16, 1001 would arrive as 1000.
        self._casts_inputs = name.endswith("-true") and name != "32-true"
        self._is_half = name.endswith("16-true")
        self._scaler: torch.amp.GradScaler | None = getattr(self._plugin, "scaler", None)

    def place(self, module: torch.nn.Module) -> None:
        # `to` drops what the user has noted on a sharded parameter, even if it has nothing to move.
        notes = [
            (parameter, dict(vars(parameter))) for parameter in module.parameters() if is_dtensor(parameter)
        ]
        self.convert(module)
        module.to(self._device)
        for parameter, noted in notes:
            vars(parameter).update(noted)

    def convert(self, module: torch.nn.Module) -> None:
        # In 16 bits a metric's sums would soon stop growing.
        is_metric = (
            self._is_half and next(module.parameters(), None) is None and find_metrics(module.named_modules())
        )
        if self._plugin is not None and not is_metric:
            self._plugin.convert_module(module)

    def prepare(self, batch: Any) -> Any:
        if self._plugin is None:
            return batch if self._device.type == "cpu" else self.uploader.move(batch)
        batch = self.uploader.move(batch)
        return map_batch(batch, torch.is_tensor, self._plugin.convert_input) if self._casts_inputs else batch

    def forward_context(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._plugin is None else self._plugin.forward_context()

    @property
    def scales_loss(self) -> bool:
        return self._scaler is not None

    @property
    def loss_scale(self) -> float:
        return 1.0 if self._scaler is None else self._scaler.get_scale()

    def adapt_scale(self, overflowed: bool) -> None:
        """Update the loss scale. The scaler's own methods would wait for the device, and cannot be undone."""
        if self._scaler is not None:
            state = self._scaler.state_dict()
            state["_growth_tracker"] = 0 if overflowed else state["_growth_tracker"] + 1
            if overflowed:
                state["scale"] *= state["backoff_factor"]
            elif state["_growth_tracker"] == state["growth_interval"]:
                grown = state["scale"] * state["growth_factor"]
                state |= {"scale": grown if grown <= _LARGEST_SCALE else state["scale"], "_growth_tracker": 0}
            self._scaler.load_state_dict(state)

    def state_dict(self) -> dict[str, Any]:
        return {} if self._scaler is None else self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._scaler is not None and state:
            self._scaler.load_state_dict(state)
