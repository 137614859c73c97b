"""Reading what `torch.save` wrote, without running code from it."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from hardy.checkpoint import manifest
from hardy.checkpoint.catalog import Name
from hardy.errors import UsageError
from hardy.rundir.storage import Folder

READ_ERRORS = (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError)


class Ignored:
    """Stands for an object whose class the file names, such as an `argparse.Namespace`."""

    def __init__(self, *arguments: object, **_: object) -> None:
        self.arguments = arguments

    def __setstate__(self, _: object) -> None:
        pass


def is_foreign_file(file: Folder) -> bool:
    """Whether it is a file, and no part of a hardy checkpoint."""
    if file.size() is None or file.name == manifest.NAME or Name.parse(file.parent.name):
        return False
    return not (file.name.startswith("part-") and file.parent.size(manifest.NAME))


def read_torch_file(file: Folder, lazily: bool) -> Any:
    """With `lazily` the tensors are mapped from the file, if it is a local one."""
    try:
        with file.open() as stream:
            placeholders = []
            if is_zip := zipfile.is_zipfile(stream):
                # A Lightning checkpoint holds its hyperparameters' classes. None is imported or called.
                stream.seek(0)
                names = torch.serialization.get_unsafe_globals_in_checkpoint(stream)  # type: ignore[arg-type]
                placeholders = [(_placeholder(name), name) for name in names]
            stream.seek(0)
            with torch.serialization.safe_globals(placeholders):  # type: ignore[arg-type]
                if lazily and is_zip and file.is_local:
                    return torch.load(file.path, map_location="cpu", weights_only=True, mmap=True)
                return torch.load(stream, map_location="cpu", weights_only=True)  # type: ignore[arg-type]
    except READ_ERRORS as error:
        raise unreadable(file, error) from None


def unreadable(file: Folder, error: Exception) -> UsageError:
    reason = next((line for line in str(error).splitlines() if "WeightsUnpickler" in line), str(error)[:200])
    return UsageError(
        f"{file} cannot be read as weights without running code from it ({reason.strip()}). "
        "If you trust it, load it yourself and save only its state_dicts and numbers."
    )


def _placeholder(name: str) -> type:
    body: dict[str, Any] = {}
    if name.lower().endswith("dict"):  # torch's loader puts items only into the plain kinds of dict.
        body["__new__"] = lambda *_: OrderedDict()
    elif name.startswith("numpy.") and name.endswith(".scalar"):  # As a learning rate from np.cos is.
        body["__new__"] = _number
    return type("Ignored", (Ignored,), body)


def _number(_: type, dtype: Any, data: bytes = b"") -> Any:
    kind = np.dtype(dtype.arguments[0])
    return np.frombuffer(data, kind).item() if kind.kind in "biuf" else Ignored()


def is_optimizer_state(value: Any) -> bool:
    return isinstance(value, Mapping) and "state" in value and isinstance(value.get("param_groups"), list)


def optimizers_in(saved: Mapping[Any, Any]) -> dict[str, Mapping[str, Any]]:
    return {label: value for label, value in entries_of(saved).items() if is_optimizer_state(value)}


def entries_of(saved: Mapping[Any, Any]) -> dict[str, Any]:
    """The file's values by key. Where one is a list or a dict of dicts, those follow, as `key.0` or `key.name`."""
    found = {}
    for key, value in saved.items():
        found[str(key)] = value
        if isinstance(value, Mapping | list | tuple) and not is_optimizer_state(value):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            found |= {f"{key}.{place}": item for place, item in items if isinstance(item, Mapping)}
    return found
