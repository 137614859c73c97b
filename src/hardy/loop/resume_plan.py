"""Rank 0 reads the run folder, takes it over, and works out where to resume."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from hardy.checkpoint import manifest
from hardy.checkpoint.catalog import Catalog, Listing, Name, locate
from hardy.checkpoint.manifest import Manifest
from hardy.checkpoint.storage_errors import explain_storage_error, retry_io
from hardy.checkpoint.torch_files import is_foreign_file
from hardy.cluster import continues_job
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
from hardy.rundir.event_index import EventIndex
from hardy.rundir.events import Event, RollbackEvent, StartEvent
from hardy.rundir.history import Quarantined, quarantines_in_force, read_attempts, skips_ahead_of
from hardy.rundir.ownership import Claim
from hardy.rundir.status import Owner, is_stop_requested, read_status
from hardy.rundir.storage import Folder, open_folder
from hardy.snapshot.node import Found
from hardy.text import abbreviate


@dataclass(frozen=True)
class ResumePlan:
    """What the run folder says about this attempt. Rank 0 sends it to all ranks."""

    attempt: int = 0
    claim: Claim = field(default_factory=Claim)
    checkpoints: tuple[str, ...] = ()
    """The names to try, newest first. Empty if the run has made no progress worth resuming."""
    has_snapshot: bool = False
    """Whether the snapshot that the ranks hold is to be tried first."""
    is_new_run: bool = False
    """Whether the checkpoints belong to another run, named by `resume_from`. If that is another program's
    file, there are none."""
    layout: Layout | None = None
    updates: int = 0
    is_fresh: bool = True
    """Whether the skips of earlier attempts no longer count."""
    skips_from: int = 0
    """The next two hold the skips that lie ahead of this step."""
    dropped_samples: tuple[DroppedSample, ...] = ()
    skipped_steps: tuple[SkippedStep, ...] = ()
    quarantined: tuple[Quarantined, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    rollbacks: int = 0
    warnings: tuple[str, ...] = ()

    @property
    def restarts(self) -> dict[str, int]:
        return dict(
            Counter(attempt.cause for attempt in self.attempts if attempt.state is not RunState.FINISHED)
        )


def acquire_run(
    run: Folder, config: Config, launcher: LauncherClient, snapshot: Found | None = None
) -> ResumePlan:
    """Become the run's owner. A run that is refused is left exactly as it was."""
    me, timeout = Owner.of_this_process(launcher.id), config.settings.faults.outage_timeout
    try:
        if run.size() is not None:
            raise UsageError(f"trainer.run_dir must be a folder, and {run} is a file.")
        last = retry_io(lambda: ownership.wait_until_unowned(run, me, say), timeout, f"read {run}")
        _refuse_restart_after_final_end(run, launcher)
        retry_io(lambda: _refuse_requeue_after_stop(run), timeout, f"read {run}")
        index = retry_io(lambda: EventIndex(run), timeout, f"read {run}")
        plan = retry_io(lambda: _plan(run, config, last, index, snapshot), timeout, f"read {run}")
        retry_io(run.require_operations, timeout, f"write to {run}")
        inherited = plan.claim.inherited or ()
        owned = retry_io(lambda: ownership.claim(run, last, me, inherited), timeout, f"write to {run}")
    except OSError as error:
        raise explain_storage_error(error, f"The run folder {run} cannot be used") from None
    with suppress(OSError):
        owned.run.write("config.json", json.dumps(config.flat, indent=1).encode(), sync=False)
    index.save(owned.run)
    return replace(plan, attempt=owned.attempt, claim=owned.claim)


def _refuse_restart_after_final_end(run: Folder, launcher: LauncherClient) -> None:
    """Keep torchrun, which ignores exit codes, from restarting a run that has failed or was stopped."""
    status = read_status(run)
    if launcher.is_restart and status is not None and status.launch == launcher.id:
        for kind in (Failed, Stopped):
            if status.state is kind.state:
                raise kind(f"Not starting again, because the run has {status.state}. See: hardy status {run}")


def _refuse_requeue_after_stop(run: Folder) -> None:
    """Obey a `hardy stop` that came while the job was between allocations."""
    status = read_status(run)
    if status is None or status.state not in (RunState.RUNNING, RunState.INTERRUPTED):
        return
    if continues_job(status.owner.job) and status.launch and is_stop_requested(run, status.launch):
        raise Stopped("Stopped by 'hardy stop', while the job was queued. Submit it again to resume.")


def _plan(
    run: Folder, config: Config, last_attempt: int, index: EventIndex, snapshot: Found | None
) -> ResumePlan:
    catalog, settings, status = Catalog(run), config.settings, read_status(run)
    hint = status.checkpoint if status else None
    claim, events = ownership.newest_claim(run), index.key_events()
    if claim.inherited is None:
        claim = replace(claim, inherited=_inherited_ids(catalog.list(hint, claim), claim, events))
    listing = catalog.list(hint, claim)
    names = listing.usable[::-1]
    newest = newest_manifest([catalog.folder(name) for name in names])
    attempts = read_attempts(run, events, last_attempt + 1)
    if not names and listing.set_aside:
        reasons = {str(name): catalog.why_set_aside(name) for name in listing.set_aside}
        raise all_damaged(catalog.root, reasons, is_own=True)
    is_new_run, is_fresh, layout = False, False, saved_layout(newest)
    if snapshot and not _is_current(snapshot, names, claim, attempts):
        snapshot = None
    if snapshot:
        newest = Manifest(snapshot.info.name.step, snapshot.about, {}, {}, {}, [])
        check_changes(newest.about["config"], config.flat, settings)
        layout = saved_layout(newest)
    elif names and (names[0].step > 0 or newest is None):
        if newest is not None:
            check_changes(newest.about.get("config", {}), config.flat, settings)
    else:
        # Nothing has been learnt yet, so anything may change. Only a plain restart keeps what was decided.
        is_fresh = newest is None or not _is_same_run(newest, config) or not attempts or attempts[-1].is_final
        names, layout, newest = [], None if is_fresh else layout, None
    folders = [catalog.folder(name) for name in names]
    if not folders and settings.resume_from:
        is_new_run = True
        folders = [] if is_foreign_file(open_folder(settings.resume_from)) else locate(settings.resume_from)
        layout = saved_layout(newest := newest_manifest(folders))
    last_final = max((attempt.number for attempt in attempts if attempt.is_final), default=0)
    skips_from = snapshot.info.name.step if snapshot else names[0].step if names else 0
    updates = newest.state.get("progress", {}).get("updates", 0) if newest else 0
    dropped, skipped = ([], []) if is_fresh else skips_ahead_of(skips_from, index)
    return ResumePlan(
        claim=claim,
        checkpoints=tuple(folder.name for folder in folders),
        has_snapshot=snapshot is not None,
        is_new_run=is_new_run,
        layout=layout,
        updates=snapshot.updates if snapshot else updates,
        is_fresh=is_fresh,
        skips_from=skips_from,
        dropped_samples=tuple(dropped),
        skipped_steps=tuple(skipped),
        quarantined=() if is_fresh else tuple(quarantines_in_force(index)),
        attempts=tuple(attempts),
        rollbacks=sum(isinstance(event, RollbackEvent) and event.attempt > last_final for event in events),
        warnings=tuple(_warnings(catalog, listing, claim)),
    )


def _is_current(snapshot: Found, checkpoints: list[Name], claim: Claim, attempts: list[Attempt]) -> bool:
    """Whether the snapshot is the newest state of this run. It needs a checkpoint to fall back on."""
    name = snapshot.info.name
    if not checkpoints or name.run_id != claim.run_id:
        return False
    # Within a step, only a rescue is numbered along with the checkpoints.
    is_newest = name >= checkpoints[0] if snapshot.is_rescue else name.step > checkpoints[0].step
    # A node may come back with a snapshot from before the others went on without it, or went back.
    later = [attempt for attempt in attempts if attempt.number > name.attempt]
    is_passed_by = any(a.updates_at_start is not None and a.snapshot != str(name) for a in later)
    return is_newest and not is_passed_by


def _inherited_ids(listing: Listing, claim: Claim, events: list[Event]) -> tuple[str, ...]:
    """The other ids whose checkpoints count as this run's, where no claim has recorded them.

    Checkpoints that were copied without `attempts/` are continued under a new id, so that no name is used
    twice. If an earlier release has done that, its start events name the one that it loaded.
    """
    ids = {name.run_id for name in listing.usable + listing.set_aside + listing.unfinished}
    if claim.run_id in ids:
        loaded = (Name.parse(event.checkpoint or "") for event in events if isinstance(event, StartEvent))
        ids = {name.run_id for name in loaded if name}
    return tuple(sorted(ids - {claim.run_id}))


def _warnings(catalog: Catalog, listing: Listing, claim: Claim) -> Iterator[str]:
    if listing.foreign:
        yield (
            f"WARNING: {catalog.root} holds checkpoints of another run, which are neither loaded nor deleted: "
            f"{abbreviate(listing.foreign)}. To continue from one, name it in trainer.resume_from, with a new "
            "trainer.run_dir."
        )
    if claim.run_id is None and len(ids := sorted({name.run_id for name in listing.usable})) > 1:
        yield (
            f"WARNING: {catalog.root} holds checkpoints of the runs {abbreviate(ids)}, and without attempts/ "
            "nothing says which is this one. The newest was taken. To choose another, name it in "
            "trainer.resume_from, with a new trainer.run_dir."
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
