"""A scratch folder that takes the place of whatever run folder a script names."""

import errno
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from hardy.rundir.storage import open_folder

OWN_ENTRIES = ("status.json", "config.json", "attempts", "events", "metrics", "checkpoints", "stop")
"""What hardy keeps in a run folder. Anything else there is the script's."""

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHANGED_PATHS = {
    **dict.fromkeys(("open", "os.mkdir", "os.remove", "os.rmdir", "os.truncate", "shutil.rmtree"), (0,)),
    **dict.fromkeys(("os.link", "os.symlink"), (1,)),
    "os.rename": (0, 1),
}
"""For each audit event, the arguments that name what is about to change."""


class Sandbox:
    """Paths are mirrored, so a script that derives one run folder from another is still redirected."""

    def __init__(self, root: Path, populate: Callable[[Path], None] = lambda _: None) -> None:
        self._root, self._populate = root.resolve(), populate
        self._protected: list[Path] = []

    def holds(self, location: str) -> bool:
        return "://" not in location and Path(os.path.realpath(location)).is_relative_to(self._root)

    def redirect(self, location: str) -> str:
        if self.holds(location):
            return location
        if _is_remote(location):
            path = self._root / "remote" / quote(location.rstrip("/"), safe="")
        else:
            self.protect(location)
            path = self._root / "local" / open_folder(location).path.lstrip("/")
        if not path.exists():
            path.mkdir(parents=True, exist_ok=True)
            self._populate(path)
        return str(path)

    def original(self, text: str) -> str:
        """`text`, with the real path in place of any scratch path."""
        if text.startswith(remote := f"{self._root}/remote/"):
            return unquote(text.removeprefix(remote))
        return text.replace(f"{self._root}/local", "")

    def protect(self, location: str) -> None:
        """Make Python refuse to write there, for the rest of this process. A script may spell the path out."""
        if _is_remote(location):
            return
        if not self._protected:
            sys.addaudithook(self._refuse_changes)
        folder = Path(open_folder(location).path)
        is_shared = Path.cwd().is_relative_to(folder) or self._root.is_relative_to(folder)
        self._protected += [folder / name for name in OWN_ENTRIES] if is_shared else [folder]

    def _refuse_changes(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _CHANGED_PATHS or (event == "open" and not args[2] & _WRITING):
            return
        for given in (args[place] for place in _CHANGED_PATHS[event]):
            if isinstance(given, int) or (event == "os.mkdir" and os.path.isdir(given)):
                continue
            path = Path(os.path.realpath(os.fsdecode(given)))
            if any(path.is_relative_to(folder) for folder in self._protected):
                why = "This command never changes the real run folder. Build the path from self.run_dir"
                raise PermissionError(errno.EACCES, why, str(path))


def _is_remote(location: str) -> bool:
    return "://" in location and not location.startswith(("file://", "local://"))
