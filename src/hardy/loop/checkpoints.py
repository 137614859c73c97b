"""When the loop saves, and when it takes a snapshot."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hardy.checkpoint.saver import BadWeights, Saver
from hardy.checkpoint.schedule import SaveReason
from hardy.distributed.context import RunContext
from hardy.errors import StopTraining, StopWithoutSaving
from hardy.loop.data_check import DataCheck
from hardy.loop.epoch_hooks import EpochHooks
from hardy.loop.rollback import Rollback
from hardy.loop.step_monitor import StepMonitor
from hardy.loop.unsaved_warnings import UnsavedWarnings
from hardy.snapshot.periodic import PeriodicSnapshots
from hardy.step.metrics import StepMetrics
from hardy.step.skips import StepSkips
from hardy.step.vote import StepReport


class Checkpoints:
    def __init__(
        self,
        context: RunContext,
        saver: Saver,
        snapshots: PeriodicSnapshots,
        *,
        monitor: StepMonitor,
        skips: StepSkips,
        metrics: StepMetrics,
        rollback: Rollback,
        unsaved: UnsavedWarnings,
        data: DataCheck,
    ) -> None:
        self._progress, self._milestones = context.progress, context.settings.checkpoint.milestone_steps
        self._saver, self._monitor, self._skips = saver, monitor, skips
        self._metrics, self._rollback, self._unsaved = metrics, rollback, unsaved
        self._data, self._snapshots = data, snapshots

    def save(self, why: SaveReason) -> None:
        """Start a save in the background."""
        self._unsaved.after_steps()
        self._metrics.flush_late()  # A resumed run does not redo this step.
        if why in (SaveReason.STEPS, SaveReason.TIME, SaveReason.BEST):
            self._data.prepare_save()
        self._saver.save(why)
        self._rollback.reload_if_replicas_differ()

    def save_if_due(self, report: StepReport) -> None:
        progress = self._progress
        if progress.step <= 2:  # A crash may come before the first save.
            self._unsaved.after_steps()
        # While the loss is high or steps are being skipped, the run may yet have to go back.
        may_go_back = (
            progress.spike_start is not None or self._skips.is_skipping or self._monitor.is_skip_unconfirmed()
        )
        if not may_go_back or (self._milestones and progress.step % self._milestones == 0):
            if self._saver.is_due_by_steps():
                self.save(SaveReason.STEPS)
            elif report.save_due_or_failed and self._saver.is_due_by_time():
                self.save(SaveReason.TIME)
        if report.snapshot_due and not (may_go_back or self._saver.is_writing_one_to_keep()):
            self._snapshots.take(self._prepare_snapshot)

    def _prepare_snapshot(self) -> None:
        self._metrics.flush_late()
        self._data.prepare_save()

    def save_if_step_may_crash(self) -> None:
        """Save before a step that has killed an attempt, so that another death there loses nothing else."""
        if self._monitor.needs_precaution() and not self._monitor.is_skip_unconfirmed():
            self._saver.save_and_wait(SaveReason.PRECAUTION)

    def save_before_validation(self) -> None:
        if self._monitor.is_skip_unconfirmed() or self._skips.is_skipping:
            return
        if self._monitor.keeps_dying:  # The validation may be why.
            self._saver.save_and_wait(SaveReason.PRECAUTION)
        elif self._progress.validation_changes_weights:  # Nothing can be saved until it is over.
            self.save(SaveReason.PRECAUTION)

    def save_last(self, hooks: EpochHooks) -> None:
        """Call `on_fit_end`, and save the finished run."""
        if not self._progress.ended:
            if hooks.has_end_hook:  # If it raises, no step is lost.
                self._saver.save_and_wait(SaveReason.LAST)
            hooks.end_fit()
        self._saver.save_and_wait(SaveReason.LAST, must_succeed=True)
        self._rollback.reload_if_replicas_differ()

    @contextmanager
    def saving_on_stop(self) -> Iterator[None]:
        try:
            yield
        except StopWithoutSaving:
            raise
        except StopTraining:
            self._metrics.flush_late()
            with suppress(BadWeights, StopWithoutSaving):  # The reason for stopping is the one to report.
                self._saver.save_and_wait(SaveReason.STOP)
            raise
