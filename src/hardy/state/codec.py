"""State as JSON plus named tensors. Decoding builds only the types listed here, and never runs code."""

import base64
import math
import pathlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, ListConfig, OmegaConf

from hardy import compat
from hardy.errors import DamagedCheckpoint, UsageError
from hardy.fsdp_compat import is_dtensor, local_of, memory_of
from hardy.state.shards import Block, block_of

DTYPES = {
    "BOOL": torch.bool, "U8": torch.uint8, "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
    "U16": torch.uint16, "I16": torch.int16, "F16": torch.float16, "BF16": torch.bfloat16,
    "U32": torch.uint32, "I32": torch.int32, "F32": torch.float32,
    "U64": torch.uint64, "I64": torch.int64, "F64": torch.float64,
}  # fmt: skip
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS).items()}
_BY_ROW, _BY_COLUMN = (torch.sparse_csr, torch.sparse_bsr), (torch.sparse_csc, torch.sparse_bsc)
_SPARSE = {str(layout): layout for layout in (torch.sparse_coo, *_BY_ROW, *_BY_COLUMN)}


Substitutes = dict[tuple[object, ...], torch.Tensor]
"""What to save in place of live tensors, by their `identity_of`."""


def identity_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for a tensor, its `detach()` and any that is tied to it."""
    return (*memory_of(tensor), tensor.dtype, local_of(tensor).shape, local_of(tensor).stride())


def substitutes_for(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Substitutes:
    """From pairs of a live tensor and its copy. They are given as the `Encoder` holds them."""
    local = ([local_of(tensor).detach() for tensor in pair] for pair in pairs)
    real = ([torch.view_as_real(t) if t.is_complex() else t for t in pair] for pair in local)
    return {identity_of(live): copied for live, copied in real}


class Encoder:
    """Collects the tensors of what it encodes. A tied tensor is stored once."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.tensors: dict[str, torch.Tensor] = {}
        self.blocks: dict[str, Block] = {}
        """For those in `tensors` that are this rank's part of a larger one."""
        self._keys: dict[tuple[object, ...], str] = {}

    def encode(self, value: Any, path: str) -> Any:
        path = self._prefix + path
        try:
            return self._encode(value, path)
        except RecursionError:
            raise UsageError(f"'{path}' cannot be saved: it contains itself.") from None

    def _encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"$": "float", "is": str(value)}
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value, path)
        if kind is dict and "$" not in value and all(type(key) is str for key in value):
            return {key: self._encode(item, f"{path}.{key}") for key, item in value.items()}
        if kind in (list, tuple, torch.Size, set, frozenset, deque):
            ordered = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
            items = [self._encode(item, f"{path}.{place}") for place, item in enumerate(ordered)]
            if kind is deque:
                return {"$": "deque", "is": items, "most": value.maxlen}
            return items if kind is list else {"$": _TAGS[kind], "is": items}
        if kind in _TAGS or (kind is defaultdict and value.default_factory in _FACTORIES.values()):
            pairs = [
                [self._encode(key, path), self._encode(item, f"{path}.{key}")] for key, item in value.items()
            ]
            if kind is defaultdict:
                return {"$": "defaultdict", "is": pairs, "of": value.default_factory.__name__}
            return {"$": _TAGS[kind], "is": pairs}
        return self._encode_rare(value, path)

    def _encode_rare(self, value: Any, path: str) -> Any:
        if (
            isinstance(value, np.ndarray | np.generic)
            and value.dtype.kind in "biufc"
            and value.dtype.isnative
            and value.dtype.char not in "gG"  # torch has no long double.
            and not isinstance(value, np.ma.MaskedArray)
        ):
            tensor = self._encode_tensor(torch.from_numpy(np.array(value)), path)
            return {"$": "array" if isinstance(value, np.ndarray) else "scalar", "is": tensor}
        if isinstance(value, DictConfig | ListConfig):  # Such as `betas=self.cfg.betas`.
            return self._encode(OmegaConf.to_container(value, resolve=True), path)
        if isinstance(value, bytes):
            return {"$": "bytes", "is": base64.b64encode(value).decode()}
        for tag, kind in (
            ("dtype", torch.dtype),
            ("device", torch.device),
            ("path", pathlib.Path),
            ("complex", complex),
        ):
            if isinstance(value, kind):
                return {"$": tag, "is": str(value)}
        raise _unsavable(path, f"it is a {type(value).__name__}")

    def _encode_tensor(self, tensor: torch.Tensor, path: str) -> Any:
        if is_dtensor(tensor):
            return self._encode_dtensor(tensor, path)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise _unsavable(path, f"it is a {type(tensor).__name__}, not a plain tensor")
        tensor = tensor.detach()
        if tensor.layout is not torch.strided and str(tensor.layout) in _SPARSE:
            is_coalesced = not tensor.is_sparse or tensor.is_coalesced()
            form = {"shape": list(tensor.shape), "coalesced": is_coalesced, "layout": str(tensor.layout)}
            return {"$": "sparse", "is": self._encode(_sparse_parts(tensor), path), **form}
        if tensor.is_complex():
            return {
                "$": "complex tensor",
                "is": self._encode_tensor(torch.view_as_real(tensor.resolve_conj()), path),
            }
        if (
            tensor.dtype not in DTYPE_NAMES
            or tensor.layout is not torch.strided
            or tensor.is_meta
            or tensor.is_nested
        ):
            raise _unsavable(
                path, f"it is a {tensor.dtype} tensor in layout {tensor.layout} on {tensor.device}"
            )
        identity = (
            tensor.data_ptr(),
            tensor.device,
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
            tensor.is_neg(),
        )
        if not tensor.numel() or (key := self._keys.get(identity)) is None:
            key = self._add(identity, tensor, path)
        return {"$": "tensor", "is": key}

    def _encode_dtensor(self, tensor: torch.Tensor, path: str) -> Any:
        try:
            block, own = block_of(tensor), local_of(tensor).detach()
        except ValueError as error:
            raise _unsavable(path, str(error)) from None
        if own.dtype not in DTYPE_NAMES or own.is_meta or type(own) is not torch.Tensor:
            raise _unsavable(path, f"it is a DTensor of a {own.dtype} {type(own).__name__} on {own.device}")
        if block is None:
            return self._encode_tensor(own, path) | {"dim": None}
        identity = (*memory_of(own), own.dtype, tensor.shape, tensor.stride())
        key = self._keys.get(identity) or self._add(identity, own, path)
        self.blocks[key] = block
        return {"$": "tensor", "is": key, "dim": block.dim}

    def _add(self, identity: tuple[object, ...], tensor: torch.Tensor, path: str) -> str:
        key = path.encode(errors="replace").decode()
        while key in self.tensors:
            key += "+"
        self._keys[identity], self.tensors[key] = key, tensor
        return key


def _sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.layout in _BY_ROW:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in _BY_COLUMN:
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return compat.uncoalesced_parts(tensor)


def _unsavable(path: str, why: str) -> UsageError:
    return UsageError(
        f"'{path}' cannot be saved: {why}. A checkpoint holds tensors, numpy arrays, numbers, text and the "
        "standard containers of those. Store it in such a form, or give it state_dict and load_state_dict "
        "as an attribute of its own."
    )


def decode(tree: Any, tensors: Callable[[str], torch.Tensor]) -> Any:
    try:
        return _decode(tree, tensors)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, OverflowError) as error:
        raise DamagedCheckpoint(
            f"its state is malformed ({type(error).__name__}: {str(error)[:200]})"
        ) from None


def _decode(node: Any, tensors: Callable[[str], torch.Tensor]) -> Any:
    if isinstance(node, list):
        return [_decode(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    if "$" not in node:
        return {key: _decode(item, tensors) for key, item in node.items()}
    tag, inner = node["$"], _decode(node["is"], tensors)
    if tag in _FROM_TENSOR:
        return _FROM_TENSOR[tag](_checked(inner, torch.Tensor))
    if tag == "tensor" or tag in _FROM_TEXT:
        return _FROM_TEXT.get(tag, tensors)(_checked(inner, str))
    items = _checked(inner, list)
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](items)
    if tag == "deque":
        return deque(items, node["most"])
    if tag == "sparse":
        return _sparse(node, [_checked(part, torch.Tensor) for part in items])
    mapping = dict(_checked(pair, list) for pair in items)
    return defaultdict(_FACTORIES[node["of"]], mapping) if tag == "defaultdict" else _MAPPINGS[tag](mapping)


def _checked(value: Any, kind: type) -> Any:
    """Check a type first. An empty tensor can have 2 ** 60 rows, so nothing may iterate over whatever it is given."""
    if not isinstance(value, kind):
        raise TypeError(f"expected a {kind.__name__}, not a {type(value).__name__}")
    return value


def _sparse(node: dict[str, Any], parts: list[torch.Tensor]) -> torch.Tensor:
    layout, shape = _SPARSE[node["layout"]], _checked(node["shape"], list)
    if layout is torch.sparse_coo:
        indices, values = parts
        return torch.sparse_coo_tensor(
            indices, values, shape, is_coalesced=node["coalesced"], check_invariants=True
        )
    compressed, plain, values = parts
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=layout, check_invariants=True
    )


def _complex(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_complex(tensor if tensor.stride(-1) == 1 else tensor.contiguous())


_ALL_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "path": pathlib.Path,
    "device": torch.device,
    "dtype": _ALL_DTYPES.__getitem__,
}
_FROM_TENSOR: dict[str, Callable[[torch.Tensor], Any]] = {
    "array": lambda tensor: tensor.cpu().numpy(),
    "scalar": lambda tensor: tensor.cpu().numpy()[()],
    "complex tensor": _complex,
}
