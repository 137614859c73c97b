"""Stopping a standby before it opens a GPU or joins a process group. torch may not have been imported yet."""

import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NO_PORT = 0
"""A standby's MASTER_PORT. The next attempt's store does not exist yet."""


@contextmanager
def guarding(stop_at: Callable[[str], None]) -> Iterator[None]:
    with ExitStack() as undo:

        def install() -> None:
            from hardy import compat

            undo.enter_context(compat.before_cuda_starts(lambda: stop_at("uses the GPU")))
            undo.enter_context(compat.before_rendezvous(lambda url: _join_later(url, stop_at)))

        if "torch" in sys.modules:
            install()
        else:
            sys.meta_path.insert(0, finder := _AfterImport("torch", install))
            undo.callback(sys.meta_path.remove, finder)
        yield


def _join_later(url: str, stop_at: Callable[[str], None]) -> str:
    """The script may have put the address together from the standby's variables."""
    stale = f"tcp://{os.environ['MASTER_ADDR']}:{NO_PORT}"
    stop_at("joins a process group")
    return url.replace(stale, f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}")


class _AfterImport:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action, self._is_finding = name, action, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            self._action()

        spec.loader.exec_module = execute_and_act
        return spec  # type: ignore[no-any-return]
