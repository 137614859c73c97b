"""manifest.json: writing it, and reading one that anybody may have written."""

import json
import math
import re
import secrets
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from xxhash import xxh3_128_hexdigest

from hardy.errors import DamagedCheckpoint, Failed
from hardy.rundir.storage import Folder
from hardy.state.source import tensor_keys

NAME = "manifest.json"
VERSION = 2
"""The newest that is read. Only a checkpoint with sharded tensors needs it; the others are written as version 1."""
MOST_BYTES = 64 << 20
ITEM_BYTES = (
    dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2"), 1)
    | dict.fromkeys(("U16", "I16", "F16", "BF16"), 2)
    | dict.fromkeys(("U32", "I32", "F32"), 4)
    | dict.fromkeys(("U64", "I64", "F64"), 8)
)

# Every version keeps this first line, so that damage can be told from a newer format.
_FIRST_LINE = re.compile(rb'\{"checksum": "([0-9a-f]{32})",\n')
_FILE_NAME = re.compile(r"[\w-][\w.-]{0,200}\.safetensors", re.ASCII)


class TooNew(Failed):
    """The checkpoint is intact, and in a format that came after this hardy."""


@dataclass(frozen=True)
class File:
    size: int
    header_size: int
    header_checksum: str


@dataclass(frozen=True)
class Slice:
    """A block of a tensor, stored as one entry of a file."""

    file: str
    start: int
    offset: list[int]
    shape: list[int]
    checksum: str


@dataclass(frozen=True)
class TensorInfo:
    dtype: str
    shape: list[int]
    order: list[int]
    """The dimensions from outermost to innermost in memory, such as [0, 2, 3, 1] for channels-last."""
    device: str
    slices: list[Slice]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    def bytes_of(self, part: Slice) -> int:
        return math.prod(part.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class Shard:
    """The file that holds one block of each sharded tensor. An index beside it says where."""

    file: str
    index_checksum: str


@dataclass(frozen=True)
class Manifest:
    step: int
    about: dict[str, Any]
    """The config and the data layout."""
    files: dict[str, File]
    tensors: dict[str, TensorInfo]
    state: dict[str, Any]
    ranks: list[Any]
    """Each rank's own state."""
    sharded: dict[str, int] = field(default_factory=dict)
    """The tensors that have a block in each shard instead of slices, and the dimension on which they are cut."""
    shards: list[Shard] = field(default_factory=list)


def dump(manifest: Manifest) -> bytes:
    fields = {"format": "hardy", "version": 2 if manifest.sharded else 1, **vars(manifest)}
    if not manifest.sharded:
        del fields["sharded"], fields["shards"]
    rest = json.dumps(fields, default=vars).encode()[1:]
    data = b'{"checksum": "%s",\n%s' % (xxh3_128_hexdigest(rest).encode(), rest)
    if len(data) > MOST_BYTES:
        raise Failed(f"The state has {len(data) >> 20} MiB of plain values. Keep large ones in tensors.")
    return data


def read(folder: Folder) -> Manifest:
    size = folder.size(NAME)
    if size is None or folder.is_link(NAME):
        raise DamagedCheckpoint(f"{NAME} is missing" if size is None else f"{NAME} is a link")
    if size > MOST_BYTES:
        raise DamagedCheckpoint(f"{NAME} has {size >> 20} MiB, and hardy writes none over {MOST_BYTES >> 20}")
    return parse(folder.read(NAME), str(folder))


def parse(data: bytes, where: str) -> Manifest:
    first = _FIRST_LINE.match(data)
    if first is None or xxh3_128_hexdigest(memoryview(data)[first.end() :]) != first.group(1).decode():
        claimed = re.search(rb'"version": (\d{1,9})', data[:200])
        newer = claimed and int(claimed.group(1)) > VERSION
        raise DamagedCheckpoint(
            f"{NAME} does not match its checksum" + (", and claims a newer format" if newer else "")
        )
    try:
        fields = json.loads(data)
        _expect(
            fields["format"] == "hardy" and _is_count(fields["version"]) and fields["version"], "its format"
        )
        if fields["version"] > VERSION:
            raise TooNew(
                f"{where} has format version {fields['version']}, and this hardy reads up to {VERSION}. Upgrade hardy."
            )
        manifest = Manifest(
            step=fields["step"],
            about=fields["about"],
            files={name: File(**file) for name, file in fields["files"].items()},
            tensors={key: _entry(**entry) for key, entry in fields["tensors"].items()},
            state=fields["state"],
            ranks=fields["ranks"],
            sharded=fields.get("sharded", {}),
            shards=[Shard(**shard) for shard in fields.get("shards", ())],
        )
        _check(manifest)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise DamagedCheckpoint(f"{NAME} is malformed ({type(error).__name__}: {str(error)[:200]})") from None
    return manifest


def _entry(slices: list[dict[str, Any]], **fields: Any) -> TensorInfo:
    return TensorInfo(**fields, slices=[Slice(**part) for part in slices])


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def _is_shape(value: Any) -> bool:
    is_list = type(value) is list and len(value) <= 64 and all(map(_is_count, value))
    return is_list and _is_count(math.prod(size or 1 for size in value))


def _expect(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"{what} is not valid")


def _is_tiled(entry: TensorInfo) -> bool:
    """Whether the slices cover each element once, so that a load leaves no memory unwritten.

    Comparing all pairs could take for ever. Instead the axes are stretched at random, and the volumes must
    still add up. A false yes is less likely than 2 ** -59.
    """
    if sum(math.prod(part.shape) for part in entry.slices) != math.prod(entry.shape):
        return False
    if len(entry.slices) < 2 or not entry.shape:
        return True
    axes = [defaultdict[int, int](lambda: secrets.randbits(65)) for _ in entry.shape]

    def weigh(offset: list[int], shape: list[int]) -> int:
        return math.prod(at[a + n] - at[a] for at, a, n in zip(axes, offset, shape, strict=True))

    whole = weigh([0] * len(entry.shape), entry.shape)
    return sum(weigh(part.offset, part.shape) for part in entry.slices) == whole


def _check(manifest: Manifest) -> None:
    """Validate a manifest.

    The slices must tile the files exactly, so that a load allocates no more than the files hold.
    """
    _expect(_is_count(manifest.step) and type(manifest.ranks) is list, "the step or the list of ranks")
    _expect(type(manifest.about) is dict and type(manifest.state) is dict, "the state")
    for key in tensor_keys([manifest.state, manifest.ranks]):
        _expect(key in manifest.tensors, f"the reference to {key!r}")
    spans: dict[str, list[tuple[int, int]]] = {name: [] for name in manifest.files}
    for key, entry in manifest.tensors.items():
        _expect(entry.dtype in ITEM_BYTES and _is_shape(entry.shape) and type(entry.device) is str, key)
        _expect(_is_shape(entry.order) and sorted(entry.order) == list(range(len(entry.shape))), key)
        for part in entry.slices:
            _expect(_is_shape(part.shape) and _is_shape(part.offset) and _is_count(part.start), key)
            _expect(
                all(a + n <= size for a, n, size in zip(part.offset, part.shape, entry.shape, strict=True)),
                key,
            )
            spans[part.file].append((part.start, entry.bytes_of(part)))
        _expect(not entry.slices if key in manifest.sharded else _is_tiled(entry), key)
    shard_files = {shard.file for shard in manifest.shards}
    for name, file in manifest.files.items():
        _expect(_FILE_NAME.fullmatch(name) and _is_count(file.size), f"the file {name!r}")
        _expect(_is_count(file.header_size) and file.header_size <= MOST_BYTES, name)
        _expect(name in shard_files or fills_file(file, spans[name]), name)  # Its index tells the rest.
    _expect(
        len(shard_files) == len(manifest.shards) and shard_files <= manifest.files.keys(),
        "the list of shards",
    )
    for key, dim in manifest.sharded.items():
        _expect(shard_files and _is_count(dim) and dim < len(manifest.tensors[key].shape), key)
    stored = sum(file.size - file.header_size for file in manifest.files.values())
    _expect(stored == sum(entry.nbytes for entry in manifest.tensors.values()), "the size of the tensors")


def fills_file(file: File, spans: list[tuple[int, int]]) -> bool:
    """Whether these starts and sizes lie end to end, from the header to the end of the file."""
    end = file.header_size
    for start, size in sorted(spans):
        if start != end:
            return False
        end += size
    return end == file.size
