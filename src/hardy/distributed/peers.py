"""Collectives on small JSON values. They have no timeout of their own: the watchdog holds every deadline."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from hardy.distributed.links import Link, Neighbours, last_child_of_first
from hardy.errors import Failed, HardyError, StopTraining

T = TypeVar("T")


def _same(value: Any) -> Any:
    return value


class Peers:
    """The other ranks, on one channel.

    All ranks must make the same calls in the same order. `topic` lets them notice when they do not.
    """

    def __init__(self, rank: int = 0, size: int = 1, neighbours: Neighbours | None = None) -> None:
        self.rank, self.size = rank, size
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
        parent, partner = self._parent, self._partner
        for child in self._children:
            value = merge(value, decode(self._checked(topic, child, child.receive())))
        if partner is not None:
            answer = partner.exchange([topic, encode(value)], may_wait=parent is None)
            theirs = decode(self._checked(topic, partner, answer))
            value = merge(value, theirs) if parent is None else merge(theirs, value)
        elif parent is not None:
            parent.send([topic, encode(value)])
            value = decode(parent.receive())
        for child in self._children:
            child.send(encode(value))
        return value

    def _checked(self, topic: str, link: Link, message: list[Any]) -> Any:
        if message[0] != topic:
            raise Failed(
                f"Rank {link.rank} called a different collective from rank {self.rank}: '{message[0]}' instead of "
                f"'{topic}'. Give all ranks the same config, loaders and optimizers."
            )
        return message[1]

    def gather(self, topic: str, value: T) -> list[T]:
        """Every rank's value, by rank."""
        pairs: list[list[Any]] = self.reduce(topic, [[self.rank, value]], lambda a, b: a + b)
        return [item for _, item in sorted(pairs, key=lambda pair: pair[0])]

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
