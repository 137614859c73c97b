"""From the user's DataLoader to a feed: what kind it is, and how its batches are divided."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, Subset
from xxhash import xxh3_64_hexdigest

from hardy.config.settings import Settings
from hardy.data import order
from hardy.data.batch import Feed, Layout, Surroundings
from hardy.data.plan import Share
from hardy.data.sampled_feed import SampledFeed
from hardy.data.sharding import differs_between_ranks
from hardy.data.stream_feed import StreamFeed
from hardy.data.stream_reading import keeps_own_state
from hardy.errors import UsageError


def training_layout(loader: Any, settings: Settings, saved: Layout | None, around: Surroundings) -> Layout:
    """`saved` is the layout of the checkpoint that the run goes on from."""
    layout = _layout("train", loader, settings, saved, around)
    wanted, size = settings.global_batch_size, layout.batch_size
    if layout.unit == "samples":
        per_step = wanted or layout.per_step * settings.accumulate_grad_batches * (size or 1)
    elif wanted is None:
        per_step = layout.per_step * settings.accumulate_grad_batches
    elif size and wanted % size == 0:
        per_step = wanted // size
    else:
        raise UsageError(
            f"trainer.global_batch_size={wanted} cannot be made of this loader's batches, which are never "
            "cut. Use a multiple of its batch size, or trainer.accumulate_grad_batches instead."
        )
    layout = replace(layout, per_step=per_step, accumulation=settings.accumulate_grad_batches)
    if saved is not None and wanted is None and saved.unit == layout.unit:
        layout = replace(layout, per_step=saved.per_step)
    if layout.sharded and layout.per_step % layout.world_size:
        around.recorder.announce(
            "notice",
            f"The data is sharded by rank, and {layout.per_step} {layout.unit} a step do not divide by "
            f"{layout.world_size} ranks. Each takes {max(1, layout.per_step // layout.world_size)}.",
        )
    if layout.unit == "stream batches" and not keeps_own_state(loader.dataset):
        around.recorder.announce(
            "notice",
            "The training stream has no state_dict that covers it, so a resumed run reads it again from "
            "the start of the epoch, without training, until it is back where it was.",
        )
    return layout


def validation_layout(name: str, loader: Any, settings: Settings, around: Surroundings) -> Layout:
    """Batches stay whole, so the metrics are those of a single process."""
    layout = _layout(name, loader, settings, None, around)
    return replace(layout, unit="batches") if layout.unit == "samples" else layout


def open_feed(name: str, loader: Any, layout: Layout, share: Share, pad: bool, around: Surroundings) -> Feed:
    kind = StreamFeed if layout.unit == "stream batches" else SampledFeed
    return kind(name, loader, layout, share, pad, around)


def _layout(name: str, loader: Any, settings: Settings, saved: Layout | None, around: Surroundings) -> Layout:
    if not isinstance(loader, DataLoader):
        method = "train_dataloader" if name == "train" else "val_dataloader"
        raise UsageError(f"{method}() must return a torch DataLoader, not {type(loader).__name__}.")
    if not type(loader).__iter__.__module__.startswith(("torch.", "torchdata.")):
        raise UsageError(
            f"{type(loader).__name__} overrides __iter__, which hardy does not call: it runs the loader's parts "
            "itself. Return a plain DataLoader, and move that work to its collate_fn or to the step."
        )
    is_stream = isinstance(loader.dataset, IterableDataset)
    unit = "stream batches" if is_stream else "samples" if loader.batch_size else "batches"
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    ranks = around.peers.size
    size = None if is_stream else order.length(loader.dataset)
    layout = Layout(unit, ranks, batch_size, 1, size, ranks, sharded=False, split=_split(loader.dataset))
    if ranks == 1 or settings.sharded_by_rank != "auto":
        return replace(layout, sharded=ranks > 1 and settings.sharded_by_rank is True)
    if saved is not None and saved.world_size == ranks:
        return replace(layout, sharded=saved.sharded)
    if not differs_between_ranks(name, loader, layout, around):
        return layout
    around.recorder.announce(
        "notice",
        f"The {name} loader differs between ranks, so it is taken as already sharded, and each rank reads all "
        "of its own. If every rank should hold the same data, set trainer.sharded_by_rank=false.",
    )
    return replace(layout, sharded=True)


def _split(dataset: Any) -> str | None:
    if isinstance(dataset, Subset) and not isinstance(dataset.indices, range):
        with suppress(TypeError, ValueError):
            return xxh3_64_hexdigest(np.asarray(dataset.indices, dtype="<i8").tobytes())
    return None
