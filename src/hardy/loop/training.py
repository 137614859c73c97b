"""The training loop."""

from dataclasses import dataclass

from hardy.checkpoint.schedule import SaveReason
from hardy.distributed.context import RunContext
from hardy.errors import StopTraining
from hardy.loop.checkpoints import Checkpoints
from hardy.loop.data_check import DataCheck
from hardy.loop.epoch_hooks import EpochHooks
from hardy.loop.limits import is_complete
from hardy.loop.read_ahead import ReadAhead
from hardy.loop.rollback import Rollback
from hardy.loop.step_monitor import StepMonitor
from hardy.loop.validation import Validation
from hardy.step.metrics import StepMetrics
from hardy.step.skips import StepSkips
from hardy.step.stepper import Stepper
from hardy.step.vote import StepReport, Vote


@dataclass(frozen=True)
class TrainingLoop:
    """The loop. Every decision comes from the progress alone, so it can be entered at any saved point."""

    context: RunContext
    batches: ReadAhead
    data: DataCheck
    stepper: Stepper
    monitor: StepMonitor
    skips: StepSkips
    metrics: StepMetrics
    hooks: EpochHooks
    validation: Validation
    checkpoints: Checkpoints
    rollback: Rollback
    vote: Vote

    def run(self) -> None:
        try:
            self._run()
        finally:
            self.hooks.tear_down()

    def _run(self) -> None:
        while True:  # Again after each rollback.
            with self.rollback.handling_bad_state(), self.checkpoints.saving_on_stop():
                self.checkpoints.save(SaveReason.START)
                if not is_complete(self.context.progress, self.context.settings):
                    self.data.check_before_training()
                self._after_step(self.vote(StepReport()))
                self._run_epochs()
                self.skips.check_end_of_run()
                self.metrics.flush_late()
                self.validation.run_last()
                self.checkpoints.save_last(self.hooks)
                return

    def _run_epochs(self) -> None:
        progress, settings = self.context.progress, self.context.settings
        while progress.epoch_started or not is_complete(progress, settings):
            self.hooks.start_epoch()
            with self.batches.rest_of_epoch() as batches:
                for batch in batches:
                    if is_complete(progress, settings):
                        return
                    self.checkpoints.save_if_step_may_crash()
                    report = self.monitor.run_step(self.stepper, batch)
                    self.data.check_step(progress.step - 1)
                    self._after_step(report)
                    if is_complete(progress, settings):
                        self.data.prepare_save()
            self.hooks.require_batches()
            self.skips.check_end_of_epoch()
            self.validation.run_after_epoch()
            self.hooks.end_epoch()
            if (stop := self.vote(StepReport()).stop) and not is_complete(progress, settings):
                raise StopTraining(stop)

    def _after_step(self, report: StepReport) -> None:
        self.rollback.check_step()
        if report.stop:
            self.data.prepare_save()
            raise StopTraining(report.stop)
        self.validation.run_if_due()
        self.checkpoints.save_if_due(report)
