"""Converting dataclasses to and from JSON, so that a record's writer and its readers share one definition."""

from collections.abc import Mapping
from dataclasses import Field, fields, is_dataclass
from enum import Enum
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, cast, get_args, get_origin

T = TypeVar("T")

_PLAIN = (str, int, float, bool, NoneType)  # Most values are, so they are tested for first.


class StrEnum(str, Enum):
    """As `enum.StrEnum` of Python 3.11: a member prints, and is stored, as its value."""

    def __str__(self) -> str:
        return str.__str__(self)


def stored_key(field: Field[Any]) -> str:
    """The field's name, unless its metadata gives another `key`."""
    return str(field.metadata.get("key", field.name))


def to_json(value: Any) -> Any:
    """Convert to plain values. A class that is no dataclass can define `to_json` and `from_json`."""
    if type(value) in _PLAIN:
        return value
    if is_dataclass(value):
        return {stored_key(field): to_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    return value.to_json() if hasattr(value, "to_json") else value


def from_json(kind: type[T], data: Any) -> T:
    """Build a `kind` from plain values. Unknown keys are ignored, and missing ones take their defaults.

    Raises TypeError or ValueError if the data has another structure.
    """
    return cast(T, _build(kind, data))


def _build(kind: Any, data: Any) -> Any:
    if kind in _PLAIN:
        return data
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return None if data is None else _build(next(a for a in arguments if a is not NoneType), data)
    if origin in (list, tuple):
        kinds = arguments if origin is tuple and ... not in arguments else arguments[:1] * len(data)
        return origin(_build(*pair) for pair in zip(kinds, data, strict=True))
    if origin in (dict, Mapping):
        return {key: _build(arguments[1], item) for key, item in dict(data).items()}
    if is_dataclass(kind):
        given = dict(data)
        known = (field for field in fields(kind) if field.init and stored_key(field) in given)
        return cast(Any, kind)(
            **{field.name: _build(field.type, given[stored_key(field)]) for field in known}
        )
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind(data)
    return kind.from_json(data) if hasattr(kind, "from_json") else data
