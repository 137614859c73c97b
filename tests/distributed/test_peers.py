"""The tree of links, with a thread for each rank."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from hardy.distributed.links import connect
from hardy.distributed.peers import Peers


@pytest.mark.parametrize(
    ("size", "length"), [(2, 1), (2, 20_000_000), (3, 1), (17, 1), (18, 1), (40, 50_000)]
)
def test_every_rank_gets_all_values_merged_in_one_order(size, length):
    store = dist.HashStore()

    def be_rank(rank):
        tree = connect(store, SimpleNamespace(rank=rank, world_size=size, on_one_node=True), lambda _: None)
        peers = Peers(rank, size, tree["main"])
        order = peers.reduce("order", [rank], lambda a, b: a + b)
        lengths = list(map(len, peers.gather("long", "x" * (length + rank))))
        assert peers.collect("up", rank) == (list(range(size)) if rank == 0 else [])
        first = peers.broadcast("first", rank + 7)
        for neighbours in tree.values():
            for link in neighbours.links:
                link.close()
        return order, lengths, first

    with ThreadPoolExecutor(size) as pool:
        first, *others = pool.map(be_rank, range(size))
    assert others == [first] * (size - 1)
    assert (sorted(first[0]), *first[1:]) == (list(range(size)), list(range(length, length + size)), 7)


@pytest.mark.parametrize("size", [2, 3, 20])
def test_all_ranks_carry_out_every_request_in_one_order_whatever_they_are_waiting_in(size):
    store = dist.HashStore()
    wanted = {1: [[5], [3]], size - 1: [[5], [4], [3]]}

    def be_rank(rank):
        tree = connect(store, SimpleNamespace(rank=rank, world_size=size, on_one_node=True), lambda _: None)
        peers, done = Peers(rank, size, tree["main"]), []
        peers.serve = done.append
        for request in wanted.get(rank, ()):
            peers.agree(request)
            done.append(request)
        ranks = peers.gather("vote", rank)
        for neighbours in tree.values():
            for link in neighbours.links:
                link.close()
        return done, ranks

    order = [[5], [4], [3]] if size == 2 else [[5], [3], [4], [3]]
    with ThreadPoolExecutor(size) as pool:
        assert list(pool.map(be_rank, range(size))) == [(order, list(range(size)))] * size
