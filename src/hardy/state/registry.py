"""The list of everything that makes up a run's state. Saving, undoing and restoring all go through it."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from hardy.distributed.context import RunContext
from hardy.errors import DamagedCheckpoint, UsageError
from hardy.state.attribute_entries import AttributesEntry, GeneratorsEntry
from hardy.state.attributes import Attributes
from hardy.state.buffers import Buffers
from hardy.state.codec import Encoder, identity_of
from hardy.state.entry import Entry, Placement, Targets, Undo
from hardy.state.frozen import FrozenParameters, LeftOut
from hardy.state.lock import StateLock
from hardy.state.manual_entry import ManualEntry
from hardy.state.metric_entries import MetricsEntry, OwnMetricsEntry
from hardy.state.optimizer_entries import OptimizersEntry, OptimizerShardsEntry, ReplayableSchedulers
from hardy.state.optimizers import OptimizerState
from hardy.state.shards import Block, empty_for, saved_dims
from hardy.state.simple_entries import (
    HasPosition,
    PlainDictEntry,
    ProgressEntry,
    ScalerEntry,
    Stateful,
    StreamEntry,
)
from hardy.state.source import Sections, StateSource, tensor_keys
from hardy.state.swapped_weights import SwappedWeights
from hardy.state.weight_check import WeightCheck
from hardy.tensors import is_equal, is_finite


@dataclass(frozen=True)
class Captured:
    """The state as JSON trees and named tensors. The tensors are still the live ones."""

    replicated: Sections
    replicated_tensors: dict[str, torch.Tensor]
    own: Sections | None
    """What only this rank holds, if anything."""
    own_tensors: dict[str, torch.Tensor]
    stable: set[str]
    """Tensors that change only under the state lock."""
    weights: set[str]
    """Tensors that must be finite for the checkpoint to be worth keeping."""
    shard_tensors: dict[str, torch.Tensor]
    """This rank's blocks of the sharded tensors, to which the replicated tree refers."""
    blocks: dict[str, Block]


@dataclass(frozen=True)
class LoadedState:
    """What was read from a source for each entry, and has not been applied yet."""

    sections: list[Sections]


@dataclass(slots=True)
class Backup:
    entries: list[Entry]
    copies: list[Any]

    def restore(self) -> None:
        for entry, copied in zip(self.entries, self.copies, strict=True):
            entry.revert(copied)


class StateRegistry:
    def __init__(
        self,
        context: RunContext,
        attributes: Attributes,
        lock: StateLock,
        *,
        optimizers: list[Optimizer],
        schedulers: ReplayableSchedulers,
        scaler: Stateful,
        stream: HasPosition | None,
        is_data_sharded: bool,
        saves_metrics: bool = True,
        mesh: Any = None,
        is_manual: bool = False,
    ) -> None:
        """`mesh` is that of the sharded modules, if there are any. With `is_manual`, a step also updates."""
        self._mesh, self.shards = mesh, 1 if mesh is None else mesh.size(-1)
        self._rank, self._device = context.peers.rank, context.device
        self.attributes, self.lock, self.buffers = attributes, lock, Buffers(attributes)
        self.parameters = list(attributes.parameters().values())
        self._modules = AttributesEntry(attributes, self.buffers)
        self._generators = GeneratorsEntry(attributes)
        self.swapped = SwappedWeights(attributes, lock)
        self.metrics, self.weight_check = (
            MetricsEntry(context, attributes, saves_metrics),
            WeightCheck(attributes, self.swapped),
        )
        self.frozen = FrozenParameters(attributes, context.peers)
        self._manual = ManualEntry(attributes) if is_manual else None
        optimizer_states = [OptimizerState(optimizer) for optimizer in optimizers]
        # A tensor that several entries hold is stored once, under the first of them.
        self.entries = [
            self._modules,
            self._generators,
            PlainDictEntry("state", Placement.REPLICATED, attributes),
            PlainDictEntry("rank_state", Placement.PER_RANK, attributes),
            ProgressEntry(context.progress),
            StreamEntry(Placement.REPLICATED, stream, in_use=not is_data_sharded),
            StreamEntry(Placement.PER_RANK, stream, in_use=is_data_sharded),
            ScalerEntry(scaler, is_manual),
            self.metrics,
            OwnMetricsEntry(self.metrics),
            OptimizersEntry(optimizer_states, schedulers, attributes, is_manual),
            OptimizerShardsEntry(optimizer_states, attributes),
            *filter(None, [self._manual]),
        ]
        self._to_undo = {undo: [entry for entry in self.entries if undo in entry.undoes] for undo in Undo}
        self._step_backup: Backup | None = None
        self.note_initial_weights()

    def note_initial_weights(self) -> None:
        """Take the tensors that are not finite now, such as a mask of -inf, to be so on purpose."""
        self._never_finite = {name for name, tensor in self._weights().items() if not is_finite(tensor)}

    def refresh(self) -> None:
        """Look at the trainer's attributes again, after something that may have added to them."""
        self.buffers.refresh()
        self.parameters = list(self.attributes.parameters().values())
        for entry in self.entries:
            entry.refresh()

    def has_per_rank_state(self) -> bool:
        """Whether this rank holds state that no other has, shards of the model apart."""
        return any(
            entry.placement is not Placement.REPLICATED and not entry.is_empty() for entry in self.entries
        )

    def eval_mode(self) -> AbstractContextManager[dict[int, bool]]:
        return self._modules.eval_mode()

    def bad_weights(self) -> list[str]:
        """The parameters and buffers that have stopped being finite."""
        return [
            n
            for n, tensor in self._weights().items()
            if n not in self._never_finite and not is_finite(tensor)
        ]

    def _weights(self) -> dict[str, torch.Tensor]:
        return {
            name: tensor
            for name, tensor in (self.attributes.buffers() | self.attributes.parameters()).items()
            if tensor is not None and not nn.parameter.is_lazy(tensor) and not tensor.is_meta
        }

    # Undoing

    def backup(self, undo: Undo) -> Backup:
        entries = self._to_undo[undo]
        return Backup(entries, [entry.backup(undo) for entry in entries])

    def begin_step(self) -> None:
        """Back up what the user's code may change. Follow it with `keep_step` or `undo_step`."""
        self.metrics.pool()
        self.lock.acquire()
        try:
            self._step_backup = self.backup(Undo.STEP)
        finally:
            self.lock.release()

    def has_step_changed_anything(self) -> bool:
        """Whether the plain dicts or a small object differ from the step's backup."""
        assert self._step_backup is not None
        return not is_equal(self._step_backup.copies, self.backup(Undo.STEP).copies)

    def keep_step(self) -> None:
        """Drop the step's backup. The caller holds the state lock."""
        self._step_backup = None

    def undo_step(self) -> None:
        if self._step_backup is not None:
            self.lock.acquire()  # Or a rescue could read buffers whose restoring is only queued.
            try:
                self._step_backup.restore()
                self._step_backup = None
            finally:
                self.lock.release()

    # Saving

    def capture(self, left_out: LeftOut = None, *, before_step: bool = False) -> Captured:
        """Encode the state, less the frozen parameters that `self.frozen` has just chosen as `left_out`.

        With `before_step`, leave out what a step in flight has done, as a rescue must.
        """
        backup = self._step_backup if before_step else None
        copies = dict(zip(backup.entries, backup.copies, strict=True)) if backup else {}
        replicated: Sections = {}
        own: Sections = {}
        encoder, own_encoder, stable = Encoder(), Encoder(prefix=f"rank{self._rank}."), set[str]()
        has_per_rank_state = self.has_per_rank_state()
        for entry in self.entries:
            if (is_replicated := entry.placement is Placement.REPLICATED) or has_per_rank_state:
                sections, into = (replicated, encoder) if is_replicated else (own, own_encoder)
                known = len(into.tensors)
                if entry is self._modules:
                    sections |= self._modules.encode(into.encode, copies.get(entry), left_out)
                else:
                    sections |= entry.encode(into.encode, copies.get(entry))
                if entry.is_stable:
                    stable.update(islice(into.tensors, known, None))
        weights = (self._weights().keys() - self._never_finite) & encoder.tensors.keys()
        self._check_blocks(encoder, own_encoder)
        substitutes = self.swapped.substitutes()
        if self._manual is not None:
            substitutes |= self._manual.substitutes(copies.get(self._manual))
        if substitutes:
            encoder.tensors = {key: substitutes.get(identity_of(t), t) for key, t in encoder.tensors.items()}
        shards = {key: encoder.tensors.pop(key) for key in encoder.blocks}
        return Captured(
            replicated,
            encoder.tensors,
            own or None,
            own_encoder.tensors,
            stable,
            weights,
            shards,
            encoder.blocks,
        )

    def _check_blocks(self, shared: Encoder, own: Encoder) -> None:
        place = self._rank % self.shards, self.shards
        odd = [key for key, block in shared.blocks.items() if (block.index, block.count) != place]
        for key in (*odd, *own.blocks):
            raise UsageError(
                f"'{key}' cannot be saved: it is a DTensor, and not divided as the model is under "
                "trainer.strategy=fsdp, or not part of the state that all ranks share. Store its full_tensor()."
            )

    # Restoring

    def read(self, source: StateSource) -> LoadedState:
        """Read and check a state. Weights and optimizer state are filled in place; the rest waits for `apply`."""
        own = source.ranks[self._rank] if self._rank < len(source.ranks) else None
        wanted, targets = [], Targets()
        try:
            for entry in self.entries:
                saved = source.replicated if entry.placement is Placement.REPLICATED else own
                sections, tensors = ({}, {}) if saved is None else entry.select(saved, source)
                wanted.append(sections)
                targets |= tensors
            if self._mesh is not None:
                targets |= self._other_dtensors(wanted, source, targets)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise DamagedCheckpoint(
                f"it does not hold a trainer's state ({type(error).__name__}: {error})"
            ) from None
        return LoadedState(source.load(wanted, targets, self._device))

    def _other_dtensors(self, wanted: list[Sections], source: StateSource, targets: Targets) -> Targets:
        """For what is sharded outside modules and optimizers: as it is now, or else as it was saved."""
        live = Encoder()
        live.encode(self.attributes.namespace["state"], "self.state")
        for name, item in self.attributes.stateful().items():
            if not isinstance(item, nn.Module) and not self.attributes.is_excluded(name):
                live.encode(item.state_dict(), name)
        dims = saved_dims(wanted) | {
            key: block.dim
            for key in tensor_keys(wanted)
            if (block := live.blocks.get(key)) and block.whole == source.shape_of(key)
        }
        return {
            key: empty_for(source, key, self._mesh, dim) for key, dim in dims.items() if key not in targets
        }

    def apply(self, loaded: LoadedState, config_changed: bool) -> list[str]:
        """Finish a restore, and return remarks for the user. The caller holds the state lock."""
        pairs = zip(self.entries, loaded.sections, strict=True)
        remarks = [remark for entry, sections in pairs for remark in entry.load(sections, config_changed)]
        self.refresh()
        return remarks

    def load_pending(self) -> list[str]:
        """Restore attributes that `on_fit_start` has only now created. Returns those that are still missing."""
        missing = self._modules.load_pending() + self._generators.load_pending()
        self.metrics.put_loaded()
        return missing
