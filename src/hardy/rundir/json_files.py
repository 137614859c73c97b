"""Reading and writing the run folder's small JSON files."""

import json
from contextlib import suppress
from typing import Any, TypeVar

from hardy.records import from_json, to_json
from hardy.rundir.storage import Folder

T = TypeVar("T")


def read_json(folder: Folder, name: str) -> dict[str, Any]:
    """Read an object. It is empty if the file is missing or damaged."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        if isinstance(value := json.loads(folder.read(name)), dict):
            return value
    return {}


def read_record(kind: type[T], folder: Folder, name: str) -> T | None:
    """Read a dataclass, or None if the file is missing or damaged."""
    with suppress(TypeError, ValueError):
        return from_json(kind, data) if (data := read_json(folder, name)) else None
    return None


def dump_record(record: object, indent: int | None = None) -> bytes:
    return json.dumps(to_json(record), indent=indent).encode()
