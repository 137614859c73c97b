"""Finding the samples that keep a batch from being collated, for any `collate_fn`."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any

from hardy.faults.failures import ErrorKind, Failure

_ANCHORS_TRIED = 3


def find_unbatchable(
    samples: list[Any], collate: Callable[[list[Any]], object], others: Callable[[], list[Any]] = list
) -> dict[int, Failure]:
    """The samples to blame, by offset. `others` gives more samples, to tell which shape is the usual one."""

    def failure_of(*subset: Any) -> Failure | None:
        try:
            collate([_copy(sample) for sample in subset])
        except Exception as error:
            return Failure.of(error, ErrorKind.UNBATCHABLE)
        return None

    forms = [describe(sample) for sample in samples]
    votes = Counter(str(form) for form in forms)
    if len(votes) > 1 and max(votes.values()) <= len(samples) // 2 + 1:
        votes.update(str(describe(sample)) for sample in others())
    usual_first = sorted(range(len(samples)), key=lambda offset: -votes[str(forms[offset])])
    anchors = (offset for offset in usual_first if failure_of(samples[offset], samples[offset]) is None)
    odd: dict[int, Failure] | None = None
    for _, anchor in zip(range(_ANCHORS_TRIED), anchors, strict=False):
        clashes = {
            offset: _explain(forms[offset], forms[anchor], failure)
            for offset, sample in enumerate(samples)
            if offset != anchor and (failure := failure_of(samples[anchor], sample))
        }
        odd = clashes if odd is None or len(clashes) < len(odd) else odd
        if votes[str(forms[anchor])] > 1 or len(odd) <= len(samples) // 2:
            break
    return odd or {}


def _copy(sample: Any) -> Any:
    """Copy a sample, since a `collate_fn` may take it apart."""
    try:
        return copy.deepcopy(sample)
    except Exception:
        return copy.copy(sample)


def describe(sample: Any, field: str = "") -> dict[str, str]:
    """Each field's shape or type."""
    if hasattr(sample, "shape"):
        return {field: f"shape {list(sample.shape)}"}
    if is_dataclass(sample) and not isinstance(sample, type):
        sample = {part.name: getattr(sample, part.name) for part in fields(sample)}
    if isinstance(sample, list | tuple):
        if len(sample) > 8 or all(isinstance(item, int | float) for item in sample):
            return {field: f"length {len(sample)}"}
        sample = dict(zip(getattr(sample, "_fields", range(len(sample))), sample, strict=True))
    if not isinstance(sample, Mapping):
        return {field: f"type {type(sample).__name__}"}
    found: dict[str, str] = {}
    for name, value in sample.items():
        found |= describe(value, f"{field}.{name}" if field else str(name))
    return found


def _explain(form: dict[str, str], usual: dict[str, str], failure: Failure) -> Failure:
    for field in {**usual, **form}:
        if form.get(field) != usual.get(field):
            what = f"Field '{field}'" if field else "The sample"
            has, expected = form.get(field, "no value"), usual.get(field, "no value")
            summary = f"Could not be batched: {what} has {expected} in most samples and {has} here"
            return replace(
                failure, summary=summary if has.startswith("shape") else f"{summary} ({failure.summary})"
            )
    return replace(failure, summary=f"Could not be batched: {failure.summary}")
