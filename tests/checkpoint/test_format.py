"""What goes into a checkpoint comes out the same, and other programs can read it."""

import math
import random
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoint.tools import fields_of, read_state, sealed, write_state
from safetensors.torch import load_file, save_file
from xxhash import xxh3_128_hexdigest

from hardy.checkpoint.reader import Checkpoint
from hardy.errors import DamagedCheckpoint, UsageError
from hardy.rundir.storage import open_folder
from hardy.state.codec import DTYPES, Encoder

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

LEAVES = [
    None, True, 0, -(2**70), 0.1, -0.0, math.inf, math.nan, 5e-324, "", "$", "é\n\ud800", b"\0\xff", 1 - 2j,
    Path("a/b"), torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 0]), np.float32(1.5), np.bool_(True),
    np.arange(6).reshape(2, 3).T, np.array(2j), {1, "a"}, frozenset({(1, 2)}), Counter("aab"),
]  # fmt: skip
KEYS = ["a", "a.b", "b", "$", "is", "0", 0, None, (1, "x"), 2.5]


def random_tensor(rng):
    dtype = rng.choice([*DTYPES.values(), torch.complex64])
    shape = [rng.choice([0, 1, 1, 2, 3, 5]) for _ in range(rng.randrange(5))]
    if not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype)
    bits = torch.tensor(
        [rng.randrange(2 if dtype is torch.bool else 256) for _ in range(count * dtype.itemsize)]
    )
    tensor = bits.to(torch.uint8).view(dtype).view(shape).permute(rng.sample(range(len(shape)), len(shape)))
    forms = [tensor, tensor, tensor.expand(2, *tensor.shape), tensor.conj()]
    return rng.choice(forms + ([tensor[..., ::2], tensor[-1]] if shape else []))


def random_state(rng, depth=3):
    if depth == 0 or rng.random() < 0.2:
        return random_tensor(rng) if rng.random() < 0.6 else rng.choice(LEAVES)
    items = [random_state(rng, depth - 1) for _ in range(rng.randrange(5))]
    pairs = dict(zip(rng.sample(KEYS, len(items)), items, strict=True))
    return rng.choice(
        [items, tuple(items), deque(items, 7), pairs, pairs, OrderedDict(pairs), defaultdict(list, pairs)]
    )


def exactly(value):
    """A form in which `==` tells types, order and bits apart."""
    if isinstance(value, torch.Tensor):
        dense = value.to_dense().resolve_conj().resolve_neg()
        flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
        return value.layout, value.dtype, value.shape, flat.view(torch.uint8).tolist() if len(flat) else []
    if isinstance(value, dict):
        return type(value), getattr(value, "default_factory", None), [exactly(pair) for pair in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), [exactly(item) for item in value]
    return type(value), value if isinstance(value, set | frozenset) else repr(value)


def test_any_state_comes_back_bit_for_bit(tmp_path):
    for seed in range(60):
        rng = random.Random(seed)
        state = [random_state(rng) for _ in range(4)]
        write_state(tmp_path, state)
        assert exactly(read_state(tmp_path)["value"]) == exactly(state), f"seed {seed}"


def test_the_safetensors_library_reads_our_files(tmp_path):
    rng = random.Random(0)
    tensors = {str(n): tensor for n in range(200) if not (tensor := random_tensor(rng)).is_complex()}
    write_state(tmp_path, tensors)
    theirs = load_file(tmp_path / "part-00000.safetensors")
    assert {name: exactly(theirs[f"value.{name}"]) for name in tensors} == {
        n: exactly(t) for n, t in tensors.items()
    }


def test_tied_tensors_are_stored_once_and_layouts_survive(tmp_path):
    weight = torch.randn(2, 3, 4, 5).bfloat16().contiguous(memory_format=torch.channels_last)
    write_state(tmp_path, {"a": weight, "b": weight.detach(), "turned": weight.transpose(0, 1)})
    loaded = read_state(tmp_path)["value"]
    assert list(fields_of(tmp_path)["tensors"]) == ["value.a", "value.turned"]
    assert loaded["a"] is loaded["b"]
    assert (loaded["a"].stride(), exactly(loaded["a"])) == (weight.stride(), exactly(weight))
    assert exactly(loaded["turned"]) == exactly(weight.transpose(0, 1))


def test_sparse_and_lazily_negated_tensors_survive(tmp_path):
    dense = torch.eye(4) * 3
    twice = torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], [3], check_invariants=True)
    state = [
        twice,
        dense.to_sparse(),
        dense.to_sparse_csr(),
        dense.to_sparse_csc(),
        dense.to_sparse_bsr((2, 2)),
    ]
    state += [dense.to_sparse_bsc((2, 2)), torch.tensor([1 + 2j]).conj().imag]
    write_state(tmp_path, state)
    loaded = read_state(tmp_path)["value"]
    assert exactly(loaded) == exactly(state)
    assert [tensor.is_coalesced() for tensor in loaded[:2]] == [False, True]


def test_loading_fills_the_given_tensors_in_place(tmp_path):
    saved = torch.randn(3, 4)
    write_state(tmp_path, saved)
    checkpoint = Checkpoint(open_folder(tmp_path))
    for target in (torch.nn.Parameter(torch.zeros(3, 4)), torch.zeros(4, 3).T):
        assert checkpoint.load(checkpoint.manifest.state, {"value": target})["value"] is target
        assert torch.equal(target, saved)


@pytest.mark.parametrize(
    ("value", "told"),
    [
        (lambda: None, "it is a function"),
        (np.array(["text"]), "it is a ndarray"),
        (np.longdouble(1), "it is a longdouble"),
        (defaultdict(lambda: 1), "it is a defaultdict"),
        (torch.empty(1, device="meta"), "on meta"),
        (torch.nn.UninitializedParameter(), "UninitializedParameter"),
    ],
)
def test_what_cannot_be_saved_is_named_by_its_path(value, told):
    with pytest.raises(UsageError, match=rf"'self.state.deep.1' cannot be saved: .*{told}"):
        Encoder().encode({"deep": [0, value]}, "self.state")


def test_state_that_contains_itself_is_refused():
    (loop := []).append(loop)
    with pytest.raises(UsageError, match="contains itself"):
        Encoder().encode(loop, "self.state")


def write_blocks(folder, whole, blocks):
    """As a sharded writer would, using only the format's description and the safetensors library."""
    files, slices = {}, []
    for number, (row, column, height, width) in enumerate(blocks):
        file = folder / f"shard-{number}.safetensors"
        save_file({"w": whole[row : row + height, column : column + width].contiguous()}, file)
        data = file.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        files[file.name] = {
            "size": len(data),
            "header_size": start,
            "header_checksum": xxh3_128_hexdigest(data[:start]),
        }
        place = {"file": file.name, "start": start, "offset": [row, column], "shape": [height, width]}
        slices.append(place | {"checksum": xxh3_128_hexdigest(data[start:])})
    entry = {"dtype": "F32", "shape": list(whole.shape), "order": [0, 1], "device": "cpu", "slices": slices}
    fields = {
        "format": "hardy",
        "version": 1,
        "step": 1,
        "about": {},
        "files": files,
        "tensors": {"w": entry},
    }
    (folder / "manifest.json").write_bytes(
        sealed(fields | {"state": {"w": {"$": "tensor", "is": "w"}}, "ranks": []})
    )


def test_a_tensor_may_be_stored_as_blocks_in_several_files(tmp_path):
    whole = torch.randn(4, 6)
    write_blocks(tmp_path, whole, [(2, 0, 2, 6), (0, 0, 2, 1), (0, 1, 1, 5), (1, 1, 1, 5)])
    assert torch.equal(read_state(tmp_path)["w"], whole)


@pytest.mark.parametrize(
    "blocks", [[(0, 0, 2, 6)], [(0, 0, 2, 6), (1, 0, 2, 6)], [(0, 0, 4, 3), (0, 0, 2, 6)]]
)
def test_blocks_that_leave_a_gap_or_overlap_are_refused(tmp_path, blocks):
    write_blocks(tmp_path, torch.randn(4, 6), blocks)
    with pytest.raises(DamagedCheckpoint, match="w is not valid"):
        read_state(tmp_path)
