"""The nodes on which a GPU has failed, noted for the job script that requeues.

The note lies beside HARDY_RUN_DIR_FILE and not in the run folder: a GPU may fail before there is a run.
"""

import os
from contextlib import suppress
from pathlib import Path

from hardy.errors import Interrupted
from hardy.process.scheduler import node_name


def _note() -> Path | None:
    beside = os.environ.get("HARDY_RUN_DIR_FILE")
    return Path(f"{beside}.faulty") if beside else None


def note_faulty_node(name: str) -> None:
    if note := _note():
        with suppress(OSError), note.open("a") as file:
            file.write(f"{name}\n")


def give_up_node(reason: str) -> Interrupted:
    """The error for a GPU of this node that cannot be used at all. A restart here would not help."""
    note_faulty_node(node_name())
    return Interrupted(f"{reason}\n  Run it again on another node.")


def faulty_nodes() -> set[str]:
    with suppress(OSError):
        return set(note.read_text().split()) if (note := _note()) else set()
    return set()


def take_faulty_nodes() -> set[str]:
    """Those noted since the last call."""
    names = faulty_nodes()
    if note := _note():
        with suppress(OSError):
            note.unlink()
    return names
