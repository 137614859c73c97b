"""The checkpoints of a run: their names, which of them count, and which may go."""

import re
from contextlib import suppress
from dataclasses import dataclass

from hardy.checkpoint import manifest
from hardy.errors import UsageError
from hardy.rundir.ownership import Claim, newest_claim
from hardy.rundir.storage import Folder, open_folder
from hardy.text import abbreviate

_NAME = re.compile(r"step-(\d{8,})(?:-([0-9a-f]{6})-(\d+)\.(\d+))?(-best)?(-milestone)?", re.ASCII)
_UNFINISHED, _SET_ASIDE = ".unfinished-", ".set-aside-"


@dataclass(frozen=True, order=True)
class Name:
    """A checkpoint folder's name. Later checkpoints sort later, by no clock. No name is ever used twice."""

    step: int
    attempt: int
    serial: int
    run_id: str
    is_best: bool = False
    is_milestone: bool = False

    @property
    def is_kept(self) -> bool:
        return self.is_best or self.is_milestone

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
    still_marked: list[Name]
    """Committed, by a job that ended before it had removed the marker."""
    foreign: list[Name]
    """Of other runs. They are in none of the lists above, so they are neither loaded nor deleted."""


class Catalog:
    """A run's checkpoint folders. A marker beside a folder says that it is being written or deleted.

    That tells a save that was cut short, which is swept away, from a checkpoint that has lost its
    manifest, which is damage. It needs no rename, which object stores lack.
    """

    def __init__(self, run: Folder, root: Folder | None = None) -> None:
        self.run, self.root = run, root or run / "checkpoints"

    def folder(self, name: Name) -> Folder:
        return self.root / str(name)

    def list(self, hint: str | None = None, claim: Claim | None = None) -> Listing:
        """Sort the folders by their state. `hint` names a checkpoint that a stale listing may not show yet.

        `claim`, by default the run's newest, says which are the run's own. If it does not say, all are.
        """
        entries, claim = self.root.stored_names(), claim or newest_claim(self.run)

        def named(prefix: str) -> set[Name]:
            found = (Name.parse(entry.removeprefix(prefix)) for entry in entries if entry.startswith(prefix))
            return {name for name in found if name is not None}

        present, marked, aside = named(""), named(_UNFINISHED), named(_SET_ASIDE)
        if hint and (hinted := Name.parse(hint)) and hinted not in present and self._has_manifest(hinted):
            present.add(hinted)
        foreign = {name for name in present if not claim.covers(name.run_id)}
        present, marked = present - foreign, {name for name in marked if claim.covers(name.run_id)}
        if (newest := max(present, default=None)) and self.root.size(f"{_UNFINISHED}{newest}") is not None:
            marked.add(newest)  # A stale listing may show a folder without its marker.
        unfinished = {name for name in marked if not self._has_manifest(name)}
        usable = present - unfinished - aside
        return Listing(*map(sorted, (usable, present & aside, unfinished, marked - unfinished, foreign)))

    def _has_manifest(self, name: Name) -> bool:
        return self.folder(name).size(manifest.NAME) is not None

    def mark(self, name: Name) -> None:
        self.root.touch(f"{_UNFINISHED}{name}")

    def unmark(self, name: Name) -> None:
        self.root.remove(f"{_UNFINISHED}{name}")

    def commit(self, name: Name, data: bytes) -> None:
        self.folder(name).write(manifest.NAME, data)
        with suppress(OSError):  # With its manifest, the checkpoint counts.
            self.unmark(name)
            self.folder(name).remove_drafts()  # Of a write that had to be tried again.

    def delete(self, name: Name) -> None:
        if self.root.is_link(str(name)):  # What it leads to is not ours.
            self.root.remove(str(name))
        else:
            self.mark(name)
            self.folder(name).remove(manifest.NAME)
            self.folder(name).remove_all()
        self.unmark(name)

    def set_aside(self, name: Name, why: str) -> None:
        self.root.write(f"{_SET_ASIDE}{name}", f"{why}\n".encode(errors="replace"))

    def why_set_aside(self, name: Name) -> str:
        return self.root.read(f"{_SET_ASIDE}{name}").decode(errors="replace").strip()


def find(location: str) -> Folder | Catalog:
    """The one checkpoint that a folder or a file in it stands for, or else the run."""
    folder = open_folder(location)
    if folder.size() is not None:
        if not _is_checkpoint(folder.parent):
            raise UsageError(
                f"{folder} is a file outside any hardy checkpoint. Expected a run folder, a checkpoint's "
                "folder or a file in one. For plain weights, use trainer.init_from."
            )
        return folder.parent
    if _is_checkpoint(folder):
        return folder
    is_inner = folder.name == "checkpoints" and not (folder / "checkpoints").names()
    return Catalog(folder.parent) if is_inner else Catalog(folder, _steps_in(folder))


def _steps_in(folder: Folder) -> Folder | None:
    """The folder itself, if it holds checkpoints. `checkpoints` may be a link to a folder of any name."""
    names = folder.names()
    return folder if "checkpoints" not in names and any(map(Name.parse, names)) else None


def _is_checkpoint(folder: Folder) -> bool:
    if Name.parse(folder.name):
        return bool(folder.names())
    # Other tools, and datasets, also leave files called manifest.json.
    return folder.size(manifest.NAME) is not None and "checkpoints" not in folder.names()


def locate(location: str, which: str | int = "latest") -> list[Folder]:
    """What a run folder, a checkpoint folder or a file in one stands for, the preferred checkpoint first."""
    found = find(location)
    if isinstance(found, Folder):
        if which != "latest" and not ((name := Name.parse(found.name)) and _is_meant(name, which)):
            raise UsageError(f"{found} is one checkpoint. To choose '{which}', name the run folder.")
        return [found]
    listing = found.list()
    if not (names := listing.usable[::-1]):
        if listing.foreign:
            raise UsageError(
                f"{found.run} has no checkpoint of its own. To use another run's, name its folder in "
                f"{found.root}: {abbreviate(listing.foreign)}."
            )
        raise no_checkpoint(found.run)
    if not (chosen := [name for name in names if _is_meant(name, which)]):
        steps = abbreviate(sorted({name.step for name in names}), 20)
        wanted = (
            "best checkpoint (trainer.checkpoint.monitor picks one)" if which == "best" else f"step {which}"
        )
        raise UsageError(f"{found.run} has no {wanted}. Its checkpoints are of steps {steps}.")
    return [found.folder(name) for name in chosen if which != "best" or name.step == chosen[0].step]


def _is_meant(name: Name, which: str | int) -> bool:
    return which in ("latest", name.step) or (which == "best" and name.is_best)


def no_checkpoint(folder: Folder) -> UsageError:
    if inside := folder.names():
        there = f"It holds: {abbreviate(inside)}."
    elif beside := folder.parent.names():
        there = f"It is missing or empty; beside it are: {abbreviate(beside)}."
    else:
        there = "It is missing or empty, and so is the folder above it."
    return UsageError(
        f"{folder} has no checkpoint. Expected a run folder with checkpoints/step-*, one such folder, "
        f"or a file in it. {there}"
    )
