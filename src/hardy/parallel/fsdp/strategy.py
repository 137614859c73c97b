"""The `Strategy` for a model that is sharded over the ranks, or over each of several runs of them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from hardy import compat
from hardy.distributed.context import RunContext
from hardy.distributed.gpu import GpuMonitor
from hardy.errors import UsageError
from hardy.fsdp_compat import claim_to_be_sharded, is_dtensor, local_of
from hardy.parallel.ddp import DDPStrategy
from hardy.parallel.fsdp.autocast import keeping_no_casts
from hardy.parallel.fsdp.collectives import Collectives
from hardy.parallel.fsdp.dtensors import DTensorFixes
from hardy.parallel.fsdp.reducers import FSDPReducer, ProbeReducer
from hardy.parallel.fsdp.roots import Root, find_roots
from hardy.parallel.fsdp.sharding import shard_modules
from hardy.parallel.refusals import refuse_other_parallelism, refuse_sparse_gradients
from hardy.parallel.strategy import Reducer
from hardy.progress import Phase
from hardy.state.attributes import Attributes
from hardy.state.optimizers import is_zero


class FSDPStrategy(DDPStrategy):
    """Buffers, and any parameters that are not sharded, are whole on every rank, as under DDP."""

    def __init__(
        self, context: RunContext, group: dist.ProcessGroup, gpu: GpuMonitor, mesh: DeviceMesh
    ) -> None:
        super().__init__(context, group, gpu)
        self.mesh, self.shards, self.divisor = mesh, mesh.size(-1), 1
        self._collectives = Collectives(context, mesh, gpu)
        self._roots: list[Root] = []
        self._dtensors, self._generators = DTensorFixes(), list[nn.Module]()
        gpu.watch(mesh.get_all_groups())

    def shard(self, attributes: Attributes, shard_model: Callable[[Any], object]) -> None:
        refuse_other_parallelism(attributes, self.mesh)
        refuse_sparse_gradients(attributes)
        # Each rank keeps a part of its own copy, and perhaps only rank 0 has loaded the weights.
        plain = (p.detach() for p in attributes.parameters().values() if not (p.is_meta or is_dtensor(p)))
        summary = repr([(list(tensor.shape), tensor.sum().item()) for tensor in plain])
        if (
            self._context.peers.reduce("weights", summary, lambda one, other: one if one == other else "")
            == ""
        ):
            self.sync_initial_state(attributes)
        shard_modules(attributes, self.mesh, shard_model)

    def attach(self, attributes: Attributes) -> None:
        self._roots = find_roots(attributes)
        self._collectives.intercept([group for root in self._roots for group in root.groups])
        self._dtensors.install(self._collectives.with_all_ranks)
        generators = (
            module for module in attributes.unique_submodules() if hasattr(type(module), "generate")
        )
        self._generators = [module for module in generators if any(map(is_dtensor, module.parameters()))]
        for module in self._generators:
            claim_to_be_sharded(module, False)

    def check_optimizers(self, optimizers: list[Optimizer]) -> None:
        if any(map(is_zero, optimizers)):
            raise UsageError(
                "trainer.strategy=fsdp shards the optimizer's state already. Return the optimizer that "
                "ZeroRedundancyOptimizer wraps; the run's checkpoints load into it."
            )

    def close(self) -> None:
        self._collectives.close()
        self._dtensors.close()
        for module in self._generators:
            claim_to_be_sharded(module, True)

    def wrap(self, parameters: list[nn.Parameter], modules: Iterable[nn.Module]) -> Reducer:
        whole = {place: p for place, p in enumerate(parameters) if not is_dtensor(p)}
        replicas = self.data_rank.ranks // self.shards
        return FSDPReducer(
            self, self._context.device, self._group, replicas, whole, self._gpu, self._buffer_sync
        )

    def wrap_alone(self) -> Reducer:
        return ProbeReducer(self, self._collectives)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        for root in self._roots:
            if root.path.partition(".")[0] == "model":
                root.begin_step()
        with keeping_no_casts(self._context.device):
            yield

    def end_backward(self) -> None:
        for root in self._roots:
            root.end_backward()

    def release(self) -> None:
        for root in self._roots:
            root.release()
        self._dtensors.check_indexed()

    def wait_for_ranks(self) -> None:
        self._context.activity.enter(Phase.REDUCE)
        self._context.peers.barrier("passes")
        self._collectives.note_versions()

    def count_collectives(self) -> int:
        replicas = self._collectives.replica_group
        own = self._collectives.launched + (compat.count_collectives_in(replicas) if replicas else 0)
        return super().count_collectives() - own

    def clip_gradients(self, parameters: list[nn.Parameter], max_norm: float, norm: torch.Tensor) -> None:
        if gradients := [local_of(p.grad) for p in parameters if p.grad is not None]:
            compat.foreach_mul_(gradients, torch.clamp(max_norm / (norm + 1e-6), max=1.0))

    def whole_tensors(self) -> dict[int, Callable[[], torch.Tensor]]:
        return self._collectives.whole_tensors()
