"""Copying tensors for a save: into reused host memory, or one at a time straight to the writer."""

import mmap
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress

import torch

from hardy import compat
from hardy.checkpoint.tensor_files import as_bytes, checksum_of, memory_order, raw_bytes
from hardy.forks import delaying_forks
from hardy.memory import free_memory
from hardy.transfers import use_device

_STAGING_BYTES = 32 << 20
_BATCH_BYTES = 8 << 20
_HEADROOM = 1.25
_CPU = torch.device("cpu")

Pair = tuple[torch.Tensor, torch.Tensor]
"""A target and its source."""


def _private_memory(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


class StagingBuffer:
    """One block of host memory, laid out as the file will be, and reused by every save."""

    def __init__(
        self, device: torch.device, ranks_here: int, map_memory: Callable[[int], mmap.mmap] = _private_memory
    ) -> None:
        self._ranks_here, self._map_memory = ranks_here, map_memory
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._memory = torch.empty(0, dtype=torch.uint8, device=_CPU)
        self._is_pinned = False
        self._views: dict[str, torch.Tensor] = {}
        self._layout: list[tuple[str, torch.dtype, torch.Size]] = []
        self._size = 0
        self._on_host = _HostCopy([])
        self._on_device: _DeviceCopy | None = None
        self.later_wait = 0.0
        """The seconds that training has waited for the last copy, since `start_copy` returned."""

    def reserve(self, tensors: Mapping[str, torch.Tensor]) -> bool:
        """Make room for these tensors. Returns False if a copy does not fit in memory."""
        layout = [(key, tensor.dtype, tensor.shape) for key, tensor in tensors.items()]
        if layout == self._layout:
            return True
        size = sum(tensor.nbytes for tensor in tensors.values())
        if size > len(self._memory):
            self.close()
            if size * _HEADROOM * self._ranks_here > free_memory():
                return False
            try:
                self._allocate(size + size // 128)  # A state that grows a little still fits.
            except OSError:
                return False
        self._layout, self._views, self._size = layout, {}, 0
        for key, tensor in tensors.items():
            start, self._size = self._size, self._size + tensor.nbytes
            self._views[key] = self._memory[start : self._size].view(tensor.dtype).view(tensor.shape)
        return True

    def _allocate(self, size: int) -> None:
        memory = self._map_memory(size)
        # Shared with a forked loader worker, every page would be copied again by the next save.
        for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):
            with suppress(OSError, AttributeError):
                memory.madvise(getattr(mmap, advice))
        self._memory = torch.frombuffer(memory, dtype=torch.uint8)
        if self._stream is not None:  # torch's pinned allocator would round the size up to a power of two.
            self._is_pinned = int(torch.cuda.cudart().cudaHostRegister(self._memory.data_ptr(), size, 0)) == 0
            if not self._is_pinned:  # CUDA reports that failure again after the next kernel, once.
                with suppress(RuntimeError):
                    torch.ones(1, device=self._stream.device)

    def close(self) -> None:
        if self._is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self._memory.data_ptr())
        self._memory = torch.empty(0, dtype=torch.uint8, device=_CPU)
        self._views, self._layout, self._size, self._is_pinned = {}, [], 0, False

    def start_copy(self, tensors: Mapping[str, torch.Tensor], stable: Collection[str]) -> None:
        """Copy the tensors. Those in `stable` change only under the state lock, so that may overlap the next step."""
        now: list[Pair] = []
        later: list[Pair] = []
        queued: list[Pair] = []
        queued_later: list[Pair] = []
        for key, tensor in tensors.items():
            if tensor.is_cpu:
                (later if key in stable else now).append((self._views[key], tensor))
            elif self._stream is not None and tensor.device == self._stream.device:
                (queued_later if key in stable else queued).append((self._views[key], tensor))
            else:  # Our events say nothing about another GPU.
                self._views[key].copy_(tensor)
        if self._stream is not None:
            self._on_device = _DeviceCopy(self._stream, queued, queued_later)
        _HostCopy(now).help()
        self._on_host, self.later_wait = _HostCopy(later, hashes=True), 0.0

    def complete(self) -> None:
        """Wait for the whole copy. The writer calls this before it reads."""
        self._on_host.wait()
        if self._on_device is not None:
            self.later_wait += self._on_device.wait()

    def await_copy(self) -> None:
        """Hold training back until the copy is done. The training thread calls this before it changes the state."""
        began = time.monotonic()
        self._on_host.help()
        if self._on_device is not None:
            self._on_device.hold_back_training()
        self.later_wait += time.monotonic() - began

    def fetch(self, key: str) -> torch.Tensor:
        return self._views[key]

    def known_checksum(self, key: str) -> str | None:
        """After `complete`: the tensor's checksum, if it was taken along with the copy."""
        view = self._views[key]
        return self._on_host.checksums.get((view.data_ptr(), view.nbytes))

    def memory(self) -> memoryview:
        return raw_bytes(self._memory[: self._size])


class _HostCopy:
    """A copy that starts in a thread of its own. The training thread joins in, rather than wait."""

    def __init__(self, pairs: list[Pair], hashes: bool = False) -> None:
        """With `hashes`, that thread hashes what it has copied while it is in the cache, unless training waits."""
        self._batches = deque(_batches(pairs))
        self.checksums: dict[tuple[int, int], str] = {}
        """By address and size."""
        self._to_hash = {(target.data_ptr(), target.nbytes) for target, _ in pairs if hashes}
        self._helping = threading.Lock()
        self._copier: Future[None] | None = None
        self._is_incomplete = False
        if len(self._batches) > 1:
            pool = ThreadPoolExecutor(1, "hardy-copy")
            self._copier = pool.submit(self._work, hashes)
            pool.shutdown(wait=False)
        else:
            self._work()

    def _work(self, hashes: bool = False) -> None:
        while True:
            try:
                targets, sources = zip(*self._batches.popleft(), strict=True)
            except IndexError:
                return
            with delaying_forks():
                compat.foreach_copy_(targets, sources)
                for target in targets if hashes and not self._helping.locked() else ():
                    if (place := (target.data_ptr(), target.nbytes)) in self._to_hash:  # Not a mere piece.
                        self.checksums[place] = checksum_of(target)

    def help(self) -> None:
        with self._helping:
            try:
                self._work()
            except BaseException:  # The batch that it took still holds the last save's values.
                self._is_incomplete = True
                raise
        self.wait()

    def wait(self) -> None:
        if self._copier is not None:
            self._copier.result()
        with self._helping:
            if self._is_incomplete:
                raise RuntimeError("The copy of the state was cut short by an error in the training thread.")


def _batches(pairs: list[Pair]) -> Iterator[list[Pair]]:
    """Group the copies: small enough to share between threads, and large enough that they seldom need the GIL."""
    batch: list[Pair] = []
    size = 0
    for target, source in pairs:
        pieces = [(target, source)]
        if source.nbytes > 2 * _BATCH_BYTES:
            count = source.nbytes // _BATCH_BYTES
            pieces = list(zip(target.chunk(count), source.chunk(count), strict=True))
        for piece in pieces:
            batch.append(piece)
            if (size := size + piece[0].nbytes) >= _BATCH_BYTES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


class _DeviceCopy:
    """A copy that is queued on a side stream. The next step waits for `first`; only its update waits for `later`."""

    def __init__(self, stream: torch.cuda.Stream, first: list[Pair], later: list[Pair]) -> None:
        self._device, self._pairs = stream.device, first + later  # No source may be freed while it is queued.
        self._began, self._resumed = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._done = torch.cuda.Event(blocking=True)  # Otherwise waiting for it would spin on a core.
        training = torch.cuda.current_stream(self._device)
        stream.wait_stream(training)
        with torch.cuda.stream(stream):
            stream.record_event(self._began)
            for pairs, event in ((first, self._resumed), (later, self._done)):
                for target, source in pairs:
                    target.copy_(source, non_blocking=True)
                stream.record_event(event)
        training.wait_event(self._resumed)

    def hold_back_training(self) -> None:
        torch.cuda.current_stream(self._device).wait_event(self._done)

    def wait(self) -> float:
        """Wait for the copy, and return the seconds for which the next step was held back."""
        self._done.synchronize()
        self._pairs = []
        return float(self._began.elapsed_time(self._resumed)) / 1000


class DirectFetcher:
    """Brings one tensor at a time to the host, with no kernel and no GPU memory: a stuck collective blocks both."""

    def __init__(self, device: torch.device) -> None:
        # torch deals its streams from a small pool for each priority. NCCL's, which may get stuck, have the default.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        size = _STAGING_BYTES if self._stream else 0
        self._staging = torch.empty(size, dtype=torch.uint8, device=_CPU, pin_memory=bool(size))
        self._in_use = threading.Lock()  # A rescue may begin while a direct save is under way.

    def on_own_stream(self) -> AbstractContextManager[object]:
        if self._stream is None:
            return nullcontext()
        use_device(self._stream.device)
        return torch.cuda.stream(self._stream)

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._stream is None or tensor.device != self._stream.device or not tensor.numel():
            return tensor.cpu().resolve_neg().contiguous()
        order = memory_order(tensor)
        host = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=_CPU)
        with self._in_use, self.on_own_stream():
            source = as_bytes(tensor.permute(order).resolve_neg().contiguous())
            target = as_bytes(host.permute(order))
            for start in range(0, len(source), _STAGING_BYTES):
                piece = source[start : start + _STAGING_BYTES]
                self._staging[: len(piece)].copy_(piece)  # Waits for this stream alone.
                target[start : start + len(piece)] = self._staging[: len(piece)]
        return host.contiguous()
