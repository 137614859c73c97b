"""The config as it is stored and compared: dotted keys, JSON values, no credentials."""

import argparse
import enum
import functools
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from hardy.config.checking import dotted_settings
from hardy.config.settings import Settings
from hardy.credentials import HIDDEN, is_credential
from hardy.text import redact

# These stay as written. The clock and the job differ from one start to the next; a setting is compared
# under its own name, so that `T_max: ${trainer.max_steps}` does not forbid a longer run.
_KEPT_AS_WRITTEN = re.compile(
    r"\$\{\s*(?:now:|hydra:|trainer\.|oc\.env:\s*"
    r"(?:(?:LOCAL_|NODE_|GROUP_)?RANK|(?:LOCAL_)?WORLD_SIZE|MASTER_\w+|HOSTNAME|TMPDIR|JOB_ID"
    r"|SLURM_(?!ARRAY_TASK_ID)\w+)\b)"
)
_MODULES_WITH_STABLE_TEXT = ("datetime", "decimal", "fractions", "uuid")


def flatten_settings(settings: Settings) -> dict[str, Any]:
    return {f"trainer.{name}": _as_json(value) for name, value in dotted_settings(settings)}


def flatten(tree: DictConfig, settings: Settings) -> dict[str, Any]:
    # Hidden before anything is resolved, so that no interpolation carries a credential elsewhere.
    masked = OmegaConf.create(_mask(OmegaConf.to_container(tree), ""), flags={"allow_objects": True})
    values = resolved(masked)
    del values["trainer"]
    return dict(_dotted(_as_json(values), "")) | flatten_settings(settings)


def resolved(node: Any) -> Any:
    """Plain containers. An interpolation that cannot be resolved stays as written."""
    if not isinstance(node, DictConfig | ListConfig):
        return node
    values: Any = OmegaConf.to_container(node)
    values = values if isinstance(values, dict) else list(values)
    for key in values if isinstance(values, dict) else range(len(values)):
        try:
            values[key] = resolved(node[key])
        except Exception:  # A resolver is the user's code, and can raise anything.
            continue
    return values


def _mask(value: Any, key: str) -> Any:
    if is_credential(key, value):
        return HIDDEN
    if isinstance(value, dict):
        return {name: _mask(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mask(item, key) for item in value]
    if isinstance(value, str) and _KEPT_AS_WRITTEN.search(value):
        return value.replace("${", "\\${")
    return _as_json(value) if is_dataclass(value) else value


def _dotted(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _as_json(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, str | os.PathLike):
        return redact(str(os.fspath(value)))
    if isinstance(value, Mapping):
        items = {str(_as_json(name)): item for name, item in value.items()}
        return {name: HIDDEN if is_credential(name, item) else _as_json(item) for name, item in items.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_as_json, value), key=str)
    return _describe_object(value)


def _describe_object(value: Any) -> Any:
    """A stable description. A `repr` may hold an address, or depend on the hash seed."""
    kind = type(value)
    if hasattr(value, "__qualname__"):
        return f"<{value.__qualname__}>"
    if isinstance(value, functools.partial):
        return _as_json([value.func, *value.args, value.keywords])
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return _as_json(vars(value))
    if is_dataclass(value):
        return _as_json({item.name: getattr(value, item.name) for item in fields(value)})
    if hasattr(value, "tolist") and math.prod(getattr(value, "shape", ())) <= 1000:
        return _as_json(value.tolist())
    if kind in (range, complex) or kind.__name__ == "dtype" or kind.__module__ in _MODULES_WITH_STABLE_TEXT:
        return str(value)
    return f"<{kind.__qualname__}>"
