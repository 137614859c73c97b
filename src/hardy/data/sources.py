"""From the user's DataLoaders to batch sources: what kind each is, and how its batches are divided."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, Subset
from xxhash import xxh3_64_hexdigest

from hardy.data import order
from hardy.data.batch import BatchSource, Layout, Unit
from hardy.data.iterable import IterableSource
from hardy.data.map_style import MapStyleSource
from hardy.data.sample_retries import SampleLoader
from hardy.data.sharding import differs_between_ranks
from hardy.data.stream_reader import keeps_own_state
from hardy.distributed.context import RunContext
from hardy.distributed.placement import DataRank
from hardy.errors import UsageError
from hardy.faults.classification import Classifier
from hardy.faults.skip_log import SkipLog
from hardy.rundir.events import notice


class BatchSources:
    """Opens the batch sources of a run, and closes them all."""

    def __init__(
        self, context: RunContext, data_rank: DataRank, classify: Classifier, skip_log: SkipLog
    ) -> None:
        self._context, self._settings, self._data_rank = context, context.settings, data_rank
        self._classify, self._skip_log = classify, skip_log
        self._opened: list[BatchSource] = []

    def close(self) -> None:
        while self._opened:
            self._opened.pop().close()

    def open_training(self, loader: Any, saved: Layout | None, *, is_new_run: bool, pad: bool) -> BatchSource:
        """Open the training loader.

        `saved` is the layout of the checkpoint that is resumed, whose global batch is kept.

        A new run that starts from another's checkpoint keeps it only if it asks for the same batches.
        """
        layout = self._layout("train", loader, saved)
        per_step, accumulation = self._per_step(layout), self._settings.accumulate_grad_batches
        if saved is not None and saved.unit is layout.unit and self._settings.global_batch_size is None:
            asks_for_same = (saved.batch_size, saved.accumulation) == (layout.batch_size, accumulation)
            per_step = saved.per_step if asks_for_same or not is_new_run else per_step
        layout = replace(layout, per_step=per_step, accumulation=accumulation)
        if layout.sharded and per_step % layout.world_size:
            self._notice(
                f"The data is sharded by rank, and {per_step} {layout.unit} per step do not divide by "
                f"{layout.world_size} ranks. Each takes {layout.advance}."
            )
        if layout.unit is Unit.STREAM_BATCHES and not keeps_own_state(loader.dataset):
            self._notice(
                "The training stream has no usable state_dict, so a resumed run reads it again from "
                "the start of the epoch, without training, until it is back where it was."
            )
        return self._open("train", loader, layout, pad)

    def open_validation(self, given: Any) -> dict[str, BatchSource]:
        """Open what `val_dataloader` returned. Batches are never split, so the metrics are those of one process."""
        if given is None:
            return {}
        given = dict(enumerate(given)) if isinstance(given, list | tuple) else given
        loaders = (
            {f"val/{key}": one for key, one in given.items()}
            if isinstance(given, Mapping)
            else {"val": given}
        )
        pad = self._settings.faults.replace_dropped is True  # In eval mode SyncBatchNorm has no collective.
        sources = {}
        for name, loader in loaders.items():
            layout = self._layout(name, loader, None)
            unit = Unit.BATCHES if layout.unit is Unit.SAMPLES else layout.unit
            sources[name] = self._open(name, loader, replace(layout, unit=unit), pad)
        return sources

    def _open(self, name: str, loader: DataLoader[Any], layout: Layout, pad: bool) -> BatchSource:
        if layout.unit is Unit.STREAM_BATCHES:
            source: BatchSource = self._stream(name, loader, layout, self._data_rank, pad)
        else:
            samples = self._sample_loader_class(name)(
                name,
                loader,
                self._context,
                classify=self._classify,
                skip_log=self._skip_log,
                replaces_dropped=pad,
                shard=self._data_rank.rank if layout.sharded else None,
            )
            source = MapStyleSource(name, loader, layout, self._data_rank, pad, self._context, samples)
        self._opened.append(source)
        return source

    def _sample_loader_class(self, name: str) -> type[SampleLoader]:
        return SampleLoader

    def _stream(
        self, name: str, loader: DataLoader[Any], layout: Layout, data_rank: DataRank, pad: bool
    ) -> IterableSource:
        return IterableSource(
            name,
            loader,
            layout,
            data_rank,
            pad,
            self._context,
            classify=self._classify,
            skip_log=self._skip_log,
        )

    def _per_step(self, layout: Layout) -> int:
        wanted, size = self._settings.global_batch_size, layout.batch_size
        micro_batches = layout.world_size * self._settings.accumulate_grad_batches
        if layout.unit is Unit.SAMPLES:
            return wanted or micro_batches * (size or 1)
        if wanted is None:
            return micro_batches
        if size and wanted % size == 0:
            return wanted // size
        raise UsageError(
            f"trainer.global_batch_size={wanted} cannot be made of this loader's batches, which are never "
            "split. Use a multiple of its batch size, or trainer.accumulate_grad_batches instead."
        )

    def _layout(self, name: str, loader: Any, saved: Layout | None) -> Layout:
        """The layout with one micro-batch for each rank."""
        _check_loader(name, loader)
        is_stream, ranks = isinstance(loader.dataset, IterableDataset), self._data_rank.ranks
        layout = Layout(
            unit=Unit.STREAM_BATCHES if is_stream else Unit.SAMPLES if loader.batch_size else Unit.BATCHES,
            per_step=ranks,
            batch_size=loader.batch_size or getattr(loader.batch_sampler, "batch_size", None),
            accumulation=1,
            dataset_size=None if is_stream else order.length(loader.dataset),
            world_size=ranks,
            sharded=False,
            split=_split_checksum(loader.dataset),
        )
        if ranks == 1 or self._settings.sharded_by_rank != "auto":
            return replace(layout, sharded=ranks > 1 and self._settings.sharded_by_rank is True)
        if saved is not None and saved.world_size == ranks:
            return replace(layout, sharded=saved.sharded)

        def peek_into_stream() -> Any:
            return self._stream(name, loader, layout, DataRank(), pad=False).first_micro_batch()

        if not differs_between_ranks(loader, layout, self._context, peek_into_stream):
            return layout
        self._notice(
            f"The {name} loader differs between ranks, so it is taken as already sharded, and each rank reads all "
            "of its own. If every rank should hold the same data, set trainer.sharded_by_rank=false."
        )
        return replace(layout, sharded=True)

    def _notice(self, message: str) -> None:
        self._context.recorder.record(notice(message))


def _check_loader(name: str, loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        method = "train_dataloader" if name == "train" else "val_dataloader"
        raise UsageError(f"{method}() must return a torch DataLoader, not {type(loader).__name__}.")
    if not type(loader).__iter__.__module__.startswith(("torch.", "torchdata.")):
        raise UsageError(
            f"{type(loader).__name__} overrides __iter__, which hardy does not call: it runs the loader's parts "
            "itself. Return a plain DataLoader, and move that work to its collate_fn or to the step."
        )


def _split_checksum(dataset: Any) -> str | None:
    if isinstance(dataset, Subset) and not isinstance(dataset.indices, range):
        with suppress(TypeError, ValueError):
            return xxh3_64_hexdigest(np.asarray(dataset.indices, dtype="<i8").tobytes())
    return None
