"""FSDP's collectives, each launched only when all ranks have agreed on it.

Left alone, FSDP needs every rank to run the same modules in the same order. Here a rank asks for each collective over
the control channel, and a rank that has no use for it takes part all the same: with its shard in a gather, and with
zeros in a reduction. So one rank may raise, run out of samples, skip a block or call the model alone.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hardy import compat, fsdp_compat
from hardy.distributed.context import RunContext
from hardy.distributed.gpu import GpuMonitor
from hardy.distributed.peers import Peers
from hardy.errors import Crashed, HardyError, UsageError
from hardy.fsdp_compat import ParameterGroup, local_of
from hardy.progress import Phase
from hardy.tensors import dtype_name

# The lowest request goes first. In this order, a rank that has skipped a block waits for the others.
_GATHER, _REDUCE, _WHOLE_TENSOR, _OF_ALL_RANKS = range(4)


class _Launcher:
    """FSDP's interface for a collective. It allocates first, so running out of memory comes before any agreement."""

    def __init__(self, launch: Callable[..., Any]) -> None:
        self._launch = launch

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any) -> Any:
        return self._launch(output_tensor, input_tensor, **options)


class Collectives:
    def __init__(self, context: RunContext, mesh: DeviceMesh, gpu: GpuMonitor) -> None:
        self._peers, self._activity, self._device, self._gpu = (
            context.peers,
            context.activity,
            context.device,
            gpu,
        )
        *replicas, self._shard_group = mesh.get_all_groups()
        self.replica_group = replicas[0] if replicas else None
        self._groups: list[ParameterGroup] = []
        self._versions: list[int] = []
        """For each group, when the ranks were last known to be at one point."""
        self._places: list[int] = []
        """The parameters in the reduction that FSDP is about to launch."""
        self.launched = 0
        """As the shard group counts them."""
        self.unreduced_norms: list[torch.Tensor] | None = None
        """While this is a list, it collects the norms of this rank's gradients, and none is reduced."""

    def intercept(self, groups: list[ParameterGroup]) -> None:
        self._groups = groups
        for number, group in enumerate(groups):
            gather, reduce = (
                _Launcher(partial(self._gather, number)),
                _Launcher(partial(self._reduce, number)),
            )
            group.intercept(gather, reduce, partial(self._before_reduce, group))
        self._peers.serve = self._serve
        self.note_versions()

    def note_versions(self) -> None:
        self._versions = [sum(map(compat.version_of, group.shards)) for group in self._groups]

    def _count_changes(self, number: int) -> int:
        return sum(map(compat.version_of, self._groups[number].shards)) - self._versions[number]

    def close(self) -> None:
        """From now on, all ranks must make the same calls, as with plain FSDP."""
        self._peers.serve, self._peers = None, Peers()

    def whole_tensors(self) -> dict[int, Callable[[], torch.Tensor]]:
        """For each shard, by its identity, a function that gathers it."""
        return {
            id(shard): partial(self._whole_tensor, number, place)
            for number, group in enumerate(self._groups)
            for place, shard in enumerate(group.shards)
        }

    # This rank's own

    @contextmanager
    def _agreed(self, request: list[Any]) -> Iterator[None]:
        phase = self._activity.phase
        self._activity.enter(Phase.REDUCE)  # Or a rank that waits would be taken for the one that hangs.
        self._peers.agree(request)
        with self._counting():
            yield
        self._activity.enter(phase)

    @contextmanager
    def _counting(self) -> Iterator[None]:
        self._gpu.mark_collective()
        before = compat.count_collectives_in(self._shard_group)
        yield
        self.launched += compat.count_collectives_in(self._shard_group) - before

    def _gather(self, number: int, output: torch.Tensor, own: torch.Tensor, **options: Any) -> Any:
        with self._agreed([_GATHER, number, dtype_name(own), self._count_changes(number)]):
            return fsdp_compat.all_gather(output, own, **options)

    def _before_reduce(self, group: ParameterGroup) -> None:
        gradients = {place: g for place, g in enumerate(group.unreduced_gradients()) if g is not None}
        self._places = list(gradients)
        if self.unreduced_norms is not None:
            self.unreduced_norms += [torch.linalg.vector_norm(g.double()) for g in gradients.values()]
            group.drop_unreduced_gradients()

    def _reduce(self, number: int, output: torch.Tensor, own: torch.Tensor, **options: Any) -> Any:
        with self._agreed([_REDUCE, number, dtype_name(own), self._places]):
            return fsdp_compat.reduce_scatter(output, own, **options)

    def _whole_tensor(self, number: int, place: int) -> torch.Tensor:
        with self._agreed([_WHOLE_TENSOR, number, place, self._count_changes(number)]):
            return _whole(self._groups[number].shards[place])

    def with_all_ranks(self) -> None:
        """Call it before a collective that no other rank can stand in for."""
        phase = self._activity.phase
        self._activity.enter(Phase.REDUCE)
        self._peers.agree([_OF_ALL_RANKS])
        self._activity.enter(phase)

    # For other ranks

    @torch.no_grad()
    def _serve(self, request: list[Any]) -> None:
        if request == [_OF_ALL_RANKS]:
            raise self._explain_absence()
        kind, number, *details = request
        group = self._groups[number]
        if kind != _REDUCE and details[1] != self._count_changes(number):
            raise UsageError(
                f"Another rank has called the model alone, when rank {self._peers.rank} had already changed its shard "
                "of the weights. In a hook, change the weights first, or call the model on all ranks."
            )
        self._activity.tick()
        with self._counting():
            self._wait_for_device()  # This may run on any of FSDP's streams. It is rare, so it need not overlap.
            if kind == _GATHER:
                self._send_shards(group, getattr(torch, details[0]))
            elif kind == _REDUCE:
                self._receive_gradients(group, getattr(torch, details[0]), details[1])
            else:
                _whole(group.shards[details[0]])
            self._wait_for_device()

    def _explain_absence(self) -> HardyError:
        if error := self._activity.unvoted_error:
            return Crashed(
                f"Rank {self._peers.rank} raised an error, and the others need its shard.\n{error.text}"
            )
        return UsageError(
            f"Another rank has read a number from a sharded tensor, or assigned to a part of one, and rank "
            f"{self._peers.rank} has not. That takes all ranks: call item() on all of them, and print on one."
        )

    def _send_shards(self, group: ParameterGroup, dtype: torch.dtype) -> None:
        parts = []
        for shard, size, own_dtype in zip(
            group.shards, group.padded_sizes, group.gathered_dtypes, strict=True
        ):
            padded = torch.zeros(size, dtype=own_dtype, device=self._device)
            padded[: local_of(shard).numel()] = local_of(shard).flatten()
            parts.append(padded.view(dtype))  # FSDP sends a mix of types as bytes.
        own = torch.cat(parts)
        fsdp_compat.all_gather(
            own.new_empty(len(own) * self._shard_group.size()), own, group=self._shard_group
        )

    def _receive_gradients(self, group: ParameterGroup, dtype: torch.dtype, places: list[int]) -> None:
        shards, every_size = group.shards, group.padded_sizes
        sizes = [every_size[place] for place in places]
        summed = torch.empty(sum(sizes), dtype=dtype, device=self._device)
        zeros = summed.new_zeros(len(summed) * self._shard_group.size())
        fsdp_compat.reduce_scatter(summed, zeros, group=self._shard_group)
        if self.replica_group is not None:
            dist.all_reduce(summed, group=self.replica_group)
        for place, padded in zip(places, summed.split(sizes), strict=True):
            _accumulate(shards[place], padded)

    def _wait_for_device(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)


def _whole(shard: Any) -> torch.Tensor:
    whole: torch.Tensor = shard.detach().full_tensor()
    return whole


def _accumulate(shard: Any, padded: torch.Tensor) -> None:
    own = local_of(shard)
    gradient = padded[: own.numel()].view(own.shape).to(own.dtype)
    if shard.grad is None:
        layout = {"shape": shard.shape, "stride": shard.stride()}
        shard.grad = DTensor.from_local(gradient, shard.device_mesh, shard.placements, **layout)
    else:
        local_of(shard.grad).add_(gradient)
