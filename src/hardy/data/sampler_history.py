"""Samplers that change as they run: one that shuffles its own list, counts epochs, or has its own generator."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import Dataset

from hardy.data import order


class SamplerHistory:
    """Brings a sampler to where an undisturbed run would have it at the start of an epoch."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        parts = (sampler, getattr(sampler, "sampler", None))
        # torch's own samplers keep nothing from one epoch to the next.
        self._parts = [
            p for p in parts if hasattr(p, "__dict__") and not type(p).__module__.startswith("torch.")
        ]
        self._at_first = self._look()
        self._next_epoch = 0

    def walk(self, key_of: Callable[[int], int], epoch: int, start: int) -> Iterator[Any]:
        if epoch < self._next_epoch:
            self.rewind()
        for earlier in range(self._next_epoch, epoch) if self._parts else ():
            deque(order.walk(self._sampler, key_of(earlier), earlier), maxlen=0)
            if earlier == 0 and self._look() == self._at_first:
                break
        self._next_epoch = epoch + 1
        return order.walk(self._sampler, key_of(epoch), epoch, start)

    def rewind(self) -> None:
        for part, first, now in zip(self._parts, self._at_first, self._look(), strict=True):
            for name in now.keys() - first.keys():
                delattr(part, name)
            vars(part).update(
                {name: pickle.loads(data) for name, data in first.items() if now.get(name) != data}
            )
        self._next_epoch = 0

    def _look(self) -> list[dict[str, bytes]]:
        found: list[dict[str, bytes]] = [{} for _ in self._parts]
        for part, values in zip(self._parts, found, strict=True):
            for name, value in vars(part).items():
                is_reseeded = name == "generator" and isinstance(value, torch.Generator)
                if (
                    not is_reseeded
                    and name not in ("sampler", "dataset", "data_source")
                    and not isinstance(value, Dataset)
                ):
                    with suppress(Exception):
                        values[name] = pickle.dumps(value)
        return found
