"""Stock DDP, driven so that every rank finishes every reduction, whatever happened to its own batch."""

from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd.function import BackwardCFunction

from hardy import compat
from hardy.distributed.activity import Activity
from hardy.distributed.context import RunContext
from hardy.distributed.gpu import GpuMonitor
from hardy.distributed.placement import DataRank
from hardy.distributed.stalls import Stage
from hardy.errors import StopTraining, UsageError
from hardy.fsdp_compat import is_dtensor
from hardy.parallel.buffer_sync import BufferSync
from hardy.parallel.strategy import Reducer, Strategy, T
from hardy.progress import Phase
from hardy.state.attributes import Attributes
from hardy.state.buffers import Buffers


class DDPStrategy(Strategy):
    """Every rank holds the whole model, and takes its own part of each batch."""

    def __init__(self, context: RunContext, group: dist.ProcessGroup, gpu: GpuMonitor) -> None:
        self.data_rank = DataRank(context.peers.rank, context.peers.size)
        self.divisor = context.peers.size
        self._context, self._group, self._gpu = context, group, gpu
        self._buffer_sync = BufferSync(context.peers, self.broadcast)

    def wrap(self, parameters: list[nn.Parameter], modules: Iterable[nn.Module]) -> Reducer:
        activity, finds_unused = self._context.activity, self._context.settings.find_unused_parameters
        activity.enter(Phase.START)
        return DDPReducer(
            parameters, modules, self._group, activity, self._gpu, self._buffer_sync, finds_unused
        )

    def count_collectives(self) -> int:
        return compat.count_collectives(apart_from=self._group)

    def sync_buffers(self, buffers: Buffers) -> bool:
        return self._buffer_sync.run(buffers)

    def sync_resized_buffers(self, buffers: Buffers) -> None:
        buffers.take_forms(self._context.peers.broadcast("buffers", buffers.forms()), self._context.device)
        self.broadcast(buffers.live())

    def broadcast(self, tensors: list[torch.Tensor]) -> None:
        if dense := [t for t in tensors if t.layout is torch.strided and not (t.is_meta or is_dtensor(t))]:
            with torch.no_grad():
                compat.broadcast_coalesced(self._group, dense, source=0)

    @torch.no_grad()
    def average(self, tensors: list[torch.Tensor]) -> None:
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            some = [tensor for tensor in tensors if tensor.dtype is dtype]
            flat = torch.cat([tensor.reshape(-1) for tensor in some]).div_(self._group.size())
            dist.all_reduce(flat, group=self._group)
            parts = flat.split([tensor.numel() for tensor in some])
            compat.foreach_copy_(some, [part.view_as(t) for part, t in zip(parts, some, strict=True)])

    def gather_objects(self, value: T) -> list[T]:
        every: list[Any] = [None] * self._group.size()
        dist.all_gather_object(every, value, self._group)
        return every

    def sync_initial_state(self, attributes: Attributes) -> None:
        """Broadcast rank 0's weights. The seeds make them equal already, unless the code draws from elsewhere."""
        own = {
            name: sum(p.nbytes for p in module.parameters()) for name, module in attributes.modules().items()
        }
        sizes = self._context.peers.gather("sizes", own)
        for rank, theirs in enumerate(sizes):
            if odd := [name for name in theirs | sizes[0] if theirs.get(name) != sizes[0].get(name)]:
                problem = f"self.{odd[0]} is not the same size on rank {rank} as on rank 0."
                raise StopTraining(UsageError(f"{problem} Build it the same way on all ranks."))
        parameters = [parameter.detach() for parameter in attributes.parameters().values()]
        self.broadcast(
            parameters + [buffer for buffer in attributes.buffers().values() if buffer is not None]
        )


class _Caller(nn.Module):
    """Holds the parameters for DDP, and calls the user's step as its forward."""

    def __init__(self, parameters: list[nn.Parameter], sparse: Mapping[int, nn.Module]) -> None:
        """DDP finds them in this order. It knows a sparse gradient only by its module, given by the weight's id."""
        super().__init__()
        self.parts = nn.ModuleList()
        for is_sparse, group in groupby(parameters, lambda parameter: id(parameter) in sparse):
            some = list(group)
            self.parts.extend([sparse[id(p)] for p in some] if is_sparse else [nn.ParameterList(some)])

    def forward(self, call: Callable[[], Any]) -> Any:
        return call()


class DDPReducer(Reducer):
    def __init__(
        self,
        parameters: list[nn.Parameter],
        modules: Iterable[nn.Module],
        group: dist.ProcessGroup,
        activity: Activity,
        gpu: GpuMonitor,
        buffer_sync: BufferSync,
        finds_unused: bool,
    ) -> None:
        self._parameters, self._finds_unused = parameters, finds_unused
        self._activity, self._gpu, self._buffer_sync = activity, gpu, buffer_sync
        wanted = {id(parameter) for parameter in parameters}
        embeddings = (m for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse)
        sparse = {id(module.weight): module for module in embeddings if id(module.weight) in wanted}
        self._sparse = set(sparse)
        # Buffers are shared after the reduction instead, where a failed rank cannot miss the call.
        self._ddp = compat.gradient_only_ddp(_Caller(parameters[::-1], sparse), group)
        self._before: list[tuple[torch.Tensor | None, int]] | None = None
        self._unused: set[int] = set()
        for parameter in parameters:
            parameter.grad = None
        # DDP reorders its buckets after the first backward, which changes the order of summation. Here
        # the order is the same in every process: last layer first, as real gradients tend to come.
        compat.fix_bucket_order(self._ddp)
        self.forward(lambda: None, is_last=False)  # The reordering is a collective in the next forward.
        self._hook = parameters[0].register_post_accumulate_grad_hook(self._after_first_layer)

    def _after_first_layer(self, _: torch.Tensor) -> None:
        """Note that backward is done. This gradient comes last, and from then on the rank only waits for the others."""
        if self._before and self._activity.phase is Phase.BACKWARD:
            self._gpu.mark(Stage.FIRST_LAYER_DONE)
            self._activity.enter(Phase.REDUCE)

    def close(self) -> None:
        self._hook.remove()
        compat.remove_hooks(self._ddp)

    def forward(self, step: Callable[[], Any], is_last: bool) -> Any:
        self._ddp.require_backward_grad_sync = is_last
        result = self._ddp(step)
        if is_last:
            self._before = [
                (p.grad, 0 if p.grad is None else compat.version_of(p.grad)) for p in self._parameters
            ]
        return result

    def before_backward(self, loss: torch.Tensor) -> None:
        if self._before is None:
            return
        self._gpu.mark_backward(loss)
        if self._finds_unused and (reached := _leaves(loss)) is not None:
            self._add_zeros(
                [i for i, parameter in enumerate(self._parameters) if id(parameter) not in reached]
            )

    def finish(self) -> list[int]:
        """Run a backward of zeros for every gradient that has not arrived."""
        self._gpu.mark(Stage.BACKWARD_DONE)  # If there was no backward, or it raised.
        if self._before is None:
            self.forward(lambda: None, is_last=True)
        pairs = enumerate(zip(self._parameters, self._before or (), strict=True))
        missing = [
            i
            for i, (p, (grad, version)) in pairs
            if p.grad is grad and (grad is None or compat.version_of(grad) == version)
        ]
        self._add_zeros(missing)
        for parameter in self._parameters:
            # After `grad.data = ...` on its own view of the bucket, DDP would hand out that tensor in every step.
            if parameter.grad is not None:
                parameter.grad = parameter.grad.detach()
        unused, self._unused, self._before = self._unused, set(), None
        self._buffer_sync.before_readback()
        return sorted(unused)

    def after_sync(self) -> None:
        self._gpu.clear_marks()
        self._buffer_sync.after_readback()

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


def _leaves(loss: torch.Tensor) -> set[int] | None:
    """The tensors that will get a gradient, or None if the graph may not show them all."""
    leaves, seen, stack = set(), set(), [loss.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            if isinstance(
                node, BackwardCFunction
            ):  # It may run a backward of its own, as checkpointing does.
                return None
            if hasattr(node, "variable"):
                leaves.add(id(node.variable))
            stack += [following for following, _ in node.next_functions]
    return leaves
