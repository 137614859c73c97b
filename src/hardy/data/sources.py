"""From the user's DataLoaders to batch sources: what kind each is, and how its batches are divided."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset
from xxhash import xxh3_64_hexdigest

from hardy.data import order
from hardy.data.adapters import BatchFunction, as_data_loader, holds_loaders
from hardy.data.batch import BatchSource, Layout, Unit, ValidationNeeds
from hardy.data.in_order import WholeBatchSource, in_dataset_order
from hardy.data.iterable import IterableSource
from hardy.data.map_style import MapStyleSource
from hardy.data.sample_retries import SampleLoader
from hardy.data.sharding import deals_one_random_order, differs_between_ranks
from hardy.data.stream_reader import keeps_own_state
from hardy.distributed.context import RunContext
from hardy.distributed.placement import DataRank
from hardy.errors import StopTraining, UsageError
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

    def open_training(
        self, loader: DataLoader[Any], saved: Layout | None, *, is_new_run: bool, pad: bool
    ) -> BatchSource:
        """Open the training loader.

        `saved` is the layout of the checkpoint that is resumed, whose global batch is kept.

        A new run that starts from another's checkpoint keeps it only if it asks for the same batches.
        """
        if isinstance(loader.dataset, BatchFunction) and not self._settings.max_steps:
            raise UsageError("A function that gives batches has no end. Set trainer.max_steps.")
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

    def open_validation(
        self, make: Callable[[], Any], *, needs: ValidationNeeds, split: str = "val"
    ) -> dict[str, BatchSource]:
        """Open what `val_dataloader` returns. Where batches stay whole, the metrics are those of one process."""
        pad = self._settings.faults.replace_dropped is True  # In eval mode SyncBatchNorm has no collective.
        most, sources = self._settings.validation.max_batches, {}
        for name, given in _by_name(make(), split).items():
            loader = as_data_loader(given, f"{split}_dataloader", partial(_make_again, make, name))
            if isinstance(loader.dataset, BatchFunction) and not most:
                raise UsageError(
                    "A function that gives batches has no end. Set trainer.validation.max_batches."
                )
            layout = self._layout(name, loader, None)
            if layout.unit is Unit.SAMPLES and self._must_split(loader, layout, needs):
                layout = replace(layout, per_step=layout.world_size * (layout.batch_size or 1))
            elif layout.unit is Unit.SAMPLES:
                layout = replace(layout, unit=Unit.BATCHES)
            sources[name] = self._open(name, loader, layout, pad)
        return sources

    def open_prediction(self, make: Callable[[], Any]) -> BatchSource:
        loader = in_dataset_order(as_data_loader(make(), "predict_dataloader", make))
        ranks, size = self._data_rank.ranks, loader.batch_size or 1
        layout = Layout(
            unit=Unit.SAMPLES,
            per_step=ranks * size,
            batch_size=size,
            accumulation=1,
            dataset_size=order.length(loader.dataset),
            world_size=ranks,
            sharded=False,
            split=_split_checksum(loader.dataset),
        )
        compares = ranks > 1 and self._settings.sharded_by_rank is not False
        if compares and differs_between_ranks(loader, layout, self._context, lambda: None):
            problem = (
                "predict_dataloader() gives each rank other data. Return the whole dataset on all of them: hardy "
                "divides it. If it is the same already, set trainer.sharded_by_rank=false."
            )
            raise StopTraining(UsageError(problem))
        return self._open("predict", loader, layout, pad=False)

    def _must_split(self, loader: DataLoader[Any], layout: Layout, needs: ValidationNeeds) -> bool:
        batches, ranks = order.length(loader.batch_sampler) or 0, layout.world_size
        most = self._settings.validation.max_batches or math.inf
        if (
            layout.sharded
            or loader.drop_last
            or most < max(batches, ranks)
            or self._settings.faults.replace_dropped is True
        ):
            return False
        return {
            ValidationNeeds.A_BATCH_EACH: batches < ranks,
            ValidationNeeds.EQUAL_COUNTS: batches % ranks > 0,
        }.get(needs, False)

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
            kind = WholeBatchSource if name == "predict" else MapStyleSource
            source = kind(name, loader, layout, self._data_rank, pad, self._context, samples)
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
        advice = (
            "Use a multiple of its batch size, or"
            if size
            else "It has no batch_size that hardy can rely on. Use"
        )
        raise UsageError(
            f"trainer.global_batch_size={wanted} cannot be made of this loader's batches, which are never "
            f"split. {advice} trainer.accumulate_grad_batches instead."
        )

    def _layout(self, name: str, loader: DataLoader[Any], saved: Layout | None) -> Layout:
        """The layout with one micro-batch for each rank."""
        self._warn_of_other_replicas(name, loader)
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
        if not self._is_sharded(name, loader, layout, saved):
            return layout
        shares_order = saved.shares_order if saved and saved.sharded and saved.world_size == ranks else None
        if shares_order is None:
            shares_order = not is_stream and deals_one_random_order(loader, layout, self._context)
        return replace(layout, sharded=True, shares_order=shares_order)

    def _is_sharded(self, name: str, loader: DataLoader[Any], layout: Layout, saved: Layout | None) -> bool:
        if layout.world_size == 1 or self._settings.sharded_by_rank != "auto":
            return layout.world_size > 1 and self._settings.sharded_by_rank is True
        if saved is not None and saved.world_size == layout.world_size:
            return saved.sharded
        if isinstance(loader.dataset, BatchFunction):  # Each rank calls it for its own micro-batches.
            return False

        def peek_into_stream() -> Any:
            return self._stream(name, loader, layout, DataRank(), pad=False).first_micro_batch()

        if not differs_between_ranks(loader, layout, self._context, peek_into_stream):
            return False
        self._notice(
            f"The {name} loader differs between ranks, so it is taken as already sharded, and each rank reads all "
            "of its own. If every rank should hold the same data, set trainer.sharded_by_rank=false."
        )
        return True

    def _warn_of_other_replicas(self, name: str, loader: DataLoader[Any]) -> None:
        sampler: Any = getattr(loader.batch_sampler, "sampler", loader.sampler)
        is_replaced = isinstance(sampler, DistributedSampler) and order.is_replaced(sampler)
        if is_replaced and sampler.num_replicas not in (1, self._data_rank.ranks):
            self._notice(
                f"WARNING: the {name} loader's DistributedSampler is made for {sampler.num_replicas} ranks, not "
                f"{self._data_rank.ranks}. hardy uses every sample all the same. For fewer, use a Subset."
            )

    def _notice(self, message: str) -> None:
        self._context.recorder.record(notice(message))


def _by_name(given: Any, split: str) -> dict[str, Any]:
    if given is None or not holds_loaders(given):
        return {} if given is None else {split: given}
    return {
        f"{split}/{key}": one
        for key, one in (given.items() if isinstance(given, Mapping) else enumerate(given))
    }


def _make_again(make: Callable[[], Any], name: str) -> Any:
    return _by_name(make(), name.partition("/")[0])[name]


def _split_checksum(dataset: Any) -> str | None:
    if isinstance(dataset, Subset) and not isinstance(dataset.indices, range):
        with suppress(TypeError, ValueError):
            return xxh3_64_hexdigest(np.asarray(dataset.indices, dtype="<i8").tobytes())
    return None
