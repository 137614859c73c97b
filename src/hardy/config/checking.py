"""From what the user wrote under `trainer:` to `Settings`. The dataclasses' annotations are the rules."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from datetime import timedelta
from decimal import Decimal, InvalidOperation
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from hardy.config.hints import OTHER_PARALLELISM, hint
from hardy.config.scalars import BOOLEANS
from hardy.config.settings import Duration, Positive, Settings
from hardy.durations import parse_duration
from hardy.errors import UsageError

# Lightning's other spellings.
_ALIASES: dict[str, dict[str, Any]] = {
    "precision": {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"},
    "accelerator": {"gpu": "cuda"},
    "strategy": {"auto": "ddp", "fsdp2": "fsdp"},
    "max_steps": {"-1": None},
    "max_epochs": {"-1": None},
    "gradient_clip_val": {"0": None, "0.0": None},
}
# No number may be negative. These have a further limit.
_LIMITS: dict[str, tuple[Callable[[float], bool], str]] = {
    "seed": (lambda seed: seed < 2**63, "below 2**63"),
    "gradient_clip_val": (lambda norm: norm > 0, "above 0"),
    "faults.max_skipped_fraction": (lambda share: share <= 1, "between 0 and 1"),
    "faults.spike_factor": (lambda factor: factor > 1, "above 1"),
}


def dotted_settings(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting's name below `trainer.`, with its value."""
    for item in fields(section):
        value = getattr(section, item.name)
        if is_dataclass(value):
            yield from dotted_settings(value, f"{prefix}{item.name}.")
        else:
            yield prefix + item.name, value


DEFAULTS = dict(dotted_settings(Settings()))


def check_settings(given: Any, places: Mapping[str, str]) -> Settings:
    """Parse the settings. `places` says where a dotted key was written, as far as that is known."""
    settings: Settings = _section(Settings, given, "trainer", places)
    if settings.early_stopping.patience and not settings.stopping_metric[0]:
        problem = "needs a metric to watch. Set trainer.checkpoint.monitor, for example to val/loss."
        raise error_at("trainer.early_stopping.patience", problem, places)
    if settings.validation.every_epochs and settings.validation.every_steps:
        problem = "cannot be combined with trainer.validation.every_steps. Set one of them to null."
        raise error_at("trainer.validation.every_epochs", problem, places)
    return settings


def error_at(key: str, problem: str, places: Mapping[str, str]) -> UsageError:
    known = key
    while known and known not in places:
        known = known.rpartition(".")[0]
    place = f"{places[known]}: " if known else ""
    return UsageError(f"{place}{key} {problem}".replace("\n", "\\n"))


def _section(kind: Any, given: Any, path: str, places: Mapping[str, str]) -> Any:
    annotations = {item.name: item.type for item in fields(kind)}
    if not isinstance(given, Mapping | None):
        problem = f"holds settings, such as {path}.{next(iter(annotations))}, and cannot be '{given}'."
        raise error_at(path, problem, places)
    values = {}
    for name, value in (given or {}).items():
        key = f"{path}.{name}"
        if name not in annotations:
            raise error_at(key, f"is not a setting. {hint(key, list(annotations), DEFAULTS)}", places)
        if is_dataclass(annotations[name]):
            values[name] = _section(annotations[name], value, key, places)
            continue
        try:
            values[name] = _setting(key.removeprefix("trainer."), annotations[name], value)
        except ValueError as error:
            raise error_at(key, str(error), places) from None
    return kind(**values)


def _setting(name: str, annotation: Any, value: Any) -> Any:
    value = _ALIASES.get(name, {}).get(str(value).lower(), value)
    if value is None and not DEFAULTS[name] and isinstance(DEFAULTS[name], str | tuple):
        return DEFAULTS[name]
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    for option in options:
        try:
            parsed = _parse(option, value)
        except ValueError:
            continue
        allowed, limit = _LIMITS.get(name, (None, ""))
        if allowed and parsed is not None and not allowed(parsed):
            raise ValueError(f"must be {limit}, not {value}.")
        return parsed
    if Duration in options and isinstance(value, str):
        try:
            parse_duration(value)
        except ValueError as error:
            raise ValueError(f"is wrong: {error}") from None
    wanted = " or ".join(_describe(option) for option in options if option is not NoneType)
    advice = f" {_strategy_advice(str(value).lower())}" if name == "strategy" else ""
    raise ValueError(f"must be {wanted}, not {'empty' if value in (None, '') else repr(value)}.{advice}")


def _strategy_advice(given: str) -> str:
    if given in ("tp", "pp") or any(word in given for word in ("tensor", "pipe", "parallel", "_tp", "+tp")):
        return OTHER_PARALLELISM
    return "For HSDP, set it to fsdp, with a trainer.shard_size. The launcher decides the number of ranks."


def _parse(kind: Any, value: Any) -> Any:
    word = str(value).strip().lower()
    if kind is NoneType and word in ("none", "null"):
        return None
    if kind is bool and (word in BOOLEANS or word in ("0", "1")):
        return BOOLEANS.get(word, word == "1")
    if get_origin(kind) is Literal and word in get_args(kind):
        return word
    if get_origin(kind) is tuple:
        items = value if isinstance(value, list | tuple) else _text(value).split(",")
        return tuple(name for item in items if (name := _text(item).strip()))
    if kind is str:
        return _text(value)
    if kind == Duration:
        seconds = value.total_seconds() if isinstance(value, timedelta) else parse_duration(word)
        if seconds > 0:
            return seconds
    if kind in (int, Positive, float):
        return _number(kind, word)
    raise ValueError(value)


def _text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float | os.PathLike) or value == "":
        raise ValueError(value)
    return str(os.fspath(value) if isinstance(value, os.PathLike) else value)


def _number(kind: Any, word: str) -> int | float:
    try:
        number = Decimal(word)  # Exact, so that `1.1e3` steps is a whole number.
    except InvalidOperation:
        raise ValueError(word) from None
    if math.isfinite(number) and number >= (1 if kind == Positive else 0):
        if kind is float:
            return float(number)
        if number == int(number):
            return int(number)
    raise ValueError(word)


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(get_args(kind))
    if get_origin(kind) is tuple:
        return "a list of names"
    descriptions = {
        bool: "true or false",
        str: "text",
        int: "a whole number, 0 or more",
        float: "a number, 0 or more",
        Positive: "a whole number, 1 or more",
        Duration: "a duration above 0, such as 90s",
    }
    return descriptions[kind]
