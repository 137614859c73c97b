"""This rank's GPU, as the watchdog needs to know it. On a CPU nothing here does anything."""

import re
import threading
from collections import deque
from contextlib import suppress
from dataclasses import replace

import torch
import torch.distributed as dist

from hardy import compat
from hardy.cluster import node_name
from hardy.distributed.stalls import GpuReport, Stage
from hardy.faults.classification import GpuUnavailable
from hardy.progress import Phase
from hardy.transfers import use_device

_MOST_MARKS = 1024
"""More than a host can be ahead of its GPU."""
_DRIVER_FAILURES = re.compile(
    r"No CUDA GPUs are available|no CUDA-capable device|driver initialization failed|CUDA unknown error"
    r"|system not yet initialized"
)


def open_gpu(device: torch.device) -> None:
    """Start CUDA on a GPU that torch has counted. Only here do these errors mean a fault, and not a missing GPU."""
    try:
        use_device(device)
    except RuntimeError as error:
        if _DRIVER_FAILURES.search(str(error)):
            raise GpuUnavailable(f"The GPU cannot be opened: {error}") from error
        raise


class GpuMonitor:
    """The training thread marks a step's stages with events. They are queried only after a deadline has passed."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._device = rank, device
        self._stream: torch.cuda.Stream | None = None
        self._groups: list[dist.ProcessGroup] = []
        self._other_groups: list[dist.ProcessGroup] = []
        self._marks: dict[Stage, torch.cuda.Event] = {}
        self._collectives: deque[torch.cuda.Event] = deque(maxlen=_MOST_MARKS)

    def open(self, own_group: dist.ProcessGroup | None) -> None:
        """Start watching. Call it in the training thread, once CUDA and the process groups are up."""
        if self._device.type == "cuda":
            self._groups = [group for group in (dist.group.WORLD, own_group) if group and own_group]
            self._stream = torch.cuda.current_stream(self._device)

    def watch(self, groups: list[dist.ProcessGroup]) -> None:
        """Look for network errors in these too."""
        self._other_groups = groups if self.is_open else []

    def close(self) -> None:
        self._stream, self._groups, self._other_groups = None, [], []
        self.clear_marks()

    @property
    def is_open(self) -> bool:
        return self._stream is not None

    def mark(self, stage: Stage) -> None:
        """Note that the work of this stage has been launched."""
        if self._stream is not None and stage not in self._marks:
            self._marks[stage] = self._stream.record_event()

    def mark_collective(self) -> None:
        """Note the work before one of FSDP's collectives. All ranks launch the same ones."""
        if self._stream is not None:
            self._collectives.append(self._stream.record_event())

    def mark_backward(self, loss: torch.Tensor) -> None:
        """Mark the start and the end of a step's last backward. It ends before DDP waits for the reduction."""
        if self._stream is not None and loss.requires_grad:
            self.mark(Stage.FORWARD_DONE)
            loss.register_hook(lambda _: compat.after_backward(lambda: self.mark(Stage.BACKWARD_DONE)))

    def clear_marks(self) -> None:
        """Forget the step's marks, after the host has waited for it."""
        self._marks = {}
        self._collectives.clear()

    def network_error(self) -> str | None:
        """The error that NCCL has reported, if any. This makes no CUDA call, so it cannot block."""
        errors = (compat.nccl_error(group, self._device) for group in self._groups + self._other_groups)
        return next(filter(None, errors), None)

    def report(self, phase: Phase, timeout: float) -> GpuReport:
        """Ask how far the GPU has come. No answer in time, or an error, counts as nothing done."""
        launched = [compat.collectives_launched(group, self._device) for group in self._groups] or [0, 0]
        reports = [GpuReport(self._rank, node_name(), phase, self.is_open, Stage.STARTED, *launched)]

        def ask(stream: torch.cuda.Stream) -> None:
            with suppress(RuntimeError):
                use_device(self._device)
                done = [stage for stage, event in self._marks.copy().items() if event.query()]
                stage = max(done, default=Stage.STARTED)
                ahead = sum(not event.query() for event in self._collectives.copy())
                reports.append(
                    replace(reports[0], is_busy=not stream.query(), stage=stage, collectives_ahead=ahead)
                )

        if self._stream is not None:
            thread = threading.Thread(target=ask, args=(self._stream,), name="hardy-gpu", daemon=True)
            thread.start()
            thread.join(timeout)
        return reports[-1]
