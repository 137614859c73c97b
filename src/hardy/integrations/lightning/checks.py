"""Refusing at start-up, by name, what a LightningModule asks for and hardy cannot do."""

import dis
import inspect
from collections.abc import Iterator, Mapping
from itertools import pairwise
from types import CodeType
from typing import Any

from hardy.errors import UsageError
from hardy.integrations.lightning.trainer_proxy import TrainerProxy

_UPDATE = "hardy runs the update itself, so that it can undo a step"
_MODES = "hardy switches modes itself; use on_validation_start"
_REFUSED_HOOKS = {
    "backward": _UPDATE,
    "optimizer_step": f"{_UPDATE}; warm up with a scheduler",
    "optimizer_zero_grad": _UPDATE,
    "on_before_zero_grad": "use on_train_batch_end",
    "configure_gradient_clipping": "set trainer.gradient_clip_val, or clip in on_before_optimizer_step",
    "lr_scheduler_step": "use a scheduler whose step() counts for itself, such as LambdaLR",
    "configure_sharded_model": "use configure_model",
    "on_validation_model_eval": _MODES,
    "on_validation_model_train": _MODES,
    "on_validation_model_zero_grad": "there are no gradients during validation",
    "training_epoch_end": "Lightning 2 has dropped it too; use on_train_epoch_end",
    "validation_epoch_end": "Lightning 2 has dropped it too; use on_validation_epoch_end",
}
_INSTEAD = {
    "should_stop": "set trainer.early_stopping.patience",
    "save_checkpoint": "see the settings under trainer.checkpoint",
    "checkpoint_callback": "see the settings under trainer.checkpoint",
}
_PACKAGES = ("lightning", "pytorch_lightning", "torch")


def is_lightning(thing: object, kind: str) -> bool:
    """Check a type by name, so that `lightning.pytorch` and `pytorch_lightning` both do."""
    return any(base.__name__ == kind and not _is_users(base) for base in type(thing).__mro__)


def defines(owner: object, name: str) -> bool:
    """Whether the user wrote this method."""
    if owner is None:
        return False
    home = next((base for base in type(owner).__mro__ if name in vars(base)), None)
    return name in vars(owner) or (home is not None and _is_users(home))


def _is_users(kind: type) -> bool:
    is_library = kind.__module__.partition(".")[0] in _PACKAGES and ".demos." not in kind.__module__
    return kind is not object and not is_library


def refuse_unsupported(module: Any, datamodule: Any, called: tuple[str, ...]) -> None:
    """Raise if the module needs what hardy lacks. `called` names the methods that hardy will call."""
    problems = [f"{name}(): {why}" for name, why in _REFUSED_HOOKS.items() if defines(module, name)]
    if not module.automatic_optimization:
        problems.append(
            "automatic_optimization = False: subclass hardy.Trainer, and give each optimizer a 'step' of its own"
        )
    if callbacks := module.configure_callbacks():
        names = [
            type(c).__name__ for c in (callbacks if isinstance(callbacks, list | tuple) else [callbacks])
        ]
        problems.append(
            f"configure_callbacks() ({', '.join(names)}): use hardy's settings or the module's hooks"
        )
    for name in ("training_step", "validation_step"):
        if "dataloader_iter" in inspect.signature(getattr(module, name)).parameters:
            problems.append(f"{name}(dataloader_iter): hardy must know a step's batch to retry it")
    for owner in filter(lambda owner: owner is not None, (module, datamodule)):
        for method, name in dict.fromkeys(_trainer_attributes(owner, called)):
            why = _INSTEAD.get(name, "hardy's replacement for Lightning's trainer does not have it")
            problems.append(f"self.trainer.{name} in {method}(): {why}")
    if problems:
        raise UsageError(
            "\n  ".join([f"{type(module).__name__} uses what hardy does not support:", *problems])
        )
    for name in ("training_step", "configure_optimizers"):
        if not defines(module, name):
            raise UsageError(f"{type(module).__name__} must define {name}().")


def _trainer_attributes(owner: object, called: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """The trainer attributes that the proxy lacks, in the methods that are called and in the methods that they call."""
    waiting, seen = list(called), set(called)
    while waiting:
        method = waiting.pop(0)
        for base in filter(_is_users, type(owner).__mro__):
            function = vars(base).get(method)
            function = inspect.unwrap(function.fget if isinstance(function, property) else function)  # type: ignore[arg-type]
            for code in _with_inner(getattr(function, "__code__", None)):
                for first, second in pairwise(dis.get_instructions(code)):
                    if second.opname not in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
                        continue
                    name = second.argval
                    if (first.opname, first.argval) == ("LOAD_ATTR", "trainer"):
                        is_guarded = name in code.co_consts  # As in hasattr(self.trainer, "name").
                        if second.opname == "STORE_ATTR" or not (hasattr(TrainerProxy, name) or is_guarded):
                            yield method, name
                    elif first.argval == "self" and name not in seen:
                        seen.add(name)
                        waiting.append(name)


def _with_inner(code: CodeType | None) -> Iterator[CodeType]:
    if code is not None:
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from _with_inner(constant)


def with_lightning_defaults(given: Any) -> tuple[Any, list[dict[str, Any]]]:
    """The one optimizer, and its schedulers with their intervals spelled out."""
    entries, schedulers = list(given) if isinstance(given, list | tuple) else [given], []
    if len(entries) == 2 and isinstance(entries[0], list | tuple):
        entries, schedulers = list(entries[0]), entries[1]
        schedulers = list(schedulers) if isinstance(schedulers, list | tuple) else [schedulers]
    if len(entries) != 1:
        raise UsageError(
            f"configure_optimizers() gave {len(entries)} optimizers. Automatic optimization takes exactly one."
        )
    entry = entries[0] if isinstance(entries[0], Mapping) else {"optimizer": entries[0]}
    if entry.get("lr_scheduler") is not None:
        schedulers.append(entry["lr_scheduler"])
    defaults = {"interval": "epoch", "frequency": 1, "monitor": entry.get("monitor"), "strict": True}
    configs = [
        defaults | (dict(one) if isinstance(one, Mapping) else {"scheduler": one}) for one in schedulers
    ]
    return entry.get("optimizer"), configs
