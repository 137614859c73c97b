"""Collectives through files, for ranks whose control channel is gone."""

import json
from collections.abc import Callable
from functools import reduce
from itertools import count
from typing import Any, TypeVar

from hardy.distributed.peers import Peers
from hardy.retry import attempts
from hardy.rundir.storage import Folder

T = TypeVar("T")
_LONGEST_PAUSE = 0.25


def wait_for_file(folder: Folder, name: str) -> Any:
    """The JSON in a file, once it is there. The caller must see to a deadline."""
    for number in attempts(delay=0.002, max_delay=_LONGEST_PAUSE):
        if folder.size(name) is not None:
            break
        if number % 8 == 0:
            look_again(folder)
    return json.loads(folder.read(name))


def look_again(folder: Folder) -> None:
    """NFS remembers that a name was missing, until this host changes the folder."""
    if folder.is_local:
        folder.write("fence", b"", sync=False)


class FolderPeers(Peers):
    def __init__(self, folder: Folder, rank: int, size: int, on_message: Callable[[], None]) -> None:
        super().__init__(rank, size)
        self._folder, self._on_message, self._turns = folder, on_message, count()

    def reduce(
        self,
        topic: str,
        value: T,
        merge: Callable[[T, T], T],
        encode: Callable[[T], Any] = lambda value: value,
        decode: Callable[[Any], T] = lambda value: value,
    ) -> T:
        values, name = self.collect(topic, encode(value)), f"{next(self._turns)}-merged"
        if self.rank:
            return decode(self._receive(name))
        self._send(name, encode(merged := reduce(merge, map(decode, values))))
        return merged

    def collect(self, topic: str, value: T) -> list[T]:
        turn = next(self._turns)
        if self.rank:
            self._send(f"{turn}-from-{self.rank}", value)
            return []
        return [value, *(self._receive(f"{turn}-from-{rank}") for rank in range(1, self.size))]

    def _send(self, name: str, value: Any) -> None:
        self._folder.write(name, json.dumps(value).encode(), sync=False)

    def _receive(self, name: str) -> Any:
        value = wait_for_file(self._folder, name)
        self._on_message()
        return value
