"""From what `predict_step` returns to Arrow tables, and from many of those to one."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from hardy.errors import UsageError
from hardy.transfers import Download

INDEX = "index"
_FLOATS = (torch.float16, torch.float32, torch.float64)
_SCALARS = frozenset((int, float, bool, str, bytes, type(None)))


def to_table(returned: Any, indices: Sequence[int]) -> pa.Table:
    """One row for each sample. It shares no memory with the step's tensors, which the model may use again."""
    if not isinstance(returned, Mapping) or not returned or not all(isinstance(key, str) for key in returned):
        raise UsageError(
            "predict_step() must return a dict from column names to tensors or lists, one entry for each sample. "
            f"It returned {repr(returned)[:80]}."
        )
    columns = {INDEX: pa.array(np.array(indices, np.int64))}
    for name, values in returned.items():
        column = _column(name, values, len(indices))
        if name != INDEX:
            columns[name] = column
        elif column.to_pylist() != list(indices):
            raise UsageError(
                f"predict_step() returned '{INDEX}' with other values than the samples' places in the dataset, "
                "which hardy writes under that name. Give the column another name."
            )
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def _column(name: str, values: Any, samples: int) -> pa.Array:
    is_array = isinstance(values, torch.Tensor | np.ndarray)
    if not (values.ndim if is_array else isinstance(values, list | tuple)):
        problem = f"a single {type(values).__name__}"
    elif (entries := values.size(0) if torch.is_tensor(values) else len(values)) != samples:
        problem = f"{entries} entries"
    else:
        try:
            plain = _plain(values.unbind() if getattr(values, "is_nested", False) else values, is_column=True)
            return _nested_lists(plain) if isinstance(plain, np.ndarray) else pa.array(plain)
        except (pa.ArrowException, TypeError, OverflowError) as error:
            if isinstance(error, MemoryError):
                raise
            raise UsageError(
                f"predict_step() returned '{name}' with values that Parquet cannot hold: {error}. "
                "Use real numbers, text, bytes or None, or lists or dicts of those, with one type in a column."
            ) from None
    raise UsageError(
        f"predict_step() returned {problem} as '{name}', for a batch of {samples} samples. "
        "Return a tensor or a list with one entry for each sample."
    )


def _plain(value: Any, is_column: bool = False) -> Any:
    """A copy that pyarrow can read: it knows no tensors, and inside a list only arrays of one dimension."""
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.dtype not in _FLOATS:
            value = value.float()  # Parquet has no bf16 or fp8, and this is exact.
        value = Download([value.detach().to_dense()]).wait()[0].numpy()
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OSU":
            return _plain(value.tolist())
        if is_column or (value.ndim == 1 and value.size):
            return value.copy()
        return list(map(_plain, value)) if value.ndim else value[()]
    if isinstance(value, list | tuple):
        return [item if type(item) in _SCALARS else _plain(item) for item in value]
    return {key: _plain(item) for key, item in value.items()} if isinstance(value, Mapping) else value


def _nested_lists(array: NDArray[Any]) -> pa.Array:
    """Not lists of a fixed size, since batches may be padded to different lengths."""
    column = pa.array(array.reshape(-1))
    for dim in range(array.ndim - 1, 0, -1):
        offsets = np.arange(math.prod(array.shape[:dim]) + 1, dtype=np.int32) * array.shape[dim]
        column = pa.ListArray.from_arrays(pa.array(offsets), column)
    return column


def concatenate(tables: Sequence[pa.Table]) -> pa.Table:
    """Give each column a type that holds all its values: a batch of None or of empty lists has none of its own."""
    for table in tables:
        if table.schema != tables[0].schema and set(table.column_names) != set(tables[0].column_names):
            raise UsageError(
                f"predict_step() returned the columns {tables[0].column_names[1:]} for some samples, and "
                f"{table.column_names[1:]} for others. Return the same for all, with None where there is no value."
            )
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise UsageError(
            f"predict_step() returned values of different types in one column: {error}. Give a column one type."
        ) from None
