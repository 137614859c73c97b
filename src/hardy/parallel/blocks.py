"""Finding a model's repeated blocks, which are sharded and initialised one at a time."""

from collections import Counter
from collections.abc import Iterator

from torch import nn


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost ones: those in `_no_split_modules`, or else the members of a ModuleList or a Sequential."""
    named = {name for part in model.modules() for name in getattr(part, "_no_split_modules", None) or ()}
    return list(dict.fromkeys(_blocks_in(model, named)))


def _blocks_in(module: nn.Module, named: set[str]) -> Iterator[nn.Module]:
    kinds = Counter(map(type, module.children()))
    for child in filter(has_parameters, module.children()):
        if type(child).__name__ in named:
            yield child
        elif any(type(part).__name__ in named for part in child.modules()) or not has_forward(child):
            yield from _blocks_in(child, named)
        elif isinstance(module, nn.ModuleList):
            yield child
        elif (
            isinstance(module, nn.Sequential)
            and kinds[type(child)] > 1
            and any(True for _ in child.children())
        ):
            yield child  # Not a Sequential's plain layers, which an in-place activation may follow.
        else:
            yield from _blocks_in(child, named)
