"""Agreeing with the other ranks. These calls have no deadline of their own: the watchdog holds it."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from hardy.errors import Failed, HardyError, pack, unpack
from hardy.process.links import Link, Neighbours, last_child_of_first

T = TypeVar("T")


class Halt(Exception):
    """Every rank raises this at the same point, with its state whole, so the run can end in order."""

    def __init__(self, ending: HardyError) -> None:
        super().__init__(str(ending))
        self.ending = ending


class Peers:
    """All ranks must make the same calls in the same order. Values travel as JSON."""

    def __init__(self, rank: int = 0, size: int = 1, neighbours: Neighbours | None = None) -> None:
        self.rank, self.size = rank, size
        self._neighbours = neighbours or Neighbours()

    def reduce(self, topic: str, value: T, merge: Callable[[T, T], T]) -> T:
        """Merge every rank's value, always in the same order, and give all of them the result."""
        parent, children = self._neighbours.parent, self._neighbours.children
        # Rank 0 and its last child trade what they have, and both merge. That spares a wait for the answer.
        partner = None
        if parent is None and children:
            *children, partner = children
        elif parent is not None and self.rank == last_child_of_first(self.size):
            partner = parent
        for child in children:
            value = merge(value, self._checked(topic, child, child.receive()))
        if partner is not None:
            theirs = self._checked(topic, partner, partner.trade([topic, value], may_wait=parent is None))
            value = merge(value, theirs) if parent is None else merge(theirs, value)
        elif parent is not None:
            parent.send([topic, value])
            value = parent.receive()
        for child in children:
            child.send(value)
        return value

    def _checked(self, topic: str, link: Link, message: list[Any]) -> Any:
        if message[0] != topic:
            raise Failed(
                f"The ranks have parted ways: rank {self.rank} is at '{topic}' and rank {link.rank} "
                f"at '{message[0]}'. Give all ranks the same config, loaders and optimizers."
            )
        return message[1]

    def gather(self, topic: str, value: T) -> list[T]:
        pairs: list[list[Any]] = self.reduce(topic, [[self.rank, value]], lambda a, b: a + b)
        return [item for _, item in sorted(pairs, key=lambda pair: pair[0])]

    def broadcast(self, topic: str, value: T) -> T:
        """Rank 0's value. It is also a barrier."""
        return cast(T, self.reduce(topic, value if self.rank == 0 else None, lambda first, _: first))

    def agree(self, topic: str, action: Callable[[], T]) -> T:
        """Run `action` here. If it raises a HardyError on any rank, all of them halt."""
        result, problem = None, None
        try:
            result = action()
        except HardyError as error:
            problem = pack(error)
        if problem := self.reduce(topic, problem, lambda a, b: a or b):
            raise Halt(unpack(problem))
        return cast(T, result)

    def decide(self, topic: str, action: Callable[[], T]) -> T:
        """Rank 0 runs `action`, and all ranks get its result or halt with its error."""
        return self.broadcast(topic, self.agree(topic, action if self.rank == 0 else cast(Any, type(None))))
