"""What the launchers of one attempt tell each other, so that they restart together and end alike.

A restart on the same nodes needs only this. A new rendezvous, which takes seconds, is for a change of nodes.
"""

import json
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from torch.distributed import PrefixStore, Store

from hardy.launch.rendezvous import CONNECTION_ERRORS, Nodes
from hardy.launch.verdict import Ending, History, Outcome

_CALM, _EAGER, _EAGER_FOR = 0.05, 0.005, 2.0


@dataclass(frozen=True)
class Venue:
    """Where the ranks of an attempt find each other. Node 0 provides it."""

    address: str
    port: int
    launch_id: str


class Exchange:
    """For one node, which hears only itself. The attributes are what is known so far."""

    def __init__(self, node: int = 0) -> None:
        self.venue: Venue | None = None
        self.outcomes: dict[int, Outcome] = {}
        self.endings: queue.SimpleQueue[Ending] = queue.SimpleQueue()
        """Of ranks on other nodes."""
        self.node_lost: str | None = None
        self.regroup_reason: str | None = None
        """Set when the nodes should meet again although nothing has failed."""
        self.host_lost = False
        self._node = node

    @property
    def complete(self) -> bool:
        """Whether every node has given its outcome, or never will."""
        return self._node in self.outcomes

    def tell(self, message: Venue | Ending | Outcome) -> None:
        self._hear(self._node, message)

    def check_host(self, now: float) -> None:
        """Called often from the main thread, which a silent host cannot block."""

    def close(self, last: bool) -> None:
        """`last` says that no attempt follows."""

    def _hear(self, node: int, message: Venue | Ending | Outcome) -> None:
        if isinstance(message, Venue):
            self.venue = message
        elif isinstance(message, Outcome):
            self.outcomes[node] = message
        elif node != self._node:
            self.endings.put(message)


class StoreExchange(Exchange):
    """For several nodes. `follow` runs on a thread of its own, and is the only one to use the store."""

    def __init__(self, nodes: Nodes, store: Store, node: int, attempt: int, wake: Callable[[], None]) -> None:
        super().__init__(node)
        self._nodes, self._names, self._wake = nodes, dict(nodes.names), wake
        self._store: Any = PrefixStore(f"hardy/attempt{attempt}", store)
        self._outbox: queue.SimpleQueue[Venue | Ending | Outcome] = queue.SimpleQueue()
        self._nudge = threading.Event()
        self._sent = self._read = 0
        self._gone: frozenset[int] = frozenset()
        self._answers, self._answers_seen, self._answered_at = 0, -1, 0.0
        self._all_in = False
        self._last: bool | None = None

    @property
    def complete(self) -> bool:
        return super().complete and (self._all_in or self.host_lost)

    def tell(self, message: Venue | Ending | Outcome) -> None:
        self._outbox.put(message)
        super().tell(message)
        self._nudge.set()

    def check_host(self, now: float) -> None:
        if self._answers != self._answers_seen:
            self._answers_seen, self._answered_at = self._answers, now
        elif now - self._answered_at > self._nodes.patience:
            self._lose_host()

    def close(self, last: bool) -> None:
        self._last = last
        self._nudge.set()
        if self.host_lost:
            self._nodes.disconnect()

    def follow(self) -> None:
        try:
            self._store.append("index", "")
            news_at = time.monotonic()
            while self._last is None and not self.host_lost:
                self._nudge.clear()
                if self._poll():
                    news_at = time.monotonic()
                    self._wake()
                self._nudge.wait(_EAGER if time.monotonic() - news_at < _EAGER_FOR else _CALM)
        except CONNECTION_ERRORS:
            self._lose_host()
        if self._last and not self.host_lost:
            self._leave_together()

    def _poll(self) -> bool:
        # The census comes first: a node that has left by then has also said all that it will say.
        census = self._nodes.census()
        has_outcome = self._node in self.outcomes
        while not self._outbox.empty():
            self._send(self._outbox.get())
        keys = self._store.get("index").decode().split()[self._read :]
        for key, text in zip(keys, self._store.multi_get(keys) if keys else [], strict=True):
            self._hear(int(key.partition("/")[0]), _decode(*json.loads(text)))
        self._read += len(keys)
        self._answers += 1
        self._gone = census.gone
        missing = sorted(self._names.keys() - self.outcomes.keys())
        if self._node in census.gone:  # As after a suspension of the whole job, whose ranks can still save.
            self.regroup_reason = "This node was silent for so long that it has to meet the others again."
        elif lost := [f"{node} ({self._names[node]})" for node in missing if node in census.gone]:
            self.node_lost = f"Lost node {', '.join(lost)}."
        elif census.waiting:
            self.regroup_reason = "A node is waiting to join."
        self._all_in = has_outcome and set(missing) <= census.gone
        return bool(keys)

    def _send(self, message: Venue | Ending | Outcome) -> None:
        key = f"{self._node}/{self._sent}"
        self._sent += 1
        self._store.set(key, json.dumps([type(message).__name__, asdict(message)]))
        self._store.append("index", f"{key} ")

    def _lose_host(self) -> None:
        if not self._all_in:
            self.node_lost = f"Lost the rendezvous host at {self._nodes.endpoint}."
        self.host_lost = True
        self._wake()

    def _leave_together(self) -> None:
        """The store lives in one of the launchers, which must stay until the others have read the end."""
        expected, deadline = len(self._names.keys() - self._gone), time.monotonic() + 5
        with suppress(*CONNECTION_ERRORS):
            left = self._store.add("left", 1)
            while self._nodes.is_host and left < expected and time.monotonic() < deadline:
                time.sleep(_EAGER)
                left = self._store.add("left", 0)


def _decode(kind: str, fields: dict[str, Any]) -> Venue | Ending | Outcome:
    if kind == "Outcome":
        fields["endings"] = tuple(Ending(**ending) for ending in fields["endings"])
        fields["history"] = History(**fields["history"])
        return Outcome(**fields)
    return Venue(**fields) if kind == "Venue" else Ending(**fields)
