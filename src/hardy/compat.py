"""What differs between versions of torch, and the private names of torch that hardy needs.

Start here when a new torch breaks something. The launcher's subclasses of torch's agent and rendezvous
backend also override underscored methods, which is how those classes are meant to be extended.
"""

import inspect
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.data._utils import signal_handling as _signal_handling
from torch.utils.data._utils import worker as _worker
from torch.utils.data._utils.pin_memory import pin_memory as pin_memory

from hardy.errors import UsageError

OLDEST = (2, 6)
VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])


def require(version: tuple[int, int] = OLDEST, what: str = "hardy", otherwise: str = "") -> None:
    if version > VERSION:
        raise _too_old(version, what, otherwise)


def _too_old(version: tuple[int, int], what: str, otherwise: str) -> UsageError:
    return UsageError(
        f"{what} needs torch {version[0]}.{version[1]} or later, and this is torch {torch.__version__}. "
        f"Use a newer torch{otherwise and f', or {otherwise}'}."
    )


def _takes(function: Callable[..., Any], name: str) -> bool:
    return name in inspect.signature(function).parameters


# Tensors and modules

foreach_copy_, foreach_mul_, foreach_norm = torch._foreach_copy_, torch._foreach_mul_, torch._foreach_norm
foreach_lerp_ = torch._foreach_lerp_

version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
"""Grows with every change in place."""
buffers_of: Callable[[nn.Module], dict[str, torch.Tensor | None]] = attrgetter("_buffers")
"""The module's own table, which includes the buffers that are None."""
parameters_of: Callable[[nn.Module], dict[str, nn.Parameter | None]] = attrgetter("_parameters")
non_persistent_buffers_of: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")


def uncompiled(module: Any) -> Any:
    return getattr(module, "_orig_mod", module)


def cast_leaf_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The leaf that needs a gradient, if this tensor is a cast of one, or a view of such a cast."""
    node = (tensor if tensor._base is None else tensor._base).grad_fn
    is_cast = node is not None and node.name() == "ToCopyBackward0"
    return getattr(node.next_functions[0][0], "variable", None) if node and is_cast else None


def uncoalesced_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The indices and values of a COO tensor, as they are stored."""
    return [tensor._indices(), tensor._values()]


COMPILER_FILES = ("torch/_dynamo/convert_frame.py", "torch/_inductor/compile_fx.py")
"""A stack that passes through one of these is compiling."""


def after_backward(action: Callable[[], None]) -> None:
    """Run `action` when the running backward's last node is done. The first to ask runs first."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


# Optimizers and schedulers


def mark_as_stepped(optimizer: Any) -> None:
    """Silence the warning of a scheduler that is stepped before its optimizer."""
    optimizer._opt_called = True


def inner_schedulers(scheduler: Any) -> list[Any]:
    """The schedulers in a `SequentialLR` or a `ChainedScheduler`."""
    return list(getattr(scheduler, "_schedulers", ()))


def inner_scheduler_states(state: Any) -> list[Any]:
    return list(state.get("_schedulers", ()))


def updates_in_backward(optimizer: Optimizer) -> bool:
    """Whether it is a `ZeroRedundancyOptimizer(overlap_with_ddp=True)`."""
    return bool(getattr(optimizer, "_overlap_with_ddp", False))


def forget_partition(zero: Any) -> None:
    """Make a `ZeroRedundancyOptimizer` divide its parameters again, after it has lost a group."""
    zero._clear_cache()


# Loading

index_sampler_of: Callable[[DataLoader[Any]], Any] = attrgetter("_index_sampler")


def raise_worker_deaths_only_in_next() -> None:
    """Keep a DataLoader from raising them anywhere, out of a signal handler. It also checks while it waits."""
    _signal_handling._SIGCHLD_handler_set = True
    is_installed = getattr(signal.getsignal(signal.SIGCHLD), "__module__", None) == _signal_handling.__name__
    if is_installed and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def end_persistent_workers(loader: DataLoader[Any]) -> None:
    loader._iterator = None


def set_worker_info(number: int, workers: int, seed: int, dataset: Any) -> None:
    """What `torch.utils.data.get_worker_info()` returns. Up to 2.11 it takes only keywords."""
    _worker._worker_info = _worker.WorkerInfo(id=number, num_workers=workers, seed=seed, dataset=dataset)


def clear_worker_info() -> None:
    _worker._worker_info = None


# DDP and process groups


def gradient_only_ddp(module: nn.Module, group: dist.ProcessGroup) -> DistributedDataParallel:
    """DDP that leaves the buffers alone. 2.6 also broadcasts the parameters, which are equal already."""
    is_renamed = _takes(DistributedDataParallel, "forward_sync_buffers")
    options: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
    if _takes(DistributedDataParallel, "init_sync"):
        options["init_sync"] = False
    return DistributedDataParallel(module, process_group=group, gradient_as_bucket_view=True, **options)


def fix_bucket_order(ddp: DistributedDataParallel) -> None:
    """Have the next forward lay the buckets out for good, as if the gradients had come in the parameters' order."""
    ddp.reducer._push_all_rebuilt_params()


def remove_hooks(ddp: DistributedDataParallel) -> None:
    ddp._remove_autograd_hooks()


def broadcast_coalesced(group: dist.ProcessGroup, tensors: list[torch.Tensor], source: int) -> None:
    dist._broadcast_coalesced(group, tensors, 64 << 20, source)


def count_collectives(apart_from: dist.ProcessGroup) -> int:
    """A number that grows with every collective, send or receive on any other process group."""
    groups = (group for group in dist.distributed_c10d._world.pg_map if group is not apart_from)
    return sum(map(count_collectives_in, groups))


def count_collectives_in(group: dist.ProcessGroup) -> int:
    backends: Any = (group._get_backend(device) for device in group._device_types)
    return sum(backend._get_sequence_number_for_group() for backend in backends)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def join_fake_group(rank: int, world_size: int, init: Callable[..., None] = dist.init_process_group) -> None:
    """A default group whose collectives do nothing. `init` is bound early, since callers replace torch's."""
    import_module("torch.testing._internal.distributed.fake_pg")  # It registers the backend.
    init("fake", rank=rank, world_size=world_size, store=dist.HashStore())


_COLLECTIVES = (
    "all",
    "_all",
    "barrier",
    "broadcast",
    "gather",
    "scatter",
    "reduce",
    "_reduce",
    "send",
    "recv",
)


@contextmanager
def stand_in_group(rank: int, world_size: int, on_use: Callable[[], object]) -> Iterator[None]:
    """A default group that knows only its rank and size. Any collective, or a further group, calls `on_use`."""
    names = (name for name in dir(dist.ProcessGroup) if name.startswith(_COLLECTIVES))
    kind = type("StandIn", (dist.ProcessGroup,), dict.fromkeys(names, lambda *_, **__: on_use()))
    groups = [kind(rank, world_size)]
    dist.Backend.register_backend("standby", lambda *_: groups.pop() if groups else on_use(), devices=["cpu"])
    hook = sys.excepthook
    dist.init_process_group("standby", rank=rank, world_size=world_size, store=dist.HashStore())
    sys.excepthook = hook  # torch wraps it, and never unwraps it.
    yield
    dist.destroy_process_group()


@contextmanager
def before_rendezvous(change_url: Callable[[str], str]) -> Iterator[None]:
    """Pass the `init_method` of each `init_process_group` through a function, before any connection is made."""
    module = vars(dist.distributed_c10d)
    original = module["rendezvous"]
    module["rendezvous"] = lambda url, *args, **options: original(change_url(url), *args, **options)
    yield
    module["rendezvous"] = original


def import_compiler() -> None:
    """Import torch's compiler, which every optimizer does, and which takes seconds."""
    import_module("torch._dynamo")


# CUDA and NCCL


def is_forked_after_cuda() -> bool:
    return bool(torch.cuda._is_in_bad_fork())


@contextmanager
def before_cuda_starts(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` before anything opens a GPU. torch's C++ code looks the first of these up each time."""
    names = ("_lazy_init", "set_device")
    homes = [(vars(module), name) for module in (torch.cuda, torch.cuda.random) for name in names]
    originals = [(home, name, home[name]) for home, name in homes if name in home]

    def guarded(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        action()
        return original(*args, **options)

    for home, name, original in originals:
        home[name] = partial(guarded, original)
    yield
    for home, name, original in originals:
        home[name] = original


def configure_nccl() -> None:
    """Set NCCL's variables. Call it before the first process group is made."""
    # Left on, torch's own monitors would end this process before it had saved anything.
    for name in ("ASYNC_ERROR_HANDLING", "ENABLE_MONITORING", "RETHROW_CUDA_ERRORS"):
        os.environ[f"TORCH_NCCL_{name}"] = "0"
    # The gradients' collectives and the user's are in flight together, on two communicators. From NCCL
    # 2.26 this keeps them in the order of their launches, so that they cannot wait for each other.
    os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")


def nccl_error(group: dist.ProcessGroup, device: torch.device) -> str | None:
    """The kind of error that NCCL has reported in the background, if any. An old torch cannot say."""
    with suppress(AttributeError, RuntimeError):
        kind: str = group._get_backend(device).get_error().name
        return None if kind == "SUCCESS" else kind
    return None


def collectives_launched(group: dist.ProcessGroup, device: torch.device) -> int:
    """How many this rank has launched on that device. 0 if the backend does not count."""
    with suppress(AttributeError, RuntimeError):
        backend: Any = group._get_backend(device)
        return int(backend._get_sequence_number_for_group())
    return 0


# The launcher


def store_on_socket(host: str, port: int, descriptor: int, timeout: timedelta) -> dist.TCPStore:
    """A store that serves on a socket which is listening already. Before 2.8, libuv's server cannot."""
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=descriptor,
        use_libuv=VERSION >= (2, 8),
    )


def event_log_options(handler: str) -> dict[str, Any]:
    """The arguments for `WorkerSpec`."""
    if handler == "null":
        return {}
    require((2, 8), "--event-log-handler", "leave it out")
    return {"event_log_handler": handler}


def require_log_filters() -> None:
    require((2, 10), "--duplicate-stdout-filters or --duplicate-stderr-filters", "filter the teed file")


def filtered_logs(places: Any) -> tuple[str, str]:
    """The files for the lines of stdout and stderr that pass the filters."""
    return getattr(places, "filtered_stdout", ""), getattr(places, "filtered_stderr", "")


def cores_near_gpu(index: int, mode: str) -> set[int]:
    require((2, 9), "--numa-binding", "leave it out")
    binding = import_module("torch.numa.binding")
    options = binding.NumaOptions(binding.AffinityMode(mode))
    find = binding._get_logical_cpus_to_bind_to
    keyword = "gpu_index" if _takes(find, "gpu_index") else "device_index"  # Renamed in 2.14.
    return set(find(**{keyword: index}, numa_options=options))


def set_keep_alive(handler: Any, seconds: float, most_missed: float) -> None:
    """Set the heartbeat, before the first rendezvous. 2.6 has no argument for it, and frozen settings."""
    vars(handler.settings).update(
        keep_alive_interval=timedelta(seconds=seconds), keep_alive_max_attempt=most_missed
    )


def rendezvous_state(handler: Any) -> Any:
    """The handler's `round`, `participants`, `wait_list` and `redundancy_list`, as last read."""
    return handler._state_holder.state


def stop_heartbeats(handler: Any) -> None:
    handler._stop_heartbeats()


def preset_rank_store(handler: Any, address: Any, store: dist.Store) -> None:
    """Stop torch from opening a store for the ranks on every interface, and keeping it when node 0 changes."""
    handler._bootstrap_store_info, handler._shared_tcp_store_server = address, store
