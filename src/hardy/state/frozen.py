"""`checkpoint.exclude: [frozen]`: the parameters that a checkpoint leaves out, since a restart builds them again."""

import ctypes
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from xxhash import xxh3_128_intdigest

from hardy.config.changes import FROZEN
from hardy.distributed.peers import Peers
from hardy.fsdp_compat import is_dtensor, local_of, memory_of
from hardy.state.attributes import Attributes
from hardy.state.fingerprints import fingerprints_of, weighted_sum
from hardy.state.large_buffers import is_large
from hardy.state.page_watch import PageWatch

LEFT_OUT = "left_out"
"""The section that has their fingerprints, by name."""
LeftOut = Mapping[str, str] | None
"""None if the setting is off."""


@dataclass
class _AsBuilt:
    fingerprint: str
    checksum: object
    """Of this rank's part."""
    watch: PageWatch | None = None

    def matches(self, parameter: torch.Tensor) -> bool:
        """torch's version counter misses a write through `.data`, so only the kernel can spare the reading."""
        local = local_of(parameter).detach()
        if self.watch is not None and self.watch.is_unchanged(local):
            return True
        self.watch = None
        if _checksum(local) != self.checksum:
            return False
        with suppress(OSError):
            self.watch = PageWatch(local) if local.is_cpu and is_large(local) else None
        return True


class FrozenParameters:
    """A parameter is left out while it needs no gradient, and has the bits with which it was built."""

    def __init__(self, attributes: Attributes, peers: Peers) -> None:
        self._attributes, self._peers = attributes, peers
        self._as_built: dict[str, _AsBuilt] = {}
        self._left_out: LeftOut = None

    @property
    def is_on(self) -> bool:
        """If the trainer has an attribute of that name, the setting means that attribute."""
        return FROZEN in self._attributes.exclude and FROZEN not in self._attributes.namespace

    def candidates(self) -> dict[str, nn.Parameter]:
        return {
            name: parameter
            for name, parameter in self._attributes.parameters().items()
            if _is_plain(parameter) and not self._attributes.is_excluded(name)
        }

    def note_built(self, names: Collection[str]) -> None:
        """These parameters now have the values that a restart would give them. All ranks call this together."""
        live = {name: parameter for name, parameter in self.candidates().items() if name in names}
        for name, fingerprint in fingerprints_of(live, self._peers).items():
            self._as_built[name] = _AsBuilt(fingerprint, _checksum(local_of(live[name]).detach()))

    def choose(self) -> LeftOut:
        """What a save may leave out now. All ranks call this together."""
        if not self.is_on:
            return None
        frozen = [name for name, parameter in self.candidates().items() if not parameter.requires_grad]
        self._forget_changed(frozen)
        self._left_out = {name: self._as_built[name].fingerprint for name in frozen if name in self._as_built}
        return self._left_out

    def choose_alone(self) -> tuple[LeftOut, bool]:
        """For a rescue: the last choice less what has changed on this rank since, and whether anything has."""
        if self._left_out is None:
            return None, False
        changed = set(self._changed(self._left_out))
        return {name: value for name, value in self._left_out.items() if name not in changed}, bool(changed)

    def follow(self, left_out: Mapping[str, str]) -> list[str]:
        """After a load, return what the checkpoint left out and is not as it was. All ranks call this together.

        What it holds stays saved: it may look as built only because an earlier `fit` has left it in memory.
        """
        self._forget_changed(left_out)
        self.note_built(left_out.keys() - self._as_built.keys())
        self._as_built = {name: built for name, built in self._as_built.items() if name in left_out}
        self._left_out = (
            {name: built.fingerprint for name, built in self._as_built.items()} if self.is_on else None
        )
        return [
            name
            for name, fingerprint in left_out.items()
            if not self._attributes.is_excluded(name)
            if name not in self._as_built or self._as_built[name].fingerprint != fingerprint
        ]

    def differing(self, left_out: Mapping[str, str]) -> list[str]:
        """Those of these parameters that exist and have other bits. All ranks call this together."""
        live = {name: parameter for name, parameter in self.candidates().items() if name in left_out}
        return [name for name, own in fingerprints_of(live, self._peers).items() if own != left_out[name]]

    def _changed(self, names: Iterable[str]) -> list[str]:
        live, known = self.candidates(), (name for name in names if name in self._as_built)
        return [name for name in known if name not in live or not self._as_built[name].matches(live[name])]

    def _forget_changed(self, names: Iterable[str]) -> None:
        for name in self._peers.reduce("changed", self._changed(names), lambda a, b: sorted({*a, *b})):
            del self._as_built[name]


def identities(attributes: Attributes, left_out: LeftOut) -> set[object]:
    """To know those parameters in a `state_dict`, where a tied one has several names."""
    every = attributes.parameters() if left_out else {}
    return {identity(every[name]) for name in left_out or () if name in every} - {None}


def identity(value: Any) -> object:
    return (memory_of(value), value.shape, value.stride()) if _is_plain(value) else None


def _is_plain(value: Any) -> bool:
    is_tensor = type(value) in (nn.Parameter, torch.Tensor) or is_dtensor(value)
    return is_tensor and value.layout is torch.strided and not (value.is_complex() or value.is_meta)


def _checksum(local: torch.Tensor) -> object:
    """Many times quicker than a fingerprint on the CPU."""
    if not local.is_cpu or not local.numel():
        return local.dtype, local.shape, weighted_sum(local)
    dense = local.contiguous()
    memory = (ctypes.c_char * dense.nbytes).from_address(dense.data_ptr())
    return local.dtype, local.shape, xxh3_128_intdigest(memoryview(memory))
