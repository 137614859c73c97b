"""Train and eval mode: for pretrained parts at the start, and around `on_validation_end`."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.optim import Optimizer

from hardy.state.attributes import Attributes
from hardy.state.registry import StateRegistry
from hardy.text import abbreviate


def train_pretrained_parts(attributes: Attributes, optimizers: list[Optimizer]) -> None:
    """Undo the eval mode that `from_pretrained` leaves, wherever training goes through such a model."""
    trained = _trained(optimizers)

    def is_trained(module: nn.Module) -> bool:
        is_checkpointed = getattr(module, "is_gradient_checkpointing", False)
        return is_checkpointed or any(id(parameter) in trained for parameter in module.parameters())

    def visit(module: nn.Module, has_adapter: bool, was_switched: bool) -> None:
        if type(module).__module__.startswith(
            "peft."
        ):  # A learnt prompt leaves nothing to train in the base.
            has_adapter = has_adapter or is_trained(module)
        elif hasattr(type(module), "from_pretrained"):
            if has_adapter and not module.training:
                module.train()
                return
            if was_switched and not is_trained(module):  # Such as the frozen body under a new head.
                module.eval()
                return
            if not module.training and is_trained(module):
                module.train()
                was_switched = True
            has_adapter = False
        for child in module.children():
            visit(child, has_adapter, was_switched)

    for module in attributes.modules().values():
        if any(id(parameter) in trained for parameter in module.parameters()):
            visit(module, has_adapter=False, was_switched=False)


def describe_trained_in_eval(attributes: Attributes, optimizers: list[Optimizer]) -> str | None:
    """A warning of layers that are trained in eval mode. For a norm layer that only freezes its statistics."""
    trained, paths = _trained(optimizers), list[str]()
    for path, module in attributes.submodules():
        if module.training or any(path.startswith(f"{outer}.") for outer in paths):
            continue
        layers = (m for m in module.modules() if not m.training and "Norm" not in type(m).__name__)
        if any(id(p) in trained for layer in layers for p in layer.parameters(recurse=False)):
            paths.append(path)
    if not paths:
        return None
    return (
        f"WARNING: self.{abbreviate(paths, 3)} is trained in eval mode, with dropout and gradient checkpointing "
        "off. Call train() on it, or freeze it with requires_grad_(False). If that is on purpose, ignore this."
    )


def _trained(optimizers: list[Optimizer]) -> set[int]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(parameter) for group in groups for parameter in group["params"] if parameter.requires_grad}


@contextmanager
def eval_mode_for_hook(state: StateRegistry) -> Iterator[None]:
    """Run a hook in eval mode, and keep the changes of mode that it clearly means.

    Those are `train()`, `eval()` on a part that it also freezes, and `eval()` on one norm or dropout layer. Other
    calls of `eval` cannot count: code that puts back the mode that it found has found eval mode.
    """
    modules, original = state.attributes.unique_submodules(), nn.Module.eval
    trainable = [module for module in modules if _can_train(module)]
    layers: list[nn.Module] = []

    def note_layer(module: nn.Module) -> nn.Module:
        if any(kind in type(module).__name__ for kind in ("Norm", "Dropout")):
            layers.append(module)
        return original(module)

    with state.eval_mode() as afterwards:
        nn.Module.eval = note_layer  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            nn.Module.eval = original  # type: ignore[method-assign]
        frozen = [part for module in trainable if not _can_train(module) for part in module.modules()]
        afterwards.update({id(module): False for module in (*layers, *frozen)})
        afterwards.update({id(module): True for module in modules if module.training})


def _can_train(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
