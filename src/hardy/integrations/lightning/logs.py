"""What a LightningModule logs, reduced over micro-batches, ranks and epochs."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from hardy.data.batch import count_samples
from hardy.errors import Failed
from hardy.transfers import Readback

Totals = dict[str, dict[str, Any]]
"""By name: `how` it is reduced, its `total` and `weight` or its `metric`'s path, and whether it is `forked`."""

_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "max": "max", "min": "min"}


class _Entry(NamedTuple):
    name: str
    value: torch.Tensor | None
    weight: int
    how: str
    on_step: bool
    on_epoch: bool
    metric: str | None


class LogBuffer:
    """Takes the place of the trainer's result collection, after `self.log` has checked its arguments."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._readbacks: list[Readback] = []
        self._sent = 0
        """How many of the entries have their values in those."""
        self.batch: Any = None
        self.loader: int | None = None
        """Set while one of several validation loaders is running."""

    def log(
        self,
        hook: str,
        name: str,
        value: Any,
        *,
        on_step: bool,
        on_epoch: bool,
        reduce_fx: Any,
        add_dataloader_idx: bool,
        batch_size: int | None,
        metric_attribute: str | None,
        **_: object,
    ) -> None:
        if (how := _REDUCTIONS.get(str(getattr(reduce_fx, "__name__", reduce_fx)).lower())) is None:
            raise Failed(f"self.log({name!r}) takes mean, sum, max or min as its reduce_fx. Or log a Metric.")
        if add_dataloader_idx and self.loader is not None:
            name += f"/dataloader_idx_{self.loader}"
        metric = None if isinstance(value, torch.Tensor) else metric_attribute
        if metric is not None:
            value = value._forward_cache if on_step else None
            value = None if value is None else _one_number(name, value).detach()
        weight = count_samples(self.batch) if batch_size is None else int(batch_size)
        self._entries.append(_Entry(name, value, weight, how, on_step, on_epoch, metric))

    def clear(self) -> None:
        self._entries, self._readbacks, self._sent = [], [], 0

    def send_to_host(self) -> None:
        self._readbacks.append(self._read_unsent())

    def _read_unsent(self) -> Readback:
        unsent, self._sent = self._entries[self._sent :], len(self._entries)
        return Readback([entry.value for entry in unsent if entry.value is not None])

    def take(self) -> dict[str, Totals]:
        """This rank's totals for the `step` and for the `epoch`. Waits for the device unless all was sent ahead."""
        entries, last = self._entries, self._read_unsent().wait()
        numbers = iter([number for readback in self._readbacks for number in readback.collect()] + last)
        self.clear()
        step: Totals = {}
        epoch: Totals = {}
        for entry in entries:
            term: dict[str, Any] = {"forked": entry.on_step and entry.on_epoch}
            if entry.value is not None:
                total = next(numbers) * (entry.weight if entry.how == "mean" else 1)
                term |= {"how": entry.how, "total": total, "weight": entry.weight}
                if entry.on_step:
                    _add(step, entry.name, term)
            if entry.on_epoch:
                _add(epoch, entry.name, term if entry.metric is None else term | {"metric": entry.metric})
        return {"step": step, "epoch": epoch}


def merged(parts: Iterable[Totals]) -> Totals:
    totals: Totals = {}
    for part in parts:
        for name, term in part.items():
            _add(totals, name, term)
    return totals


def _add(totals: Totals, name: str, term: dict[str, Any]) -> None:
    if (old := totals.get(name)) is not None and "metric" not in term and "metric" not in old:
        combine: Any = {"max": max, "min": min}.get(term["how"], sum)
        term = term | {
            "total": combine((old["total"], term["total"])),
            "weight": old["weight"] + term["weight"],
        }
    totals[name] = term


def values_of(totals: Totals, metrics: Mapping[str, Any]) -> dict[str, float]:
    """The final values. Computing a Metric is a collective, so `totals` must be the same on all ranks."""
    values = {}
    for name, term in totals.items():
        if "metric" in term:
            values[name] = float(_one_number(name, metrics[term["metric"]].compute()))
        elif term["how"] != "mean" or term["weight"]:
            values[name] = term["total"] / (term["weight"] if term["how"] == "mean" else 1)
    return values


def forked_names(values: Mapping[str, float], totals: Totals, suffix: str) -> dict[str, float]:
    """What is logged for both the step and the epoch is told apart by `_step` and `_epoch`."""
    named = {}
    for name, value in values.items():
        stem, mark, loader = name.partition("/dataloader_idx_")
        named[f"{stem}_{suffix}{mark}{loader}" if totals[name]["forked"] else name] = value
    return named


def _one_number(name: str, value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        raise Failed(f"The Metric logged as {name!r} must compute one number. Compute it, and log the parts.")
    return value
