"""The config as it is stored and compared: dotted keys, JSON values, no credentials."""

import argparse
import enum
import functools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

from omegaconf import DictConfig, OmegaConf

from hardy.config.checking import dotted_settings
from hardy.config.digests import digests
from hardy.config.settings import Settings
from hardy.config.trees import create, resolved, unresolved
from hardy.credentials import HIDDEN, is_credential, is_sure_credential
from hardy.text import redact

# These stay as written. The clock and the job differ from one start to the next; a setting is compared
# under its own name, so that `T_max: ${trainer.max_steps}` does not forbid a longer run.
_KEPT_AS_WRITTEN = re.compile(
    r"\$\{\s*(?:now:|hydra:|trainer\.|oc\.env:\s*"
    r"(?:(?:LOCAL_|NODE_|GROUP_)?RANK|(?:LOCAL_)?WORLD_SIZE|MASTER_\w+|HOSTNAME|TMPDIR|JOB_ID"
    r"|SLURM_(?!ARRAY_TASK_ID)\w+)\b)"
)
_MODULES_WITH_STABLE_TEXT = ("datetime", "decimal", "fractions", "uuid")


def flatten_settings(settings: Settings, hide: bool = True) -> dict[str, Any]:
    return {f"trainer.{name}": _as_json(value, hide) for name, value in dotted_settings(settings)}


def flatten(tree: DictConfig, settings: Settings) -> dict[str, Any]:
    return _flatten(tree, is_credential, hide=True) | flatten_settings(settings)


def flatten_with_digests(tree: DictConfig, settings: Settings) -> dict[str, Any]:
    flat = flatten(tree, settings)
    if HIDDEN not in str(flat):
        return flat
    revealed = _flatten(tree, functools.partial(_resolves_to_credential, tree), hide=False)
    return flat | digests(flat, revealed | flatten_settings(settings, hide=False))


def _flatten(tree: DictConfig, is_masked: Callable[[str, Any], bool], hide: bool) -> dict[str, Any]:
    """With `hide`, what may be a credential is also hidden where only resolving brings it out."""
    # Masked before anything is resolved, so that no interpolation carries a credential elsewhere.
    masked = _mask(unresolved(tree), "", is_masked, hide)
    values = resolved(create(masked, allow_objects=True))
    del values["trainer"]
    return dict(_dotted(_as_json(values, hide), ""))


def _resolves_to_credential(tree: DictConfig, key: str, value: Any) -> bool:
    if isinstance(value, str) and "${" in value and is_credential(key, value):
        with suppress(Exception):  # A resolver is the user's code, and can raise anything.
            value = str(OmegaConf.select(tree, key))
    return is_sure_credential(key, value)


def _mask(value: Any, key: str, is_masked: Callable[[str, Any], bool], hide: bool) -> Any:
    if is_masked(key, value):
        return HIDDEN
    if isinstance(value, dict):
        return {
            name: _mask(item, f"{key}.{name}".removeprefix("."), is_masked, hide)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_mask(item, key, is_masked, hide) for item in value]
    if isinstance(value, str) and _KEPT_AS_WRITTEN.search(value):
        return value.replace("${", "\\${")
    return _as_json(value, hide) if is_dataclass(value) else value


def _dotted(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _as_json(value: Any, hide: bool) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, str | os.PathLike):
        text = str(os.fspath(value))
        return redact(text) if hide else text
    if isinstance(value, Mapping):
        items = {str(_as_json(name, hide=True)): item for name, item in value.items()}
        return {
            name: HIDDEN if hide and is_credential(name, item) else _as_json(item, hide)
            for name, item in items.items()
        }
    if isinstance(value, list | tuple):
        return [_as_json(item, hide) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((_as_json(item, hide) for item in value), key=str)
    return _describe_object(value, hide)


def _describe_object(value: Any, hide: bool) -> Any:
    """A stable description. A `repr` may hold an address, or depend on the hash seed."""
    kind = type(value)
    if hasattr(value, "__qualname__"):
        return f"<{value.__qualname__}>"
    if isinstance(value, functools.partial):
        return _as_json([value.func, *value.args, value.keywords], hide)
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return _as_json(vars(value), hide)
    if is_dataclass(value):
        return _as_json({item.name: getattr(value, item.name) for item in fields(value)}, hide)
    if hasattr(value, "tolist") and math.prod(getattr(value, "shape", ())) <= 1000:
        return _as_json(value.tolist(), hide)
    if kind in (range, complex) or kind.__name__ == "dtype" or kind.__module__ in _MODULES_WITH_STABLE_TEXT:
        return str(value)
    return f"<{kind.__qualname__}>"
