"""Modules that were built on the meta device: giving them memory, and the values that no checkpoint or file has."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from hardy import compat, seeds
from hardy.errors import UsageError
from hardy.fsdp_compat import local_of, memory_of, own_block
from hardy.parallel.blocks import repeated_blocks
from hardy.state.attributes import Attributes, is_transformers_model
from hardy.tensors import block_at
from hardy.text import abbreviate


class _Slot(NamedTuple):
    """Where a module holds a parameter or a buffer. Sharding puts another tensor there."""

    path: str
    owner: nn.Module
    table: dict[str, Any]
    name: str

    @property
    def tensor(self) -> torch.Tensor:
        found: torch.Tensor = self.table[self.name]
        return found


class MetaInit:
    """Make it before the modules are sharded, while they still show their own structure."""

    def __init__(self, attributes: Attributes, device: torch.device, seed: int) -> None:
        self._device, self._seed = device, seed
        every = attributes.modules()
        on_meta = {
            name: [slot for slot in _slots(name, every[name]) if slot.tensor.is_meta] for name in every
        }
        self._modules = {name: every[name] for name in every if on_meta[name]}
        self._pending = [slot for slots in on_meta.values() for slot in slots]
        self._blocks = {name: repeated_blocks(module) for name, module in self._modules.items()}
        self.copies = [
            module
            for name, module in self._modules.items()
            if name != "model" and _is_frozen_copy(module, every["model"])
        ]
        """Those that are to start with the model's weights, such as a moving average."""
        self.has_excluded = any(attributes.is_excluded(slot.path) for slot in self._pending)

    @property
    def is_pending(self) -> bool:
        return bool(self._pending)

    def have_values(self, tensors: Mapping[str, torch.Tensor]) -> set[str]:
        """The names of those that are not waiting to be loaded or initialised."""
        waiting = {memory_of(slot.tensor) for slot in self._pending}
        return {name for name, tensor in tensors.items() if memory_of(tensor) not in waiting}

    def allocate(self) -> None:
        """Give the tensors memory on the device. They keep their identities, and so stay tied."""
        for slot in self._pending:
            if (old := slot.tensor).is_meta:
                new = torch.zeros_like(old, device=self._device)
                new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
                vars(new).update(vars(old) | vars(new))
                torch.utils.swap_tensors(old, new)

    def note_filled(self, tensors: Collection[torch.Tensor]) -> None:
        filled = set(map(memory_of, tensors))
        self._pending = [slot for slot in self._pending if memory_of(slot.tensor) not in filled]

    def initialise_the_rest(self) -> list[str]:
        """Initialise one block at a time, whole, and keep this rank's part. Returns the tensors' names.

        The values depend on neither the world size nor on what else is initialised.
        """
        pending, self._pending = {id(slot.tensor): slot for slot in reversed(self._pending)}, []
        names, unset = sorted(slot.path for slot in pending.values()), list[str]()
        for name, module in self._modules.items():
            slots = list(_slots(name, module))
            real = [slot.tensor for slot in slots]
            with _on_meta(slots):
                for number, parts in enumerate(_pieces(module, self._blocks[name])):
                    own = {id(t): t for slot, t in zip(slots, real, strict=True) if slot.owner in parts}
                    if wanted := {
                        identity: pending.pop(identity) for identity in own.keys() & pending.keys()
                    }:
                        label = "model" if module in self.copies else name
                        seeds.seed_all(seeds.derive(self._seed, "initialise", label, number), self._device)
                        holders = [(slot, t) for slot, t in zip(slots, real, strict=True) if id(t) in own]
                        unset += self._initialise(module, parts, holders, wanted)
        if unset:
            raise UsageError(
                f"self.{abbreviate(sorted(unset), 4)} was built on the meta device, and nothing gives it a value. "
                "Set it in a reset_parameters() method of its module, load it with trainer.init_from, or build it "
                "outside torch.device('meta')."
            )
        return names

    @torch.no_grad()
    def _initialise(
        self,
        module: nn.Module,
        parts: set[nn.Module],
        holders: list[tuple[_Slot, torch.Tensor]],
        wanted: dict[int, _Slot],
    ) -> list[str]:
        """Returns the wanted tensors that got no value."""
        real = {id(tensor): tensor for _, tensor in holders}
        blank = {identity: _blank(tensor, self._device) for identity, tensor in real.items()}
        versions = {identity: compat.version_of(tensor) for identity, tensor in blank.items()}
        unset = []
        with _holding([slot for slot, _ in holders], [blank[id(tensor)] for _, tensor in holders]):
            _reset(module, parts)
            for identity, slot in wanted.items():
                whole = slot.tensor
                is_untouched = whole is blank[identity] and compat.version_of(whole) == versions[identity]
                if whole.isnan().any() if whole.is_floating_point() else is_untouched:
                    unset.append(slot.path)
                local_of(real[identity]).copy_(block_at(whole, *own_block(real[identity])))
        return unset


def _slots(name: str, module: nn.Module) -> Iterator[_Slot]:
    for path, owner in module.named_modules(prefix=name):
        for table in (compat.parameters_of(owner), compat.buffers_of(owner)):
            yield from (_Slot(f"{path}.{key}", owner, table, key) for key in table if table[key] is not None)


def _is_frozen_copy(module: nn.Module, model: nn.Module) -> bool:
    own, theirs = ([(name, p.shape) for name, p in one.named_parameters()] for one in (module, model))
    return own == theirs and not any(parameter.requires_grad for parameter in module.parameters())


def _pieces(module: nn.Module, blocks: list[nn.Module]) -> list[set[nn.Module]]:
    """The modules of each block, and last all the others."""
    pieces = [set(block.modules()) for block in blocks]
    return [*pieces, set(module.modules()).difference(*pieces)]


def _reset(module: nn.Module, parts: set[nn.Module], pretrained: Any = None, adapters: Any = None) -> bool:
    """Reset these parts and every module above them, children first. Returns whether this module was reset."""
    if is_transformers_model(module):  # It initialises all of its layers.
        pretrained = module
    adapters = adapters or getattr(module, "peft_config", None)
    below = sum(_reset(child, parts, pretrained, adapters) for child in module.children())
    if not below and module not in parts:
        return False
    if reset := getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None):
        reset()
    if pretrained is not None:
        pretrained._init_weights(module)
    if hasattr(type(module), "adapter_layer_names") and module in parts:
        _reset_adapters(module, adapters or {})
    return True


def _reset_adapters(layer: Any, configs: Mapping[str, Any]) -> None:
    """Of peft's schemes, only LoRA's plain ones need no weights. The others are left unset, which is an error."""
    for name in layer.adapter_layer_names:
        for parameter in getattr(layer, name, nn.Module()).parameters():
            parameter.fill_(math.nan)
    for name, config in configs.items():
        if (scheme := getattr(config, "init_lora_weights", None)) in (True, "gaussian"):
            getattr(layer, "reset_lora_parameters", lambda *_: None)(name, scheme)


def _blank(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A plain tensor of the whole shape. NaN shows afterwards what was never set."""
    blank = torch.full(
        like.shape, math.nan if like.is_floating_point() else 0, dtype=like.dtype, device=device
    )
    return nn.Parameter(blank, like.requires_grad) if isinstance(like, nn.Parameter) else blank


def _on_meta(slots: list[_Slot]) -> AbstractContextManager[None]:
    """Put meta tensors in, so that a parent's `reset_parameters` reaches only the block at hand."""
    return _holding(slots, [_blank(slot.tensor, torch.device("meta")) for slot in slots])


@contextmanager
def _holding(slots: list[_Slot], tensors: list[torch.Tensor]) -> Iterator[None]:
    before = [slot.tensor for slot in slots]
    for slot, tensor in zip(slots, tensors, strict=True):
        slot.table[slot.name] = tensor
    try:
        yield
    finally:
        for slot, tensor in zip(slots, before, strict=True):
            slot.table[slot.name] = tensor
