"""Rows that wait for their part, as Arrow streams.

Tables that stay alive would fragment the heap among the model's activations, so that every step has to grow it.
"""

import pyarrow as pa


class HeldRows:
    def __init__(self) -> None:
        self._streams: list[tuple[pa.Schema, pa.BufferOutputStream, pa.ipc.RecordBatchStreamWriter]] = []

    def add(self, table: pa.Table) -> None:
        stream = next((stream for schema, _, stream in self._streams if schema == table.schema), None)
        if stream is None:
            stream = pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema)
            self._streams.append((table.schema, sink, stream))
        stream.write_table(table)

    def take(self) -> list[pa.Buffer]:
        """A stream for each schema."""
        streams, self._streams = self._streams, []
        for _, _, stream in streams:
            stream.close()
        return [sink.getvalue() for _, sink, _ in streams]
