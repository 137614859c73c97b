"""The batches of a prediction: every sample once, in the dataset's order, in batches that no world size changes."""

from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from hardy.data import order
from hardy.data.map_style import MapStyleSource
from hardy.data.partition import Slot, split_batches
from hardy.errors import UsageError


class WholeBatchSource(MapStyleSource):
    """Its cursor counts samples, as in training. But each rank gets one whole batch, as in validation."""

    def _split(self, indices: list[Any], first: int, size: int) -> list[Slot]:
        batches = [indices[start : start + size] for start in range(0, len(indices), size)]
        return split_batches(batches, first, self._data_rank, pad=False)


def in_dataset_order(loader: DataLoader[Any]) -> DataLoader[Any]:
    """The same loader, without shuffling or `drop_last`. Refuses one whose samples have no such order."""
    size, batches = order.length(loader.dataset), loader.batch_sampler
    if isinstance(loader.dataset, IterableDataset) or size is None:
        raise UsageError(
            "predict_dataloader() must return a DataLoader over a dataset with __getitem__ and __len__. In a stream, "
            "such as an IterableDataset or a generator, a sample has no index to write or to resume from."
        )
    if type(batches) is not BatchSampler:
        raise UsageError(
            "predict() makes the batches itself, in the dataset's order. Give the DataLoader a batch_size, and no "
            "batch_sampler."
        )
    if order.length(batches.sampler) != size:
        raise UsageError(
            f"predict() writes all {size} samples of the dataset, and the loader's {type(batches.sampler).__name__} "
            "gives another number. To choose samples, use a torch.utils.data.Subset."
        )
    return DataLoader(
        loader.dataset,
        batches.batch_size,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        prefetch_factor=loader.prefetch_factor,
    )
