"""From the user's DataLoader to a feed: what kind it is, and how its batches are divided."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from hardy.config.settings import Settings
from hardy.data import order
from hardy.data.batch import Feed, Layout, Surroundings
from hardy.data.plan import Share
from hardy.data.sampled_feed import SampledFeed
from hardy.data.stream_feed import StreamFeed, look_into_stream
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
    is_stream = isinstance(loader.dataset, IterableDataset)
    unit = "stream batches" if is_stream else "samples" if loader.batch_size else "batches"
    batch_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    ranks = around.peers.size
    size = None if is_stream else order.length(loader.dataset)
    layout = Layout(unit, ranks, batch_size, 1, size, ranks, sharded=False)
    if ranks == 1 or settings.sharded_by_rank != "auto":
        return replace(layout, sharded=ranks > 1 and settings.sharded_by_rank is True)
    if saved is not None and saved.world_size == ranks:
        return replace(layout, sharded=saved.sharded)
    if is_stream:
        look = around.peers.agree("look", lambda: look_into_stream(name, loader, layout, around))
    else:
        look = [size, loader.dataset, _first_indices(loader.batch_sampler or loader.sampler)]
    around.activity.enter("start")
    if len(set(around.peers.gather("look", hashlib.sha256(repr(_glimpse(look)).encode()).hexdigest()))) == 1:
        return layout
    around.recorder.announce(
        "notice",
        f"The {name} loader differs between ranks, so it is taken as already sharded, and each rank reads all "
        "of its own. If every rank should hold the same data, set trainer.sharded_by_rank=false.",
    )
    return replace(layout, sharded=True)


def _first_indices(sampler: Any) -> list[Any]:
    inner = sampler.sampler if type(sampler) is BatchSampler else sampler
    with suppress(Exception):  # The step that needs the index reports the error.
        return [] if order.is_replaced(inner) else list(islice(order.walk(inner, 0, 0), 8))
    return []


def _glimpse(value: Any, depth: int = 6) -> Any:
    """The sizes and first items of what an object holds. No sample is loaded."""
    if isinstance(value, torch.Tensor | np.ndarray):
        with suppress(Exception):
            return tuple(value.shape), value[:2].reshape(-1)[:256].tolist() if value.ndim else value.tolist()
    if depth and isinstance(value, list | tuple | range):
        return len(value), [_glimpse(item, depth - 1) for item in value[:8]]
    if depth and isinstance(value, Mapping):
        return [_glimpse(item, depth - 1) for item in islice(value.values(), 32)]
    if hasattr(value, "_fingerprint"):  # Hugging Face: the same hash may not come out in two processes.
        return _glimpse(getattr(value, "_indices", None) and value._indices.column(0)[:8].to_pylist())
    if depth and isinstance(value, Dataset) | hasattr(value, "__getitem__") and hasattr(value, "__dict__"):
        # Single values, such as a rank or a node's cache folder, say nothing about the samples.
        held = [item for item in vars(value).values() if not isinstance(item, int | float | str)]
        return [_glimpse(item, depth - 1) for item in held]
    return value if isinstance(value, int | float | str | bytes) else None
