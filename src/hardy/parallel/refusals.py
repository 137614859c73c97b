"""Refusing, by name, the kinds of parallelism that hardy does not run."""

from typing import Any

from torch import nn

from hardy.errors import UsageError
from hardy.fsdp_compat import is_dtensor, is_unit
from hardy.state.attributes import Attributes

_SUPPORTED = (
    "hardy runs data parallelism only: trainer.strategy=ddp, or fsdp for a model that needs sharding."
)


def refuse_other_parallelism(attributes: Attributes, mesh: Any = None) -> None:
    """Only modules that are sharded over `mesh` pass."""
    for name, value in attributes.namespace.items():
        parts = value if isinstance(value, list | tuple) else [value]
        if any(type(part).__module__.startswith("torch.distributed.pipelining") for part in parts[:1]):
            raise UsageError(f"self.{name} is for pipeline parallelism, which is not supported. {_SUPPORTED}")
    by_fsdp: set[int] = set()
    for path, module in attributes.submodules():
        if attributes.is_excluded(path):
            continue
        if type(module).__name__ == "FullyShardedDataParallel":
            raise UsageError(
                f"self.{path} is wrapped in FullyShardedDataParallel (FSDP1), which is not supported. Return the "
                "plain module from configure_model(), and set trainer.strategy=fsdp."
            )
        if is_unit(module):
            by_fsdp.update(map(id, module.parameters()))
        for name, parameter in module.named_parameters(path, recurse=False):
            if is_dtensor(parameter):
                _check_dtensor(name, parameter, id(parameter) in by_fsdp, mesh)


def _check_dtensor(name: str, parameter: Any, is_by_fsdp: bool, mesh: Any) -> None:
    if not is_by_fsdp or sum(not placement.is_replicate() for placement in parameter.placements) > 1:
        raise UsageError(f"self.{name} is split for tensor parallelism, which is not supported. {_SUPPORTED}")
    if mesh is None or parameter.device_mesh.get_all_groups() != mesh.get_all_groups():
        raise UsageError(
            f"self.{name} was sharded by the trainer's own fully_shard, not over hardy's mesh. Return the plain "
            "module from configure_model(), and set trainer.strategy=fsdp. To choose what is sharded, call "
            "fully_shard(module, mesh=mesh) in shard_model(self, mesh)."
        )


def refuse_sparse_gradients(attributes: Attributes) -> None:
    for path, module in attributes.submodules():
        if (
            isinstance(module, nn.Embedding | nn.EmbeddingBag)
            and module.sparse
            and module.weight.requires_grad
        ):
            raise UsageError(
                f"self.{path} has sparse gradients, which trainer.strategy=fsdp cannot reduce. Give it sparse=False."
            )
