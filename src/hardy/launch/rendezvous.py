"""How nodes find each other: torch's rendezvous, made to outlast a lost host and to serve fixed node ranks too."""

import json
import logging
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch.distributed import HashStore, Store, TCPStore
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousError,
    RendezvousGracefulExitError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousStoreInfo,
    RendezvousTimeoutError,
)
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousTimeout,
)

from hardy import compat
from hardy.errors import Interrupted, UsageError
from hardy.launch.flags import RendezvousConfig
from hardy.launch.stores import host_rendezvous, route_to
from hardy.retry import attempts

CONNECTION_ERRORS = (RendezvousError, RuntimeError)  # All of c10d's are RuntimeErrors.
_LAST_CALL_AGAIN = timedelta(seconds=5)


class JobEnded(Exception):
    """The job came to its end while this node was waiting to join."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code


@dataclass(frozen=True)
class Membership:
    gone: frozenset[int]
    """Nodes of this round that have left it, or have stopped sending heartbeats."""
    waiting: int


class SingleNodeRendezvous(RendezvousHandler):
    """The rendezvous of a job on one node: no port to clash on, and nothing to wait for."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self.address = "127.0.0.1"
        """Where other nodes reach this one."""

    def next_rendezvous(self) -> RendezvousInfo:
        return RendezvousInfo(HashStore(), 0, 1, RendezvousStoreInfo(self.address, 0))

    def get_backend(self) -> str:
        return "static"

    def get_run_id(self) -> str:
        return self._run_id

    def num_nodes_waiting(self) -> int:
        return 0

    def is_closed(self) -> bool:
        return False

    def set_closed(self) -> None:
        pass

    def shutdown(self) -> bool:
        return True


class MultiNodeRendezvous(SingleNodeRendezvous):
    """The rendezvous of several nodes. Every method but `disconnect` talks to the host, and may block for ever."""

    def __init__(self, rendezvous: RendezvousConfig, run_id: str) -> None:
        super().__init__(run_id)
        self.rendezvous = rendezvous
        self.endpoint = f"{rendezvous.host}:{rendezvous.port}"
        self.contacts = 0
        """Grows with every answer from the host."""
        self.names: dict[int, str] = {}
        """Of the nodes in this round."""
        self.join_timeout = rendezvous.settings.get("join_timeout", 600.0)
        self._beat = rendezvous.settings.get("keep_alive_interval", 2.0)
        self._missed_beats = rendezvous.settings.get("keep_alive_max_attempt", 5)
        self.timeout = self._beat * self._missed_beats
        """A node that is silent for longer is lost."""
        self._server = host_rendezvous(rendezvous)
        self.is_host = self._server is not None
        self._handler: DynamicRendezvousHandler | None = None
        self._places: dict[int, int] = {}
        self._round = -1
        self._end_key = f"hardy/{run_id}/exit_code"
        # It warns of every heartbeat that a lost host does not take.
        logging.getLogger(DynamicRendezvousHandler.__module__).setLevel(logging.ERROR)

    def get_backend(self) -> str:
        return "c10d" if self.rendezvous.node_rank is None else "static"

    def next_rendezvous(self) -> RendezvousInfo:
        for _ in attempts(self.join_timeout, delay=0.2):
            try:
                if self._handler or self._connect():
                    return self._join()
            except (RendezvousClosedError, RendezvousGracefulExitError):
                raise JobEnded(int(self._store.get(self._end_key))) from None
            except RendezvousTimeoutError:
                raise Interrupted(
                    f"Fewer than {self.rendezvous.min_nodes} nodes joined at {self.endpoint} in time. "
                    "Check that each has the same --nnodes, endpoint and --rdzv-id."
                ) from None
            except CONNECTION_ERRORS:
                self.disconnect()
        raise self.host_is_silent()

    def host_is_silent(self) -> Interrupted:
        return Interrupted(
            f"The rendezvous host at {self.endpoint} does not answer. Start the job again, with an endpoint "
            "that names one of its nodes."
        )

    def membership(self) -> Membership:
        handler = self._handler
        if handler is None:
            raise RendezvousError("disconnected")
        waiting = handler.num_nodes_waiting()  # This also refreshes the state, once a second.
        state = compat.rendezvous_state(handler)
        present = list(state.participants.values()) if state.round == self._round else []
        return Membership(frozenset(self.names) - {self._places[place] for place in present}, waiting)

    def num_nodes_waiting(self) -> int:
        return self.membership().waiting

    def disconnect(self) -> None:
        """The next rendezvous starts from a new connection, as a new node."""
        if self._handler:
            threading.Thread(target=compat.stop_heartbeats, args=(self._handler,), daemon=True).start()
            self._handler = None

    def announce_end(self, exit_code: int, during_rendezvous: bool) -> None:
        """Pass the exit code to the nodes that are in no attempt, such as spares. They would keep waiting."""
        if not self.is_host or self._handler is None:
            return
        with suppress(*CONNECTION_ERRORS):
            self._store.set(self._end_key, str(exit_code))
            self._handler.shutdown()
            state = compat.rendezvous_state(self._handler)
            if (
                state.wait_list
                or state.redundancy_list
                or (during_rendezvous and len(state.participants) > 1)
            ):
                time.sleep(3)  # They look once a second, through a cache of a second.

    def _connect(self) -> bool:
        rendezvous, settings = self.rendezvous, self.rendezvous.settings
        # c10d would try by itself, but with a warning and a C++ stack for each attempt.
        if (own_address := route_to(rendezvous.host, rendezvous.port)) is None:
            return False
        self.address = rendezvous.local_addr or (rendezvous.host if self.is_host else own_address)
        read_timeout = timedelta(seconds=settings.get("read_timeout", 60))
        self._store = TCPStore(rendezvous.host, rendezvous.port, is_master=False, timeout=read_timeout)
        timeouts = _Timeouts(self, settings | {"join_timeout": self.join_timeout})
        self._handler = DynamicRendezvousHandler.from_backend(
            self._run_id,
            self._store,
            _Backend(self, self._store, self._run_id),
            rendezvous.min_nodes,
            rendezvous.max_nodes,
            f"{int(not self.is_host)} {socket.gethostname()} {self.address}",  # Nodes are sorted by this.
            timeouts,
        )
        compat.set_keep_alive(self._handler, self._beat, self._missed_beats)
        return True

    def _join(self) -> RendezvousInfo:
        handler = self._handler
        assert handler is not None
        compat.preset_rank_store(handler, RendezvousStoreInfo(self.address, 0), self._store)
        info = handler.next_rendezvous()
        self._round = compat.rendezvous_state(handler).round
        node = info.rank if self.rendezvous.node_rank is None else self.rendezvous.node_rank
        info.store.set(f"node/{info.rank}", json.dumps([node, socket.gethostname()]))
        everyone = [
            json.loads(one) for one in info.store.multi_get([f"node/{n}" for n in range(info.world_size)])
        ]
        self._places = {place: number for place, (number, _) in enumerate(everyone)}
        self.names = dict(everyone)
        if len(self.names) < info.world_size:
            taken = ", ".join(f"{number} on {name}" for number, name in sorted(everyone))
            raise UsageError(f"Each node needs its own --node-rank. They are: {taken}.")
        return RendezvousInfo(info.store, node, info.world_size, RendezvousStoreInfo(self.address, 0))

    @property
    def is_first_round(self) -> bool:
        return self._handler is None or compat.rendezvous_state(self._handler).round == 0


class _Backend(C10dRendezvousBackend):
    def __init__(self, nodes: MultiNodeRendezvous, store: Store, run_id: str) -> None:
        self._nodes = nodes
        super().__init__(store, run_id)

    def _call_store(self, store_op: str, *args: Any, **kwargs: Any) -> Any:
        answer = super()._call_store(store_op, *args, **kwargs)
        self._nodes.contacts += 1
        return answer


class _Timeouts(RendezvousTimeout):
    def __init__(self, nodes: MultiNodeRendezvous, settings: dict[str, float]) -> None:
        given = (settings.get(f"{name}_timeout") for name in ("join", "last_call", "close", "heartbeat"))
        super().__init__(*(timedelta(seconds=seconds) if seconds else None for seconds in given))
        self._nodes, self._chosen = nodes, "last_call_timeout" in settings

    @property
    def last_call(self) -> timedelta:
        # The first round waits for nodes that are still starting. Later, all that can come are there.
        return super().last_call if self._chosen or self._nodes.is_first_round else _LAST_CALL_AGAIN
