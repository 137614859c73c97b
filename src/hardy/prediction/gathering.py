"""Bringing the ranks' rows to rank 0. As pickles they would be copied five times."""

import pyarrow as pa
import torch
import torch.distributed as dist

from hardy.distributed.peers import Peers


def gather_tables(own: pa.Table | None, peers: Peers, group: dist.ProcessGroup | None) -> list[pa.Table]:
    """On rank 0, the table of each rank that has one. They keep their batches apart."""
    sink = pa.BufferOutputStream()
    if peers.rank and own is not None:
        with pa.ipc.new_stream(sink, own.schema) as stream:
            stream.write_table(own)
    data = sink.getvalue()
    sizes = peers.gather("rows", data.size)
    if peers.rank:
        if data.size:
            dist.send(torch.frombuffer(data, dtype=torch.uint8), 0, group)
        return []
    tables = [] if own is None else [own]
    for rank, size in enumerate(sizes):
        if size:
            received = pa.allocate_buffer(size)
            dist.recv(torch.frombuffer(received, dtype=torch.uint8), rank, group)
            tables.append(pa.ipc.open_stream(received).read_all())
    return tables
