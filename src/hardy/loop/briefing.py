"""Rank 0 reads the run folder, takes it over, and tells the other ranks what it found."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from hardy.checkpoint import manifest, ownership
from hardy.checkpoint.catalog import Catalog, locate
from hardy.checkpoint.manifest import Damaged, Manifest
from hardy.checkpoint.retrying import persist
from hardy.config.changes import check_changes
from hardy.config.loading import Config
from hardy.data.batch import Layout
from hardy.errors import Failed, HardyError, Interrupted, Stopped, UsageError
from hardy.faults.ledger import standing_decisions
from hardy.faults.verdicts import is_permanent
from hardy.process.launcher import Launcher
from hardy.record.history import Attempt, read_attempts, read_events, read_json
from hardy.storage import Folder

_DECISION_FIELDS = ("kind", "step", "loader", "part", "shard", "pass", "position", "cause", "summary")


@dataclass(frozen=True)
class Briefing:
    attempt: int = 0
    run_id: str = ""
    checkpoints: tuple[str, ...] = ()
    """The names to try, newest first. None if the run has made no progress worth resuming."""
    is_foreign: bool = False
    """Whether they belong to another run."""
    layout: Layout | None = None
    updates: int = 0
    is_fresh: bool = True
    """Whether the decisions of earlier attempts are void."""
    decisions: tuple[dict[str, Any], ...] = ()
    attempts: tuple[Attempt, ...] = ()
    rollbacks: int = 0

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Briefing":
        layout = fields["layout"] and Layout(**fields["layout"])
        return replace(cls(**fields), layout=layout, attempts=tuple(Attempt(**a) for a in fields["attempts"]))

    @property
    def restarts(self) -> dict[str, int]:
        return dict(Counter(attempt.cause for attempt in self.attempts if attempt.state != "finished"))


def take_over(run: Folder, config: Config, launcher: Launcher) -> dict[str, Any]:
    """A run that is refused is left exactly as it was."""
    me, patience = ownership.identity(launcher.id), config.settings.faults.outage_timeout
    try:
        if run.size() is not None:
            raise UsageError(f"trainer.run_dir must be a folder, and {run} is a file.")
        last = persist(lambda: ownership.wait_for_vacancy(run, me), patience, f"read {run}")
        _refuse_blind_restart(run, launcher)
        found = persist(lambda: _survey(run, config, last), patience, f"read {run}")
        owned = persist(lambda: ownership.claim(run, last, me), patience, f"write to {run}")
    except OSError as error:
        raise storage_ending(error, f"The run folder {run} cannot be used") from None
    with suppress(OSError):
        run.write("config.json", json.dumps(config.flat, indent=1).encode(), sync=False)
    return asdict(found) | {"attempt": owned.attempt, "run_id": owned.run_id}


def storage_ending(error: OSError, what: str) -> HardyError:
    if is_permanent(error):
        return Failed(f"{what}: {error}. Check the path, the permissions and the free space.")
    return Interrupted(f"{what}: {error}. Run it again when the storage is back.")


def _refuse_blind_restart(run: Folder, launcher: Launcher) -> None:
    """torchrun restarts whatever the exit code was."""
    status = read_json(run, "status.json")
    if (
        launcher.is_restart
        and status.get("launch") == launcher.id
        and status["state"] in ("failed", "stopped")
    ):
        kind = Failed if status["state"] == "failed" else Stopped
        raise kind(f"Not starting again, because the run has {status['state']}. See: hardy status {run}")


def _survey(run: Folder, config: Config, last: int) -> Briefing:
    catalog, settings = Catalog(run), config.settings
    listing = catalog.list(read_json(run, "status.json").get("checkpoint"))
    names = listing.usable[::-1]
    newest = newest_manifest([catalog.folder(name) for name in names])
    events = read_events(run)
    attempts = read_attempts(run, events, last + 1)
    if not names and listing.set_aside:
        raise all_damaged(
            catalog.root, {str(name): catalog.why_set_aside(name) for name in listing.set_aside}
        )
    is_foreign, is_fresh, layout = False, False, saved_layout(newest)
    if names and (names[0].step > 0 or newest is None):
        if newest is not None:
            check_changes(newest.about.get("config", {}), config.flat, settings)
    else:
        # Nothing has been learnt yet, so anything may change. Only a plain restart keeps what was decided.
        is_fresh = (
            newest is None or not _is_same_run(newest, config) or attempts[-1:] == [] or attempts[-1].is_final
        )
        names, layout, newest = [], None if is_fresh else layout, None
    folders = [catalog.folder(name) for name in names]
    if not folders and settings.resume_from:
        folders, is_foreign = locate(settings.resume_from), True
        layout = saved_layout(newest := newest_manifest(folders))
    since_end = max((attempt.number for attempt in attempts if attempt.is_final), default=0)
    decisions = [] if is_fresh else standing_decisions(events)
    return Briefing(
        checkpoints=tuple(folder.name for folder in folders),
        is_foreign=is_foreign,
        layout=layout,
        updates=newest.state.get("progress", {}).get("updates", 0) if newest else 0,
        is_fresh=is_fresh,
        decisions=tuple(
            {key: d.get(key) for key in _DECISION_FIELDS} | {"indices": d["indices"][:1]} for d in decisions
        ),
        attempts=tuple(attempts),
        rollbacks=sum(event["kind"] == "rollback" and event["attempt"] > since_end for event in events),
    )


def _is_same_run(saved: Manifest, config: Config) -> bool:
    try:
        return not check_changes(saved.about.get("config", {}), config.flat, config.settings)
    except UsageError:
        return False


def newest_manifest(folders: list[Folder]) -> Manifest | None:
    for folder in folders:
        with suppress(Damaged):
            return manifest.read(folder)
    return None


def saved_layout(saved: Manifest | None) -> Layout | None:
    with suppress(TypeError, KeyError):
        return Layout(**saved.about["layout"]) if saved else None
    return None


def all_damaged(root: Folder, reasons: dict[str, str]) -> Failed:
    lines = "".join(f"\n  {name}: {why}" for name, why in reasons.items())
    return Failed(
        f"No checkpoint in {root} can be loaded. Nothing has been deleted.{lines}\n"
        "  Restore one from a backup, or use another trainer.run_dir to start afresh."
    )
