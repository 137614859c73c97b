"""A synthetic checkpoint of many ranks and tensors, written by hardy's own writer with a thread for each rank.

    python benchmarks/many_shards.py [--ranks 1024] [--tensors 1000]

The threads are joined in the same tree of sockets as a job's ranks. Each tensor has one row for each rank.
"""

import argparse
import resource
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from hardy.checkpoint import manifest
from hardy.checkpoint.catalog import Catalog, Name
from hardy.checkpoint.reader import Checkpoint
from hardy.checkpoint.tensor_files import describe
from hardy.checkpoint.writer import Writer, WriteRequest
from hardy.distributed import links
from hardy.distributed.peers import Peers
from hardy.rundir import ownership
from hardy.rundir.status import Owner
from hardy.rundir.storage import Folder, open_folder
from hardy.state.shards import Block


class CountingLink(links.Link):
    sent = 0

    def _send_text(self, text: str) -> None:
        self.sent += len(text)
        super()._send_text(text)


@dataclass(frozen=True)
class Written:
    folder: Folder
    most_sent: int
    """The bytes that the busiest link carried in one direction."""


def connected_sockets() -> tuple[socket.socket, socket.socket]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return socket.create_connection(server.getsockname()), server.accept()[0]


def key_of(number: int) -> str:
    return f"model.layers.{number}.attention.weight"


def write(path: str, ranks: int, tensors: int) -> Written:
    """Row `r` of tensor `t` holds `[r, t]`."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    owned = ownership.claim(open_folder(path), 0, Owner.of_this_process(None))
    name, tree = Name(1, owned.attempt, 1, owned.run_id), [links.Neighbours() for _ in range(ranks)]
    for rank in range(1, ranks):
        parent, (up, down) = (rank - 1) // links._FAN_OUT, connected_sockets()
        tree[rank].parent = CountingLink(up, parent)
        tree[parent].children.append(CountingLink(down, rank))
    numbers = {key_of(number): number for number in range(tensors)}
    state = {"attributes": {"model": {key: {"$": "tensor", "is": key, "dim": 0} for key in numbers}}}
    entries = dict.fromkeys(numbers, describe(torch.zeros(1, 2)))

    def be_rank(rank: int) -> None:
        request = WriteRequest(
            name,
            about={},
            replicated=None if rank else state,
            own=None,
            entries=entries,
            fetch=lambda key: torch.tensor([[rank, numbers[key]]], dtype=torch.float32),
            weights=set(),
            blocks=dict.fromkeys(numbers, Block([ranks, 2], 0, rank, ranks)),
        )
        result = Writer(owned, Peers(rank, ranks, tree[rank]), 0, lambda _: None, nullcontext).write(request)
        assert result.is_saved, result

    with ThreadPoolExecutor(ranks) as pool:
        list(pool.map(be_rank, range(ranks)))
    every = [link for neighbours in tree for link in neighbours.links]
    for link in every:
        link.close()
    return Written(Catalog(owned.run).folder(name), max(link.sent for link in every))


def read_rows(folder: Folder, first: int, rows: int) -> list[torch.Tensor]:
    """As one rank of a job with fewer ranks does."""
    checkpoint = Checkpoint(folder)
    return [
        checkpoint.read_block(key_of(n), [first, 0], [rows, 2])
        for n in range(len(checkpoint.manifest.tensors))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--tensors", type=int, default=1000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as path:
        written = write(path, args.ranks, args.tensors)
        print(f"The manifest: {(written.folder.size(manifest.NAME) or 0) / 1e6:.2f} MB")
        print(f"The busiest link during the save: {written.most_sent / 1e6:.2f} MB")
        read_rows(written.folder, 0, 2)  # For the imports.
        actions = {
            "Reading the manifest": lambda: Checkpoint(written.folder),
            "Loading one rank's part, at half the ranks": lambda: read_rows(written.folder, 2, 2),
            "Verifying all of it": lambda: Checkpoint(written.folder).verify(),
        }
        for what, action in actions.items():
            began = time.perf_counter()
            action()
            print(f"{what}: {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
