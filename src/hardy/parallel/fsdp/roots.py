"""The parameters outside the blocks: gathering them for whatever part of a model is called, and ending a pass."""

import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from hardy import compat, fsdp_compat
from hardy.batches import map_batch
from hardy.errors import UsageError
from hardy.fsdp_compat import groups_of, is_unit, local_of, own_block
from hardy.parallel.blocks import has_parameters
from hardy.state.attributes import Attributes
from hardy.tensors import block_at, is_equal, tensors_in


class Root:
    """An outermost FSDP unit. FSDP itself gathers its parameters only in its `forward`, and keeps them after that."""

    def __init__(self, path: str, module: Any) -> None:
        self.path, self._module = path, module
        fsdp_compat.make_root(module)
        units: list[Any] = [part for part in module.modules() if is_unit(part)]
        # Modules that were sharded as a list have one group between them.
        self.groups = list({id(g.shards[0]): g for unit in units for g in groups_of(unit)}.values())
        self._own = [group for group in groups_of(module) if not group.reshards_after_forward]
        self._versions: list[int] = []
        self._turns = Counter[bool]()
        """How often it was resharded, in training and otherwise."""
        self._caller: nn.Module | None = None
        """The part for whose call the parameters were gathered."""
        for unit in units:  # A sum, which a rank that sends zeros can take part in.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            if unit is not module or not self._own:
                unit.register_forward_hook(torch.compiler.disable(_copy_views), prepend=True)
        # What is left of that warning is about a root, which stays gathered until its backward.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        for group in self.groups:
            group.keep_state_dict_from_resharding()
        for part in _outside_blocks(module) if self._own else ():
            part.register_forward_pre_hook(torch.compiler.disable(self._before_call), prepend=True)
            part.register_forward_hook(torch.compiler.disable(self._after_call), always_call=True)

    def begin_step(self) -> None:
        """Gather the parameters until `release`, since a step may use them outside any module's call."""
        fsdp_compat.begin_forward(self._module)
        self._gather()

    def end_backward(self) -> None:
        """Reduce the gradients that FSDP's hooks have not seen, because the root's `forward` did not make them."""
        if any(grad is not None for group in self._own for grad in group.unreduced_gradients()):
            fsdp_compat.end_backward(self._module)

    def release(self) -> None:
        """Leave only the shards, and nothing of a pass that has failed or has had no backward."""
        for group in self.groups:
            group.drop_unreduced_gradients()
        fsdp_compat.end_backward(self._module)
        self._reshard()

    def _gather(self) -> bool:
        if all(group.is_gathered for group in self._own):
            return False
        self._module.set_reshard_after_backward(False, recurse=False)
        self._module.unshard()
        self._versions = self._read_versions()
        return True

    def _reshard(self) -> None:
        was_gathered = self._own and all(group.is_gathered for group in self._own)
        has_changed = was_gathered and (self._versions != self._read_versions() or self._has_other_values())
        self._caller = None
        self._module.set_reshard_after_backward(True, recurse=False)
        self._module.reshard()
        if has_changed:
            raise UsageError(
                f"A parameter of self.{self.path} was changed in place while it was gathered, so the change is lost. "
                "Under trainer.strategy=fsdp, change weights in a hook such as on_after_update, outside any call "
                "of the model that records gradients."
            )

    def _read_versions(self) -> list[int]:
        return [compat.version_of(whole) for group in self._own for whole, _ in group.gathered()]

    def _has_other_values(self) -> bool:
        """A change through `.data` has no version. Comparing waits for the device, so it is done ever more rarely."""
        turn = self._turns[torch.is_grad_enabled()] = self._turns[torch.is_grad_enabled()] + 1
        pairs = (pair for group in self._own for pair in group.gathered())
        return turn.bit_count() == 1 and not all(
            is_equal(block_at(whole.detach(), *own_block(shard)), local_of(shard).detach().to(whole.dtype))
            for whole, shard in pairs
            if local_of(shard).numel()
        )

    def _before_call(self, part: nn.Module, inputs: object) -> None:
        if self._gather():
            self._caller = part

    def _after_call(self, part: nn.Module, inputs: object, output: object) -> None:
        if self._caller is part:
            self._caller, results = None, list(tensors_in(output))
            if not torch.is_grad_enabled() or (results and not any(t.requires_grad for t in results)):
                self._reshard()


def find_roots(attributes: Attributes) -> list[Root]:
    roots, inside = [], set[nn.Module]()
    units = [(path, module) for path, module in attributes.submodules() if is_unit(module)]
    for _, module in units:
        inside.update(part for part in module.modules() if part is not module)
    for path, module in units:
        if module not in inside:
            inside.add(module)
            # It stays with the module, whose hooks are needed after `fit` too.
            roots.append(vars(module).get("_hardy_root") or Root(path, module))
            vars(module)["_hardy_root"] = roots[-1]
    return roots


def _copy_views(block: nn.Module, inputs: object, output: object) -> object:
    """FSDP hooks a block's output to gather it for backward. Changing a view in place, as `+=` does, drops that."""
    return map_batch(output, fsdp_compat.is_view, lambda view: view.clone() if view.requires_grad else view)


def _outside_blocks(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if has_parameters(child) and not is_unit(child):
            yield from _outside_blocks(child)
