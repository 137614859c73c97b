"""Checks of the run folder: whether it does what hardy needs, is shared, and has room."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from hardy.config.settings import CheckpointSettings
from hardy.doctor.findings import Finding, Level, ok, problem, warning
from hardy.errors import UsageError
from hardy.rundir.json_files import read_json
from hardy.rundir.storage import Folder, open_folder
from hardy.text import format_size

TOPIC = "run folder"
_LOCAL_KINDS = {"apfs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}
_LITTLE_ROOM = 1 << 30


def quick_checks(location: str) -> list[Finding]:
    """What is wrong with a folder on a disk, as far as a moment can tell."""
    run = open_folder(location)
    with scratch_folder(run) as scratch, suppress(OSError):
        findings = [check_operations(run, scratch), check_shared(run), check_room(run, checkpoint_bytes(run))]
        return [finding for finding in findings if finding.level is not Level.OK]
    return []


@contextmanager
def scratch_folder(run: Folder) -> Iterator[Folder]:
    """A place for trial files in the run folder, or where that will be made. Nothing is left of it."""
    scratch = _nearest(run) / f".hardy-doctor-{secrets.token_hex(4)}"
    try:
        yield scratch
    finally:
        with suppress(OSError):
            scratch.remove_all()


def _nearest(run: Folder) -> Folder:
    while run.is_local and not os.path.lexists(run.path):
        run = run.parent
    return run


def check_operations(run: Folder, scratch: Folder) -> Finding:
    try:
        scratch.require_operations()
        scratch.write("file", b"old")
        with scratch.create("file") as file:
            file.write(b"new")
        claims = [scratch.claim("claim", data) for data in (b"first", b"second")]
        scratch.remove("claim")
        if (scratch.read("file"), claims, scratch.names()) != (b"new", [True, False], ["file"]):
            return problem(TOPIC, f"{run} does not give back what was written.", "Use another file system.")
    except UsageError as error:
        return problem(TOPIC, str(error).replace(str(scratch), str(run)), "")
    except OSError as error:
        fix = (
            "Check the path, the permissions and the quota."
            if run.is_local
            else "Check the URL and the credentials."
        )
        return problem(TOPIC, f"{run} cannot be written: {error.strerror or error}.", fix)
    return ok(TOPIC, f"{run} can be written, listed and cleaned up.")


def check_shared(run: Folder) -> Finding:
    """Judge by the kind of file system. Only a job on several nodes can try it."""
    mounts = [mount for mount in psutil.disk_partitions(all=True) if _is_below(run.path, mount.mountpoint)]
    if not run.is_local or not mounts:
        return ok(TOPIC, "It is on no disk of this machine.")
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype
    if kind not in _LOCAL_KINDS or any(_is_below(run.path, folder) for folder in _exported()):
        return ok(TOPIC, f"It is on {kind}, over the network.")
    return warning(
        TOPIC,
        f"{run} is on this machine's own disk ({kind}), where other nodes and a requeued job may not find it.",
        "Put the job and its trainer.run_dir on a shared file system.",
    )


def _is_below(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def _exported() -> list[str]:
    """The folders that this machine serves over NFS, as a small cluster's login node does."""
    with suppress(OSError), open("/var/lib/nfs/etab", errors="replace") as table:
        return [line.split("\t")[0] for line in table]
    return []


def checkpoint_bytes(run: Folder) -> int:
    """The size of the run's newest checkpoint, or 0."""
    with suppress(OSError):
        if name := read_json(run, "status.json").get("checkpoint"):
            folder = run / f"checkpoints/{name}"
            return sum(folder.size(file) or 0 for file in folder.names())
    return 0


def check_room(run: Folder, size: int) -> Finding:
    if not run.is_local:
        return ok("room", "A store does not say how much it has.")
    free = shutil.disk_usage(_nearest(run).path).free
    text, fix = (
        f"{format_size(free)} are free, unless a quota allows less.",
        "Free some, or use another disk.",
    )
    if not size:
        return warning("room", text, fix) if free < _LITTLE_ROOM else ok("room", text)
    # Besides those that are kept, there is the best one and the one being written.
    most = read_json(run, "config.json").get("trainer.checkpoint.keep", CheckpointSettings.keep) + 2
    more = max(1, most - sum(name.startswith("step-") for name in (run / "checkpoints").names()))
    text += f" {more} more checkpoint(s) take {format_size(more * size)}."
    if free < more * size:
        return problem("room", text, "Free some, use another disk, or lower trainer.checkpoint.keep.")
    return ok("room", text)
