"""Giving all ranks rank 0's buffers. A large one is sent only if it may have changed on some rank."""

from collections import defaultdict
from collections.abc import Callable

import torch

from hardy.distributed.peers import Peers
from hardy.state.buffers import Buffers
from hardy.state.large_buffers import WriteTracker
from hardy.transfers import Download


class BufferSync:
    """All ranks make the same calls. Buffers go by their places in `Buffers.live`.

    On the CPU the kernel tells at once whether a buffer was written. On a GPU it is compared with its backup,
    and the answer arrives with the step's readback.
    """

    def __init__(self, peers: Peers, broadcast: Callable[[list[torch.Tensor]], None]) -> None:
        self._peers, self._broadcast = peers, broadcast
        self._trackers: dict[int, WriteTracker] = defaultdict(WriteTracker)
        """For large CPU buffers: writes since they were last sent."""
        self._is_constant: dict[int, bool] = {}
        """For large GPU buffers that have been sent. After its first change, one is always sent."""
        self._is_readback_next = False
        self._held_back: dict[int, torch.Tensor] = {}
        """The constant ones, until the readback."""
        self._have_changed: dict[int, Download] = {}
        """A flag for each of those. Without one it counts as changed."""

    def run(self, buffers: Buffers) -> bool:
        """Returns False if this rank's buffers have changed shape, and still differ."""
        has_same_shapes = buffers.match_backup(live := buffers.live())
        # A rank that failed still has the old shapes, and all must make the same call.
        tensors = live if has_same_shapes else buffers.clone_backup()
        on_cpu = [place for place in buffers.large if tensors[place].is_cpu]
        on_gpu = [place for place in buffers.large if not tensors[place].is_cpu]
        written = [place for place in on_cpu if not self._trackers[place].is_unchanged(tensors[place])]
        written = self._on_any_rank(written) if on_cpu else []
        if self._is_readback_next:
            self._held_back = {place: tensors[place] for place in on_gpu if self._is_constant.get(place)}
        left_out = {*on_cpu, *self._held_back}.difference(written)
        self._broadcast([tensor for place, tensor in enumerate(tensors) if place not in left_out])
        for place in written:
            self._trackers[place].restart(tensors[place])
        for place in on_gpu:
            self._compare(buffers, place, live[place] if has_same_shapes else None)
        return has_same_shapes

    def _compare(self, buffers: Buffers, place: int, buffer: torch.Tensor | None) -> None:
        # An old one that `buffers` has stopped comparing has a new backup, which hides any earlier change.
        is_compared = place in buffers.have_differed or place not in self._is_constant
        if self._is_constant.setdefault(place, True) and is_compared and buffer is not None:
            buffers.compare(place, buffer)
            if place in self._held_back:
                self._have_changed[place] = Download([buffers.have_differed[place]])
        else:
            buffers.have_differed.pop(place, None)

    def before_readback(self) -> None:
        """Let `run` hold back constant GPU buffers, since `after_readback` will follow."""
        self._is_readback_next = True

    def after_readback(self) -> None:
        """Send the buffers that were held back and have changed after all. That costs a second wait, once."""
        held_back, flags = self._held_back, self._have_changed
        self._is_readback_next, self._held_back, self._have_changed = False, {}, {}
        changed = [place for place in held_back if place not in flags or flags[place].collect()[0]]
        if held_back and (changed := self._on_any_rank(changed)):
            self._is_constant |= dict.fromkeys(changed, False)
            self._broadcast([held_back[place] for place in changed])
            # An update must never be queued behind a collective.
            torch.cuda.current_stream(held_back[changed[0]].device).synchronize()

    def _on_any_rank(self, places: list[int]) -> list[int]:
        return self._peers.reduce("changed buffers", places, lambda one, other: sorted({*one, *other}))
