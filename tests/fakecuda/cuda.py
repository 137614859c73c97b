"""`torch.cuda` for the emulated devices."""

import itertools
import os
import time
import warnings
from functools import partial
from types import SimpleNamespace

import torch
import torch._dynamo  # It inspects torch.cuda on import, and must find the CPU build's.

from fakecuda import library

native, state = library.load(), library.state()

_CYCLES_A_SECOND = 2e9
_STICKY_ERRORS = {1: "device-side assert triggered", 2: "uncorrectable ECC error encountered"}
_stream_ids = itertools.cycle(range(1, library.STREAMS))
_initialized_in = None
_operators = torch.library.Library("aten", "IMPL")


def raise_sticky_error():
    if state.sticky:
        raise getattr(torch, "AcceleratorError", RuntimeError)(f"CUDA error: {_STICKY_ERRORS[state.sticky]}")


def _wait_until(is_done):
    state.syncs += 1
    while not is_done():
        time.sleep(0.002)


# Devices


def _visible():
    return [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3").split(",") if name]


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return native.fakecuda_device() if index is None else index


def _is_in_bad_fork():
    return _initialized_in not in (None, os.getpid())


def _lazy_init():
    global _initialized_in
    if _is_in_bad_fork():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    if not _visible():
        raise RuntimeError("No CUDA GPUs are available")
    _initialized_in = os.getpid()
    native.fakecuda_init()
    torch.cuda._initialized = True
    torch.cuda.default_generators = (_Generator,) * len(_visible())  # Empty until now, as in a CUDA build.


def set_device(device):
    _lazy_init()
    raise_sticky_error()
    if (index := _index(device)) >= len(_visible()):
        raise RuntimeError("CUDA error: invalid device ordinal")
    native.fakecuda_set_device(index)
    state.contexts |= 1 << index  # From CUDA 12, cudaSetDevice opens one.


def _exchange_device(index):
    before = native.fakecuda_device()
    if index >= 0:
        set_device(index)
    return before


def _maybe_exchange_device(index):
    """Opens no context."""
    before = native.fakecuda_device()
    if index >= 0:
        native.fakecuda_set_device(index)
    return before


def get_device_properties(device=None):
    _lazy_init()
    uuid = f"GPU-{_visible()[_index(device)]}"
    return SimpleNamespace(name="emulated GPU", uuid=uuid, major=7, minor=0, total_memory=1 << 36)


class _Generator:
    """All devices share one."""

    @staticmethod
    def manual_seed(seed):
        native.fakecuda_seed(seed % 2**64)

    get_state = torch.ops.fakecuda.get_rng_state
    set_state = torch.ops.fakecuda.set_rng_state


class _Runtime:
    """What `torch.cuda.cudart()` returns. 0 is cudaSuccess."""

    @staticmethod
    def cudaHostRegister(address, size, flags):
        native.fakecuda_pin(address, size)
        return 0

    @staticmethod
    def cudaHostUnregister(address):
        native.fakecuda_unpin(address)
        return 0


# Streams and events


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.is_stuck, self.done_at, self._downloads = False, 0.0, 0

    def record(self, stream=None):
        raise_sticky_error()
        number = (stream or current_stream()).id
        self.is_stuck = bool(state.stuck[number])
        self.done_at = max(time.monotonic(), state.busy_until[number])
        self._downloads = native.fakecuda_downloads_queued()

    def query(self):
        raise_sticky_error()
        if self.is_stuck or time.monotonic() < self.done_at:
            return False
        native.fakecuda_deliver(self._downloads)
        return True

    def synchronize(self):
        _wait_until(self.query)

    def elapsed_time(self, end):
        return (end.done_at - self.done_at) * 1000


class Stream:
    def __init__(self, device=None, priority=0, id=None):
        self.device = torch.device("cuda", _index(device))
        self.id = next(_stream_ids) if id is None else id

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        state.stuck[self.id] |= event.is_stuck
        state.busy_until[self.id] = max(state.busy_until[self.id], event.done_at)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def is_capturing(self):
        return False

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        self.record_event().synchronize()


def current_stream(device=None):
    _lazy_init()
    return Stream(device, id=native.fakecuda_stream())


def set_stream(stream):
    if stream.device.index != native.fakecuda_device():  # As torch's own does.
        set_device(stream.device)
    native.fakecuda_set_stream(stream.id)


def synchronize(device=None):
    _wait_until(lambda: all(Stream(id=number).query() for number in range(library.STREAMS)))


def _sleep(cycles):
    """Later kernels still run at once, but no event, wait or copy to the host ends before this one would."""
    number = native.fakecuda_stream()
    state.busy_until[number] = max(time.monotonic(), state.busy_until[number]) + cycles / _CYCLES_A_SECOND


def install():
    replaced = [Event, Stream, current_stream, set_stream, synchronize, _sleep, get_device_properties]
    replaced += [set_device, _exchange_device, _maybe_exchange_device, _lazy_init, _is_in_bad_fork]
    vars(torch.cuda).update(
        {item.__name__: item for item in replaced},
        current_device=lambda: native.fakecuda_device(),
        cudart=lambda: _Runtime,
        device_count=lambda: len(_visible()),
        empty_cache=synchronize,  # cudaFree waits for the whole device.
        get_device_capability=lambda device=None: (7, 0),
        get_device_name=lambda device=None: get_device_properties(device).name,
        get_rng_state=lambda device=None: _Generator.get_state(),
        is_available=lambda: bool(_visible()),
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        manual_seed=_Generator.manual_seed,
        manual_seed_all=_Generator.manual_seed,
        set_rng_state=lambda saved, device=None: _Generator.set_state(saved),
    )
    torch.accelerator.current_stream = current_stream
    _copy_storages_through_tensors()
    # Under autocast, torch asks for a kernel from fp16 to fp32, which only CUDA has.
    for name, kernel in (("softmax", torch._softmax), ("log_softmax", torch._log_softmax)):
        _operators.impl(f"{name}.int", partial(_cast_first, kernel), "AutogradCUDA")
    # Some CPU kernels, such as mse_loss, resize the output that torch made for a CUDA one.
    warnings.filterwarnings("ignore", "An output with one or more elements was resized")


def _cast_first(kernel, tensor, dim, dtype=None):
    return kernel(tensor.to(dtype or tensor.dtype), dim, False)


def _copy_storages_through_tensors():
    """A CPU build cannot make or resize a CUDA storage from Python, as `deepcopy`, `torch.load` and FSDP do."""
    clone, move, resize = torch.UntypedStorage.clone, torch.UntypedStorage.to, torch.UntypedStorage.resize_

    def as_bytes(storage):
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    def copy_to(storage, device):
        return as_bytes(storage).to(device, copy=True).untyped_storage()

    torch.UntypedStorage.resize_ = lambda self, size: (
        (torch.ops.fakecuda.resize_storage(as_bytes(self), size) or self)
        if self.is_cuda
        else resize(self, size)
    )
    torch.UntypedStorage.clone = lambda self: copy_to(self, self.device) if self.is_cuda else clone(self)
    torch.UntypedStorage.to = lambda self, *, device, non_blocking=False: (
        copy_to(self, device) if torch.device(device).type == "cuda" else move(self, device=device)
    )
