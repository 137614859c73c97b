"""Calling `fully_shard`: as `shard_model` asks, and then on whatever that has left."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from hardy.errors import UsageError
from hardy.fsdp_compat import groups_of, is_dtensor, is_unit
from hardy.parallel.blocks import has_forward, has_parameters, repeated_blocks
from hardy.parallel.refusals import refuse_other_parallelism
from hardy.state.attributes import Attributes


def shard_modules(
    attributes: Attributes, mesh: DeviceMesh, shard_model: Callable[[DeviceMesh], object]
) -> None:
    """Shard every module among the attributes, so that a copy of the model is divided as the model is."""
    slots = [
        (f"{path}.{name}", module, name, id(parameter), vars(parameter))
        for path, module in attributes.submodules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
    for parameter in attributes.parameters().values():
        if not parameter.is_contiguous():  # FSDP refuses channels-last.
            parameter.data = parameter.data.contiguous()
    if not any(
        map(is_unit, attributes.namespace["model"].modules())
    ):  # An earlier `validate` may have done it.
        shard_model(mesh)
        refuse_other_parallelism(attributes, mesh)
    _shard_the_rest(attributes, mesh)
    twins: dict[int, tuple[str, nn.Parameter]] = {}
    for path, module, name, identity, notes in slots:
        shard = getattr(module, name)
        vars(shard).update(notes | vars(shard))  # Such as `_no_weight_decay`, for configure_optimizers.
        if (twin := twins.setdefault(identity, (path, shard)))[1] is not shard:
            raise UsageError(
                f"shard_model() has untied self.{path} from self.{twin[0]}. Shard both with one call to "
                "fully_shard, or leave them to the root."
            )
    _refuse_unsupported_options(attributes)


def _shard_the_rest(attributes: Attributes, mesh: DeviceMesh) -> None:
    tops = dict(_tops(attributes.modules().values()))
    inner = {part for top in tops for part in top.modules() if part is not top}
    tops = {top: is_block for top, is_block in tops.items() if top not in inner}
    uses = sum(map(_uses, tops), Counter[int]())
    for top, is_block in tops.items():
        own = _uses(top)
        whole = {
            p for p in top.parameters() if not is_dtensor(p) and _stays_whole(p, own[id(p)] < uses[id(p)])
        }
        if not is_block and not any(map(is_unit, top.modules())):
            # A block that shares a parameter with the rest is left to the root.
            for block in [b for b in repeated_blocks(top) if all(n == uses[p] for p, n in _uses(b).items())]:
                fully_shard(block, mesh=mesh, ignored_params=whole)
        if not is_unit(top):
            fully_shard(top, mesh=mesh, ignored_params=whole, reshard_after_forward=is_block or None)


def _stays_whole(parameter: nn.Parameter, is_under_two_roots: bool) -> bool:
    """FSDP takes no scalar, and a subclass such as a quantized weight would lose its class."""
    return is_under_two_roots or not parameter.dim() or type(parameter) is not nn.Parameter


def _tops(modules: Iterable[nn.Module], are_blocks: bool = False) -> Iterator[tuple[nn.Module, bool]]:
    """The modules to become roots, and whether each is one of a list. FSDP takes no bare container."""
    for module in filter(has_parameters, modules):
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and not has_forward(module):
            yield from _tops(module.children(), are_blocks or isinstance(module, nn.ModuleList))
        else:
            yield module, are_blocks


def _uses(module: nn.Module) -> Counter[int]:
    """How often it holds each parameter. By identity, so that one is freed as soon as it is sharded."""
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _refuse_unsupported_options(attributes: Attributes) -> None:
    for path, module in attributes.submodules():
        for group in groups_of(module) if is_unit(module) else ():
            if option := group.unsupported_option:
                raise UsageError(
                    f"self.{path} is sharded with {option}, which hardy does not support. Leave that out."
                )
            if len(kinds := {str(shard.dtype) for shard in group.shards if shard.requires_grad}) > 1:
                raise UsageError(
                    f"self.{path} trains parameters of {' and '.join(sorted(kinds))}, which FSDP cannot reduce "
                    "together. Give them one type, or shard the odd module by itself in shard_model()."
                )
