"""One live job for each run folder, with neither locks nor clocks.

An attempt owns the run by creating the next numbered file, which only one can do. It has been replaced
as soon as a higher number exists. If the folder is deleted the numbers start again, so an owner also checks
that its own file is still there, and is still its own.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from hardy.durations import format_duration
from hardy.errors import Failed
from hardy.rundir import liveness
from hardy.rundir.json_files import dump_record, read_record
from hardy.rundir.status import Owner, is_prediction
from hardy.rundir.storage import Folder


class Replaced(Failed):
    """Another job has taken the run over, so this one must write nothing more."""


class ClaimLost(Replaced, PermissionError):
    """The run was deleted or moved. It is also an OSError, since any write to the run folder may raise it."""


@dataclass(frozen=True)
class Claim(Owner):
    """An attempt's file in `attempts/`."""

    run_id: str | None = None
    inherited: tuple[str, ...] | None = None
    """The ids in the names of the checkpoints that this run was copied from. Earlier releases left it out."""

    def covers(self, run_id: str) -> bool:
        """Whether a checkpoint with that id in its name counts as this run's."""
        return self.inherited is None or run_id == self.run_id or run_id in self.inherited


@dataclass(frozen=True)
class Ownership:
    folder: Folder
    attempt: int
    claim: Claim
    on_lost: Callable[[ClaimLost], None] = lambda error: None
    """Called by whichever thread finds the claim gone."""

    @property
    def run(self) -> Folder:
        """The run folder. Every change made through it first checks that this attempt's claim is still there."""
        return self.folder.guarded(self._require_claim)

    @property
    def run_id(self) -> str:
        return self.claim.run_id or ""

    def is_replaced(self) -> bool:
        """Whether another job has taken the run over, or the run was deleted or moved."""
        try:
            self._require_claim()
        except ClaimLost:
            return True
        return _is_claimed(self.folder, self.attempt + 1)

    def confirm(self) -> None:
        """Raise Replaced unless this attempt still owns the run. Call it before each commit."""
        self._require_claim()
        if self.run.is_local:  # NFS remembers that a name was missing, until this host changes the folder.
            self.run.write(f"attempts/{self.attempt:06}.fence", b"", sync=False)
        if _is_claimed(self.folder, self.attempt + 1):
            successor = _read_claim(self.folder, self.attempt + 1)
            raise Replaced(
                f"{successor.describe()} has taken over {self.run}, so this job exits without saving."
            )

    @cached_property
    def _stored_claim(self) -> bytes:
        return dump_record(self.claim)

    def _has_claim(self) -> bool:
        with suppress(FileNotFoundError, NotADirectoryError):  # Every write asks, and parsing it is slow.
            return self.folder.read(_claim_name(self.attempt)) == self._stored_claim
        return False

    def _require_claim(self) -> None:
        if self._has_claim():
            return
        # Listing the folder makes NFS forget that the name was missing before this attempt.
        other = newest_claim(self.folder)
        if not self._has_claim():
            since = f" {other.describe()} has started in its place." if other.run_id else ""
            error = ClaimLost(
                f"{self.folder} was deleted or moved while this job was training in it, so this job exits without "
                f"saving.{since} Stop a job with 'hardy stop' before you delete or move its folder."
            )
            self.on_lost(error)
            raise error

    def elect(self, role: str, rank: int) -> bool:
        """Return True to the first rank of this attempt that asks for a role."""
        return self.run.claim(f"attempts/{self.attempt:06}.{role}", str(rank).encode())


def wait_until_unowned(run: Folder, me: Owner, say: Callable[[str], None]) -> int:
    """Return the last attempt's number, or raise if that attempt is alive."""
    if last := _last_attempt(run):
        owner = _read_claim(run, last)

        def explain_wait() -> None:
            lease = format_duration(liveness.LEASE_SECONDS)
            say(f"{owner.describe()} last used {run}. Watching for up to {lease} to see whether it is alive.")

        if liveness.check_owner(run, owner, last, successor=me, on_wait=explain_wait).is_alive:
            raise _in_use(run, last)
    return last


def claim(run: Folder, last: int, me: Owner, inherited: tuple[str, ...] = ()) -> Ownership:
    """Become the attempt after `last`."""
    # Not random, so that a claim whose reply was lost recognises itself on the next try.
    run_id = newest_claim(run).run_id or hashlib.sha256(ascii((run.path, me)).encode()).hexdigest()[:6]
    mine = Claim(**vars(me), run_id=run_id, inherited=inherited)
    if not run.claim(_claim_name(last + 1), dump_record(mine)):
        raise _in_use(run, last + 1)
    with suppress(OSError):
        for folder in (run, run / "checkpoints"):
            folder.remove_drafts()
    return Ownership(run, last + 1, mine)


def newest_claim(run: Folder) -> Claim:
    """The newest claim that is intact, or an empty one."""
    claims = (_read_claim(run, number) for number in range(_last_attempt(run), 0, -1))
    return next((found for found in claims if found.run_id), Claim())


def _last_attempt(run: Folder) -> int:
    stems = (name.removesuffix(".json") for name in (run / "attempts").names())
    last = max((int(stem) for stem in stems if stem.isdigit()), default=0)
    while _is_claimed(run, last + 1):  # The listing may be stale.
        last += 1
    return last


def _is_claimed(run: Folder, attempt: int) -> bool:
    return run.size(_claim_name(attempt)) is not None


def _claim_name(attempt: int) -> str:
    return f"attempts/{attempt:06}.json"


def _read_claim(run: Folder, attempt: int) -> Claim:
    return read_record(Claim, run, _claim_name(attempt)) or Claim()


def _in_use(run: Folder, attempt: int) -> Failed:
    if is_prediction(run):
        return Failed(
            f"{run.parent} is in use: {_read_claim(run, attempt).describe()} is writing to it. "
            "Stop that job with 'hardy stop', or give this one another output folder."
        )
    return Failed(
        f"{run} is in use: {_read_claim(run, attempt).describe()} is training in it. "
        "Stop that job with 'hardy stop', or give this one another trainer.run_dir."
    )
