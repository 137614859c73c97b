"""Making, reading and damaging checkpoints, and faults in the storage calls of a real rank."""

import json
import os
import re
import threading
from pathlib import Path

import pytest
from harness import at
from xxhash import xxh3_128_hexdigest

from hardy.checkpoint import manifest
from hardy.checkpoint.reader import Checkpoint
from hardy.checkpoint.tensor_files import describe, in_file_order, write_file
from hardy.rundir.storage import Folder, open_folder
from hardy.state.codec import Encoder


def write_state(path, value):
    """A checkpoint whose state is `{"value": value}`."""
    folder, encoder, name = open_folder(path), Encoder(), "part-00000.safetensors"
    tree = {"value": encoder.encode(value, "value")}
    tensors = in_file_order(encoder.tensors)
    entries = {key: describe(tensor) for key, tensor in tensors.items()}
    file, entries = write_file(folder, name, entries, lambda key: tensors[key].resolve_neg().contiguous())
    folder.write(manifest.NAME, manifest.dump(manifest.Manifest(1, {}, {name: file}, entries, tree, [])))


def read_state(path):
    checkpoint = Checkpoint(open_folder(path))
    return checkpoint.load(checkpoint.manifest.state)


def fields_of(folder):
    fields = json.loads((folder / "manifest.json").read_bytes())
    del fields["checksum"]
    return fields


def sealed(fields):
    """A manifest with a valid checksum, made from the format's description."""
    rest = (fields if isinstance(fields, bytes) else json.dumps(fields).encode())[1:]
    return b'{"checksum": "%s",\n%s' % (xxh3_128_hexdigest(rest).encode(), rest)


def flip_bit(file, key=None):
    """In the named tensor, or else in the middle of the file."""
    data = bytearray(file.read_bytes())
    data[fields_of(file.parent)["tensors"][key]["slices"][0]["start"] if key else len(data) // 2] ^= 1
    file.write_bytes(data)


def tree_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def steps_of(job):
    return [int(folder.name[5:13]) for folder in job.checkpoints]


def expose_storage():
    """For `before`. Makes places of Folder's calls on checkpoints, such as "create part", with their step."""

    def expose(kind, method):
        original = vars(kind)[method]

        def exposed(self, *args, **options):
            if found := re.search(
                r"/step-(\d+)[^/]*/(part|manifest|$)", f"{self.path}/{args[0] if args else ''}"
            ):
                at(f"{method} {found[2]}".strip(), step=int(found[1]))
            return original(self, *args, **options)

        setattr(kind, method, exposed)

    for kind in (Folder, *Folder.__subclasses__()):
        for method in vars(kind).keys() & {"create", "write", "open", "remove_all"}:
            expose(kind, method)


def join_save():
    for thread in threading.enumerate():
        if thread.name == "hardy-save":
            thread.join()


def require(holds, reason):
    if not holds:
        (pytest.fail if os.environ.get("HARDY_REQUIRE_SERVICES") == "1" else pytest.skip)(reason)
