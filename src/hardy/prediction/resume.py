"""Taking an output folder over, and working out where to go on."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from hardy.checkpoint.storage_errors import explain_storage_error, retry_io
from hardy.config.changes import check_changes
from hardy.distributed.context import RunContext
from hardy.errors import Failed, RunState, StopTraining
from hardy.faults.restarts import most_attempts_without_progress, without_progress
from hardy.loop.owned_run import OwnedRun
from hardy.loop.resume_plan import ResumePlan, acquire_run
from hardy.loop.session import Session
from hardy.prediction.parts import Footer, read_last_footer
from hardy.records import from_json, to_json
from hardy.rundir.event_index import EventIndex
from hardy.rundir.events import Event, EventKind
from hardy.rundir.history import skips_ahead_of
from hardy.rundir.json_files import read_json
from hardy.rundir.status import read_status
from hardy.rundir.storage import Folder
from hardy.text import abbreviate

T = TypeVar("T")
_FIRST_CONFIG = "first-config.json"


def open_output(session: Session, started: float) -> tuple[OwnedRun | None, Footer]:
    """Own the output, and set the progress to its last part's. A finished one is only read, and gives no run."""
    context, progress = session.context, session.context.progress

    def read_footer() -> Footer:
        read = partial(_reading, session, partial(read_last_footer, session.run_dir.parent))
        return from_json(Footer, context.peers.run_on_rank_zero("last part", lambda: to_json(read())))

    def has_finished() -> bool:
        status = _reading(session, partial(read_status, session.run_dir))
        return status is None or status.state is RunState.FINISHED

    if (last := read_footer()).is_last and context.peers.run_on_rank_zero("finished", has_finished):
        return None, last
    run = session.take_over(partial(_claim, session, last.samples), started)
    last = read_footer()  # Until now, another job may have added to it.
    progress.step = progress.updates = progress.cursor = last.samples
    progress.skipped_samples = last.left_out
    stalled = without_progress(run.plan.attempts, last.samples)
    if len(stalled) >= most_attempts_without_progress(context.settings.faults.retries) and not last.is_last:
        problem = f"{len(stalled)} attempts in a row have made no progress. The first ended with:"
        raise StopTraining(Failed(f"{problem}\n{stalled[0].reason}"))
    return run, last


def _claim(session: Session, samples: int) -> ResumePlan:
    folder, config = session.run_dir, session.config
    plan = acquire_run(
        folder, replace(config, settings=replace(config.settings, resume_from=None)), session.launcher
    )
    with suppress(OSError):
        folder.parent.remove_drafts()
    # If it took a person to start this attempt, the samples that were dropped after the last part may be fixed.
    telling = [
        attempt for attempt in plan.attempts if attempt.is_final or attempt.updates_at_start is not None
    ]
    if not telling or telling[-1].is_final:
        return replace(plan, is_fresh=True)
    dropped, _ = _reading(session, lambda: skips_ahead_of(samples, EventIndex(folder)))
    return replace(plan, is_fresh=False, dropped_samples=tuple(dropped))


def _reading(session: Session, read: Callable[[], T]) -> T:
    output = session.run_dir.parent
    try:
        return retry_io(read, session.context.settings.faults.outage_timeout, f"read {output}")
    except OSError as error:
        raise explain_storage_error(error, f"{output} cannot be read") from None


def report_config_changes(context: RunContext, run: Folder, config: Mapping[str, Any], last: Footer) -> None:
    """Warn, and do not refuse: most of a config is about training, and nothing says which keys are not."""
    with suppress(OSError):
        if not last.parts:
            run.write(_FIRST_CONFIG, json.dumps(config, indent=1).encode(), sync=False)
            return
        first = read_json(run, _FIRST_CONFIG) or config
        if changes := check_changes(first, config, replace(context.settings, allow_changes=("*",))):
            message = (
                f"WARNING: the first {last.samples} samples in {run.parent} were predicted with another "
                f"{abbreviate(list(changes))}. If that changes the data or the results, use another output folder."
            )
            context.recorder.record(Event(EventKind.CONFIG_CHANGED, message))
