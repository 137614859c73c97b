"""Taking a run over from a file, and giving an account of that."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hardy.checkpoint.torch_files import entries_of, optimizers_in
from hardy.data.batch import BatchSource, Unit
from hardy.distributed.context import RunContext
from hardy.errors import UsageError
from hardy.fsdp_compat import is_dtensor, local_of, memory_of, own_block
from hardy.loop.move_in import position as positions
from hardy.loop.move_in.modules import Match, match_modules, unwrapped, words_of
from hardy.loop.move_in.optimizers import (
    Origin,
    Parameters,
    holder_of,
    load_optimizer,
    saved_settings,
    why_unfit,
)
from hardy.loop.move_in.position import Counters, Position, count
from hardy.state.attributes import Attributes, plain_name, state_of
from hardy.state.optimizers import Settings, is_same, listed, settings_of
from hardy.step.precision import Precision
from hardy.step.schedulers import Schedulers, is_rate, numbers_in
from hardy.tensors import block_at, deep_copy, is_equal, tensors_in
from hardy.text import abbreviate

_WEIGHTS_ALONE = "To start a new run from its weights, use trainer.init_from instead."


@dataclass(frozen=True)
class Training:
    """What a run that goes on training takes from the file, beside weights and counters."""

    optimizers: Sequence[Optimizer]
    schedulers: Schedulers
    precision: Precision
    is_lightning: bool


class MoveIn:
    """Call `take_weights`, `take_the_rest` and `account`, in that order, on every rank."""

    def __init__(self, saved: Any, context: RunContext, attributes: Attributes) -> None:
        if not isinstance(saved, Mapping):
            raise UsageError("It holds no dict. Save the model's and the optimizer's state_dict() in one.")
        self._saved, self._entries, self._attributes = saved, entries_of(saved), attributes
        self._settings, self._progress = context.settings, context.progress
        self._origins: dict[int, Origin] = {}
        self._taken: dict[str, str] = {}
        """By the file's label, what has taken it. That is empty where the label says it."""
        self._remarks: list[str] = []
        self._absent: list[str] = []

    def take_weights(self, may_lack_frozen: bool, is_final: bool) -> list[torch.Tensor]:
        """Returns the tensors that were filled. `is_final` says that no restart will read the file again."""
        attributes = self._attributes
        frozen = {
            plain_name(name)
            for path, module in attributes.modules().items()
            for name, parameter in module.named_parameters(path, remove_duplicate=False)
            if may_lack_frozen and not parameter.requires_grad
        }
        matches, self._absent = match_modules(
            self._saved, attributes.modules(), lambda name: name in frozen or attributes.is_excluded(name)
        )
        if is_final:
            self._require_rebuilt(matches)
        filled, origins = list[torch.Tensor](), dict[object, Origin]()
        for target, source in matches:
            filled += target.load(source)
            self._taken[source.label] = f"self.{target.path}"
            for place, (key, value) in enumerate(target.values_from(source).items()):
                if isinstance(value, torch.Tensor):
                    origins.setdefault(memory_of(target.live[key]), Origin(source.label, place, value.dtype))
        every = self._attributes.parameters().values()
        self._origins = {id(p): origins[memory_of(p)] for p in every if memory_of(p) in origins}
        if lacking := [
            name
            for name, p in attributes.parameters().items()
            if name in frozen and id(p) not in self._origins
        ]:
            self._remarks.append(
                f"The file lacks the frozen {abbreviate(lacking, 3)}, which stay as they were built."
            )
        self._remarks += [
            f"WARNING: self.{name} is not in the file, and keeps its initial value." for name in self._absent
        ]
        return filled

    def _require_rebuilt(self, matches: list[Match]) -> None:
        """What checkpoints leave out must not come from the file alone, or the first restart would lose it."""
        for target, source in matches:
            for key, value in target.values_from(source).items():
                name, live = f"{target.path}.{plain_name(key)}", target.live[key]
                if isinstance(value, torch.Tensor) and self._attributes.is_excluded(name):
                    own = local_of(live).detach()
                    if not is_equal(own, block_at(value.detach(), *own_block(live)).to(own)):
                        raise UsageError(
                            f"It has other values for self.{name} than a restart would build, and "
                            "trainer.checkpoint.exclude leaves that out. Name the file in trainer.init_from too, "
                            "load that part in configure_model(), or exclude 'frozen' instead."
                        )

    def take_the_rest(self, source: BatchSource | None, training: Training | None) -> None:
        self._take_other_state()
        optimizers = self._match_optimizers(training.optimizers) if training else {}
        schedulers = self._match_schedulers(training, optimizers) if training else {}
        position = self._find_position(source, training, schedulers)
        if position is None and training:
            raise UsageError(
                "Nothing in it says how far the run had come. Save it with the number of finished steps as "
                f"'step', or the last finished epoch as 'epoch'. {_WEIGHTS_ALONE}"
            )
        if position is not None:
            self._progress.step = self._progress.updates = position.step
            self._progress.epoch = position.epoch
        if position and training and source:
            self._go_to(position, source, training.is_lightning)
            configured = {optimizer: settings_of(optimizer) for optimizer in optimizers}
            self._run_schedulers(training.schedulers, position, schedulers, optimizers)
            for optimizer, label in optimizers.items():
                self._take_optimizer(
                    optimizer, label, configured[optimizer], training.schedulers.drives(optimizer)
                )
            self._take_scaler(training.precision)

    def account(self, location: str, adopted: Collection[str]) -> str:
        taken = dict.fromkeys(adopted, "") | self._taken
        lines = [
            f"Loaded {location}, at step {self._progress.step} in epoch {self._progress.epoch}.",
            "Taken: " + ", ".join(f"{label} (as {to})" if to else label for label, to in taken.items()),
        ]

        def is_used(label: str) -> bool:
            return any(f"{used}.".startswith(f"{label}.") for used in taken)

        left = [
            label
            for label, value in self._entries.items()
            if not is_used(label)
            and value is not None
            and not (isinstance(value, Mapping | list) and not value)
            if label in self._saved or (is_used(key := label.partition(".")[0]) and key not in taken)
        ]
        lines += [f"Not taken: {abbreviate(left, 50)}"] if left else []
        return "\n  ".join(lines + self._remarks)

    def _take_other_state(self) -> None:
        """What the trainer has under the same name: objects with a `state_dict`, and numbers in `self.state`."""
        for name, item in self._attributes.stateful().items():
            labels = [k for k, v in self._saved.items() if isinstance(v, Mapping) and k not in self._taken]
            label = next((key for key in labels if words_of(str(key)) == words_of(name)), None)
            if label is None or isinstance(item, nn.Module) or not words_of(name):
                continue
            own, theirs = item.state_dict(), self._saved[label]
            if not own:  # As a moving average is, before the first update.
                weights = set(map(plain_name, state_of(self._attributes.namespace["model"])))
                own = theirs = {
                    unwrapped(str(k)): v for k, v in theirs.items() if unwrapped(str(k)) in weights
                }
            if own and own.keys() == theirs.keys() and not any(map(is_dtensor, tensors_in(own))):
                item.load_state_dict(deep_copy(theirs))
                self._taken[label] = f"self.{name}"
        for name in self._attributes.callbacks().keys() & self._attributes.stateful().keys():
            if f"self.{name}" not in self._taken.values() and "loops" not in self._saved:
                self._remarks.append(f"WARNING: nothing in the file fits self.{name}, so it starts anew.")
        state = self._attributes.namespace["state"]
        for key, value in self._saved.items():
            if not all(isinstance(side, int | float | torch.Tensor) for side in (state.get(key), value)):
                continue
            if isinstance(state[key], torch.Tensor):
                state[key] = torch.as_tensor(value).detach().to(state[key].device, copy=True)
            else:
                state[key] = value.tolist() if isinstance(value, torch.Tensor) else value
            self._taken[key] = f"self.state[{key!r}]"

    def _parameters(self) -> Parameters:
        return Parameters({id(p): name for name, p in self._attributes.parameters().items()}, self._origins)

    def _match_optimizers(self, optimizers: Sequence[Optimizer]) -> dict[Optimizer, str]:
        """The label of each optimizer's state, in the file's order."""
        saved, found, parameters = optimizers_in(self._saved), dict[str, Optimizer](), self._parameters()
        trained = {id(p) for own in optimizers for group in own.param_groups for p in group["params"]}
        for name in self._absent:
            if trained & set(map(id, self._attributes.modules()[name].parameters())):
                raise UsageError(f"It has no weights for self.{name}, which is trained. {_WEIGHTS_ALONE}")
        if not saved:
            self._remarks.append("WARNING: the file has no optimizer state, so the optimizer starts anew.")
            return {}
        if len(saved) != len(optimizers):
            raise UsageError(
                f"It has {len(saved)} optimizer(s), {abbreviate(list(saved))}, and the trainer has "
                f"{len(optimizers)}. {_WEIGHTS_ALONE}"
            )
        for number, optimizer in enumerate(optimizers):
            kind = type(holder_of(optimizer)).__name__
            whys = {
                k: why_unfit(optimizer, state, parameters) for k, state in saved.items() if k not in found
            }
            if not (fitting := [label for label, why in whys.items() if why is None]):
                reasons = "; ".join(f"'{label}': {why}" for label, why in whys.items())
                raise UsageError(
                    f"No optimizer in it fits the trainer's {kind}. {reasons}. Give configure_optimizers() the "
                    f"same kind, with the same parameters in the same groups and order. {_WEIGHTS_ALONE}"
                )
            if len(fitting) > 1:
                self._remarks.append(
                    f"WARNING: each of {abbreviate(fitting)} fits optimizer {number}, which took the first. "
                    "configure_optimizers() must return them in the file's order."
                )
            found[fitting[0]] = optimizer
            self._taken[fitting[0]] = f"optimizer {number}, {kind}" if len(optimizers) > 1 else kind
        return {found[label]: label for label in saved}

    def _match_schedulers(self, training: Training, optimizers: Mapping[Optimizer, str]) -> dict[int, str]:
        """By each scheduler's number, the label of the first state that has its fields."""
        configs, order, found = training.schedulers.configs, list(optimizers), dict[int, str]()
        numbers = list(range(len(configs)))
        if "loops" not in self._saved:  # A script saves its schedulers in the order of their optimizers.
            driven: list[Any] = [getattr(config.scheduler, "optimizer", None) for config in configs]
            numbers.sort(key=lambda number: order.index(driven[number]) if driven[number] in order else 0)
        for number in numbers:
            fields = _fields(configs[number].scheduler.state_dict())
            for label, value in self._entries.items():
                if (
                    label not in self._taken
                    and isinstance(value, Mapping)
                    and value
                    and _fields(value) == fields
                ):
                    found[number], self._taken[label] = label, type(configs[number].scheduler).__name__
                    break
        return found

    def _find_position(
        self, source: BatchSource | None, training: Training | None, schedulers: Mapping[int, str]
    ) -> Position | None:
        saved, accumulation = self._saved, self._settings.accumulate_grad_batches
        per_epoch = source.steps_per_epoch if source else None
        if position := positions.lightning_position(saved, accumulation):
            self._taken |= {key: "" for key in positions.LIGHTNING_KEYS if key in saved}
            return position
        ticks: dict[str, int] = {}
        for number, config in enumerate(training.schedulers.configs if training else ()):
            done = (
                count(self._entries[schedulers[number]].get("last_epoch")) if number in schedulers else None
            )
            if done is not None and config.frequency == 1 and not config.monitor:
                ticks[config.interval] = done
        key, updates = positions.step_key(saved), positions.optimizer_updates(saved)
        counters = Counters(
            epoch=count(saved.get("epoch")),
            step=count(saved[key]) if key else None,
            updates=max(filter(None, (updates, ticks.get("step"))), default=None),
            scheduled_epochs=ticks.get("epoch"),
            may_overflow=self._scaler_label() is not None,
        )
        if key and counters.updates is None:
            self._remarks.append(
                f"'{key}' is taken as the number of finished steps. If it counts from 0, add 1 to it."
            )
        self._taken |= {key: ""} if key else {}
        self._taken |= {"epoch": ""} if counters.epoch is not None else {}
        return positions.plain_position(counters, per_epoch, accumulation)

    def _go_to(self, position: Position, source: BatchSource, is_lightning: bool) -> None:
        progress, per_epoch, remarks = self._progress, source.steps_per_epoch, self._remarks
        remarks.append(
            f"WARNING: assumed that {position.why}. If not, change 'epoch' in the file, and use a new run_dir."
            if position.is_guess
            else f"Position: {position.why}."
        )
        is_stream = source.layout.unit is Unit.STREAM_BATCHES
        if per_epoch and not is_stream and position.step != position.epoch * per_epoch + position.into_epoch:
            remarks.append(
                f"WARNING: an epoch has {per_epoch} steps here, and had another number in that run. "
                "Is the batch size over all ranks the same?"
            )
        progress.validated_step = position.step
        if position.into_epoch and is_stream:
            remarks.append(
                f"WARNING: a stream's position is not taken, so epoch {position.epoch} starts over."
            )
        elif position.into_epoch:
            progress.cursor = position.into_epoch * source.advance
            progress.epoch_started = (
                is_lightning  # Lightning does not call the epoch's first hook again either.
            )
            remarks.append(
                f"The epoch goes on after its first {position.into_epoch} step(s). If the loader shuffles, the "
                "order is now hardy's, so this one epoch repeats some samples and misses others."
            )

    def _run_schedulers(
        self,
        schedulers: Schedulers,
        position: Position,
        labels: Mapping[int, str],
        optimizers: Mapping[Optimizer, str],
    ) -> None:
        """Run them as configured. Loading their state would bring back the old run's length and rates."""
        try:
            schedulers.replay(
                {"history": positions.ticks_until(position, self._settings.validation.every_steps)}
            )
        except ValueError as error:  # As OneCycleLR does.
            raise UsageError(f"The schedule does not reach its step, {position.step}: {error}") from None
        for number, config in enumerate(schedulers.configs):
            kind, saved = type(config.scheduler).__name__, self._entries.get(labels.get(number, ""), {})
            driven: Any = getattr(config.scheduler, "optimizer", None)
            if config.monitor and (label := optimizers.get(driven)):
                schedulers.adopt_plateau(
                    number, saved, [g["lr"] for g in self._entries[label]["param_groups"]]
                )
            own = dict(numbers_in(config.scheduler.state_dict(), ""))
            changes = [
                f"{path[1:]} is {own[path]} and was {old}"
                for path, old in numbers_in({key: saved[key] for key in sorted(_fields(saved))}, "")
                if own.get(path, old) != old
            ]
            if not saved:
                self._remarks.append(f"The file has no state for {kind}, so it was run up to this step.")
            elif changes:
                self._remarks.append(f"WARNING: {kind} applies as configured: {abbreviate(changes)}.")

    def _take_optimizer(
        self, optimizer: Optimizer, label: str, configured: Settings, is_driven: bool
    ) -> None:
        """The file's settings apply, except for those that a scheduler sets."""
        saved, settings = self._entries[label], settings_of(optimizer)
        changes: dict[str, None] = {}
        for own, theirs, first in zip(settings, saved_settings(saved), configured, strict=True):
            for key, value in theirs.items():
                has_moved = key in first and not is_same(own[key], first[key])
                if is_driven and (is_rate(key) or key.endswith("_momentum") or has_moved):
                    if key == "lr" and not math.isclose(own[key], value, rel_tol=1e-6):
                        changes[
                            f"lr is {float(own[key]):g} by the schedule, and {float(value):g} in the file"
                        ] = None
                    continue
                # A manual step moves its scheduler itself.
                is_scheduled = "initial_lr" in own and key in ("lr", "momentum", "betas")
                if key in own and not is_scheduled and not is_same(listed(own[key]), listed(value)):
                    changes[f"{key} is {value} as in the file, and not {own[key]} as configured"] = None
                own[key] = value
        if changes:
            self._remarks.append(f"WARNING: in {label}, {abbreviate(list(changes), 4)}.")
        load_optimizer(optimizer, saved, settings, self._parameters())

    def _scaler_label(self) -> str | None:
        entries = self._entries.items()
        return next((k for k, v in entries if isinstance(v, Mapping) and "growth_interval" in v), None)

    def _take_scaler(self, precision: Precision) -> None:
        if precision.scales_loss and (label := self._scaler_label()):
            precision.load_state_dict(self._entries[label])
            self._taken[label] = "the loss scale"


def _fields(state: Mapping[Any, Any]) -> set[str]:
    """Those of a scheduler's state that do not depend on torch's version."""
    return {str(key) for key in state if not str(key).startswith("_")} - {"verbose", "default_min_lr"}
