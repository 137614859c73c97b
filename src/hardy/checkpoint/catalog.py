"""The checkpoints of a run: their names, which of them count, and which may go."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from hardy.checkpoint import manifest
from hardy.errors import UsageError
from hardy.storage import Folder, open_folder
from hardy.text import some

_NAME = re.compile(r"step-(\d{8,})(?:-([0-9a-f]{6})-(\d+)\.(\d+))?(-best)?(-milestone)?", re.ASCII)
_UNFINISHED, _SET_ASIDE = ".unfinished-", ".set-aside-"


@dataclass(frozen=True, order=True)
class Name:
    """Later checkpoints sort later, by no clock. No name is ever used twice."""

    step: int
    attempt: int
    serial: int
    run_id: str
    is_best: bool = False
    is_milestone: bool = False

    def __str__(self) -> str:
        origin = f"-{self.run_id}-{self.attempt:04}.{self.serial:04}" if self.run_id else ""
        return f"step-{self.step:08}{origin}{'-best' * self.is_best}{'-milestone' * self.is_milestone}"

    @classmethod
    def parse(cls, text: str) -> "Name | None":
        if (match := _NAME.fullmatch(text)) is None:
            return None
        step, run_id, attempt, serial, best, milestone = match.groups()
        name = cls(int(step), int(attempt or 0), int(serial or 0), run_id or "", bool(best), bool(milestone))
        return name if str(name) == text else None


@dataclass(frozen=True)
class Listing:
    usable: list[Name]
    """Oldest first. Whether each is intact shows only when it is read."""
    set_aside: list[Name]
    unfinished: list[Name]


class Catalog:
    """A marker beside a folder says that it is being written or deleted.

    That tells a save that was cut short, which is swept away, from a checkpoint that has lost its
    manifest, which is damage. It needs no rename, which object stores lack.
    """

    def __init__(self, run: Folder) -> None:
        self.root = run / "checkpoints"

    def folder(self, name: Name) -> Folder:
        return self.root / str(name)

    def list(self, hint: str | None = None) -> Listing:
        """`hint` names a checkpoint that a stale listing may not show yet."""
        entries = self.root.names()

        def named(prefix: str) -> set[Name]:
            found = (Name.parse(entry.removeprefix(prefix)) for entry in entries if entry.startswith(prefix))
            return {name for name in found if name is not None}

        present, marked, aside = named(""), named(_UNFINISHED), named(_SET_ASIDE)
        if hint and (hinted := Name.parse(hint)) and hinted not in present and self._has_manifest(hinted):
            present.add(hinted)
        unfinished = {name for name in marked if not self._has_manifest(name)}
        return Listing(sorted(present - unfinished - aside), sorted(present & aside), sorted(unfinished))

    def _has_manifest(self, name: Name) -> bool:
        return self.folder(name).size(manifest.NAME) is not None

    def begin(self, name: Name) -> None:
        self.root.write(f"{_UNFINISHED}{name}", b"-")

    def commit(self, name: Name, data: bytes) -> None:
        self.folder(name).write(manifest.NAME, data)
        self.root.remove(f"{_UNFINISHED}{name}")

    def delete(self, name: Name) -> None:
        if self.root.size(f"{_UNFINISHED}{name}") is None:
            # Empty on a disk, because that may be full.
            self.root.write(f"{_UNFINISHED}{name}", b"" if self.root.is_local else b"-")
        if not self.root.is_link(str(name)):
            self.folder(name).remove(manifest.NAME)
        self.folder(name).remove_all()
        self.root.remove(f"{_UNFINISHED}{name}")

    def set_aside(self, name: Name, why: str) -> None:
        self.root.write(f"{_SET_ASIDE}{name}", f"{why}\n".encode(errors="replace"))

    def why_set_aside(self, name: Name) -> str:
        return self.root.read(f"{_SET_ASIDE}{name}").decode(errors="replace").strip()


def surplus(names: Sequence[Name], keep: int, run_id: str) -> list[Name]:
    """What retention lets go. One that was copied in from another run is never among them."""
    own = sorted(name for name in names if name.run_id == run_id)
    last_of_step = list({name.step: name for name in own}.values())
    kept = {*last_of_step[-keep:], *[name for name in own if name.is_best][-1:]}
    kept |= set({name.step: name for name in own if name.is_milestone}.values())
    return [name for name in own if name not in kept]


def locate(location: str, which: str | int = "latest") -> list[Folder]:
    """What a run folder, a checkpoint folder or a file in one stands for, the preferred checkpoint first."""
    folder = open_folder(location)
    if folder.size() is not None:
        if folder.parent.size(manifest.NAME) is None and not Name.parse(folder.parent.name):
            raise UsageError(
                f"{folder} is a file outside any hardy checkpoint. For plain weights, use trainer.init_from."
            )
        folder = folder.parent
    if folder.size(manifest.NAME) is not None or (Name.parse(folder.name) and folder.names()):
        return [folder]
    catalog = Catalog(folder.parent if folder.name == "checkpoints" else folder)
    names = catalog.list().usable[::-1]
    if not names:
        inside = folder.names()
        there = f"It holds: {some(inside)}." if inside else f"It is missing or empty; {_beside(folder)}"
        raise UsageError(
            f"{folder} has no checkpoint. Expected a run folder with checkpoints/step-*, one such folder, "
            f"or a file in it. {there}"
        )
    chosen = [name for name in names if which in ("latest", name.step) or (which == "best" and name.is_best)]
    if not chosen:
        steps = some(sorted({name.step for name in names}), 20)
        wanted = (
            "best checkpoint (trainer.checkpoint.monitor picks one)" if which == "best" else f"step {which}"
        )
        raise UsageError(f"{folder} has no {wanted}. Its checkpoints are of steps {steps}.")
    return [catalog.folder(name) for name in chosen if which != "best" or name.step == chosen[0].step]


def _beside(folder: Folder) -> str:
    names = folder.parent.names()
    return f"beside it are: {some(names)}." if names else "so is the folder above it."
