"""One live job for each run folder, with neither locks nor clocks.

An attempt owns the run by creating the next numbered file, which only one can do. It has been replaced
as soon as a higher number exists.
"""

import hashlib
import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from hardy.errors import Failed
from hardy.process import scheduler
from hardy.record.history import read_json
from hardy.record.liveness import is_alive, this_process
from hardy.record.progress_bar import say
from hardy.storage import Folder
from hardy.text import span

LEASE_SECONDS = 30.0
"""An owner that cannot be examined is dead once its status has stood still for this long."""


class Replaced(Failed):
    """This job must write nothing more."""


@dataclass(frozen=True)
class Ownership:
    run: Folder
    attempt: int
    run_id: str

    def is_replaced(self) -> bool:
        return self.run.size(f"attempts/{self.attempt + 1:06}.json") is not None

    def confirm(self) -> None:
        """Before a commit."""
        if self.run.is_local:  # NFS remembers that a name was missing, until this host changes the folder.
            self.run.write(f"attempts/{self.attempt:06}.fence", b"", sync=False)
        if self.is_replaced():
            successor = read_json(self.run, f"attempts/{self.attempt + 1:06}.json")
            raise Replaced(
                f"{_describe(successor)} has taken over {self.run}, so this job ends without saving."
            )

    def elect(self, office: str, rank: int) -> bool:
        """True for the first rank of this attempt to ask."""
        return self.run.claim(f"attempts/{self.attempt:06}.{office}", str(rank).encode())


def identity(launch: str) -> dict[str, Any]:
    job = scheduler.current_job()
    rendezvous = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    return this_process() | {
        "job": job and job.id,
        "scheduler": job and job.scheduler,
        "launch": launch,
        "rendezvous": None if rendezvous in ("none", "") else rendezvous,
    }


def wait_for_vacancy(run: Folder, me: dict[str, Any]) -> int:
    """Returns the last attempt's number, or raises if that attempt is alive."""
    numbers = [
        int(name[:-5])
        for name in (run / "attempts").names()
        if name.endswith(".json") and name[:-5].isdigit()
    ]
    last = max(numbers, default=0)
    while Ownership(run, last, "").is_replaced():  # The listing may be stale.
        last += 1
    if last and _is_live(run, last, me):
        raise _refusal(run, last)
    return last


def claim(run: Folder, last: int, me: dict[str, Any]) -> Ownership:
    earlier = (read_json(run, f"attempts/{number:06}.json").get("run_id") for number in range(last, 0, -1))
    # Not random, so that a claim whose reply was lost recognises itself on the next try.
    run_id = (
        next(filter(None, earlier), None) or hashlib.sha256(ascii((run.path, me)).encode()).hexdigest()[:6]
    )
    if not run.claim(f"attempts/{last + 1:06}.json", json.dumps(me | {"run_id": run_id}).encode()):
        raise _refusal(run, last + 1)
    with suppress(OSError):
        for folder in (run, run / "checkpoints"):
            folder.remove_drafts()
    return Ownership(run, last + 1, run_id)


def _refusal(run: Folder, attempt: int) -> Failed:
    return Failed(
        f"{run} is in use: {_describe(read_json(run, f'attempts/{attempt:06}.json'))} is training in it. "
        "Stop that job with 'hardy stop', or give this one another trainer.run_dir."
    )


def _describe(owner: dict[str, Any]) -> str:
    job = f" (job {owner['job']})" if owner.get("job") else ""
    return f"Process {owner['pid']} on {owner['host']}{job}" if "pid" in owner else "Another job"


def _is_live(run: Folder, attempt: int, me: dict[str, Any]) -> bool:
    def look() -> tuple[dict[str, Any], bool | None, object]:
        owner, status = read_json(run, f"attempts/{attempt:06}.json"), read_json(run, "status.json")
        if status.get("attempt") == attempt and status.get("state") != "running":
            return owner, False, None
        return owner, _verdict(owner, me), (status.get("attempt"), status.get("beat"))

    owner, is_live, first_beat = look()
    if is_live is None and owner.get("job") and scheduler.job_has_ended(owner["scheduler"], owner["job"]):
        return False
    if is_live is None:
        say(
            f"{_describe(owner)} was last in {run}. Watching for up to {span(LEASE_SECONDS)} whether it is alive."
        )
    for _ in range(int(LEASE_SECONDS / 0.25)):
        if is_live is not None:
            break
        time.sleep(0.25)
        _, is_live, beat = look()
        is_live = True if is_live is None and beat != first_beat else is_live
    return bool(is_live)


def _verdict(owner: dict[str, Any], me: dict[str, Any]) -> bool | None:
    def is_same(key: str) -> bool:
        return me[key] is not None and owner.get(key) == me[key]

    if is_same("launch"):  # A launcher starts an attempt only when it has given up the last.
        return False
    if (alive := is_alive(owner)) is not None:
        return alive
    job = scheduler.current_job()
    return False if is_same("rendezvous") or (job and job.requeued and is_same("job")) else None
