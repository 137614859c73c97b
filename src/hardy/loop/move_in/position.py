"""Working out from a file's counters where its run stood."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from hardy.checkpoint.torch_files import optimizers_in

STEP_KEYS = ("global_step", "global_steps", "iter_num", "iteration", "num_updates", "step", "steps", "iter")
LIGHTNING_KEYS = ("loops", "epoch", "global_step", "pytorch-lightning_version")


@dataclass(frozen=True)
class Position:
    step: int
    epoch: int
    """The one that the next step belongs to."""
    into_epoch: int = 0
    """The steps of it that are done."""
    why: str = ""
    is_guess: bool = False


@dataclass(frozen=True)
class Counters:
    """What a plain file says. Each is None if it does not."""

    epoch: int | None = None
    step: int | None = None
    updates: int | None = None
    """As the optimizer, or a scheduler that moves with every step, has counted them."""
    scheduled_epochs: int | None = None
    """As a scheduler that moves with every epoch has counted them."""
    may_overflow: bool = False
    """Whether a loss scaler may have left updates out."""


def count(value: Any) -> int | None:
    value = value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    return int(value) if type(value) in (int, float) and value >= 0 and value % 1 == 0 else None


def step_key(saved: Mapping[str, Any]) -> str | None:
    return next((key for key in STEP_KEYS if count(saved.get(key)) is not None), None)


def optimizer_updates(saved: Mapping[str, Any]) -> int | None:
    """Those of the optimizer that has made the fewest, since a critic may make several in a step."""
    every = [
        max(
            (count(own.get("step")) or 0 for own in o["state"].values() if isinstance(own, Mapping)),
            default=0,
        )
        for o in optimizers_in(saved).values()
    ]
    return min(filter(None, every), default=None)


def lightning_position(saved: Mapping[str, Any], accumulation: int) -> Position | None:
    """None unless the file has Lightning's loop counters. Its `epoch` depends on the hook that saved it."""
    loop = saved["loops"].get("fit_loop", {}) if isinstance(saved.get("loops"), Mapping) else {}
    automatic = next((own for key, own in loop.items() if key.endswith(".optim_progress")), None)
    if automatic is None:
        return None
    batches, updates = loop["epoch_loop.batch_progress"], automatic["optimizer"]["step"]
    epoch = max(0, loop["epoch_progress"]["current"]["started"] - 1)
    if updates["total"]["completed"]:  # Before version 2, each of several optimizers counted.
        turns = len(saved.get("optimizer_states", ())) or 1
        step, into_epoch = (updates[span]["completed"] // turns for span in ("total", "current"))
    else:  # Under manual optimization, `global_step` counts whatever the module has stepped.
        step, into_epoch = (batches[span]["processed"] // accumulation for span in ("total", "current"))
    why = "by Lightning's counters"
    return (
        Position(step, epoch + 1, 0, why)
        if batches["is_last_batch"]
        else Position(step, epoch, into_epoch, why)
    )


def plain_position(found: Counters, per_epoch: int | None, accumulation: int) -> Position | None:
    """None if there is no counter. Scripts store as `epoch` either the one just finished or the next."""
    step, epoch = _steps_done(found, accumulation), found.epoch
    if epoch is None and found.scheduled_epochs is not None and step is None:
        epoch = found.scheduled_epochs
        return Position(epoch * (per_epoch or 0), epoch, 0, "by the scheduler's count of epochs")
    if epoch is None:
        return None if step is None else _at_step(step, per_epoch)
    meanings = {
        epoch + 1: f"epoch={epoch} is the one that was finished",
        epoch: f"epoch={epoch} is the next one",
    }
    if step is not None and per_epoch:
        # A loss scaler loses some updates at the start, and about one in 2,000 after that.
        lost = (
            min(20 + step // 1000, (per_epoch - 1) // 2) if found.may_overflow and found.step is None else 0
        )
        for done, meaning in meanings.items():
            if 0 <= done * per_epoch - step <= lost:
                return Position(done * per_epoch, done, 0, f"{meaning}, by the count of steps")
        if found.step is not None and (epoch - 1) * per_epoch < step < (epoch + 1) * per_epoch:
            return _at_step(step, per_epoch)
    whole = [done for done in meanings if step and done and step % done == 0]
    if found.scheduled_epochs == epoch + 1:
        done, why, is_guess = epoch + 1, "by the scheduler's count of epochs", False
    elif len(whole) == 1:
        done, why, is_guess = whole[0], f"since {step} steps make {whole[0]} equal epochs", True
    elif found.scheduled_epochs == epoch:  # Or it was saved before the scheduler's step.
        done, why, is_guess = epoch, "by the scheduler's count of epochs", True
    else:
        done, why, is_guess = epoch + 1, "as in most scripts", True
    step = done * (per_epoch or 0) if step is None else step
    return Position(step, done, 0, f"{meanings[done]}, {why}", is_guess)


def counted_steps(saved: Any, accumulation: int) -> int | None:
    """The step, as far as the file alone tells."""
    if not isinstance(saved, Mapping):
        return None
    if position := lightning_position(saved, accumulation):
        return position.step
    step = count(saved[key]) if (key := step_key(saved)) else None
    return _steps_done(Counters(step=step, updates=optimizer_updates(saved)), accumulation)


def _steps_done(found: Counters, accumulation: int) -> int | None:
    """A script's `step` may be the index of the last one, count micro-batches, or start again in each epoch."""
    if found.step is None or found.updates is None:
        return found.updates if found.step is None else found.step
    counts_micro_batches = found.updates in (found.step // accumulation, (found.step + 1) // accumulation)
    return found.updates if found.updates > found.step or counts_micro_batches else found.step


def _at_step(step: int, per_epoch: int | None) -> Position:
    epoch, into_epoch = divmod(step, per_epoch) if per_epoch else (0, step)
    return Position(step, epoch, into_epoch, "by the count of steps")


def ticks_until(position: Position, validates_every: int | None) -> list[list[Any]]:
    """The history that `Schedulers` would have at this position."""
    history: list[list[Any]] = []
    in_whole_epochs, epochs = position.step - position.into_epoch, position.epoch
    for epoch in range(epochs):
        steps = in_whole_epochs * (epoch + 1) // epochs - in_whole_epochs * epoch // epochs
        history += [["step", steps, {}], ["validation", int(not validates_every), {}], ["epoch", 1, {}]]
    history.append(["step", position.into_epoch if epochs else position.step, {}])
    return [*history, ["validation", position.step // validates_every if validates_every else 0, {}]]
