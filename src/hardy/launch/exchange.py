"""What the launchers of one attempt tell each other, so that they restart together and exit with one code.

A restart on the same nodes needs only this. A new rendezvous, which takes seconds, is for a change of nodes.
"""

import json
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.distributed import PrefixStore, Store

from hardy.launch.event_loop import say
from hardy.launch.rendezvous import CONNECTION_ERRORS, MultiNodeRendezvous
from hardy.launch.restart_policy import NodeReport, RankExit
from hardy.records import from_json, to_json

_SLOW_POLL, _FAST_POLL, _FAST_POLL_FOR = 0.05, 0.005, 2.0


@dataclass(frozen=True)
class StoreAddress:
    """Where the ranks of an attempt find each other. Node 0 provides it."""

    address: str
    port: int
    launch_id: str


Message = StoreAddress | RankExit | NodeReport
_MESSAGES: dict[str, type[Message]] = {kind.__name__: kind for kind in (StoreAddress, RankExit, NodeReport)}


class Exchange:
    """What is known so far of an attempt. This base class is for one node, which hears only itself."""

    def __init__(self, node: int = 0) -> None:
        self.store_address: StoreAddress | None = None
        self.reports: dict[int, NodeReport] = {}
        self.rank_exits: queue.SimpleQueue[RankExit] = queue.SimpleQueue()
        """Of ranks on other nodes."""
        self.node_lost: str | None = None
        self.rendezvous_reason: str | None = None
        """Set when the nodes need a new rendezvous although nothing has failed."""
        self.host_lost = False
        self._node = node

    @property
    def complete(self) -> bool:
        """Whether every node has sent its report, or never will."""
        return self._node in self.reports

    def send(self, message: Message) -> None:
        self._receive(self._node, message)

    def check_host(self, now: float) -> None:
        """Notice a silent rendezvous host. The main thread, which that cannot block, calls this often."""

    def close(self, last: bool) -> None:
        """End the exchange. `last` says that no attempt follows."""

    def _receive(self, node: int, message: Message) -> None:
        if isinstance(message, StoreAddress):
            self.store_address = message
        elif isinstance(message, NodeReport):
            self.reports[node] = message
        elif node != self._node:
            self.rank_exits.put(message)


class StoreExchange(Exchange):
    """The exchange between several nodes. `follow` runs in a thread of its own, and alone uses the store."""

    def __init__(
        self, nodes: MultiNodeRendezvous, store: Store, node: int, attempt: int, wake: Callable[[], None]
    ) -> None:
        super().__init__(node)
        self._nodes, self._names, self._wake = nodes, dict(nodes.names), wake
        self._store: Any = PrefixStore(f"hardy/attempt{attempt}", store)
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._wake_follower = threading.Event()
        self._sent = self._read = 0
        self._gone: frozenset[int] = frozenset()
        self._answers, self._answers_seen, self._answered_at = 0, -1, 0.0
        self._all_reported = False
        self._last: bool | None = None

    @property
    def complete(self) -> bool:
        return super().complete and (self._all_reported or self.host_lost)

    def send(self, message: Message) -> None:
        self._outbox.put(message)
        super().send(message)
        self._wake_follower.set()

    def check_host(self, now: float) -> None:
        if self._answers != self._answers_seen:
            self._answers_seen, self._answered_at = self._answers, now
        elif now - self._answered_at > self._nodes.timeout:
            self._lose_host()

    def close(self, last: bool) -> None:
        self._last = last
        self._wake_follower.set()
        if self.host_lost:
            self._nodes.disconnect()

    def follow(self) -> None:
        try:
            self._store.append("index", "")
            news_at = time.monotonic()
            while self._last is None and not self.host_lost:
                self._wake_follower.clear()
                if self._poll():
                    news_at = time.monotonic()
                    self._wake()
                self._wake_follower.wait(
                    _FAST_POLL if time.monotonic() - news_at < _FAST_POLL_FOR else _SLOW_POLL
                )
        except CONNECTION_ERRORS:
            self._lose_host()
        except Exception as error:
            say(f"The thread that follows the other nodes raised {error!r}. This node will rejoin them.")
            self._lose_host()
        if self._last and not self.host_lost:
            self._leave_together()

    def _poll(self) -> bool:
        # The membership comes first: a node that has left by then has also said all that it will say.
        membership = self._nodes.membership()
        has_reported = self._node in self.reports
        while not self._outbox.empty():
            self._send(self._outbox.get())
        keys = self._store.get("index").decode().split()[self._read :]
        for key, text in zip(keys, self._store.multi_get(keys) if keys else [], strict=True):
            kind, data = json.loads(text)
            self._receive(int(key.partition("/")[0]), from_json(_MESSAGES[kind], data))
        self._read += len(keys)
        self._answers += 1
        self._gone = membership.gone
        missing = sorted(self._names.keys() - self.reports.keys())
        if self._node in membership.gone:  # As after a suspension of the job, whose ranks can still save.
            self.rendezvous_reason = "This node was silent for so long that it has to rejoin the others."
        elif lost := [f"{node} ({self._names[node]})" for node in missing if node in membership.gone]:
            self.node_lost = f"Lost node {', '.join(lost)}."
        elif membership.waiting:
            self.rendezvous_reason = "A node is waiting to join."
        self._all_reported = has_reported and set(missing) <= membership.gone
        return bool(keys)

    def _send(self, message: Message) -> None:
        key = f"{self._node}/{self._sent}"
        self._sent += 1
        self._store.set(key, json.dumps([type(message).__name__, to_json(message)]))
        self._store.append("index", f"{key} ")

    def _lose_host(self) -> None:
        if not self._all_reported:
            self.node_lost = f"Lost the rendezvous host at {self._nodes.endpoint}."
        self.host_lost = True
        self._wake()

    def _leave_together(self) -> None:
        """The store lives in one of the launchers, which must stay until the others have read the end."""
        expected, deadline = len(self._names.keys() - self._gone), time.monotonic() + 5
        with suppress(*CONNECTION_ERRORS):
            left = self._store.add("left", 1)
            while self._nodes.is_host and left < expected and time.monotonic() < deadline:
                time.sleep(_FAST_POLL)
                left = self._store.add("left", 0)
