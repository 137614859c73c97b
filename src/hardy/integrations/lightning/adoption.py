"""Taking from a Lightning checkpoint what only the module, its data module and its callbacks can use."""

from collections.abc import Mapping
from typing import Any

from hardy.batches import map_batch
from hardy.checkpoint.torch_files import Ignored
from hardy.errors import UsageError
from hardy.integrations.lightning.inspection import implements, is_lightning
from hardy.integrations.lightning.saved import CheckpointHooks
from hardy.integrations.lightning.trainer_proxy import LightningState
from hardy.loop.move_in.position import lightning_position
from hardy.tensors import deep_copy
from hardy.trainer import Trainer


class _Watched(dict[str, Any]):
    """Notes which keys a hook reads."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.read: list[str] = []

    def __getitem__(self, key: str) -> Any:
        self.read.append(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read += [key] * (key in self)
        return super().get(key, default)


def adopt(
    trainer: Trainer, lightning: LightningState, hooks: CheckpointHooks | None, saved: Mapping[str, Any]
) -> list[str]:
    """Returns the labels of what it has used. The weights, the optimizers and the position are loaded already."""
    stored, progress, used = trainer.state["lightning"], trainer._hardy_view().progress, []
    if progress.cursor:
        position = lightning_position(saved, lightning.accumulation)
        done = (
            position.into_epoch
            if position
            else progress.step % (trainer.steps_per_epoch or 1 + progress.step)
        )
        stored["epoch_began"] = progress.step - done
    epochs = saved.get("loops", {}).get("fit_loop", {}).get("epoch_progress", {}).get("current")
    if epochs and not progress.cursor and epochs["processed"] < progress.epoch:
        stored["owes_epoch_end"] = True  # It was saved after the last batch or the validation.
    if lightning.manual:
        stored["optimizer_steps"] = int(saved.get("global_step", progress.updates))
        used += _take_schedulers([config["scheduler"] for config in lightning.schedulers], saved)
    if (label := type(lightning.datamodule).__qualname__) in saved:
        lightning.datamodule.load_state_dict(_checked(label, saved[label]))
        used.append(label)
    for callback in lightning.given_callbacks:
        key = getattr(callback, "state_key", None)
        if not (state := saved.get("callbacks", {}).get(key)):
            continue
        if is_lightning(callback, "EarlyStopping"):
            progress.patience_value, progress.stale_validations = (
                float(state["best_score"]),
                state["wait_count"],
            )
        elif callback in lightning.callbacks and implements(callback, "load_state_dict"):
            callback.load_state_dict(deep_copy(_checked(f"callbacks.{key}", state)))
        else:
            continue
        used.append(f"callbacks.{key}")
    if hooks is not None and "pytorch-lightning_version" in saved:
        hooks.load(watched := _Watched(saved))
        for key in watched.read:
            _checked(key, saved[key])
        used += watched.read
    return used


def _take_schedulers(schedulers: list[Any], saved: Mapping[str, Any]) -> list[str]:
    if not schedulers:
        return []
    if len(states := saved.get("lr_schedulers", [])) != len(schedulers):
        raise UsageError(
            f"It has {len(states)} scheduler(s) in 'lr_schedulers', and the module has {len(schedulers)}."
        )
    for scheduler, state in zip(schedulers, states, strict=True):
        scheduler.load_state_dict(_checked("lr_schedulers", state))
    return ["lr_schedulers"]


def _checked(label: str, state: Any) -> Any:
    def refuse(_: Ignored) -> None:
        raise UsageError(
            f"Its '{label}' holds an object that cannot be loaded without running code from the file. If you trust "
            "it, load it yourself, and save it again with tensors and plain values there."
        )

    map_batch(state, lambda value: isinstance(value, Ignored), refuse)
    return state
