"""The control channel: joining the other ranks, for everything that is not a tensor."""

import os
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from hardy import compat
from hardy.distributed.links import CHANNELS, Neighbours, connect
from hardy.distributed.peers import Peers
from hardy.distributed.placement import RankInfo
from hardy.durations import format_duration
from hardy.errors import Crashed, HardyError
from hardy.launch.stores import route_to
from hardy.reporting.console import say
from hardy.retry import attempts

NO_TIMEOUT = timedelta(days=7)
"""The watchdog owns every deadline. A store or a group that times out by itself stays broken."""
_QUIET_SECONDS = 10.0


class ControlChannel:
    """The ranks' TCP links. They come before the process groups, so that the watchdog guards the making of those."""

    def __init__(
        self, place: RankInfo, timeout: float, reason_to_give_up: Callable[[], HardyError | None]
    ) -> None:
        began, announced = time.monotonic(), set()

        def check(missing: str) -> None:
            if error := reason_to_give_up():
                raise error
            if time.monotonic() - began > _QUIET_SECONDS and missing not in announced:
                announced.add(missing)
                say(
                    f"Rank {place.rank} of {place.world_size}, started by {place.launcher}, is waiting for {missing}."
                    + " All ranks must call fit(), validate(), test() and predict()." * dist.is_initialized()
                )
            if time.monotonic() - began > timeout:
                waited = format_duration(timeout)
                raise Crashed(f"Rank {place.rank} waited {waited} for {missing}, which never started.")

        if place.world_size == 1:
            self.store: dist.Store = dist.HashStore()
            self._links = {channel: Neighbours() for channel in CHANNELS}
        else:
            self.store = compat.default_store() if dist.is_initialized() else _open_store(place, check)
            self._links = connect(self.store, place, check)
        self.peers = Peers(place.rank, place.world_size, self._links["main"])
        """For the training thread."""
        self.writer_peers = Peers(place.rank, place.world_size, self._links["saves"])
        """For the thread that writes checkpoints."""
        self.watchdog_links = self._links["watch"].links

    @property
    def own_addresses(self) -> list[str]:
        """This rank's ends of its links."""
        return [link.socket.getsockname()[0] for link in self._links["main"].links]

    def close(self) -> None:
        for neighbours in self._links.values():
            for link in neighbours.links:
                link.close()


def _open_store(place: RankInfo, check: Callable[[str], None]) -> dist.Store:
    host, port = place.master_host, place.master_port
    serves = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    for _ in attempts(delay=0.01, max_delay=0.1):
        # The store would wait by itself, and print C++ stacks.
        if not serves and route_to(host, port) is None:
            check(f"rank 0 at {host}:{port}")
            continue
        try:
            store = dist.TCPStore(
                host, port, None, serves, timedelta(seconds=20), wait_for_workers=False, multi_tenant=True
            )
            break
        except dist.DistError as error:
            if serves:
                raise Crashed(f"Rank 0 cannot listen on port {port}; set MASTER_PORT. {error}") from error
            check(f"rank 0 at {host}:{port}")
    store.set_timeout(NO_TIMEOUT)
    return store
