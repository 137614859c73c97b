"""The trainer's attributes as state: modules, other objects with a `state_dict`, and random generators."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from hardy import compat
from hardy.errors import UsageError
from hardy.state.attributes import Attributes, GeneratorState, plain_name, state_of
from hardy.state.buffers import BufferBackup, Buffers
from hardy.state.entry import MISMATCH_ADVICE, Encode, Entry, Placement, Targets, Undo
from hardy.state.frozen import LEFT_OUT, LeftOut, identities, identity
from hardy.state.metrics import state_names
from hardy.state.source import Sections, StateSource, tensor_key
from hardy.tensors import deep_copy, tensors_in
from hardy.text import abbreviate

_SMALL_ELEMENTS = 1 << 14


def is_small(state: Any) -> bool:
    """Whether it is cheap enough to copy in every step."""
    return sum(tensor.numel() for tensor in tensors_in(state)) <= _SMALL_ELEMENTS


class _Objects(Entry):
    """Attributes with `state_dict` and `load_state_dict`, in one section and by name."""

    undoes = (Undo.STEP,)

    def __init__(self, name: str, placement: Placement, attributes: Attributes) -> None:
        super().__init__(name, placement)
        self._attributes = attributes
        self._pending: dict[str, Any] = {}
        """Loaded state whose attribute does not exist yet."""
        self._small = self._find_small()

    def _holds(self, item: object) -> bool:
        raise NotImplementedError

    def _find(self) -> dict[str, Any]:
        return {name: item for name, item in self._attributes.stateful().items() if self._holds(item)}

    def _find_saved(self) -> dict[str, Any]:
        return {name: item for name, item in self._find().items() if not self._attributes.is_excluded(name)}

    def _find_small(self) -> dict[str, Any]:
        return {
            n: item for n, item in self._find_saved().items() if not isinstance(item, nn.Module | Optimizer)
        }

    def refresh(self) -> None:
        self._small = self._find_small()

    def _backup_small(self) -> dict[str, Any]:
        states = {}
        for name, item in list(self._small.items()):
            state = item.state_dict()
            if not is_small(state):
                del self._small[name]  # An EMA, say, which changes only after the update.
            else:
                states[name] = deep_copy(state)
        return states

    def _revert_small(self, states: dict[str, Any]) -> None:
        with torch.no_grad():
            for name, state in states.items():
                self._small[name].load_state_dict(deep_copy(state))

    def load(self, loaded: Sections, config_changed: bool) -> list[str]:
        self._pending = dict(loaded.get(self.name, {}))
        new = [name for name in self._find_saved() if name not in self._pending]
        self.load_pending()
        return [f"self.{name} is not in the checkpoint, so it keeps its initial value." for name in new]

    def load_pending(self) -> list[str]:
        """Load the saved attributes that exist by now. Returns the names of those that still do not."""
        for name, item in self._attributes.stateful().items():
            if name in self._pending:
                self._load_one(name, item, self._pending.pop(name))
        return list(self._pending)

    def _load_one(self, name: str, item: Any, state: Any) -> None:
        item.load_state_dict(state)


class GeneratorsEntry(_Objects):
    """Random generators are saved for each rank: they are often seeded by rank, and otherwise drift apart."""

    sections = ("generators",)

    def __init__(self, attributes: Attributes) -> None:
        super().__init__("generators", Placement.PER_RANK, attributes)

    def _holds(self, item: object) -> bool:
        return isinstance(item, GeneratorState)

    def is_empty(self) -> bool:
        return not self._find_saved()

    def backup(self, undo: Undo) -> dict[str, Any]:
        return self._backup_small() if self._small else {}

    def revert(self, backup: dict[str, Any]) -> None:
        self._revert_small(backup)

    def encode(self, encode: Encode, backup: dict[str, Any] | None) -> Sections:
        states = {
            name: (backup or {}).get(name) or item.state_dict() for name, item in self._find_saved().items()
        }
        return {"generators": encode(states, "generators")}


class _Backup(NamedTuple):
    """A step may switch a mode or freeze a layer for a while, and fail before it switches back."""

    small: dict[str, Any]
    buffers: BufferBackup
    modules: list[nn.Module]
    modes: list[bool]
    parameters: list[nn.Parameter]
    are_trained: list[bool]


def _without(absent: set[object], state: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if identity(value) not in absent} if absent else state


class AttributesEntry(_Objects):
    """The model and every other stateful attribute, with which parameters are frozen and which modules are in eval."""

    sections = ("attributes", "frozen", "in_eval")

    def __init__(self, attributes: Attributes, buffers: Buffers) -> None:
        super().__init__("attributes", Placement.REPLICATED, attributes)
        self._buffers = buffers
        self._first_shapes = self._buffer_shapes({})
        self._modes_before_eval: dict[int, bool] = {}
        self.refresh()

    def _holds(self, item: object) -> bool:
        return not isinstance(item, GeneratorState)

    @contextmanager
    def eval_mode(self) -> Iterator[dict[int, bool]]:
        """Put all modules in eval mode for a while. A state that is captured meanwhile has their usual modes.

        It gives the modes that they get back at the end of the outermost such block, by their identities.
        """
        modules, is_outermost = self._attributes.unique_submodules(), not self._modes_before_eval
        if is_outermost:
            self._modes_before_eval = {id(module): module.training for module in modules}
        modes = self._modes_before_eval
        try:
            for module in modules:
                if module.training:
                    module.eval()
            yield modes
        finally:
            if is_outermost:
                for module in modules:  # Parents come first, and a frozen layer may have been in eval mode.
                    if module.training != modes[id(module)]:
                        module.train(modes[id(module)])
                self._modes_before_eval = {}

    def refresh(self) -> None:
        super().refresh()
        self._submodules = self._attributes.unique_submodules()
        self._parameters = list(self._attributes.parameters().values())

    def backup(self, undo: Undo) -> _Backup:
        return _Backup(
            self._backup_small() if self._small else {},
            self._buffers.backup(),
            self._submodules,
            [module.training for module in self._submodules],
            self._parameters,
            [parameter.requires_grad for parameter in self._parameters],
        )

    def revert(self, backup: _Backup) -> None:
        self._revert_small(backup.small)
        backup.buffers.restore()
        for module, mode in zip(backup.modules, backup.modes, strict=True):
            module.training = mode
        for parameter, is_trained in zip(backup.parameters, backup.are_trained, strict=True):
            parameter.requires_grad_(is_trained)

    def encode(self, encode: Encode, backup: _Backup | None, left_out: LeftOut = None) -> Sections:
        small, buffers = (backup.small, backup.buffers.by_name()) if backup else ({}, {})
        modes, trained = self._modes_before_eval, {}
        if backup:
            modes = dict(zip(map(id, backup.modules), backup.modes, strict=True))
            trained = dict(zip(map(id, backup.parameters), backup.are_trained, strict=True))
        states, absent = {}, identities(self._attributes, left_out)
        for name, item in self._find_saved().items():
            if isinstance(item, nn.Module):
                states[name] = encode(_without(absent, self._module_state(name, item, buffers)), name)
            else:
                states[name] = encode(small[name] if name in small else item.state_dict(), name)
        shapes = self._buffer_shapes(buffers)
        return {
            "attributes": states,
            "frozen": [
                name
                for name, parameter in self._attributes.parameters().items()
                if not trained.get(id(parameter), parameter.requires_grad)
            ],
            "in_eval": [
                name for name, m in self._attributes.submodules() if not modes.get(id(m), m.training)
            ],
            "resized": [name for name, shape in shapes.items() if shape != self._first_shapes.get(name)],
            **({} if left_out is None else {LEFT_OUT: dict(left_out)}),
        }

    def _module_state(
        self, name: str, module: nn.Module, buffers: Mapping[str, torch.Tensor | None]
    ) -> dict[str, Any]:
        """Its `state_dict` under plain names, with `buffers` in place of the live ones."""
        state, of_metrics = {}, state_names(self._attributes.submodules())
        for key, value in state_of(module).items():
            full = f"{name}.{plain_name(key)}"
            is_left_out = self._attributes.is_excluded(full) or full in of_metrics
            if not is_left_out and (value := buffers.get(full, value)) is not None:
                state[plain_name(key)] = value
        return state

    def _buffer_shapes(self, instead: Mapping[str, torch.Tensor | None]) -> dict[str, object]:
        return {
            name: getattr(t, "shape", None) for name, t in {**self._attributes.buffers(), **instead}.items()
        }

    def select(self, saved: Sections, source: StateSource) -> tuple[Sections, Targets]:
        wanted, targets = super().select(saved, source)
        states = wanted["attributes"] = {
            name: state
            for name, state in saved["attributes"].items()
            if not self._attributes.is_excluded(name)
        }
        # Format 1 may hold a persistent metric's state among the weights.
        any_shape = (set(saved["resized"]) & self._attributes.buffers().keys()) | state_names(
            self._attributes.submodules()
        )
        absent = identities(self._attributes, saved.get(LEFT_OUT))
        for name, module in self._attributes.modules().items():
            if name in states:
                targets |= self._match_module(name, module, states[name], any_shape, absent, source)
        return wanted, targets

    def _match_module(
        self,
        name: str,
        module: nn.Module,
        saved: Any,
        any_shape: set[str],
        absent: set[object],
        source: StateSource,
    ) -> Targets:
        live, targets = self._module_state(name, module, {}), {}
        problems = [f"{name}.{key} is new" for key in _without(absent, live) if key not in saved]
        for key, node in saved.items():
            full = f"{name}.{key}"
            if self._attributes.is_excluded(full) or full in any_shape:
                continue
            if key not in live:
                problems.append(f"{full} is gone")
            elif (stored := tensor_key(node)) is not None and isinstance(tensor := live[key], torch.Tensor):
                if list(tensor.shape) != source.shape_of(stored):
                    problems.append(
                        f"{full} has shape {list(tensor.shape)}, and had {source.shape_of(stored)}"
                    )
                elif tensor.layout is torch.strided and 0 not in tensor.stride():
                    targets[stored] = tensor
        if problems:
            raise UsageError(
                f"The model no longer fits {source}: {abbreviate(problems, 5)}. {MISMATCH_ADVICE}"
            )
        return targets

    def load(self, loaded: Sections, config_changed: bool) -> list[str]:
        new = self._find().keys() - loaded["attributes"].keys()
        remarks = super().load(loaded, config_changed)
        frozen, in_eval = set(loaded["frozen"]), set(loaded["in_eval"])
        for name, parameter in self._attributes.parameters().items():
            if name.partition(".")[0] not in new:
                can_train = parameter.is_floating_point() or parameter.is_complex()
                parameter.requires_grad_(can_train and name not in frozen)
        for name, module in self._attributes.submodules():
            if name.partition(".")[0] not in new:
                module.training = name not in in_eval
        return remarks

    def _load_one(self, name: str, item: Any, state: Any) -> None:
        if not isinstance(item, nn.Module):
            return super()._load_one(name, item, state)
        for full, owner, own in self._attributes.buffer_slots():
            value = state.get(full.removeprefix(f"{name}.")) if full.startswith(f"{name}.") else None
            if value is not None and value.shape != getattr(compat.buffers_of(owner)[own], "shape", None):
                compat.buffers_of(owner)[own] = value  # It was made on first use, or has grown.
        merged = item.state_dict()
        for key in merged:
            if not self._attributes.is_excluded(f"{name}.{plain_name(key)}"):
                merged[key] = state.get(plain_name(key), merged[key])
        item.load_state_dict(merged)
