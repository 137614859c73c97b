"""A module's state with whole tensors, however it is sharded."""

from typing import Any

import torch
from torch import nn

from hardy.fsdp_compat import memory_of
from hardy.parallel.strategy import Strategy
from hardy.state.attributes import plain_name, state_of


def full_state_dict(module: nn.Module, strategy: Strategy, is_wanted: bool) -> dict[str, Any]:
    """Gather one tensor at a time, and keep it on the host if it `is_wanted` here. Tied tensors stay tied."""
    gather, state = strategy.whole_tensors(), state_of(module)
    copies: dict[object, torch.Tensor | None] = {}
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            identity = (
                (memory_of(value), value.shape, value.stride()) if value.layout is torch.strided else name
            )
            if identity not in copies:
                whole = gather.get(id(value), value.detach)()
                copies[identity] = whole.to("cpu", copy=True) if is_wanted else None
            state[name] = copies[identity]
    return {plain_name(name): value for name, value in state.items()} if is_wanted else {}
