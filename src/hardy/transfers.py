"""Copies between the host and the GPU that do not make the host wait.

All of them use pinned memory. A thread that waits in a copy to pageable memory can block the CUDA calls of
every other thread, and so the rescue of a rank whose stream is stuck.
"""

import copy
import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache
from typing import Any

import torch

from hardy.batches import map_batch

Number = torch.Tensor | float


def use_device(device: torch.device) -> None:
    """Make it this thread's GPU. A new thread is on device 0, and would open a context there."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def raise_if_broken(device: torch.device) -> None:
    """Raise the GPU's sticky error, such as an ECC error or an assert, without waiting for the GPU."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).query()


class Download:
    """Tensors on their way to the host. Those that are there already are not copied."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        self._events = [torch.cuda.current_stream(device).record_event() for device in devices]

    def wait(self) -> list[torch.Tensor]:
        for event in self._events:
            event.synchronize()
        return self._tensors

    def collect(self) -> list[torch.Tensor]:
        """As `wait`, but with no sync if a later wait has already covered the download."""
        return self._tensors if all(event.query() for event in self._events) else self.wait()


class Readback:
    """Numbers on their way to the host, in one transfer."""

    def __init__(self, numbers: Sequence[Number]) -> None:
        self._values: list[float] = []
        self._remote: dict[int, torch.Tensor] = {}
        for place, number in enumerate(numbers):
            if isinstance(number, torch.Tensor) and not number.is_cpu:
                self._remote[place], number = number.reshape(()).double(), math.nan
            self._values.append(float(number))
        self.is_remote = bool(self._remote)
        self._download = Download([torch.stack(list(self._remote.values()))]) if self._remote else None

    def wait(self) -> list[float]:
        return self._merged(self._download.wait()) if self._download else self._values

    def collect(self) -> list[float]:
        """As `Download.collect`."""
        return self._merged(self._download.collect()) if self._download else self._values

    def _merged(self, downloaded: list[torch.Tensor]) -> list[float]:
        for place, number in zip(self._remote, downloaded[0].tolist(), strict=True):
            self._values[place] = number
        return self._values


def _is_movable(item: Any) -> bool:
    """Anything with a method `to`, as in Lightning."""
    return callable(getattr(type(item), "to", None))


class Uploader:
    """Moves batches to the device. The tensors of one batch can be sent ahead of their step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._ahead: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """By the id of the tensor on the host: that tensor, so that the id stays its own, and its copy."""

    def send_ahead(self, batch: Any) -> None:
        """Start a batch's copy on the training stream, where it runs while the host votes and launches the update."""
        earlier, self._ahead = self._ahead, {}
        with suppress(RuntimeError):  # Such as too little memory. The batch's own step will find that out.
            for tensor in _host_tensors(batch):
                self._ahead[id(tensor)] = earlier.get(id(tensor)) or (
                    tensor,
                    tensor.pin_memory().to(self._device, non_blocking=True),
                )

    def forget(self) -> None:
        self._ahead = {}

    def move(self, batch: Any) -> Any:
        return map_batch(batch, _is_movable, self._move_one)

    def _move_one(self, item: Any) -> Any:
        if id(item) in self._ahead:
            return self._ahead.pop(id(item))[1]
        options = (
            {"non_blocking": True} if self._device.type == "cuda" and _can_skip_wait(item.__class__) else {}
        )
        moved = item.to(self._device, **options)
        return item if moved is None else moved


@cache
def _can_skip_wait(kind: Any) -> bool:
    with suppress(ValueError):  # Native code may have no signature.
        return issubclass(kind, torch.Tensor) or "non_blocking" in inspect.signature(kind.to).parameters
    return False


def copy_for_upload(batch: Any) -> Any:
    """A deep copy, less the tensors that the move to a GPU will copy anyway. They stay pinned, or sent ahead."""
    return copy.deepcopy(batch, {id(tensor): tensor for tensor in _host_tensors(batch)})


def _host_tensors(data: Any) -> Iterator[torch.Tensor]:
    """The tensors that `Uploader.move` will move. An object with its own `to` decides about its own."""
    if type(data) is torch.Tensor and data.is_cpu and data.layout is torch.strided:
        yield data
    elif _is_movable(data):
        return
    elif isinstance(data, Mapping | list | tuple):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from _host_tensors(item)
    elif is_dataclass(data):
        yield from _host_tensors(getattr(data, "__dict__", {}))
