"""Collectives on small JSON values. They have no timeout of their own: the watchdog holds every deadline."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from hardy.distributed.links import Link, Neighbours, last_child_of_first
from hardy.errors import Failed, HardyError, StopTraining

T = TypeVar("T")
_Message = tuple[str, Any]
"""A topic and a value."""
_REQUEST = "?"


def _same(value: Any) -> Any:
    return value


def _by_rank(pairs: list[list[Any]]) -> list[Any]:
    return [item for _, item in sorted(pairs, key=lambda pair: pair[0])]


class Peers:
    """The other ranks, on one channel.

    All ranks must make the same calls in the same order. `topic` lets them notice when they do not.
    """

    def __init__(self, rank: int = 0, size: int = 1, neighbours: Neighbours | None = None) -> None:
        self.rank, self.size = rank, size
        self.serve: Callable[[list[Any]], None] | None = None
        """Carries out another rank's request; see `agree`."""
        neighbours = neighbours or Neighbours()
        self._parent, self._children = neighbours.parent, neighbours.children
        # Rank 0 and its last child exchange what they have, and both merge. That saves a wait for the answer.
        self._partner: Link | None = None
        if self._parent is None and self._children:
            *self._children, self._partner = self._children
        elif rank == last_child_of_first(size):
            self._partner = self._parent

    def reduce(
        self,
        topic: str,
        value: T,
        merge: Callable[[T, T], T],
        encode: Callable[[T], Any] = _same,
        decode: Callable[[Any], T] = _same,
    ) -> T:
        """Merge every rank's value, always in the same order, and give all of them the result."""
        while (merged := self._merge(topic, value, merge, encode, decode))[0] == _REQUEST:
            self._serve(merged[1])
        return cast(T, merged[1])

    def agree(self, request: list[Any]) -> None:
        """Return when all ranks are about to carry this request out, having served those that come before it.

        A rank that is in any other collective serves requests too, so it need not know that they are coming.
        """
        while (chosen := self._merge(_REQUEST, request, min, _same, _same)[1]) != request:
            self._serve(chosen)

    def _serve(self, request: list[Any]) -> None:
        assert self.serve is not None
        self.serve(request)

    def _merge(
        self,
        topic: str,
        value: Any,
        merge: Callable[[Any, Any], Any],
        encode: Callable[[Any], Any],
        decode: Callable[[Any], Any],
    ) -> _Message:
        """The merged value under its topic, or else the lowest request."""

        def pack(message: _Message) -> _Message:
            return message if message[0] == _REQUEST else (topic, encode(message[1]))

        def unpack(link: Link, message: list[Any]) -> _Message:
            if _REQUEST in (topic, message[0]):
                return message[0], message[1]
            return topic, decode(self._checked(topic, link, message))

        def combine(first: _Message, second: _Message) -> _Message:
            if _REQUEST in (first[0], second[0]):
                return _REQUEST, min(request for kind, request in (first, second) if kind == _REQUEST)
            return topic, merge(first[1], second[1])

        parent, partner, own = self._parent, self._partner, (topic, value)
        for child in self._children:
            own = combine(own, unpack(child, child.receive()))
        if partner is not None:
            theirs = unpack(partner, partner.exchange(pack(own), may_wait=parent is None))
            own = combine(own, theirs) if parent is None else combine(theirs, own)
        elif parent is not None:
            parent.send(pack(own))
            own = unpack(parent, parent.receive())
        for child in self._children:
            child.send(pack(own))
        return own

    def _checked(self, topic: str, link: Link, message: list[Any]) -> Any:
        if message[0] != topic:
            raise Failed(
                f"Rank {link.rank} called a different collective from rank {self.rank}: '{message[0]}' instead of "
                f"'{topic}'. Give all ranks the same config, loaders and optimizers."
            )
        return message[1]

    def collect(self, topic: str, value: T) -> list[T]:
        """On rank 0 every rank's value, by rank. The others get none, and do not wait. It serves no request."""
        pairs = [[self.rank, value]]
        for link in (*self._children, *([self._partner] if self._partner and not self.rank else [])):
            pairs += self._checked(topic, link, link.receive())
        if self._parent is not None:
            self._parent.send([topic, pairs])
            return []
        return _by_rank(pairs)

    def gather(self, topic: str, value: T) -> list[T]:
        """Every rank's value, by rank."""
        return _by_rank(self.reduce(topic, [[self.rank, value]], lambda a, b: a + b))

    def broadcast(self, topic: str, value: T) -> T:
        """Rank 0's value."""
        return cast(T, self.reduce(topic, value if self.rank == 0 else None, lambda first, _: first))

    def barrier(self, topic: str) -> None:
        self.broadcast(topic, None)

    def run_on_all(self, topic: str, action: Callable[[], T]) -> T:
        """Run `action` here. If it raises a HardyError on any rank, all of them raise StopTraining."""
        result, error = None, None
        try:
            result = action()
        except HardyError as raised:
            error = raised.to_json()
        if error := self.reduce(topic, error, lambda a, b: a or b):
            raise StopTraining(HardyError.from_json(error))
        return cast(T, result)

    def run_on_rank_zero(self, topic: str, action: Callable[[], T]) -> T:
        """Run `action` on rank 0. All ranks get its result, or raise StopTraining with its error."""
        return self.broadcast(
            topic, self.run_on_all(topic, action if self.rank == 0 else cast(Any, type(None)))
        )
