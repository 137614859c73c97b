"""The output folder: numbered Parquet parts, each of which begins where the one before it ends.

A part's footer says how far the job has come with it, so the last part is the job's checkpoint. A part is created only
if its number is free. So of two jobs that go on from the same part only one can, and no two parts overlap.
"""

import io
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq

from hardy.errors import Crashed, Failed, UsageError
from hardy.prediction.columns import INDEX, concatenate
from hardy.prediction.origin import Origin
from hardy.records import from_json
from hardy.rundir.json_files import dump_record
from hardy.rundir.storage import Folder
from hardy.text import abbreviate

_PART = re.compile(r"part-\d{8}\.parquet")
_KEY = b"hardy"


@dataclass(frozen=True)
class Footer:
    """What a part says of itself and of those before it. A field's name is its stored key."""

    origin: Origin = field(default_factory=Origin)
    parts: int = 0
    samples: int = 0
    """Written or left out. The next part begins at this index."""
    left_out: int = 0
    sample_debt: float = 0.0

    @property
    def name(self) -> str | None:
        return _name(self.parts - 1) if self.parts else None

    @property
    def is_last(self) -> bool:
        return self.parts > 0 and self.samples == self.origin.dataset_size


def _name(number: int) -> str:
    return f"part-{number:08}.parquet"


def read_last_footer(output: Folder) -> Footer:
    """Refuses a folder that `read_table` would not read as one prediction from its start."""
    if output.size() is not None:
        raise UsageError(f"predict() writes to a folder, and {output} is a file.")
    names = [name for name in output.names() if not name.startswith(("_", "."))]  # As pyarrow has it.
    if foreign := [name for name in names if not _PART.fullmatch(name)]:
        raise UsageError(
            f"{output} holds files that predict() has not written: {abbreviate(foreign)}. "
            "Give it a new or empty folder, or move those."
        )
    for number, name in enumerate(names):
        if name != _name(number):
            raise Failed(
                f"{output} lacks {_name(number)}. Put it back, or delete the parts after it to have their samples "
                "predicted again."
            )
    if not names:
        return Footer()
    try:
        with output.open(names[-1], read_ahead=False) as file:
            footer = from_json(Footer, json.loads((pq.read_schema(file).metadata or {})[_KEY]))
        if footer.parts == len(names):
            return footer
    except (KeyError, ValueError, TypeError):
        pass
    raise Failed(
        f"{output / names[-1]} is damaged, or predict() has not written it under this name. Remove it, and its "
        "samples are predicted again."
    )


def join_rows(output: Folder, tables: Sequence[pa.Table], footer: Footer) -> pa.Table:
    """The rows of the part that `footer` describes, in order, in types that also hold those of the earlier parts."""
    earlier = [_read_schema(output, footer.parts - 2).empty_table()] if footer.parts > 1 else []
    table = concatenate([*earlier, *tables] or [pa.table({INDEX: pa.array([], pa.int64())})])
    batches = (batch for batch in table.to_batches() if batch.num_rows)  # Each is a range of its own.
    return pa.Table.from_batches(sorted(batches, key=lambda batch: batch[INDEX][0].as_py()), table.schema)


def write_part(output: Folder, table: pa.Table, footer: Footer, confirm: Callable[[], None]) -> None:
    """Add a part. `confirm` raises if the folder is no longer this job's. It is safe to call this again."""
    data, number = _encode(table, dump_record(footer)), footer.parts - 1
    if number and _read_schema(output, number - 1) != table.schema:
        # A column has shown its type only now. Readers go by the first part and a resumed job by the last.
        for name in map(_name, range(number)):
            old = pq.read_table(pa.BufferReader(output.read(name)))
            confirm()
            output.write(name, _encode(concatenate([table.slice(0, 0), old]), old.schema.metadata[_KEY]))
    confirm()
    if not output.claim(_name(number), data, sync=True):
        raise Crashed(
            f"Another job has written {output / _name(number)}, so this one has to go on from there."
        )


def _read_schema(output: Folder, number: int) -> pa.Schema:
    with output.open(_name(number), read_ahead=False) as file:
        return pq.read_schema(file)


def _encode(table: pa.Table, footer: bytes) -> bytes:
    sink = io.BytesIO()  # Arrow's own buffer is copied as it grows, and again to make bytes.
    floats = sum(column.nbytes for column in table.columns if _holds_floats(column.type))
    options: dict[str, object] = {}
    if 2 * floats > table.nbytes:
        # Trying to compress floats would take most of the time, and gain little. No reader filters by a list's range.
        flat = [column.name for column in table.schema if not pa.types.is_nested(column.type)]
        options = {"compression": "none", "use_dictionary": False, "write_statistics": flat}
    try:
        pq.write_table(table.replace_schema_metadata({_KEY: footer}), sink, **options)
    except pa.ArrowNotImplementedError as error:
        raise UsageError(f"predict_step() returned values that Parquet cannot hold: {error}") from None
    return sink.getvalue()


def _holds_floats(kind: pa.DataType) -> bool:
    return _holds_floats(kind.value_type) if pa.types.is_list(kind) else bool(pa.types.is_floating(kind))
