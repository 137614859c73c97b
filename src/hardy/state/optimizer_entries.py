"""The optimizers and their schedulers as state."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from hardy.errors import UsageError
from hardy.fsdp_compat import is_dtensor
from hardy.state.attributes import Attributes
from hardy.state.entry import MISMATCH_ADVICE, Encode, Entry, Placement, Targets, Undo
from hardy.state.optimizers import GroupCopies, OptimizerState, Settings, apply_settings, settings_of
from hardy.state.shards import optimizer_targets
from hardy.state.simple_entries import Stateful
from hardy.state.source import Sections, StateSource
from hardy.tensors import deep_copy


class ReplayableSchedulers(Stateful, Protocol):
    def drives(self, optimizer: object) -> bool: ...
    def fits(self, saved: Mapping[str, Any]) -> bool: ...
    def is_reconfigured(self, saved: Mapping[str, Any]) -> bool: ...
    def replay(self, saved: Mapping[str, Any]) -> None: ...


class _Backup(NamedTuple):
    groups: GroupCopies
    schedulers: dict[str, Any] | None = None
    described: list[dict[str, Any]] | None = None
    """All of each optimizer, before a step that updates."""


def _saved_names(attributes: Attributes) -> dict[int, str]:
    return {id(p): name for name, p in attributes.parameters().items() if not attributes.is_excluded(name)}


class OptimizersEntry(Entry):
    """The optimizers and schedulers. They are one entry because a changed config replays the ones on the others."""

    undoes = (Undo.STEP, Undo.SKIPPED_STEPS)
    is_stable = True

    def __init__(
        self,
        optimizers: list[OptimizerState],
        schedulers: ReplayableSchedulers,
        attributes: Attributes,
        is_manual: bool,
    ) -> None:
        super().__init__("optimizers")
        self._optimizers, self._schedulers, self._attributes = optimizers, schedulers, attributes
        self._is_manual = is_manual

    def _describe(self, before: GroupCopies | None) -> list[dict[str, Any]]:
        names = _saved_names(self._attributes)
        return [own.describe(names, before) for own in self._optimizers]

    def backup(self, undo: Undo) -> _Backup:
        groups = {id(group): group.copy() for own in self._optimizers for group in own.optimizer.param_groups}
        if undo is Undo.STEP:
            return _Backup(groups, None, deep_copy(self._describe(None)) if self._is_manual else None)
        for group in groups.values():  # A scheduler changes a rate that is a tensor in place.
            del group["params"]
        return copy.deepcopy(_Backup(groups, self._schedulers.state_dict()))

    def revert(self, backup: _Backup) -> None:
        for own, described in zip(self._optimizers, backup.described or (), strict=False):
            groups = own.optimizer.param_groups
            own.restore(described, _saved_names(self._attributes))
            own.optimizer.param_groups = groups  # Backups know them by identity. Their values follow below.
        if backup.schedulers is not None:
            self._schedulers.load_state_dict(backup.schedulers)
        for own in self._optimizers:
            for group in own.optimizer.param_groups:
                group.update(backup.groups.get(id(group), ()))

    def encode(self, encode: Encode, backup: _Backup | None) -> Sections:
        described = (backup and backup.described) or self._describe(backup.groups if backup else None)
        return {
            "optimizers": [encode(own, f"optimizer{number}") for number, own in enumerate(described)],
            "schedule": encode(self._schedulers.state_dict(), "schedule"),
        }

    def select(self, saved: Sections, source: StateSource) -> tuple[Sections, Targets]:
        if not self._optimizers:  # Only to validate.
            return {}, {}
        if len(saved["optimizers"]) != len(self._optimizers):
            raise UsageError(
                f"The checkpoint has {len(saved['optimizers'])} optimizer(s), not {len(self._optimizers)}."
            )
        parameters, wanted, targets = self._attributes.parameters(), [], Targets()
        for number, (own, described) in enumerate(zip(self._optimizers, saved["optimizers"], strict=True)):
            try:
                held = own.match_groups(described["kind"], described["groups"], parameters)
            except UsageError as error:
                raise UsageError(f"{error} {MISMATCH_ADVICE}") from None
            # Whichever ranks saved it, this one reads the state of the parameters that it holds now.
            parts = [described["state"], *(rank["shards"][number] for rank in source.ranks if rank)]
            state = {k: v for part in parts for k, v in part.items() if k in held or k.startswith("/")}
            wanted.append(described | {"state": state})
            targets |= own.reusable_tensors(state, parameters)
            for name in state.keys() & parameters.keys():
                if is_dtensor(parameters[name]):
                    targets |= optimizer_targets(state[name], parameters[name], source, targets)
        return {"optimizers": wanted, "schedule": saved["schedule"]}, targets

    def load(self, loaded: Sections, config_changed: bool) -> list[str]:
        if not self._optimizers:
            return []
        schedulers, schedule = self._schedulers, loaded["schedule"]
        pairs = list(zip(self._optimizers, loaded["optimizers"], strict=True))
        differs = not schedulers.fits(schedule) or any(own.is_reconfigured(saved) for own, saved in pairs)
        differs = differs or schedulers.is_reconfigured(schedule)
        replayed = self._replay(schedule) if differs or config_changed else None
        names = {id(parameter): name for name, parameter in self._attributes.parameters().items()}
        for number, (own, saved) in enumerate(pairs):
            is_scheduled = schedulers.drives(own.optimizer)
            own.restore(saved, names)
            if replayed is not None:
                own.reconfigure(saved, replayed[number] if is_scheduled else None)
            if not schedulers.fits(schedule) and not is_scheduled:
                own.forget_schedule()
        if replayed is None:
            schedulers.load_state_dict(schedule)
        remark = "The optimizer or its schedule is configured differently now. The new values apply."
        return [remark] if differs and not config_changed else []

    def _replay(self, schedule: Mapping[str, Any]) -> list[Settings]:
        for own in self._optimizers:
            apply_settings(own.optimizer, own.as_configured)
        self._schedulers.replay(schedule)
        return [settings_of(own.optimizer) for own in self._optimizers]


class OptimizerShardsEntry(Entry):
    """This rank's part of each ZeroRedundancyOptimizer. `OptimizersEntry` reads the parts of all ranks back."""

    is_stable = True

    def __init__(self, optimizers: list[OptimizerState], attributes: Attributes) -> None:
        super().__init__("optimizer shards", Placement.SHARDED)
        self._optimizers, self._attributes = optimizers, attributes

    def is_empty(self) -> bool:
        return not any(own.is_sharded for own in self._optimizers)

    def encode(self, encode: Encode, backup: None) -> Sections:
        names = _saved_names(self._attributes)
        shards = [(own.is_sharded and own.split_state(names)[0]) or {} for own in self._optimizers]
        return {"shards": encode(shards, "shards")}

    def load(self, loaded: Sections, config_changed: bool) -> list[str]:
        return []
