"""Driving FSDP through one try at a step, with all ranks or on one alone."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from hardy import compat
from hardy.distributed.gpu import GpuMonitor
from hardy.fsdp_compat import is_dtensor, local_of
from hardy.parallel.buffer_sync import BufferSync
from hardy.parallel.fsdp.collectives import Collectives
from hardy.parallel.strategy import Reducer, Strategy
from hardy.transfers import Number

T = TypeVar("T")


class _Passes(Reducer):
    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy

    def forward(self, step: Callable[[], T], is_last: bool) -> T:
        with self._strategy.in_step():
            return step()

    def after_backward(self) -> None:
        self._strategy.end_backward()


class FSDPReducer(_Passes):
    """Every micro-batch is reduced, so that no rank holds more than its shard of the gradients."""

    def __init__(
        self,
        strategy: Strategy,
        device: torch.device,
        group: dist.ProcessGroup,
        replicas: int,
        whole: dict[int, nn.Parameter],
        gpu: GpuMonitor,
        buffer_sync: BufferSync,
    ) -> None:
        """`whole` has the parameters that are not sharded, by their places among all."""
        super().__init__(strategy)
        self._device, self._group, self._replicas, self._whole = device, group, replicas, whole
        self._gpu, self._buffer_sync = gpu, buffer_sync

    def finish(self) -> list[int]:
        self._strategy.release()
        self._strategy.wait_for_ranks()
        unused = [place for place, parameter in self._whole.items() if parameter.grad is None]
        for parameter in self._whole.values():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            dist.all_reduce(parameter.grad, group=self._group)
        self._buffer_sync.before_readback()
        return unused

    def gradient_norm(self, parameters: list[nn.Parameter], *, to_clip: bool) -> Number:
        gradients = [p.grad for p in parameters if p.grad is not None]
        sharded = (
            _sum_of_squares([local_of(g) for g in gradients if is_dtensor(g)], self._device) / self._replicas
        )
        whole = (
            _sum_of_squares([g for g in gradients if not is_dtensor(g)], self._device) / self._group.size()
        )
        # Over all ranks, so that the replicas cannot round it differently.
        self._gpu.mark_collective()
        dist.all_reduce(total := sharded + whole, group=self._group)
        return total.sqrt().to(_norm_type(parameters)).reshape(())

    def after_sync(self) -> None:
        self._gpu.clear_marks()
        self._buffer_sync.after_readback()


class ProbeReducer(_Passes):
    """For one pass, whose gradients matter only for being finite. The other ranks still send their shards."""

    def __init__(self, strategy: Strategy, collectives: Collectives) -> None:
        super().__init__(strategy)
        self._collectives = collectives
        self._norms = collectives.unreduced_norms = []

    def finish(self) -> list[int]:
        self._collectives.unreduced_norms = None
        self._strategy.release()
        return []

    def gradient_norm(self, parameters: list[nn.Parameter], *, to_clip: bool) -> Number:
        tensors = self._norms + [local_of(p.grad) for p in parameters if p.grad is not None]
        return _sum_of_squares(tensors, tensors[0].device).sqrt().reshape(()) if tensors else 0.0


def _norm_type(tensors: Sequence[torch.Tensor]) -> torch.dtype:
    """fp16's range is too small for a norm."""
    return torch.float64 if any(tensor.dtype is torch.float64 for tensor in tensors) else torch.float32


def _sum_of_squares(tensors: list[torch.Tensor], device: torch.device) -> torch.Tensor:
    tensors = [tensor for tensor in tensors if tensor.numel()]
    if not tensors:
        return torch.zeros(1, dtype=torch.float64, device=device)
    return (
        torch.stack(compat.foreach_norm(tensors, 2, _norm_type(tensors)))
        .double()
        .square()
        .sum(0, keepdim=True)
    )
