"""State and batches as flat tables of short texts, which are equal only if the bits are."""

import random
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler
from xxhash import xxh3_64_hexdigest

from hardy.fsdp_compat import local_of
from hardy.state.attributes import Attributes
from hardy.state.registry import Captured
from hardy.state.unsaved import find_unsaved

Table = dict[str, str]

_DEEPEST = 6
_MOST_ITEMS = 32
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


def fingerprint(value: Any, depth: int = _DEEPEST) -> str:
    """A hash of the value. A small one is written out, so that a difference can be shown."""
    if value is None or isinstance(value, bool | int | float | np.number):
        return str(value)
    if isinstance(value, str | bytes):
        return repr(value) if len(value) <= 40 else _digest(repr(value).encode())
    if isinstance(value, np.ndarray):
        return _digest(value.tobytes()) if value.dtype != object else fingerprint(value.tolist(), depth)
    if isinstance(value, torch.Tensor):
        return _of_tensor(local_of(value))
    if isinstance(value, _GENERATORS):
        return _digest(fingerprint(_state_of(value)).encode())
    if not depth or isinstance(value, nn.Module) or (parts := _parts(value)) is None:
        return type(value).__name__
    text = ", ".join(fingerprint(part, depth - 1) for part in parts.values())
    return f"[{text}]" if len(text) <= 40 else _digest(text.encode())


def _digest(data: Any) -> str:
    return f"#{xxh3_64_hexdigest(data)}"


def _of_tensor(tensor: torch.Tensor) -> str:
    if tensor.is_meta or nn.parameter.is_lazy(tensor) or tensor.is_quantized:
        return "Tensor"
    if tensor.is_nested:
        return fingerprint(list(tensor.unbind()))
    if tensor.layout is not torch.strided:
        coo = tensor.detach().to_sparse_coo().coalesce()
        return fingerprint([coo.indices(), coo.values()])
    if tensor.numel() == 1:
        return str(tensor.item())
    flat = tensor.detach().cpu().resolve_conj().contiguous().reshape(-1)
    return _digest(flat.view(torch.uint8).numpy() if flat.numel() else b"")


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.SystemRandom):
        return None
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, set | frozenset):
        return dict(enumerate(sorted(value, key=fingerprint)))
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    return None if isinstance(value, type) else getattr(value, "__dict__", None)


def of_batch(data: Any) -> Table:
    parts = _parts(data) if not isinstance(data, torch.Tensor) else None
    if parts is None or len(parts) > _MOST_ITEMS:
        return {"batch": fingerprint(data)}
    return {f"batch[{key!r}]": fingerprint(part) for key, part in parts.items()}


def of_saved(captured: Captured) -> Table:
    """Everything that a checkpoint would hold, except logged values, which may be readings of a clock."""
    shared = dict(captured.replicated)
    tensors = captured.replicated_tensors | captured.shard_tensors | captured.own_tensors
    progress = dict(shared.pop("progress"))
    metrics = progress.pop("metrics")
    tree = {"self": {"state": shared.pop("state"), **shared.pop("attributes")}}
    tree["self"]["rank_state"] = captured.own["rank_state"] if captured.own else {}
    named = metrics.items() if "$" not in metrics else ()
    results = {name: value for name, value in named if name.startswith(("train/loss", "val/"))}
    table = dict(_leaves(results, "", tensors)) | dict(_leaves(tree, "", tensors))
    return table | dict(_leaves(shared | {"progress": progress, "own": captured.own}, "", tensors))


def _leaves(node: Any, path: str, tensors: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, str]]:
    if isinstance(node, dict) and "$" in node:
        if node["$"] == "tensor":
            yield path, fingerprint(tensors[node["is"]])
        else:
            yield from _leaves(node["is"], path, tensors)
    elif isinstance(node, dict):
        for key, item in node.items():
            yield from _leaves(item, f"{path}.{key}".removeprefix("."), tensors)
    elif isinstance(node, list) and any(isinstance(item, dict | list) for item in node):
        for place, item in enumerate(node):
            yield from _leaves(item, f"{path}.{place}", tensors)
    else:
        yield path, fingerprint(node)


def of_unsaved(attributes: Attributes, private: Collection[str]) -> Table:
    """What the trainer and its modules hold that no checkpoint does. `private` names hardy's own attributes."""
    return {
        found.label: fingerprint(found.value, 3)
        for found in find_unsaved(attributes, attributes.submodules())
        if found.path
        or not (found.name in ("cfg", "fabric", *private) or found.name.startswith(("_Trainer__", "_hardy_")))
        if _may_be_state(found.value)
    }


def _may_be_state(value: Any) -> bool:
    """Whether it is neither as large as data may be, nor code, nor an object of hardy's."""
    if isinstance(value, list | tuple | dict | set) and len(value) > 100_000:
        return False
    is_other = isinstance(value, Dataset | DataLoader | Sampler | nn.Module) or callable(value)
    return not (is_other or type(value).__module__.startswith("hardy."))


def generators_in(value: Any, path: str, depth: int = 4) -> Iterator[str]:
    """Where a dataset, its transforms or a sampler hold a generator that hardy does not seed."""
    if isinstance(value, _GENERATORS):
        yield f"{path} ({type(value).__module__.partition('.')[0]}'s {type(value).__name__})"
    elif depth and isinstance(value, list | tuple):
        for place, item in enumerate(value[:_MOST_ITEMS]):
            yield from generators_in(item, f"{path}[{place}]", depth - 1)
    elif depth and not isinstance(value, type | type(random)):
        for name, item in getattr(value, "__dict__", {}).items():
            yield from generators_in(item, f"{path}.{name}", depth - 1)
