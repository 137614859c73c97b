"""The private names of FSDP2 and DTensor that hardy needs. Importing this module imports neither."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import nn

OLDEST = (2, 9)
"""The first torch that lets its caller launch FSDP's collectives."""

FSDP_ATTRIBUTES = "__composable_api"
"""How the names begin that `fully_shard` adds to a module. They differ in every process."""

all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


_managed: WeakValueDictionary[int, Any] = WeakValueDictionary()
"""FSDP's record of each shard, by the shard's identity. It has its own reference to the memory."""


def is_dtensor(value: object) -> bool:
    return type(value).__name__ == "DTensor"


def local_of(tensor: Any) -> torch.Tensor:
    """This rank's part of a DTensor, or a plain tensor itself. `to_local` is many times slower."""
    own: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return own


def memory_of(tensor: torch.Tensor) -> tuple[int, int]:
    """Equal for tied tensors. Unlike `data_ptr`, it also tells empty shards apart."""
    own = local_of(tensor)
    return own.untyped_storage()._cdata, int(own.storage_offset())


def own_block(tensor: Any) -> tuple[list[int], list[int]]:
    """The offset and the shape of what this rank holds."""
    if not is_dtensor(tensor):
        return [0] * tensor.dim(), list(tensor.shape)
    [chunk] = tensor.__create_chunk_list__()
    return list(chunk.offsets), list(chunk.sizes)


@torch.no_grad()
def assign_data(tensor: Any, value: Any) -> None:
    """`dtensor.data = value`, which torch ignores, and which is how many moving averages are written."""
    if not is_dtensor(value) or (value.shape, value.dtype) != (tensor.shape, tensor.dtype):
        raise RuntimeError("The data of a sharded tensor can be set only to a DTensor of its shape and type.")
    own = value.redistribute(tensor.device_mesh, tensor.placements)._local_tensor
    if (record := _managed.get(id(tensor))) is not None and record.sharded_param is tensor:
        record._sharded_param_data = padded = torch.zeros_like(record._sharded_param_data)
        own = padded[: own.numel()].view(own.shape).copy_(own)
    tensor._local_tensor = own
    torch.autograd.graph.increment_version(tensor)


def is_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on this very module."""
    return hasattr(type(module), "_get_fsdp_state")


@contextmanager
def with_plain_classes(module: nn.Module) -> Iterator[None]:
    """`fully_shard` gives a module a subclass, and transformers looks some things up by a class's name."""
    units = [(part, type(part)) for part in module.modules() if is_unit(part)]
    for part, kind in units:
        part.__class__ = kind.__bases__[-1]
    try:
        yield
    finally:
        for part, kind in units:
            part.__class__ = kind


class ParameterGroup:
    """The parameters that FSDP gathers and reduces together."""

    def __init__(self, group: Any) -> None:
        self._group, self._parameters = group, group.fsdp_params

    @property
    def shards(self) -> list[nn.Parameter]:
        return [parameter.sharded_param for parameter in self._parameters]

    @property
    def padded_sizes(self) -> list[int]:
        """The elements that each shard takes in a collective."""
        return [parameter.padded_sharded_param_size.numel() for parameter in self._parameters]

    @property
    def gathered_dtypes(self) -> list[torch.dtype]:
        return [parameter.param_dtype or parameter.sharded_param.dtype for parameter in self._parameters]

    @property
    def is_gathered(self) -> bool:
        return bool(self._group.is_unsharded)

    @property
    def reshards_after_forward(self) -> bool:
        return self._group.post_forward_mesh_info is not None

    @property
    def unsupported_option(self) -> str | None:
        if any(parameter.offload_to_cpu for parameter in self._parameters):
            return "offload_policy=CPUOffloadPolicy()"
        return "reshard_after_forward as a number" if self._group._use_post_forward_mesh else None

    def gathered(self) -> Iterator[tuple[nn.Parameter, nn.Parameter]]:
        """Each whole parameter that stands in the module during a pass, and its shard."""
        for parameter in self._parameters:
            if (whole := getattr(parameter, "_unsharded_param", None)) is not None:
                yield whole, parameter.sharded_param

    def unreduced_gradients(self) -> list[torch.Tensor | None]:
        return [
            getattr(getattr(parameter, "_unsharded_param", None), "grad", None)
            if parameter.unsharded_accumulated_grad is None
            else parameter.unsharded_accumulated_grad
            for parameter in self._parameters
        ]

    def drop_unreduced_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.unsharded_accumulated_grad = None
        for whole, _ in self.gathered():
            whole.grad = None

    def intercept(self, gather: Any, reduce: Any, before_reduce: Callable[[], None]) -> None:
        """As `set_custom_all_gather` and `set_custom_reduce_scatter`, which do not tell what a reduction holds."""
        group = self._group

        def post_backward(*unused: object) -> None:
            before_reduce()
            type(group).post_backward(group)

        _managed.update({id(parameter.sharded_param): parameter for parameter in self._parameters})
        group._all_gather_comm, group._reduce_scatter_comm = gather, reduce
        group.post_backward = torch.compiler.disable(post_backward)

    def keep_state_dict_from_resharding(self) -> None:
        """A rescue calls `state_dict` from another thread, perhaps while the whole parameters are in use."""
        for handle in self._group._module_to_pre_save_state_dict_hook_handle.values():
            handle.remove()


def groups_of(unit: Any) -> list[ParameterGroup]:
    state = unit._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]  # A list from 2.12.
    return [ParameterGroup(group) for group in groups if group is not None]


def shards_by_whole(module: nn.Module) -> dict[int, nn.Parameter]:
    """The shard for each whole parameter that may stand in for one, by the latter's identity."""
    groups = (group for part in module.modules() if is_unit(part) for group in groups_of(part))
    return {id(whole): shard for group in groups for whole, shard in group.gathered()}


def claim_to_be_sharded(module: nn.Module, is_claimed: bool) -> None:
    """With this flag, transformers' `generate` calls a collective for each token, to keep the ranks in step."""
    vars(module)["_is_fsdp_managed_module"] = is_claimed


def is_view(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value._base is not None


def make_root(unit: Any) -> None:
    """FSDP would otherwise take for the root whichever unit is called first."""
    unit._get_fsdp_state()._lazy_init()


def begin_forward(root: Any) -> None:
    """Begin a pass as the root's `forward` does, so that its blocks prefetch even if that is never called."""
    root._get_fsdp_state()._root_pre_forward(root, (), {})


def end_backward(root: Any) -> None:
    """Reduce what is left, reshard the blocks and forget the pass, wherever it had got to."""
    state = root._get_fsdp_state()
    state._root_post_backward_final_callback()
    state._state_ctx.iter_forward_root = None
