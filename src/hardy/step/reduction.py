"""Stock DDP, driven so that every rank finishes every reduction, whatever happened to its own batch."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from hardy import compat
from hardy.process.activity import Activity
from hardy.process.gpu import GpuMonitor
from hardy.process.stalls import Stage


class _Caller(nn.Module):
    """Holds the parameters for DDP, and calls the user's step as its forward."""

    def __init__(self, parameters: list[nn.Parameter], sparse: list[nn.Module]) -> None:
        super().__init__()
        self.sparse = nn.ModuleList(sparse)  # DDP knows sparse gradients only by their module.
        own = {id(parameter) for parameter in self.sparse.parameters()}
        self.held = nn.ParameterList(parameter for parameter in parameters if id(parameter) not in own)

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class Reduction:
    """Averages the gradients of `parameters`. Creating one is a collective."""

    def __init__(
        self,
        parameters: list[nn.Parameter],
        modules: Iterable[nn.Module],
        group: dist.ProcessGroup,
        activity: Activity,
        gpu: GpuMonitor,
        look_ahead: bool,
    ) -> None:
        self._parameters, self._look_ahead = parameters, look_ahead
        self._activity, self._gpu = activity, gpu
        wanted = {id(parameter) for parameter in parameters}
        embeddings = (m for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse)
        sparse = {id(module.weight): module for module in embeddings if id(module.weight) in wanted}
        self._sparse = set(sparse)
        # Buffers are shared after the reduction instead, where a failed rank cannot miss the call.
        self._ddp = compat.gradient_only_ddp(_Caller(parameters, list(sparse.values())), group)
        self._before: list[tuple[torch.Tensor | None, int]] | None = None
        self._unused: set[int] = set()
        self._fix_bucket_order()
        self._hook = parameters[0].register_post_accumulate_grad_hook(self._after_first_layer)

    def _after_first_layer(self, _: torch.Tensor) -> None:
        """Its gradient comes last. From then on this rank only waits for the others."""
        if self._before and self._activity.phase == "backward":
            self._gpu.mark(Stage.FIRST_LAYER_DONE)
            self._activity.enter("reduce")

    def close(self) -> None:
        self._hook.remove()
        compat.remove_hooks(self._ddp)

    def _fix_bucket_order(self) -> None:
        # DDP reorders its buckets after the first backward, which changes the order of summation. Here
        # that backward is the same in every process: last layer first, as real gradients tend to come.
        self.forward(lambda: None, reduce=True)
        for index in reversed(range(len(self._parameters))):
            self._add_zeros([index])
        self._before, self._unused = None, set()
        for parameter in self._parameters:
            parameter.grad = None
        self.forward(lambda: None, reduce=False)  # The reordering is a collective in the next forward.

    def forward(self, call: Callable[[], Any], reduce: bool) -> Any:
        """With `reduce`, the next backward is the step's last, and is reduced while it runs."""
        self._ddp.require_backward_grad_sync = reduce
        result = self._ddp(call)
        if reduce:
            self._before = [
                (p.grad, 0 if p.grad is None else compat.version_of(p.grad)) for p in self._parameters
            ]
        return result

    def before_backward(self, loss: torch.Tensor) -> None:
        if self._before is None:
            return
        self._gpu.mark_backward(loss)
        if self._look_ahead:
            reached = _leaves(loss)
            self._add_zeros(
                [i for i, parameter in enumerate(self._parameters) if id(parameter) not in reached]
            )

    def finish(self) -> set[int]:
        """Give zeros for whatever has not arrived. Returns the parameters that this rank did not use."""
        self._gpu.mark(Stage.BACKWARD_DONE)  # If there was no backward, or it raised.
        if self._before is None:
            self.forward(lambda: None, reduce=True)
        pairs = enumerate(zip(self._parameters, self._before or (), strict=True))
        missing = [
            i
            for i, (p, (grad, version)) in pairs
            if p.grad is grad and (grad is None or compat.version_of(grad) == version)
        ]
        self._add_zeros(missing)
        unused, self._unused, self._before = self._unused, set(), None
        return unused

    def _add_zeros(self, indices: list[int]) -> None:
        if indices:
            self._unused.update(index for index in indices if self._parameters[index].grad is None)
            chosen = [self._parameters[index] for index in indices]
            torch.autograd.backward(chosen, [self._zeros(parameter) for parameter in chosen])

    def _zeros(self, parameter: nn.Parameter) -> torch.Tensor:
        if id(parameter) in self._sparse:
            rows = parameter.new_zeros((1, 0), dtype=torch.long)
            values = parameter.new_zeros((0, *parameter.shape[1:]))
            return torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=False)
        return parameter.new_zeros(()).expand_as(parameter)


def _leaves(loss: torch.Tensor) -> set[int]:
    leaves, seen, stack = set(), set(), [loss.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                leaves.add(id(node.variable))
            stack += [following for following, _ in node.next_functions]
    return leaves


def share_from_first_rank(tensors: list[torch.Tensor], group: dist.ProcessGroup | None) -> None:
    if group is not None and (dense := [tensor for tensor in tensors if tensor.layout is torch.strided]):
        with torch.no_grad():
            compat.broadcast_coalesced(group, dense, source=0)
