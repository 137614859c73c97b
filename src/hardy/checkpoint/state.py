"""The whole state of a run: gathering it for a save, and putting it back."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from hardy import compat
from hardy.attributes import PLAIN, Attributes, Before, plain_name
from hardy.checkpoint.codec import Encoder
from hardy.checkpoint.manifest import Damaged, tensor_keys
from hardy.checkpoint.optimizers import OptimizerState, apply_settings, settings_of
from hardy.checkpoint.reader import Checkpoint
from hardy.errors import UsageError
from hardy.progress import Progress
from hardy.text import some

_WAYS_ON = "Use another trainer.run_dir, with trainer.init_from to start from the weights that fit."


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class Replayable(Stateful, Protocol):
    def drives(self, optimizer: object) -> bool: ...
    def fits(self, saved: Mapping[str, Any]) -> bool: ...
    def replay(self, saved: Mapping[str, Any]) -> None: ...


class Positioned(Protocol):
    position: Any


@dataclass(frozen=True)
class Captured:
    """The tensors are still the live ones."""

    shared: dict[str, Any]
    shared_tensors: dict[str, torch.Tensor]
    own: Any
    """This rank's alone, or None."""
    own_tensors: dict[str, torch.Tensor]
    stable: set[str]
    """Tensors that change only in an update or a hook."""
    weights: set[str]
    """Tensors that must be finite for the checkpoint to be worth keeping."""


@dataclass(frozen=True)
class Parts:
    attributes: Attributes
    progress: Progress
    optimizers: list[Optimizer]
    schedule: Replayable
    scaler: Stateful
    feed: Positioned | None
    is_sharded: bool
    modes_before: Callable[[], Mapping[int, bool]]


class RunState:
    def __init__(self, parts: Parts, rank: int, device: torch.device) -> None:
        self._parts, self._attributes, self._rank, self._device = parts, parts.attributes, rank, device
        self._optimizers = [OptimizerState(optimizer) for optimizer in parts.optimizers]
        self._homeless: dict[str, Any] = {}
        self._first_shapes = self._buffer_shapes()
        self._never_finite: set[str] = set()
        self._never_finite = set(self.bad_weights())  # Such as a mask of -inf.

    # Saving

    def has_own_part(self) -> bool:
        """Whether a single rank could not save for all."""
        is_streaming = self._parts.is_sharded and self._parts.feed is not None and self._parts.feed.position
        is_zero = any(optimizer.is_sharded for optimizer in self._optimizers)
        return bool(
            self._attributes.namespace["rank_state"]
            or self._attributes.generators()
            or is_streaming
            or is_zero
        )

    def capture(self, before: Before | None = None) -> Captured:
        parts, before = self._parts, before or Before()
        parameters = self._attributes.parameters()
        names = {id(p): name for name, p in parameters.items() if not self._attributes.is_excluded(name)}
        pairs = [optimizer.capture(names, before) for optimizer in self._optimizers]
        position = parts.feed and parts.feed.position
        plain = self._attributes.namespace | before.values
        second_names = before.second_names or {name: self._attributes.second_names(name) for name in PLAIN}
        encoder, own_encoder, generators = Encoder(), Encoder(), self._attributes.generators()
        shared = {
            "attributes": {
                name: encoder.encode(self._state_of(name, item, before), name)
                for name, item in self._attributes.stateful().items()
                if not self._attributes.is_excluded(name) and name not in generators
            },
            "state": encoder.encode(plain["state"], "self.state"),
        }
        changing = set(encoder.tensors)
        shared["optimizers"] = [encoder.encode(pair[0], f"optimizer{n}") for n, pair in enumerate(pairs)]
        stable = encoder.tensors.keys() - changing
        modes = parts.modes_before()
        rest = {
            "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
            "in_eval": [
                name for name, m in self._attributes.submodules() if not modes.get(id(m), m.training)
            ],
            "resized": [
                n for n, shape in self._buffer_shapes(before).items() if shape != self._first_shapes.get(n)
            ],
            "second_names": second_names["state"],
            "schedule": parts.schedule.state_dict(),
            "scaler": parts.scaler.state_dict(),
            "progress": vars(parts.progress),
            "stream": None if parts.is_sharded else position,
        }
        shared |= {name: encoder.encode(value, name) for name, value in rest.items()}
        own = None
        if self.has_own_part():
            mine = {"rank_state": plain["rank_state"], "stream": position if parts.is_sharded else None}
            mine["second_names"] = second_names["rank_state"]
            mine["generators"] = {
                name: self._state_of(name, item, before) for name, item in generators.items()
            }
            own = own_encoder.encode(mine | {"shards": [pair[1] for pair in pairs]}, f"rank{self._rank}")
            stable |= set(tensor_keys(own["shards"]))
        weights = (self._weights().keys() - self._never_finite) & encoder.tensors.keys()
        return Captured(shared, encoder.tensors, own, own_encoder.tensors, stable, weights)

    def _state_of(self, name: str, item: Any, before: Before) -> Any:
        if not isinstance(item, nn.Module):
            return before.values[name] if name in before.values else item.state_dict()
        state = {}
        for key, value in item.state_dict().items():
            full = f"{name}.{plain_name(key)}"
            if (
                not self._attributes.is_excluded(full)
                and (value := before.buffers.get(full, value)) is not None
            ):
                state[plain_name(key)] = value
        return state

    def _buffer_shapes(self, before: Before | None = None) -> dict[str, object]:
        found = {
            name: compat.buffers_of(module)[own] for name, module, own in self._attributes.buffer_slots()
        }
        return {name: getattr(t, "shape", None) for name, t in (found | (before or Before()).buffers).items()}

    def _weights(self) -> dict[str, torch.Tensor]:
        found = {
            name: compat.buffers_of(module)[own] for name, module, own in self._attributes.buffer_slots()
        }
        return {
            name: tensor
            for name, tensor in (found | self._attributes.parameters()).items()
            if tensor is not None and not nn.parameter.is_lazy(tensor) and not tensor.is_meta
        }

    def bad_weights(self) -> list[str]:
        """The parameters and buffers that have stopped being finite."""
        weights = self._weights()
        return [name for name in weights if name not in self._never_finite and not is_finite(weights[name])]

    def mark(self) -> Callable[[], None]:
        """A way back to this point, for as long as steps are only skipped."""
        parts = self._parts
        progress, schedule = copy.deepcopy((vars(parts.progress), parts.schedule.state_dict()))
        settings, position = [settings_of(o) for o in parts.optimizers], parts.feed and parts.feed.position

        def go_back() -> None:
            vars(parts.progress).update(progress)
            parts.schedule.load_state_dict(schedule)
            for optimizer, values in zip(parts.optimizers, settings, strict=True):
                apply_settings(optimizer, values)
            if parts.feed is not None:
                parts.feed.position = position

        return go_back

    # Restoring

    def read(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Weights and optimizer state are filled in place, with no second copy. The rest waits for `apply`."""
        try:
            tree, into = self._wanted(checkpoint)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise Damaged(f"it does not hold a trainer's state ({type(error).__name__}: {error})") from None
        loaded: dict[str, Any] = checkpoint.load(tree, into, self._device)
        return loaded

    def _wanted(self, checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        manifest = checkpoint.manifest
        tree = {key: manifest.state[key] for key in _SECTIONS}
        tree["attributes"] = {
            k: v for k, v in tree["attributes"].items() if not self._attributes.is_excluded(k)
        }
        into: dict[str, torch.Tensor] = {}
        for name, module in self._attributes.modules().items():
            if name in tree["attributes"]:
                into |= self._match_module(name, module, tree["attributes"][name], checkpoint)
        own = manifest.ranks[self._rank] if self._rank < len(manifest.ranks) else None
        tree["own"] = own and {
            key: own[key] for key in ("rank_state", "second_names", "stream", "generators")
        }
        if not self._optimizers:  # Only to validate.
            return tree | {"optimizers": [], "schedule": None}, into
        if len(tree["optimizers"]) != len(self._optimizers):
            raise UsageError(
                f"The checkpoint has {len(tree['optimizers'])} optimizer(s), not {len(self._optimizers)}."
            )
        tree["optimizers"] = list(tree["optimizers"])
        for number, (optimizer, saved) in enumerate(zip(self._optimizers, tree["optimizers"], strict=True)):
            try:
                held = optimizer.match_groups(saved["kind"], saved["groups"], self._attributes.parameters())
            except UsageError as error:
                raise UsageError(f"{error} {_WAYS_ON}") from None
            every = [saved["state"], *(rank["shards"][number] for rank in manifest.ranks if rank)]
            state = {k: v for part in every for k, v in part.items() if k in held or k.startswith("/")}
            tree["optimizers"][number] = saved | {"state": state}
            into |= optimizer.reusable_tensors(state, self._attributes.parameters())
        return tree, into

    def _match_module(
        self, name: str, module: nn.Module, saved: Any, checkpoint: Checkpoint
    ) -> dict[str, torch.Tensor]:
        live = self._state_of(name, module, Before())
        buffers, resized = self._buffer_shapes(), set(checkpoint.manifest.state["resized"])
        problems = [f"{name}.{key} is new" for key in live if key not in saved]
        into = {}
        for key, node in saved.items():
            full = f"{name}.{key}"
            entry = (
                checkpoint.manifest.tensors[node["is"]]
                if isinstance(node, dict) and node.get("$") == "tensor"
                else None
            )
            if self._attributes.is_excluded(full) or (full in buffers and full in resized):
                continue
            if key not in live:
                problems.append(f"{full} is gone")
            elif entry is not None and isinstance(live[key], torch.Tensor):
                if list(live[key].shape) != entry.shape:
                    problems.append(f"{full} has shape {list(live[key].shape)}, and had {entry.shape}")
                elif live[key].layout is torch.strided and 0 not in live[key].stride():
                    into[node["is"]] = live[key]
        if problems:
            raise UsageError(f"The model no longer fits {checkpoint.folder}: {some(problems, 5)}. {_WAYS_ON}")
        return into

    def apply(self, loaded: dict[str, Any], config_changed: bool) -> list[str]:
        """Returns remarks for the user."""
        parts, own = self._parts, loaded["own"] or {}
        self._homeless = loaded["attributes"] | own.get("generators", {})
        fresh = [name for name in self._attributes.stateful() if name not in self._homeless]
        remarks = [
            f"self.{n} is not in the checkpoint, and starts afresh."
            for n in fresh
            if not self._attributes.is_excluded(n)
        ]
        self.place_homeless()
        frozen, in_eval = set(loaded["frozen"]), set(loaded["in_eval"])
        for name, parameter in self._attributes.parameters().items():
            if name.partition(".")[0] not in fresh:
                parameter.requires_grad_(
                    name not in frozen and (parameter.is_floating_point() or parameter.is_complex())
                )
        for name, module in self._attributes.submodules():
            if name.partition(".")[0] not in fresh:
                module.training = name not in in_eval
        self._attributes.refill("state", loaded["state"], loaded["second_names"])
        if own:
            self._attributes.refill("rank_state", own["rank_state"], own["second_names"])
        known = {field.name for field in fields(Progress)}
        vars(parts.progress).update(
            vars(Progress()) | {k: v for k, v in loaded["progress"].items() if k in known}
        )
        if parts.feed is not None:
            parts.feed.position = own.get("stream") or loaded["stream"]
        parts.scaler.load_state_dict(loaded["scaler"])
        if self._optimizers and self._restore_optimization(loaded, config_changed) and not config_changed:
            remarks.append(
                "The optimizer or its schedule is configured differently now. The new values apply."
            )
        return remarks

    def _restore_optimization(self, loaded: dict[str, Any], config_changed: bool) -> bool:
        schedule, pairs = self._parts.schedule, list(zip(self._optimizers, loaded["optimizers"], strict=True))
        differs = not schedule.fits(loaded["schedule"]) or any(o.is_reconfigured(saved) for o, saved in pairs)
        scheduled = self._replay_schedule(loaded["schedule"]) if differs or config_changed else None
        names = {id(parameter): name for name, parameter in self._attributes.parameters().items()}
        for number, (state, saved) in enumerate(pairs):
            state.restore(saved, names)
            if scheduled is not None:
                state.reconfigure(saved, scheduled[number] if schedule.drives(state.optimizer) else None)
            if not schedule.fits(loaded["schedule"]) and not schedule.drives(state.optimizer):
                state.forget_schedule()
        if scheduled is None:
            schedule.load_state_dict(loaded["schedule"])
        return differs

    def _replay_schedule(self, saved: Mapping[str, Any]) -> list[list[dict[str, Any]]]:
        for state in self._optimizers:
            apply_settings(state.optimizer, state.as_configured)
        self._parts.schedule.replay(saved)
        return [settings_of(state.optimizer) for state in self._optimizers]

    def place_homeless(self) -> list[str]:
        """Load the saved attributes that exist by now. Returns the names of those that still do not."""
        for name, item in self._attributes.stateful().items():
            if name in self._homeless:
                state = self._homeless.pop(name)
                if isinstance(item, nn.Module):
                    self._load_module(name, item, state)
                else:
                    item.load_state_dict(state)
        return list(self._homeless)

    def _load_module(self, name: str, module: nn.Module, saved: dict[str, Any]) -> None:
        for full, owner, own in self._attributes.buffer_slots():
            value = saved.get(full.removeprefix(f"{name}.")) if full.startswith(f"{name}.") else None
            if value is not None and value.shape != getattr(compat.buffers_of(owner)[own], "shape", None):
                compat.buffers_of(owner)[own] = value  # It was made on first use, or has grown.
        state: OrderedDict[str, Any] = module.state_dict()  # type: ignore[assignment]
        for key in state:
            if not self._attributes.is_excluded(f"{name}.{plain_name(key)}"):
                state[key] = saved.get(plain_name(key), state[key])
        module.load_state_dict(state)


_SECTIONS = (
    "attributes",
    "state",
    "second_names",
    "optimizers",
    "frozen",
    "in_eval",
    "schedule",
    "scaler",
    "progress",
    "stream",
)


def is_finite(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided or not tensor.is_floating_point() or tensor.element_size() == 1:
        return True
    # A sum needs no temporary. Only when it overflows is the slow way needed.
    return bool(tensor.detach().sum().isfinite()) or bool(tensor.isfinite().all())
