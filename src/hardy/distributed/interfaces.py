"""Which network interface gloo uses. By itself it takes the host name's address, which may be loopback."""

import ipaddress
import os
import socket
from contextlib import suppress

import psutil

from hardy.distributed.peers import Peers
from hardy.errors import UsageError

VARIABLE = "GLOO_SOCKET_IFNAME"
_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def choose_interface(peers: Peers, link_addresses: list[str]) -> None:
    """Point gloo at an address by which the ranks' links have reached another host, unless the user has chosen."""
    host = socket.gethostname()
    own = [text for text in link_addresses if not _parse(text).is_loopback]
    # Some ranks have links only within their host.
    by_host = peers.reduce("addresses", {host: own} if own else {}, lambda first, second: second | first)
    proven = [_parse(text) for text in own or by_host.get(host, [])] if len(by_host) > 1 else []
    peers.run_on_all("interface", lambda: _choose(host, proven))


def _choose(host: str, proven: list[_Address]) -> None:
    if not (chosen := os.environ.get(VARIABLE)) and (not proven or _address_of(host) in proven):
        return
    interfaces = {
        name: [
            _parse(entry.address) for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6)
        ]
        for name, entries in psutil.net_if_addrs().items()
    }
    right = next((name for name, addresses in interfaces.items() if set(addresses) & set(proven)), None)
    if right and not chosen:
        os.environ[VARIABLE] = right
    for name in chosen.split(",") if chosen else ():
        if not (addresses := interfaces.get(name)):
            problem = f"{host} has no such interface with an address (it has {', '.join(interfaces)})"
        elif right and all(address.is_loopback for address in addresses):
            problem = f"other hosts cannot reach that (they reach {host} through {right})"
        else:
            continue
        raise UsageError(f"{VARIABLE} names '{name}', but {problem}. Unset it, and hardy chooses.")


def _address_of(host: str) -> _Address | None:
    with suppress(OSError):
        return _parse(str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0]))
    return None


def _parse(text: str) -> _Address:
    address = ipaddress.ip_address(text.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address
