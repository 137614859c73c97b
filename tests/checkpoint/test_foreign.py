"""A checkpoint from anybody runs no code, reads nothing outside its folder, and is refused clearly."""

import copy
import json
import os
import pickle
import random
import sys

import numpy as np
import pytest
import torch
from checkpoint.tools import fields_of, read_state, sealed, write_state

from hardy.checkpoint import manifest
from hardy.checkpoint.integrity import Contents
from hardy.checkpoint.manifest import TooNew
from hardy.errors import DamagedCheckpoint
from hardy.rundir.storage import open_folder

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

PART = "part-00000.safetensors"
TAGS = ["tensor", "tuple", "set", "size", "dict", "counter", "deque", "defaultdict", "sparse", "array", "scalar",
        "complex tensor", "float", "bytes", "path", "device", "dtype", "eval"]  # fmt: skip
ODD = [None, True, -1, 0, 1, 2, 2**31, 2**61, 2**64, 0.5, float("nan"), "", "..", "F64", "value.empty", [], {},
       [0], [2**40, 0], [[]], {"$": "tensor"}, {"$": "tensor", "is": "value.empty"}, *TAGS]  # fmt: skip


@pytest.fixture
def folder(tmp_path):
    state = {"w": torch.arange(6.0).view(2, 3), "empty": torch.empty(2**40, 0), "z": torch.tensor([1j])}
    state |= {"coo": torch.eye(2).to_sparse(), "csr": torch.eye(2).to_sparse_csr(), "n": np.int8(1)}
    write_state(tmp_path / "theirs", state | {"rest": ({1: b"x"}, {2}, torch.Size([1]), float("inf"))})
    return tmp_path / "theirs"


def edit(folder, change):
    change(fields := fields_of(folder))
    (folder / "manifest.json").write_bytes(sealed(fields))


def slots(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from slots(node[key])


def test_every_flipped_byte_and_every_truncation_is_noticed(folder):
    for name in ("manifest.json", PART):
        good = (folder / name).read_bytes()
        for place in range(len(good)):
            for bad in (
                good[:place],
                good[:place] + bytes([good[place] ^ 1 << place % 8]) + good[place + 1 :],
            ):
                with pytest.raises(DamagedCheckpoint):
                    if name == PART:
                        overwrite(folder / name, bad)
                        Contents(open_folder(folder)).verify()
                    else:
                        manifest.parse(bad, "there")


def overwrite(file, data):
    """Opening with O_TRUNC would make ext4 flush the file each time."""
    with file.open("r+b") as stream:
        stream.write(data)
        stream.truncate()


def test_a_manifest_with_a_valid_checksum_and_any_content_loads_or_is_refused(folder):
    text, loaded, refused = json.dumps(fields_of(folder)), 0, 0
    for seed in range(1500):
        rng, fields = random.Random(seed), json.loads(text)
        for _ in range(rng.choice([1, 1, 2, 4])):
            every = list(slots(rng.choice([fields, fields.get("state")]))) or list(slots(fields))
            (node, key), (other, other_key) = rng.choice(every), rng.choice(every)
            wrapped = {"$": rng.choice(TAGS), "is": node[key]}
            node[key] = copy.deepcopy(
                rng.choice([rng.choice(ODD), rng.choice(ODD), other[other_key], wrapped])
            )
            if rng.random() < 0.1:
                del node[key]
        overwrite(folder / "manifest.json", sealed(fields))
        try:
            read_state(folder)
            loaded += 1
        except (DamagedCheckpoint, TooNew):
            refused += 1
    assert loaded > 50 and refused > 500, "The mutations no longer reach both outcomes."


@pytest.mark.parametrize("tag", TAGS)
def test_an_empty_tensor_with_countless_rows_is_never_iterated(folder, tag):
    rows = {"$": "tensor", "is": "value.empty"}
    for inner in (rows, [rows], [[rows, rows, rows]]):
        node = {"$": tag, "is": inner, "most": None, "of": "int", "layout": "torch.sparse_coo", "shape": rows}
        edit(folder, lambda fields, node=node: fields.update(state={"value": node}))
        try:
            assert len(read_state(folder)["value"].__repr__()) < 1000
        except DamagedCheckpoint as error:
            assert "malformed" in str(error)


def test_loading_imports_nothing_and_unpickles_nothing(folder, monkeypatch):
    for name in ("loads", "load", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    assert read_state(folder)["value"]["w"].sum() == 15
    for node in (
        {"$": "this", "is": []},
        {"$": "defaultdict", "of": "this.s", "is": []},
        {"$": "dtype", "is": "this"},
    ):
        edit(folder, lambda fields, node=node: fields.update(state={"value": node}))
        with pytest.raises(DamagedCheckpoint, match="malformed"):
            read_state(folder)
    assert "this" not in sys.modules


@pytest.mark.parametrize("name", ["../outside.safetensors", "{outside}", "file://{outside}", "*.safetensors"])
def test_a_file_name_cannot_lead_out_of_the_folder(folder, name):
    outside = (folder / PART).rename(folder.parent / "outside.safetensors")
    text = json.dumps(fields_of(folder)).replace(PART, name.format(outside=outside))
    (folder / "manifest.json").write_bytes(sealed(text.encode()))
    with pytest.raises(DamagedCheckpoint, match=r"the file .* is not valid"):
        read_state(folder)


@pytest.mark.parametrize("name", [PART, "manifest.json"])
def test_links_and_pipes_are_not_opened(folder, name):
    (folder / name).symlink_to((folder / name).rename(folder.parent / name))
    with pytest.raises(DamagedCheckpoint, match="is a link"):
        read_state(folder)
    (folder / name).unlink()
    os.mkfifo(folder / name)
    with pytest.raises(DamagedCheckpoint, match="is missing"):
        read_state(folder)


def test_a_huge_or_deep_manifest_is_refused(folder):
    os.truncate(folder / "manifest.json", 1 << 40)
    with pytest.raises(DamagedCheckpoint, match="1048576 MiB, and hardy writes none over 64"):
        read_state(folder)
    (folder / "manifest.json").write_bytes(sealed(b'{"state": ' + b"[" * 10**6))
    with pytest.raises(DamagedCheckpoint, match="malformed"):
        read_state(folder)


def test_a_tensor_larger_than_its_file_is_never_allocated(folder):
    def inflate(fields):
        entry = fields["tensors"]["value.w"]
        entry["shape"] = entry["slices"][0]["shape"] = [2**30, 2**20]

    edit(folder, inflate)
    with pytest.raises(DamagedCheckpoint, match=f"{PART} is not valid"):
        read_state(folder)


def test_a_newer_format_stops_the_run_and_is_not_taken_for_damage(job):
    job.run(1, trainer__max_epochs=1)
    edit(job.checkpoints[-1], lambda fields: fields.update(version=3, files="laid out anew"))
    outcome = job.run(1)
    assert outcome.code == 1
    assert "format version 3, and this hardy reads up to 2. Upgrade hardy." in outcome.log
    assert not job.events("checkpoint_damaged")
