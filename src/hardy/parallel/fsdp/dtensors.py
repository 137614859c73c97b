"""Ordinary code that a DTensor would get wrong without a word: it is made right here, or refused.

The methods are replaced for the whole process, and only by a job that shards its model.
"""

from collections.abc import Callable
from inspect import getattr_static
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from hardy import compat, fsdp_compat
from hardy.errors import UsageError
from hardy.fsdp_compat import is_dtensor, local_of, own_block
from hardy.tensors import block_at, is_equal

_NUMBERS = ("item", "tolist", "__float__", "__int__", "__bool__")


class DTensorFixes:
    def __init__(self) -> None:
        self._with_all_ranks: Callable[[], None] = lambda: None
        self._copies: list[tuple[torch.Tensor, int, torch.Tensor]] | None = None
        """What indexing has given in place of a view, with its version and its values."""

    def install(self, with_all_ranks: Callable[[], None]) -> None:
        """`with_all_ranks` is called before a collective that the user cannot know about."""
        self._with_all_ranks, self._copies = with_all_ranks, []
        methods: dict[str, Any] = {name: self._of_whole(name) for name in _NUMBERS}
        methods["data"] = property(getattr_static(torch.Tensor, "data").__get__, fsdp_compat.assign_data)
        methods["__getitem__"] = lambda tensor, index: self._get(tensor, index)
        methods["__setitem__"] = lambda tensor, index, value: self._set(tensor, index, value)
        for name, method in methods.items():
            setattr(DTensor, name, method)

    def close(self) -> None:
        self._with_all_ranks, self._copies = lambda: None, None

    def check_indexed(self) -> None:
        if copies := self._copies:
            self._copies = []
            # It shares its version with the tensor that was indexed, so that alone proves nothing.
            if any(
                compat.version_of(t) != version and not is_equal(local_of(t), old)
                for t, version, old in copies
            ):
                raise UsageError(
                    "Indexing a sharded tensor gives a copy, so a change such as weight[0].zero_() is lost. "
                    "Assign to it instead: weight[0] = 0."
                )

    def _whole(self, tensor: Any) -> torch.Tensor:
        if not all(placement.is_replicate() for placement in tensor.placements):
            self._with_all_ranks()
        whole: torch.Tensor = tensor.detach().full_tensor()
        return whole

    def _of_whole(self, name: str) -> Callable[[Any], Any]:
        """torch would answer from this rank's part, as with the norm of its shard alone."""
        return lambda tensor: getattr(self._whole(tensor), name)()

    def _get(self, tensor: Any, index: Any) -> Any:
        part = torch.Tensor.__getitem__(tensor, index)
        indices = index if isinstance(index, tuple) else (index,)
        is_plain_view = not any(isinstance(item, torch.Tensor | list) for item in indices)
        is_copy = fsdp_compat.memory_of(part)[0] != fsdp_compat.memory_of(tensor)[0]
        if self._copies is not None and is_plain_view and is_copy:
            self._copies.append((part, compat.version_of(part), local_of(part).clone()))
        return part

    @torch.no_grad()
    def _set(self, tensor: Any, index: Any, value: Any) -> None:
        """torch would write to a copy."""

        def plain(item: Any) -> Any:
            return self._whole(item) if is_dtensor(item) else item

        whole = self._whole(tensor).clone()
        whole[tuple(map(plain, index)) if isinstance(index, tuple) else plain(index)] = plain(value)
        if local_of(tensor).numel():
            local_of(tensor).copy_(block_at(whole, *own_block(tensor)))
        torch.autograd.graph.increment_version(tensor)
