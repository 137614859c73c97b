"""Pickling a worker's batch for the rank."""

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

_LARGEST_COPIED = 256 << 10


class BatchPickler(ForkingPickler):
    """Puts small tensors into the message itself.

    torch hands every tensor over in shared memory. Fetching its file descriptor from the worker takes a connection
    and a handshake, which costs more than copying this many bytes.
    """

    def reducer_override(self, value: Any) -> Any:
        # At the level of storages, tensors that are views of each other stay so.
        if (
            type(value) is torch.UntypedStorage
            and value.device.type == "cpu"
            and 0 < len(value) <= _LARGEST_COPIED
        ):
            return _storage_of, (
                bytearray(torch.empty(0, dtype=torch.uint8, device="cpu").set_(value).numpy().data),
            )
        return NotImplemented


def _storage_of(data: bytearray) -> torch.UntypedStorage:
    # The copy has torch's own alignment, and can be resized.
    return torch.frombuffer(data, dtype=torch.uint8).clone().untyped_storage()
