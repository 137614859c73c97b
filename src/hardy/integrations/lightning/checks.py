"""Refusing at start-up, by name, what a LightningModule asks for and hardy cannot do."""

import dis
import inspect
from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import CodeType
from typing import Any

from hardy.callbacks import Callback, overrides
from hardy.config.settings import Settings
from hardy.errors import UsageError
from hardy.integrations.lightning.inspection import defines, is_lightning, is_users
from hardy.integrations.lightning.trainer_proxy import LightningState, TrainerProxy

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
_TRANSFER = "on_before_batch_transfer transfer_batch_to_device on_after_batch_transfer"
_ALWAYS_CALLED = f"prepare_data setup teardown configure_model forward on_load_checkpoint {_TRANSFER}"
_CALLED_IN_FIT = (
    "configure_optimizers train_dataloader val_dataloader training_step validation_step on_fit_start on_fit_end "
    "on_before_backward on_after_backward on_before_optimizer_step on_save_checkpoint"
)
_REFUSED_OUTSIDE_FIT = {
    "test": dict.fromkeys(
        ("on_test_model_eval", "on_test_model_train"), "hardy switches modes itself; use on_test_start"
    ),
    "predict": {
        "on_predict_model_eval": "hardy switches modes itself; use on_predict_start",
        "on_predict_epoch_end": "after a resume it would see only the last batches; read the output folder instead",
    },
}


def called_in(stage: str) -> list[str]:
    words = ("train", "validation") if stage == "fit" else (stage,)
    hooks = [
        f"on_{w}{part}_{edge}"
        for w in words
        for part in ("", "_epoch", "_batch")
        for edge in ("start", "end")
    ]
    own = _CALLED_IN_FIT if stage == "fit" else f"{stage}_dataloader {stage}_step"
    return [*_ALWAYS_CALLED.split(), *own.split(), *hooks]


def refuse_unsupported(lightning: LightningState, stage: str, more: Iterable[str] = ()) -> None:
    """Raise if `fit`, `test` or `predict` needs what hardy lacks. `more` are problems that were found elsewhere."""
    module, problems = lightning.module, []
    refused = _REFUSED_OUTSIDE_FIT.get(stage, _REFUSED_HOOKS)
    for owner in filter(
        lambda owner: owner is not None, (module, lightning.datamodule, *lightning.callbacks)
    ):
        where = "" if owner in (module, lightning.datamodule) else f"{type(owner).__name__}."
        problems += [f"{where}{name}(): {why}" for name, why in refused.items() if defines(owner, name)]
        for method, name, is_set in dict.fromkeys(_trainer_attributes(owner, called_in(stage))):
            why = _INSTEAD.get(name, "hardy's replacement for Lightning's trainer does not have it")
            if is_set and name not in _INSTEAD:
                why = "it cannot be set" + ". For a moving average, use hardy.EMA" * (name == "optimizers")
            problems.append(f"{'trainer' if where else 'self.trainer'}.{name} in {where}{method}(): {why}")
    for name in ("training_step", "validation_step") if stage == "fit" else (f"{stage}_step",):
        if "dataloader_iter" in inspect.signature(getattr(module, name)).parameters:
            problems.append(f"{name}(dataloader_iter): hardy must know a step's batch to retry it")
    if problems := [*problems, *more]:
        raise UsageError(
            "\n  ".join(
                [f"{type(module).__name__} or its callbacks use what hardy does not support:", *problems]
            )
        )


def require_methods(module: Any, *names: str) -> None:
    for name in names:
        if not defines(module, name):
            raise UsageError(f"{type(module).__name__} must define {name}().")


def manual_problems(settings: Settings, callbacks: list[Callback]) -> list[str]:
    """What does not go with `automatic_optimization = False`."""
    before_update = [type(c).__name__ for c in callbacks if overrides(c, Callback, "on_before_update")]
    conflicts = {
        "trainer.strategy=fsdp: zero_grad() and clipping would miss the parameters that are gathered. Use ddp, or "
        "subclass hardy.Trainer and give each optimizer a 'step' of its own": settings.strategy == "fsdp",
        "trainer.gradient_clip_val: call self.clip_gradients()": settings.gradient_clip_val,
        "trainer.accumulate_grad_batches: step the optimizer every few batches": settings.accumulate_grad_batches
        > 1,
        "trainer.faults.split_on_oom: each piece would make its own update": settings.faults.split_on_oom,
        f"{', '.join(before_update)}.on_before_update(): use on_before_optimizer_step": before_update,
    }
    return [f"manual optimization with {what}" for what, applies in conflicts.items() if applies]


def _trainer_attributes(owner: object, called: list[str]) -> Iterator[tuple[str, str, bool]]:
    """The trainer attributes that the proxy lacks, in the methods that are called and in the methods that they call."""
    waiting, seen, is_callback = list(called), set(called), is_lightning(owner, "Callback")
    while waiting:
        method = waiting.pop(0)
        for base in filter(is_users, type(owner).__mro__):
            function = vars(base).get(method)
            function = inspect.unwrap(function.fget if isinstance(function, property) else function)  # type: ignore[arg-type]
            for code in _with_inner(getattr(function, "__code__", None)):
                for first, second in pairwise(dis.get_instructions(code)):
                    if second.opname not in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
                        continue
                    name = second.argval
                    if _loads(first, "trainer") and (is_callback or first.opname == "LOAD_ATTR"):
                        is_guarded = name in code.co_consts  # As in hasattr(self.trainer, "name").
                        if second.opname == "STORE_ATTR" or not (hasattr(TrainerProxy, name) or is_guarded):
                            yield method, name, second.opname == "STORE_ATTR"
                    elif _loads(first, "self") and name not in seen:
                        seen.add(name)
                        waiting.append(name)


def _loads(instruction: dis.Instruction, name: str) -> bool:
    """From Python 3.13 on, one instruction may load two variables."""
    last = instruction.argval[-1:] if isinstance(instruction.argval, tuple) else (instruction.argval,)
    return "LOAD_" in instruction.opname and last == (name,)


def _with_inner(code: CodeType | None) -> Iterator[CodeType]:
    if code is not None:
        yield code
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from _with_inner(constant)
