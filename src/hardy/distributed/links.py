"""TCP links that join the ranks in a tree, for everything that is not a tensor.

gloo would do, but its reduction of a few bytes costs as much as a small step, it cannot be waited on
from a watchdog, and it does not say which rank was lost. The links carry JSON, never pickles.
"""

import ipaddress
import json
import os
import secrets
import socket
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from hardy.distributed.placement import RankInfo
from hardy.errors import Crashed
from hardy.retry import attempts

CHANNELS = ("main", "saves", "watch")
_FAN_OUT = 16
_HANDSHAKE_SECONDS = 5.0
_SURELY_BUFFERED = 2048

_open_sockets: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_in_child() -> None:
    # A forked worker that kept these open would hide its rank's death.
    for sock in list(_open_sockets):
        sock.close()


os.register_at_fork(after_in_child=_close_in_child)


class PeerLost(Crashed):
    def __init__(self, rank: int, *, is_unreachable: bool = False) -> None:
        super().__init__(f"Rank {rank} {'cannot be reached' if is_unreachable else 'died'}.")
        self.rank, self.is_unreachable = rank, is_unreachable


class Link:
    def __init__(self, sock: socket.socket, rank: int) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _open_sockets.add(sock)
        self.socket, self.rank = sock, rank
        self._buffer = bytearray()

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: Any) -> None:
        self._send_text(json.dumps(message))

    def exchange(self, message: Any, *, may_wait: bool) -> Any:
        """Send and receive. One end must be willing to wait: two long messages at once would block each other."""
        text = json.dumps(message)
        if may_wait and len(text) > _SURELY_BUFFERED:
            theirs = self.receive()
            self._send_text(text)
            return theirs
        self._send_text(text)
        return self.receive()

    def _send_text(self, text: str) -> None:
        try:
            self.socket.sendall(text.encode() + b"\n")
        except OSError as error:
            raise PeerLost(self.rank) from error

    def receive(self) -> Any:
        while not self.has_message():
            self.read_some()
        line, _, self._buffer = self._buffer.partition(b"\n")
        return json.loads(line.decode())

    def has_message(self) -> bool:
        return b"\n" in self._buffer

    def read_some(self) -> None:
        try:
            data = self.socket.recv(1 << 16)
        except ConnectionError as error:
            raise PeerLost(self.rank) from error
        except OSError as error:
            raise PeerLost(self.rank, is_unreachable=True) from error
        if not data:
            raise PeerLost(self.rank)
        self._buffer += data

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # Wakes a thread that is waiting on it.
        self.socket.close()


@dataclass
class Neighbours:
    parent: Link | None = None
    children: list[Link] = field(default_factory=list)

    @property
    def links(self) -> list[Link]:
        return self.children if self.parent is None else [self.parent, *self.children]


def last_child_of_first(world_size: int) -> int:
    return min(_FAN_OUT, world_size - 1)


def connect(store: dist.Store, place: RankInfo, check: Callable[[str], None]) -> dict[str, Neighbours]:
    """Link this rank to its parent and children. `check` is told who is missing, and raises to give up.

    torchrun keeps one store across restarts, so an address in it may be a dead process's. A child
    keeps trying until the one it reaches knows the secret that was published with the address.
    """
    tree = {channel: Neighbours() for channel in CHANNELS}
    first = place.rank * _FAN_OUT + 1
    children = range(first, min(first + _FAN_OUT, place.world_size))
    with _listen(place) as server:
        secret = secrets.token_hex(16)
        address = [_own_host(place), server.getsockname()[1], secret]
        store.set(f"hardy/address/{place.rank}", json.dumps(address))
        for channel in CHANNELS if place.rank else ():
            for _ in attempts(delay=0.002):
                if parent := _call_parent(store, place.rank, channel):
                    break
                check(f"rank {(place.rank - 1) // _FAN_OUT}")
            tree[channel].parent = parent
        missing = {(rank, channel) for rank in children for channel in CHANNELS}
        accepted = {}
        while missing:
            check(f"rank {min(missing)[0]}")
            if caller := _accept_child(server, secret):
                accepted[caller[1].rank, caller[0]] = caller[1]
                missing -= accepted.keys()
    for (_, channel), link in sorted(accepted.items(), key=lambda item: item[0]):
        tree[channel].children.append(link)
    return tree


def _listen(place: RankInfo) -> socket.socket:
    if place.on_one_node:
        server = socket.create_server(("127.0.0.1", 0))
    elif socket.has_dualstack_ipv6():
        server = socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    else:
        server = socket.create_server(("", 0))
    server.settimeout(0.05)
    return server


def _own_host(place: RankInfo) -> str:
    if place.on_one_node:
        return "127.0.0.1"
    with socket.create_connection((place.master_host, place.master_port), _HANDSHAKE_SECONDS * 6) as probe:
        host: str = probe.getsockname()[0]
    # On the master's own node the route may be loopback, which other nodes cannot use.
    return place.master_host if ipaddress.ip_address(host).is_loopback else host


def _call_parent(store: dist.Store, rank: int, channel: str) -> Link | None:
    parent = (rank - 1) // _FAN_OUT
    key = f"hardy/address/{parent}"
    if not store.check([key]):
        return None
    host, port, secret = json.loads(store.get(key))
    try:
        link = Link(socket.create_connection((host, port), _HANDSHAKE_SECONDS), parent)
    except OSError:
        return None
    with suppress(PeerLost, ValueError):
        link.send([secret, rank, channel])
        if link.receive() == "welcome":
            link.send("ready")  # Without it the parent could accept a call that had been given up.
            link.socket.settimeout(None)
            return link
    link.close()
    return None


def _accept_child(server: socket.socket, secret: str) -> tuple[str, Link] | None:
    try:
        link = Link(server.accept()[0], rank=-1)
    except OSError:
        return None
    link.socket.settimeout(_HANDSHAKE_SECONDS)
    with suppress(PeerLost, ValueError, TypeError):
        given, link.rank, channel = link.receive()
        if secrets.compare_digest(given, secret):
            link.send("welcome")
            link.receive()
            link.socket.settimeout(None)
            return channel, link
    link.close()
    return None
