"""Rank 0 reads the run folder, takes it over, and works out where to resume."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

from hardy.checkpoint import manifest
from hardy.checkpoint.catalog import Catalog, locate
from hardy.checkpoint.manifest import Manifest
from hardy.checkpoint.storage_errors import explain_storage_error, retry_io
from hardy.config.changes import check_changes
from hardy.config.loading import Config
from hardy.data.batch import Layout
from hardy.errors import DamagedCheckpoint, Failed, RunState, Stopped, UsageError
from hardy.faults.restarts import Attempt
from hardy.faults.skip_log import DroppedSample, SkippedStep
from hardy.launch.client import LauncherClient
from hardy.records import from_json
from hardy.reporting.console import say
from hardy.rundir import ownership
from hardy.rundir.events import RollbackEvent, read_events
from hardy.rundir.history import read_attempts, skips_in_force
from hardy.rundir.status import Owner, read_status
from hardy.rundir.storage import Folder


@dataclass(frozen=True)
class ResumePlan:
    """What the run folder says about this attempt. Rank 0 sends it to all ranks."""

    attempt: int = 0
    run_id: str = ""
    checkpoints: tuple[str, ...] = ()
    """The names to try, newest first. Empty if the run has made no progress worth resuming."""
    is_new_run: bool = False
    """Whether they belong to another run, named by `resume_from`."""
    layout: Layout | None = None
    updates: int = 0
    is_fresh: bool = True
    """Whether the skips of earlier attempts no longer count."""
    dropped_samples: tuple[DroppedSample, ...] = ()
    skipped_steps: tuple[SkippedStep, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    rollbacks: int = 0

    @property
    def restarts(self) -> dict[str, int]:
        return dict(
            Counter(attempt.cause for attempt in self.attempts if attempt.state is not RunState.FINISHED)
        )


def acquire_run(run: Folder, config: Config, launcher: LauncherClient) -> ResumePlan:
    """Become the run's owner. A run that is refused is left exactly as it was."""
    me, timeout = Owner.of_this_process(launcher.id), config.settings.faults.outage_timeout
    try:
        if run.size() is not None:
            raise UsageError(f"trainer.run_dir must be a folder, and {run} is a file.")
        last = retry_io(lambda: ownership.wait_until_unowned(run, me, say), timeout, f"read {run}")
        _refuse_restart_after_final_end(run, launcher)
        plan = retry_io(lambda: _plan(run, config, last), timeout, f"read {run}")
        owned = retry_io(lambda: ownership.claim(run, last, me), timeout, f"write to {run}")
    except OSError as error:
        raise explain_storage_error(error, f"The run folder {run} cannot be used") from None
    with suppress(OSError):
        run.write("config.json", json.dumps(config.flat, indent=1).encode(), sync=False)
    return replace(plan, attempt=owned.attempt, run_id=owned.run_id)


def _refuse_restart_after_final_end(run: Folder, launcher: LauncherClient) -> None:
    """Keep torchrun, which ignores exit codes, from restarting a run that has failed or was stopped."""
    status = read_status(run)
    if launcher.is_restart and status is not None and status.launch == launcher.id:
        for kind in (Failed, Stopped):
            if status.state is kind.state:
                raise kind(f"Not starting again, because the run has {status.state}. See: hardy status {run}")


def _plan(run: Folder, config: Config, last_attempt: int) -> ResumePlan:
    catalog, settings, status = Catalog(run), config.settings, read_status(run)
    listing = catalog.list(status.checkpoint if status else None)
    names = listing.usable[::-1]
    newest = newest_manifest([catalog.folder(name) for name in names])
    events = read_events(run)
    attempts = read_attempts(run, events, last_attempt + 1)
    if not names and listing.set_aside:
        reasons = {str(name): catalog.why_set_aside(name) for name in listing.set_aside}
        raise all_damaged(catalog.root, reasons, is_own=True)
    is_new_run, is_fresh, layout = False, False, saved_layout(newest)
    if names and (names[0].step > 0 or newest is None):
        if newest is not None:
            check_changes(newest.about.get("config", {}), config.flat, settings)
    else:
        # Nothing has been learnt yet, so anything may change. Only a plain restart keeps what was decided.
        is_fresh = newest is None or not _is_same_run(newest, config) or not attempts or attempts[-1].is_final
        names, layout, newest = [], None if is_fresh else layout, None
    folders = [catalog.folder(name) for name in names]
    if not folders and settings.resume_from:
        folders, is_new_run = locate(settings.resume_from), True
        layout = saved_layout(newest := newest_manifest(folders))
    last_final = max((attempt.number for attempt in attempts if attempt.is_final), default=0)
    dropped, skipped = skips_in_force([] if is_fresh else events)
    return ResumePlan(
        checkpoints=tuple(folder.name for folder in folders),
        is_new_run=is_new_run,
        layout=layout,
        updates=newest.state.get("progress", {}).get("updates", 0) if newest else 0,
        is_fresh=is_fresh,
        dropped_samples=tuple(dropped),
        skipped_steps=tuple(skipped),
        attempts=tuple(attempts),
        rollbacks=sum(isinstance(event, RollbackEvent) and event.attempt > last_final for event in events),
    )


def _is_same_run(saved: Manifest, config: Config) -> bool:
    try:
        return not check_changes(saved.about.get("config", {}), config.flat, config.settings)
    except UsageError:
        return False


def newest_manifest(folders: list[Folder]) -> Manifest | None:
    for folder in folders:
        with suppress(DamagedCheckpoint):
            return manifest.read(folder)
    return None


def saved_layout(saved: Manifest | None) -> Layout | None:
    with suppress(TypeError, ValueError, KeyError):
        return from_json(Layout, saved.about["layout"]) if saved else None
    return None


def all_damaged(root: Folder, reasons: dict[str, str], *, is_own: bool) -> Failed:
    lines = "".join(f"\n  {name}: {why}" for name, why in reasons.items())
    if not is_own:
        advice = "Name another checkpoint; 'hardy verify' lists them."
        return Failed(f"The requested checkpoint in {root} is damaged.{lines}\n  {advice}")
    return Failed(
        f"No checkpoint in {root} can be loaded. Nothing has been deleted.{lines}\n"
        "  Restore one from a backup, or use another trainer.run_dir to start from scratch."
    )
