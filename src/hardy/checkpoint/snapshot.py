"""Getting tensors off the training thread's hands: into reused memory, or straight to the writer."""

import mmap
import threading
from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil
import torch

from hardy.checkpoint.tensor_files import memory_order

_STAGING_BYTES = 32 << 20
_HEADROOM = 1.25


def free_memory() -> int:
    """The least of what the machine has free and what any cgroup above this process still allows."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            names = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
            if controllers in ("", "memory"):
                own = Path("/sys/fs/cgroup", controllers, path.lstrip("/"))
                for group in (own, *own.parents):
                    with suppress(OSError, ValueError, KeyError):
                        # Not the group's whole usage, which counts page cache that the kernel gives back.
                        used = dict(row.split() for row in (group / "memory.stat").read_text().splitlines())
                        free = min(free, int((group / names[0]).read_text()) - int(used[names[1]]))
    return free


class Snapshot:
    """One arena, laid out as the file will be, and reused by every save."""

    def __init__(self, device: torch.device, ranks_here: int) -> None:
        self._device, self._ranks_here = device, ranks_here
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._arena = torch.empty(0, dtype=torch.uint8)
        self._is_pinned = False
        self._views: dict[str, torch.Tensor] = {}
        self._layout: list[tuple[str, torch.dtype, torch.Size]] = []
        self._deferred: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._copied = threading.Event()
        self._copied.set()
        self._on_device: torch.cuda.Event | None = None
        self._is_awaited = True
        self._sources: Mapping[str, torch.Tensor] = {}

    def make_room(self, tensors: Mapping[str, torch.Tensor]) -> bool:
        """Returns False if a copy does not fit in memory."""
        layout = [(key, tensor.dtype, tensor.shape) for key, tensor in tensors.items()]
        if layout == self._layout:
            return True
        size = sum(tensor.nbytes for tensor in tensors.values())
        if size > len(self._arena):
            self.close()
            if size * _HEADROOM * self._ranks_here > free_memory():
                return False
            try:
                self._allocate(size)
            except OSError:
                return False
        self._layout, self._views, start = layout, {}, 0
        for key, tensor in tensors.items():
            self._views[key] = (
                self._arena[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            )
            start += tensor.nbytes
        return True

    def _allocate(self, size: int) -> None:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        # Shared with a forked loader worker, every page would be copied again by the next save.
        for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
            with suppress(OSError, AttributeError):
                memory.madvise(getattr(mmap, advice))
        self._arena = torch.frombuffer(memory, dtype=torch.uint8)
        if self._stream is not None:  # torch's pinned allocator would round the size up to a power of two.
            self._is_pinned = int(torch.cuda.cudart().cudaHostRegister(self._arena.data_ptr(), size, 0)) == 0

    def close(self) -> None:
        if self._is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self._arena.data_ptr())
        self._arena, self._views, self._layout = torch.empty(0, dtype=torch.uint8), {}, []
        self._is_pinned = False

    def take(self, tensors: Mapping[str, torch.Tensor], stable: Collection[str]) -> None:
        """Tensors in `stable` change only inside the gate, so their copy may overlap the next step."""
        pairs = [(self._views[key], tensor, key in stable) for key, tensor in tensors.items()]
        self._sources = tensors  # Their memory must not be reused while a copy is queued.
        self._deferred = [(view, tensor) for view, tensor, later in pairs if later and tensor.is_cpu]
        self._copied.clear()
        self._is_awaited = False
        for view, tensor, later in pairs:
            if tensor.is_cpu and not later:
                view.copy_(tensor)
        if self._stream is not None:
            training = torch.cuda.current_stream(self._device)
            self._stream.wait_stream(training)
            for wanted in (False, True):
                with torch.cuda.stream(self._stream):
                    for view, tensor, later in pairs:
                        if later == wanted and not tensor.is_cpu:
                            view.copy_(tensor, non_blocking=True)
                if not wanted:
                    training.wait_stream(self._stream)
            self._on_device = self._stream.record_event()

    def complete(self) -> None:
        """In the background thread, before anything is read."""
        try:
            for view, tensor in self._deferred:
                view.copy_(tensor)
        finally:
            self._deferred = []
            self._copied.set()
        if self._on_device is not None:
            self._on_device.synchronize()
        self._sources = {}

    def await_copy(self) -> None:
        """In the training thread, before anything changes."""
        if not self._is_awaited:
            self._copied.wait()
            if self._on_device is not None:
                torch.cuda.current_stream(self._device).wait_event(self._on_device)
            self._is_awaited = True

    def fetch(self, key: str) -> torch.Tensor:
        return self._views[key]


class DirectFetcher:
    """One tensor at a time, with no kernel and no allocation on the GPU: a stuck collective blocks both."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._staging = torch.empty(
            _STAGING_BYTES if self._stream else 0, dtype=torch.uint8, pin_memory=bool(self._stream)
        )

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu:
            return tensor.resolve_neg().contiguous()
        order = memory_order(tensor)
        host = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype)
        with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            source = tensor.permute(order).reshape(-1).contiguous().view(torch.uint8)
            target = host.permute(order).reshape(-1).view(torch.uint8)
            for start in range(0, len(source), _STAGING_BYTES):
                piece = source[start : start + _STAGING_BYTES]
                self._staging[: len(piece)].copy_(piece)  # Waits for this stream alone.
                target[start : start + len(piece)] = self._staging[: len(piece)]
        return host.contiguous()
