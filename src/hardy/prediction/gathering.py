"""Bringing the ranks' rows to rank 0. As pickles they would be copied five times."""

import pyarrow as pa
import torch
import torch.distributed as dist

from hardy.distributed.peers import Peers


def gather_tables(own: list[pa.Buffer], peers: Peers, group: dist.ProcessGroup | None) -> list[pa.Table]:
    """On rank 0, a table for each Arrow stream of each rank. They keep their batches apart."""
    sizes = peers.gather("rows", [stream.size for stream in own])
    if peers.rank:
        for stream in own:
            dist.send(torch.frombuffer(stream, dtype=torch.uint8), 0, group)
        return []
    streams = list(own)
    for rank in range(1, peers.size):
        for size in sizes[rank]:
            streams.append(pa.allocate_buffer(size))
            dist.recv(torch.frombuffer(streams[-1], dtype=torch.uint8), rank, group)
    return [pa.ipc.open_stream(stream).read_all() for stream in streams]
