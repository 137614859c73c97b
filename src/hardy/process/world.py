"""Joining the other ranks: the links first, so that the watchdog guards the process groups' birth."""

import atexit
import os
import secrets
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from hardy import compat
from hardy.errors import Crashed, HardyError
from hardy.process.gpu import GpuMonitor, open_gpu
from hardy.process.links import CHANNELS, Neighbours, connect
from hardy.process.peers import Peers
from hardy.process.placement import Placement, check_devices
from hardy.text import span

# The watchdog owns every deadline. A group that times out by itself stays broken, or ends the process.
_NEVER = timedelta(days=7)


class World:
    def __init__(self, place: Placement, device: torch.device) -> None:
        self.place, self.device = place, device
        self.rank, self.size = place.rank, place.world_size
        self.links = {channel: Neighbours() for channel in CHANNELS}
        self.peers = self.save_peers = Peers()
        self.gradient_group: dist.ProcessGroup | None = None
        self.gpu = GpuMonitor(place.rank, device)
        self._store: dist.Store | None = None
        self._made_default_group = False

    def link(self, patience: float, give_up: Callable[[], HardyError | None]) -> None:
        if self.size == 1:
            return
        began = time.monotonic()

        def check(missing: str) -> None:
            if ending := give_up():
                raise ending
            if time.monotonic() - began > patience:
                raise Crashed(f"Rank {self.rank} waited {span(patience)} for {missing}, which never started.")

        self._store = self._open_store(check)
        self.links = connect(self._store, self.place, check)
        self.peers = Peers(self.rank, self.size, self.links["main"])
        self.save_peers = Peers(self.rank, self.size, self.links["saves"])

    def _open_store(self, check: Callable[[str], None]) -> dist.Store:
        if dist.is_initialized():
            return compat.default_store()
        host, port = self.place.master_host, self.place.master_port
        serve = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        while True:
            try:
                store = dist.TCPStore(
                    host, port, None, serve, timedelta(seconds=20), wait_for_workers=False, multi_tenant=True
                )
            except dist.DistError as error:
                if serve:
                    raise Crashed(f"Rank 0 cannot listen on port {port}; set MASTER_PORT. {error}") from error
                check(f"rank 0 at {host}:{port}")
            else:
                store.set_timeout(_NEVER)
                return store

    def make_groups(self) -> None:
        """The default group is the user's. Gradients get their own, so the two can never be confused."""
        backend, name = "gloo", "cpu"
        if self.device.type == "cuda":
            open_gpu(self.device)
            # To NCCL, ranks with different host ids are on different machines, and may share a card.
            name = f"{torch.cuda.get_device_properties(self.device).uuid} {os.environ.get('NCCL_HOSTID', '')}"
            backend = "cpu:gloo,cuda:nccl"
            compat.configure_nccl()
        devices = self.peers.gather("devices", name)
        self.peers.agree("devices", lambda: check_devices(devices, self.rank))
        if not dist.is_initialized():
            # A prefix of its own keeps this attempt from reading a dead peer's address.
            prefix = self.peers.broadcast("prefix", secrets.token_hex(8))
            store = dist.PrefixStore(prefix, self._store or dist.HashStore())
            hook = sys.excepthook
            dist.init_process_group(
                backend, store=store, rank=self.rank, world_size=self.size, timeout=_NEVER
            )
            sys.excepthook = hook  # torch wraps it again at every call, and never unwraps it.
            self._made_default_group = True
        if self.size > 1:
            self.gradient_group = dist.new_group(backend=backend, timeout=_NEVER)
        self.gpu.open([group for group in (dist.group.WORLD, self.gradient_group) if group and self.size > 1])

    def close(self) -> None:
        self.gpu.close()
        if self.gradient_group is not None:
            dist.destroy_process_group(self.gradient_group)
            self.gradient_group = None  # Its sockets and threads last as long as any reference.
        if self._made_default_group:
            if self.size == 1:
                _destroy_default_group()
            else:  # Code after fit() may still need its ranks.
                atexit.register(_destroy_default_group)
        for neighbours in self.links.values():
            for link in neighbours.links:
                link.close()


def _destroy_default_group() -> None:
    with suppress(RuntimeError):
        if dist.is_initialized():
            dist.destroy_process_group()
