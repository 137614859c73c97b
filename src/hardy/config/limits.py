"""How large a config may be, and measuring that without expanding its aliases or interpolations."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from omegaconf import DictConfig

from hardy.config.checking import error_at
from hardy.errors import UsageError

MOST_VALUES = 1_000_000
MOST_CHARACTERS = 100_000_000
MOST_INTERPOLATIONS = 500_000
MOST_LEVELS = 128
MOST_DIGITS = 4_300
"""Python refuses to read or write a longer number."""

TOO_DEEP = f"is nested more than {MOST_LEVELS} levels deep, or holds itself. Flatten it."
TOO_MANY_DIGITS = f"has a number of more than {MOST_DIGITS:,} digits. If it is text, put it in quotes."
_ADVICE = "Keep such data in a file of its own, and put its path in the config."
_TOO_LARGE_NUMBER = 10**MOST_DIGITS
_INNERMOST = re.compile(r"(?<!\\)\$\{([^${}]*)\}")
_NAME = re.compile(r"[\w.-]{1,200}")
_SELECTS_KEY = re.compile(r"oc\.(?:select|deprecated|dict\.values)\s*:\s*['\"]?([^,'\"\s]*).*")

Path = tuple[Any, ...]


class Size(NamedTuple):
    values: int = 0
    characters: int = 0
    interpolations: int = 0
    levels: int = 0


def excess(values: int, characters: int, interpolations: int = 0) -> str | None:
    """What is wrong with a config of this size, if anything."""
    if values > MOST_VALUES:
        what = f"{MOST_VALUES:,} values"
    elif characters > MOST_CHARACTERS:
        what = f"{MOST_CHARACTERS:,} characters"
    elif interpolations > MOST_INTERPOLATIONS:
        what = f"{MOST_INTERPOLATIONS:,} interpolations"
    else:
        return None
    return f"comes to more than {what}, counting each use of an alias or an interpolation. {_ADVICE}"


def check_size(values: Mapping[Any, Any], places: Mapping[str, str]) -> None:
    """Raise UsageError if the config is past a limit, or would be once it is resolved."""
    _Measurer(values, places).measure(values, ())


def _is_container(value: Any) -> bool:
    """OmegaConf's own are left out: reading one resolves it."""
    return isinstance(value, Mapping | list | tuple) and not isinstance(value, DictConfig)


class _Measurer:
    """Measures each container and interpolation once, however often it is used. It calls no resolver."""

    def __init__(self, root: Mapping[Any, Any], places: Mapping[str, str]) -> None:
        self._root, self._places = root, places
        self._sizes: dict[int | Path, Size] = {}

    def measure(self, value: Any, path: Path) -> Size:
        if isinstance(value, str):
            if "${" not in value:
                return Size(1, len(value))
            if path not in self._sizes:
                self._sizes[path] = Size(1)  # Text that refers to itself fails quickly, and stays as written.
                self._sizes[path] = self._checked(self._measure_text(value, path), path)
            return self._sizes[path]
        if isinstance(value, int) and abs(value) >= _TOO_LARGE_NUMBER:
            raise self._error(path, TOO_MANY_DIGITS)
        if not _is_container(value):
            return Size(1)
        if id(value) not in self._sizes:
            self._sizes[id(value)] = Size(levels=MOST_LEVELS)  # Seen again before it is done, it has no end.
            self._sizes[id(value)] = self._measure_items(value, path)
        return self._sizes[id(value)]

    def _measure_items(self, container: Any, path: Path) -> Size:
        values, characters, interpolations, levels = 1, 0, 0, 1
        self._checked(Size(levels=len(path) + 1), path)
        for key, item in container.items() if isinstance(container, Mapping) else enumerate(container):
            size = self.measure(item, (*path, key))
            values, characters = values + size.values, characters + size.characters
            interpolations, levels = interpolations + size.interpolations, max(levels, size.levels + 1)
            if problem := excess(values, characters, interpolations):
                raise self._error(path, problem)
        return self._checked(Size(values, characters, interpolations, levels), path)

    def _measure_text(self, text: str, path: Path) -> Size:
        target, target_path = self._follow(text, path, followed := set[Path]())
        if _is_container(target) and target_path != path[: len(target_path)]:  # OmegaConf refuses a parent.
            size = self.measure(target, target_path)
            return size._replace(interpolations=size.interpolations + len(followed))
        characters, interpolations = len(text), 0

        def count(match: re.Match[str]) -> str:
            """Returns what it stands for if that can be part of a key, as in `${models.${name}}`."""
            nonlocal characters, interpolations
            found, found_path = self._follow(match[0], path, followed := set[Path]())
            size = Size() if _is_container(found) else self.measure(found, found_path)
            characters += size.characters
            interpolations += size.interpolations + len(followed)
            return str(found) if isinstance(found, str | int) and _NAME.fullmatch(str(found)) else "?"

        for _ in range(MOST_LEVELS):
            text, found = _INNERMOST.subn(count, text)
            if not found:
                return Size(1, characters, interpolations)
        raise self._error(path, TOO_DEEP)

    def _follow(self, value: Any, path: Path, followed: set[Path]) -> tuple[Any, Path]:
        """What a value that is just one interpolation stands for in the end, and its path. Adds to `followed`."""
        while isinstance(value, str) and path not in followed and (match := _INNERMOST.fullmatch(value)):
            followed.add(path)
            value, path = self._look_up(match[1].strip(), path, followed)
        return value, path

    def _look_up(self, key: str, origin: Path, followed: set[Path]) -> tuple[Any, Path]:
        """The value that an interpolation at `origin` names, and its path. None for a resolver or a missing key."""
        key = match[1] if (match := _SELECTS_KEY.fullmatch(key)) else key
        dots = len(key) - len(key.lstrip("."))
        value: Any = self._root
        path: Path = ()
        for name in (*(origin[:-dots] if dots else ()), *re.findall(r"[^.\[\]]+", key)):
            value, path = self._follow(value, path, followed)
            if isinstance(name, str) and re.fullmatch(r"\d{1,18}", name) and not _has(value, name):
                name = int(name)
            if not _has(value, name):
                return None, origin
            value, path = value[name], (*path, name)
        return value, path

    def _checked(self, size: Size, path: Path) -> Size:
        if problem := TOO_DEEP if size.levels > MOST_LEVELS else excess(*size[:3]):
            raise self._error(path, problem)
        return size

    def _error(self, path: Path, problem: str) -> UsageError:
        return error_at(".".join(map(str, path[:4])) or "The config", problem, self._places)


def _has(container: Any, name: Any) -> bool:
    if isinstance(container, list | tuple):
        return isinstance(name, int) and name < len(container)
    return _is_container(container) and name in container
