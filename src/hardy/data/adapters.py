"""Other sources of batches, as DataLoaders: a loader that iterates in its own way, a generator, or a function."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from hardy import compat
from hardy.data import order
from hardy.data.dataset_state import loaders_with_persistent_workers
from hardy.errors import UsageError

_NO_LOADERS = (str, bytes, Mapping, torch.Tensor, np.ndarray)


def holds_loaders(given: Any) -> bool:
    """Whether it is a dict or a list of loaders, and not one loader, such as a list of batches."""
    if not isinstance(given, list | tuple):
        return isinstance(given, Mapping)
    return not given or any(isinstance(item, DataLoader | IterableDataset | Iterator) for item in given)


def as_data_loader(given: Any, method: str, call_again: Callable[[], Any]) -> DataLoader[Any]:
    """`given` is what `method` has returned. `call_again` gives a new one, for a generator that is used up."""
    if isinstance(given, DataLoader) and _iterates_as_torch_does(type(given)):
        return given
    if inspect.isgeneratorfunction(given):
        given, call_again = given(), given
    if callable(given) and not isinstance(given, Iterable | type | Dataset):
        return DataLoader(BatchFunction(given), None, sampler=_Endless(), collate_fn=_unchanged)
    is_map_style = isinstance(given, Dataset) and not isinstance(given, IterableDataset)
    if (
        not isinstance(given, Iterable)
        or isinstance(given, _NO_LOADERS)
        or is_map_style
        or holds_loaders(given)
    ):
        raise UsageError(
            f"{method}() must return a torch DataLoader, not {type(given).__name__}. Any other iterable of batches "
            "will do too, or a function that gives one. Combine several datasets with ConcatDataset."
        )
    return DataLoader(WrappedLoader(given, call_again), None, collate_fn=_unchanged)


def _iterates_as_torch_does(kind: Any) -> bool:
    return all(
        method.__module__.startswith(("torch.", "torchdata."))
        for method in (kind.__iter__, kind._get_iterator)
    )


def _unchanged(batch: Any) -> Any:
    return batch


class BatchFunction(Dataset[Any]):
    """Each call is seeded as a sample is, so any batch can be made again without those before it."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function

    def __getitem__(self, index: int) -> Any:
        return self.function()


class _Endless:
    def __iter__(self) -> Iterator[int]:
        return count()


class WrappedLoader(IterableDataset[Any]):
    """A stream of whole batches. Any workers are the loader's own."""

    def __init__(self, loader: Any, call_again: Callable[[], Any]) -> None:
        self.loader, self._call_again, self._is_used = loader, call_again, False
        self.persistent = loaders_with_persistent_workers(loader)
        """The DataLoaders in it whose workers outlive a pass, with whatever state they have."""

    def __len__(self) -> int:
        return len(self.loader)

    def set_epoch(self, epoch: int) -> None:
        if self._is_used and isinstance(self.loader, Iterator):
            used, self.loader, self._is_used = self.loader, self._call_again(), False
            if self.loader is used and inspect.isgenerator(used):
                raise UsageError(
                    "A generator can be read only once. Pass the function that makes it instead."
                )
        parts = [getattr(self.loader, name, None) for name in ("sampler", "batch_sampler", "dataset")]
        # One with a state counts the epochs in its own way, as litdata's does from 1.
        is_in_charge = hasattr(self.loader, "set_epoch") or hasattr(self.loader, "state_dict")
        for part in [self.loader] if is_in_charge else parts:
            order.set_epoch(part, epoch)

    def end_workers(self) -> None:
        for loader in self.persistent:
            compat.end_persistent_workers(loader)

    def __iter__(self) -> Iterator[Any]:
        self._is_used = True
        compat.raise_worker_deaths_only_in_next()
        for loader in self.persistent:
            # Its first pass alone draws the workers' seed. From the global generator, that would shift the shuffle.
            loader.generator = torch.Generator().manual_seed(torch.initial_seed())
        batches: Iterator[Any] = iter(self.loader)
        return batches
