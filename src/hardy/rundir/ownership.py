"""One live job for each run folder, with neither locks nor clocks.

An attempt owns the run by creating the next numbered file, which only one can do. It has been replaced
as soon as a higher number exists.
"""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from hardy.durations import format_duration
from hardy.errors import Failed
from hardy.rundir import liveness
from hardy.rundir.json_files import dump_record, read_record
from hardy.rundir.status import Owner
from hardy.rundir.storage import Folder


class Replaced(Failed):
    """Another job has taken the run over, so this one must write nothing more."""


@dataclass(frozen=True)
class Claim(Owner):
    """An attempt's file in `attempts/`."""

    run_id: str | None = None


@dataclass(frozen=True)
class Ownership:
    run: Folder
    attempt: int
    run_id: str

    def is_replaced(self) -> bool:
        return self.run.size(_claim_name(self.attempt + 1)) is not None

    def confirm(self) -> None:
        """Raise Replaced if another job has taken over. Call it before each commit."""
        if self.run.is_local:  # NFS remembers that a name was missing, until this host changes the folder.
            self.run.write(f"attempts/{self.attempt:06}.fence", b"", sync=False)
        if self.is_replaced():
            successor = _read_claim(self.run, self.attempt + 1)
            raise Replaced(
                f"{successor.describe()} has taken over {self.run}, so this job exits without saving."
            )

    def elect(self, role: str, rank: int) -> bool:
        """Return True to the first rank of this attempt that asks for a role."""
        return self.run.claim(f"attempts/{self.attempt:06}.{role}", str(rank).encode())


def wait_until_unowned(run: Folder, me: Owner, say: Callable[[str], None]) -> int:
    """Return the last attempt's number, or raise if that attempt is alive."""
    stems = (name.removesuffix(".json") for name in (run / "attempts").names())
    last = max((int(stem) for stem in stems if stem.isdigit()), default=0)
    while Ownership(run, last, "").is_replaced():  # The listing may be stale.
        last += 1
    if last:
        owner = _read_claim(run, last)

        def explain_wait() -> None:
            lease = format_duration(liveness.LEASE_SECONDS)
            say(f"{owner.describe()} last used {run}. Watching for up to {lease} to see whether it is alive.")

        if liveness.check_owner(run, owner, last, successor=me, on_wait=explain_wait).is_alive:
            raise _in_use(run, last)
    return last


def claim(run: Folder, last: int, me: Owner) -> Ownership:
    """Become the attempt after `last`."""
    earlier = (_read_claim(run, number).run_id for number in range(last, 0, -1))
    # Not random, so that a claim whose reply was lost recognises itself on the next try.
    run_id = (
        next(filter(None, earlier), None) or hashlib.sha256(ascii((run.path, me)).encode()).hexdigest()[:6]
    )
    if not run.claim(_claim_name(last + 1), dump_record(Claim(**vars(me), run_id=run_id))):
        raise _in_use(run, last + 1)
    with suppress(OSError):
        for folder in (run, run / "checkpoints"):
            folder.remove_drafts()
    return Ownership(run, last + 1, run_id)


def _claim_name(attempt: int) -> str:
    return f"attempts/{attempt:06}.json"


def _read_claim(run: Folder, attempt: int) -> Claim:
    return read_record(Claim, run, _claim_name(attempt)) or Claim()


def _in_use(run: Folder, attempt: int) -> Failed:
    return Failed(
        f"{run} is in use: {_read_claim(run, attempt).describe()} is training in it. "
        "Stop that job with 'hardy stop', or give this one another trainer.run_dir."
    )
