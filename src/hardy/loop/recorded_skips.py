"""Filling the skip log with what earlier attempts decided about the steps that are still to come."""

from collections.abc import Iterable
from dataclasses import replace

from hardy.checkpoint.storage_errors import explain_storage_error, retry_io
from hardy.faults.skip_log import DroppedSample, SkipLog, SkippedStep, is_lifted
from hardy.loop.owned_run import OwnedRun
from hardy.records import from_json, to_json
from hardy.rundir.event_index import EventIndex
from hardy.rundir.history import skips_ahead_of


class RecordedSkips:
    """The plan has the skips that lie ahead of the newest checkpoint. Older ones are read when they are needed."""

    def __init__(self, run: OwnedRun, data_rank: int) -> None:
        self.log = SkipLog()
        self._context, self._folder, self._data_rank = run.context, run.folder, data_rank
        self._known_from = run.plan.skips_from
        final = (attempt for attempt in reversed(run.plan.attempts) if attempt.is_final)
        self._restarted_at = next((attempt.ended_at_step or 0 for attempt in final), 0)
        self._add(run.plan.dropped_samples, run.plan.skipped_steps)
        for group in run.plan.quarantined:
            if group.common.shard in (None, data_rank):
                for label, step in zip(group.labels, group.steps, strict=True):
                    if not is_lifted(group.common, step, self._restarted_at):
                        self.log.quarantine(group.common.loader, label, step)

    def after_load(self) -> None:
        """Add the skips that an older checkpoint has ahead of it. All ranks call this together."""
        if (step := self._context.progress.step) < self._known_from:
            found = self._context.peers.run_on_rank_zero("earlier skips", lambda: to_json(self._read(step)))
            self._add(*from_json(tuple[list[DroppedSample], list[SkippedStep]], found))
            self._known_from = step

    def _read(self, step: int) -> tuple[list[DroppedSample], list[SkippedStep]]:
        folder, timeout = self._folder, self._context.settings.faults.outage_timeout
        try:
            return retry_io(lambda: skips_ahead_of(step, EventIndex(folder)), timeout, f"read {folder}")
        except OSError as error:
            raise explain_storage_error(error, f"The events in {folder} cannot be read") from None

    def _add(self, drops: Iterable[DroppedSample], steps: Iterable[SkippedStep]) -> None:
        for drop in drops:
            if drop.shard in (None, self._data_rank):
                has_ended = is_lifted(drop, drop.step, self._restarted_at)
                self.log.drop_sample(replace(drop, is_quarantined=False) if has_ended else drop)
        for skipped in steps:
            self.log.skip_step(skipped.step, skipped.part)
