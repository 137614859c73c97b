"""A backend that moves the data with gloo, and fails as NCCL does: without an error, on a stuck stream.

Kernels run as they are launched, so the host has to wait inside a collective, which NCCL's does not.
FAKE_NCCL_PATIENCE is the seconds after which a peer counts as never coming, and the host goes on.
"""

import os
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions, _create_work_from_future

from fakecuda.cuda import native, raise_sticky_error, state

_NAME = "fakenccl"
_FOR_EVER = timedelta(days=1)


class Nccl(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, _FOR_EVER)
        self._launched, self._is_stuck, self._error = 0, False, "SUCCESS"

    def allreduce(self, tensors, opts=None):
        return self._run("allreduce", [tensors], opts or dist.AllreduceOptions(), tensors)

    def broadcast(self, tensors, opts=None):
        return self._run("broadcast", [tensors], opts or dist.BroadcastOptions(), tensors)

    def allgather(self, outputs, tensors, opts=None):
        return self._run("allgather", [outputs, tensors], opts or AllgatherOptions(), outputs[0])

    def gather(self, outputs, tensors, opts=None):
        return self._run("gather", [outputs, tensors], opts or dist.GatherOptions(), tensors)

    def scatter(self, tensors, inputs, opts=None):
        return self._run("scatter", [tensors, inputs], opts or dist.ScatterOptions(), tensors)

    def all_gather_single(self, output, tensor, opts=None):
        return self.allgather([list(output.view(self.size(), *tensor.shape))], [tensor], opts)

    def all_gather_single_coalesced(self, outputs, tensors, opts=None):
        return [self.all_gather_single(*pair, opts) for pair in zip(outputs, tensors, strict=True)][-1]

    def reduce_scatter_single(self, output, tensor, opts):
        summed, options = tensor.clone(), dist.AllreduceOptions()
        options.reduceOp, options.asyncOp = opts.reduceOp, opts.asyncOp
        work = self.allreduce([summed], options)
        output.copy_(summed.view(self.size(), *output.shape)[self.rank()])
        return work

    # Their names up to torch 2.12.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def send(self, tensors, rank, tag):
        assert tensors[0].is_cpu
        return self._gloo.send(tensors, rank, tag)

    def recv(self, tensors, rank, tag):
        assert tensors[0].is_cpu
        return self._gloo.recv(tensors, rank, tag)

    def barrier(self, opts=None):
        return self._gloo.barrier()

    def _run(self, name, arguments, options, result):
        if result[0].is_cuda:
            self._run_on_device(name, arguments, options)
        else:
            getattr(self._gloo, name)(*arguments, options).wait()
        future = torch.futures.Future()
        future.set_result(result)
        return _create_work_from_future(future)

    def _run_on_device(self, name, arguments, options):
        raise_sticky_error()
        self._launched += 1
        stream, is_async = native.fakecuda_stream(), getattr(options, "asyncOp", True)
        if state.network_down:
            self._is_stuck, self._error = True, "COMM_ERROR"
        if not (self._is_stuck or state.stuck[stream]):
            patience = float(os.environ.get("FAKE_NCCL_PATIENCE", _FOR_EVER.total_seconds()))
            state.stuck[stream] = not is_async  # As other threads see it, while the host waits here.
            try:
                getattr(self._gloo, name)(*_on_host(arguments), options).wait(timedelta(seconds=patience))
            except RuntimeError:
                self._is_stuck = True
            state.stuck[stream] = 0
        if self._is_stuck:
            _stick(stream, is_async)

    # What torch and hardy ask of a group or its backend

    _device_types = (torch.device("cpu"), torch.device("cuda"))

    def get_error(self):
        return SimpleNamespace(name=self._error)

    def _get_sequence_number_for_group(self):
        return self._launched

    def _get_backend(self, device):
        return self

    def _set_group_name(self, name):
        self._name = name

    def getGroupName(self):
        return self._name

    group_name = property(getGroupName)

    def getBackendName(self):
        return _NAME


def _on_host(value):
    if isinstance(value, list):
        return [_on_host(item) for item in value]
    return torch.ops.fakecuda.host(value.detach())


def _stick(stream, is_async):
    """DDP's collectives have a stream of their own, for which the caller's waits at the end of backward."""

    def stick():
        state.stuck[stream] = 1

    if is_async and torch._C._current_graph_task_id() != -1:
        torch.autograd.Variable._execution_engine.queue_callback(stick)
    else:
        stick()


def install():
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.Backend.register_backend(_NAME, Nccl, devices=["cpu", "cuda"])
    init_process_group, new_group = dist.init_process_group, dist.new_group

    def emulated(backend):
        return _NAME if backend and "nccl" in backend else backend

    dist.init_process_group = lambda backend=None, *a, **k: init_process_group(emulated(backend), *a, **k)
    dist.new_group = lambda *a, backend=None, **k: new_group(*a, backend=emulated(backend), **k)
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # DDP has no CUDA timer in a CPU build.
