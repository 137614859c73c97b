"""torch's process groups."""

import atexit
import os
import secrets
import sys
from contextlib import suppress

import torch
import torch.distributed as dist

from hardy import compat
from hardy.cluster import node_name
from hardy.distributed.control import NO_TIMEOUT
from hardy.distributed.gpu import open_gpu
from hardy.distributed.interfaces import VARIABLE, choose_interface
from hardy.distributed.peers import Peers
from hardy.distributed.placement import check_devices
from hardy.errors import Crashed
from hardy.faults.classification import is_lost_peer


class ProcessGroups:
    """The default group, which is the user's, and hardy's own. So their collectives can never be confused."""

    def __init__(
        self, device: torch.device, peers: Peers, store: dist.Store, link_addresses: list[str]
    ) -> None:
        self._size = peers.size
        backend, name = "gloo", "cpu"
        if device.type == "cuda":
            open_gpu(device)
            # To NCCL, ranks with different host ids are on different machines, and may share a card.
            name = f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID', '')}"
            backend = "cpu:gloo,cuda:nccl"
            compat.configure_nccl()
        self.backend, devices = backend, peers.gather("devices", name)
        peers.run_on_all("devices", lambda: check_devices(devices, peers.rank))
        choose_interface(peers, link_addresses)
        self._owns_default_group = not dist.is_initialized()
        self.own: dist.ProcessGroup | None = None
        """None for a single rank."""
        try:
            self._connect(backend, peers, store)
        except RuntimeError as error:
            if not is_lost_peer(error) or "connect" not in str(error).lower():
                raise
            raise Crashed(
                f"Rank {peers.rank} on {node_name()} cannot connect to the other ranks through gloo. If none has "
                f"died, set {VARIABLE} to an interface on which the nodes reach each other on any port; "
                f"'hardy doctor' checks that.\n  {error}",
                cause="gloo cannot connect the ranks.",
            ) from error

    def _connect(self, backend: str, peers: Peers, store: dist.Store) -> None:
        if self._owns_default_group:
            # A prefix of its own keeps this attempt from reading a dead peer's address.
            store = dist.PrefixStore(peers.broadcast("prefix", secrets.token_hex(8)), store)
            hook = sys.excepthook
            dist.init_process_group(
                backend, store=store, rank=peers.rank, world_size=peers.size, timeout=NO_TIMEOUT
            )
            sys.excepthook = hook  # torch wraps it again at every call, and never unwraps it.
        if peers.size > 1:
            self.own = dist.new_group(backend=backend, timeout=NO_TIMEOUT)

    def close(self) -> None:
        if self.own is not None:
            dist.destroy_process_group(self.own)
            self.own = None  # Its sockets and threads last as long as any reference.
        if self._owns_default_group and self._size == 1:
            _destroy_default_group()
        elif self._owns_default_group:  # Code after fit() may still need its ranks.
            atexit.register(_destroy_default_group)


def _destroy_default_group() -> None:
    with suppress(RuntimeError):
        if dist.is_initialized():
            dist.destroy_process_group()
