"""The user's code and config files that a standby has read. After an edit it would start what is out of date."""

import builtins
import io
import os
from collections.abc import Mapping
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from typing import Any

from hardy.system import is_users_file

_SUFFIXES = (
    ".py",
    ".yaml",
    ".yml",
    ".json",
    ".toml",
    ".ini",
    ".cfg",
    ".conf",
    ".gin",
    ".env",
    ".args",
    ".txt",
)
_MOST_OPENED = 1000
"""A dataset may have a JSON file for each sample."""


class ReadFiles:
    """Notes each file just before it is read, so that no edit can come in between."""

    def __init__(self, script: str) -> None:
        self.versions: dict[str, str] = {}
        self._open, self._path_stats = io.open, SourceFileLoader.path_stats
        self._is_noting = True
        self._note(script)

    def __enter__(self) -> "ReadFiles":
        def noting_open(file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
            if self._is_noting and isinstance(file, str | os.PathLike):
                if set(mode) & set("wax+"):  # The start-up's own output.
                    self.versions.pop(os.path.abspath(file), None)
                elif len(self.versions) < _MOST_OPENED:
                    self._note(file)
            return self._open(file, mode, *args, **options)

        def noting_path_stats(loader: SourceFileLoader, path: str) -> Any:
            self._note(path)  # Every import asks, to validate its cached bytecode.
            return self._path_stats(loader, path)

        # Like the built-in, it must not become a method where a class keeps it.
        vars(builtins)["open"] = vars(io)["open"] = self._noting_open = staticmethod(noting_open)
        SourceFileLoader.path_stats = noting_path_stats  # type: ignore[assignment]
        return self

    def __exit__(self, *_: object) -> None:
        self._is_noting = False  # Modules that were imported meanwhile may have kept the function.
        for module in (builtins, io):
            if vars(module)["open"] is self._noting_open:  # Unless the script has put in its own.
                vars(module)["open"] = self._open
        SourceFileLoader.path_stats = self._path_stats  # type: ignore[method-assign]

    def _note(self, file: Any) -> None:
        path = os.path.abspath(os.fsdecode(file))
        if path.endswith(_SUFFIXES) and is_users_file(path):
            self.versions.setdefault(path, _version(path))


def first_edited(versions: Mapping[str, str]) -> str | None:
    return next((path for path, version in versions.items() if _version(path) != version), None)


def _version(path: str) -> str:
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Only opening makes NFS ask the server.
        try:
            info = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        return f"{info.st_ino} {info.st_size} {info.st_mtime_ns}"
    return "missing"
