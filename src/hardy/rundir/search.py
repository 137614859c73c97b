"""Finding runs from what a person types."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hardy.errors import Failed, UsageError
from hardy.rundir.status import NAME, PREDICTION_RUN
from hardy.rundir.storage import Folder, open_folder
from hardy.text import abbreviate

_DEEPEST = 3
_INSIDE_A_RUN = re.compile(r"/(status\.json|config\.json|events|metrics|checkpoints(/step-[^/]*)?)$")


def find_runs(location: str) -> list[Folder]:
    """The run at this place, or else the runs below it. There is at least one."""
    folder = open_folder(location)
    if inside := _INSIDE_A_RUN.search(folder.path):
        run = folder
        for _ in range(inside[0].count("/")):
            run = run.parent
        if _is_run(run, run.names()):
            return [run]
    if runs := list(_search(folder, folder.names(), _DEEPEST)):
        return runs
    if names := folder.names():
        raise UsageError(
            f"There is no run in {folder}: expected a status.json, and found {abbreviate(names)}."
        )
    nearby = folder.parent.names()
    hint = f" {folder.parent} holds {abbreviate(nearby)}." if nearby else ""
    raise UsageError(f"There is no run at {folder}. A job that is still queued has none yet.{hint}")


def find_run(location: str) -> Folder:
    runs = find_runs(location)
    runs = [run for run in runs if run.parent.parent.path != runs[0].path]  # Not the predictions inside it.
    if len(runs) > 1:
        raise UsageError(f"{location} holds several runs. Name one: {abbreviate(runs)}")
    return runs[0]


@contextmanager
def explaining_storage_errors(location: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Failed(f"Cannot use {location}: {error}") from None


def _search(folder: Folder, names: list[str], depth: int) -> Iterator[Folder]:
    if PREDICTION_RUN in names:
        yield folder / PREDICTION_RUN
        return
    if _is_run(folder, names):
        yield folder
        if depth < _DEEPEST:  # A run that is named stands for itself alone.
            yield from _predictions_in(folder, names)
        return
    for name in names if depth else ():
        if name.startswith("."):
            continue
        try:
            inner = (folder / name).names()
        except PermissionError:  # On a shared disk, someone else's folder.
            continue
        yield from _search(folder / name, inner, depth - 1)


def _predictions_in(run: Folder, names: list[str]) -> Iterator[Folder]:
    for name in names:
        with suppress(PermissionError):
            if not _INSIDE_A_RUN.fullmatch(f"/{name}") and run.size(f"{name}/{PREDICTION_RUN}/{NAME}"):
                yield run / name / PREDICTION_RUN


def _is_run(folder: Folder, names: list[str]) -> bool:
    if "status.json" in names:
        return True
    return "attempts" in names and any(name[:6].isdigit() for name in (folder / "attempts").names())
