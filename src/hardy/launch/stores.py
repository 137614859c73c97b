"""Hosting and reaching torch's key-value stores."""

import errno
import ipaddress
import os
import socket
from contextlib import suppress
from datetime import timedelta

from torch.distributed import TCPStore

from hardy import compat
from hardy.errors import UsageError
from hardy.launch.flags import RendezvousConfig


def host_store(address: str, port: int = 0) -> TCPStore:
    """A store that only this node can reach if `address` is a loopback one. Port 0 takes a free port."""
    if is_loopback(address):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
    else:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        listener = socket.create_server(
            ("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
        )
        address = "127.0.0.1"
    port = listener.getsockname()[1]
    return compat.store_on_socket(address, port, listener.detach(), timedelta(seconds=60))


def host_rendezvous(rendezvous: RendezvousConfig) -> TCPStore | None:
    """The rendezvous store, if it is for this launcher to host."""
    if rendezvous.is_host is False or (rendezvous.is_host is None and not _is_this_node(rendezvous.host)):
        return None
    try:
        return host_store(rendezvous.host, rendezvous.port)
    except OSError as error:
        if rendezvous.is_host is None and error.errno == errno.EADDRINUSE:
            return None  # Another launcher on this node was quicker.
        raise UsageError(
            f"This node is to host the rendezvous, but cannot listen on port {rendezvous.port}: "
            f"{os.strerror(error.errno or 0)}. Choose another port, and check that only one node hosts."
        ) from None


def route_to(host: str, port: int) -> str | None:
    """This node's address on the way to a store, or None if nothing answers there."""
    with suppress(OSError), socket.create_connection((host, port), timeout=2) as probe:
        return str(probe.getsockname()[0])
    return None


def is_loopback(address: str) -> bool:
    """Whether it is written as one. A host's own name may resolve to loopback, and still be meant for others."""
    with suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return address == "localhost"


def _is_this_node(host: str) -> bool:
    # torch compares names, which misses an address that the host's name does not resolve to.
    with suppress(socket.gaierror):
        for family, kind, _, _, address in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as own:
                own.bind(address)
                return True
    return host == socket.gethostname()
