"""What the ranks leave for the job script that requeues: where the run is, and whose GPU has failed.

The files lie at and beside HARDY_RUN_DIR_FILE, not in the run folder: a GPU may fail before there is a run.
"""

import os
from contextlib import suppress
from pathlib import Path

from hardy.cluster import node_name
from hardy.errors import Interrupted


def job_file(suffix: str = "") -> Path | None:
    """The path of one of the files, or None outside such a job script."""
    base = os.environ.get("HARDY_RUN_DIR_FILE")
    return Path(base + suffix) if base else None


def note_run_dir(run_dir: str) -> None:
    if file := job_file():
        with suppress(OSError):
            file.write_text(f"{run_dir}\n")


def read_run_dir() -> str:
    """The run folder. It is empty if the ranks never reached `fit()`."""
    with suppress(FileNotFoundError):
        return file.read_text().rstrip("\n") if (file := job_file()) else ""
    return ""


def note_faulty_node(name: str) -> None:
    if note := job_file(".faulty"):
        with suppress(OSError), note.open("a") as file:
            file.write(f"{name}\n")


def give_up_node(reason: str) -> Interrupted:
    """The error for a GPU of this node that cannot be used at all. A restart here would not help."""
    note_faulty_node(node_name())
    return Interrupted(f"{reason}\n  Run it again on another node.")


def faulty_nodes() -> set[str]:
    with suppress(OSError):
        return set(note.read_text().split()) if (note := job_file(".faulty")) else set()
    return set()


def take_faulty_nodes() -> set[str]:
    """Return the nodes noted since the last call."""
    names = faulty_nodes()
    if note := job_file(".faulty"):
        with suppress(OSError):
            note.unlink()
    return names
