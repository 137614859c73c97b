"""Skipping training steps, and reverting those skips when they turn out to be a bug."""

from dataclasses import dataclass
from typing import NoReturn

from hardy.data.batch import Drop, Layout
from hardy.distributed.context import RunContext
from hardy.errors import Failed, HardyError, StopTraining
from hardy.faults.skip_log import SkipLog
from hardy.rundir.events import Event, EventKind, notice
from hardy.state.entry import Undo
from hardy.state.registry import Backup, StateRegistry
from hardy.step.budget import SkipBudget
from hardy.step.errors import StepError
from hardy.step.retries import step_event

_LONG_WITHOUT_UPDATE = 100


@dataclass(frozen=True)
class _StreakStart:
    """The run just before a streak of skipped steps."""

    step: int
    lasting_changes: tuple[object, ...]
    backup: Backup


class StepSkips:
    def __init__(
        self, context: RunContext, state: StateRegistry, skip_log: SkipLog, layout: Layout, parts: int
    ) -> None:
        """`parts` is the number of updates per batch."""
        self._peers, self._progress, self._recorder = context.peers, context.progress, context.recorder
        self._state, self._skip_log = state, skip_log
        self._budgets = [SkipBudget("train", context, skip_log, layout) for _ in range(parts)]
        self._streak_start: _StreakStart | None = None
        self._new_bad_samples: set[str] = set()

    @property
    def is_skipping(self) -> bool:
        """Whether the last steps were skipped, and that can still be reverted."""
        return (
            self._streak_start is not None and self._streak_start.lasting_changes == self._lasting_changes()
        )

    def _lasting_changes(self) -> tuple[object, ...]:
        return self._progress.updates, self._progress.epoch, self._progress.validated_step

    def begin(self) -> bool:
        """Start on the next update. Returns False if it is already known to be skipped."""
        progress = self._progress
        budget = self._budgets[progress.part]
        budget.sample_debt, budget.step_debt = progress.sample_debt, progress.step_debt
        return not self._skip_log.is_skipped(progress.step, progress.part)

    def check_drops(self, drops: list[Drop], samples: int) -> Failed | None:
        """Count the samples that a step lacks. Returns the error to stop with if they are too many."""
        budget, step = self._budgets[self._progress.part], self._progress.step
        if drops or budget.sample_debt:
            try:
                self._new_bad_samples = budget.count_drops(drops, samples, (step + 1) * samples)
            except Failed as error:
                self._record_revert(step)
                return error
        return None

    def allows_drops(self, labels: list[str], samples: int) -> bool:
        return self._budgets[self._progress.part].allows(labels, samples, (self._progress.step + 1) * samples)

    def share_quarantines(self, drops: list[Drop]) -> None:
        self._budgets[0].share_quarantines(drops)

    def count_success(self, drops: list[Drop]) -> None:
        """Note in the progress that a step has worked. The caller holds the state lock."""
        budget = self._budgets[self._progress.part]
        budget.count_success()
        self._progress.step_debt = budget.step_debt
        self.count_drops(drops)

    def count_drops(self, drops: list[Drop]) -> None:
        """Note in the progress what `check_drops` has allowed. The caller holds the state lock."""
        progress = self._progress
        progress.sample_debt = self._budgets[progress.part].sample_debt
        if drops:
            progress.skipped_samples += len(drops)
            progress.add_bad_samples("train", self._new_bad_samples)
            progress.mark_inexact("a sample was dropped")

    def decide_to_skip(self, error: StepError) -> None:
        """Record that this update is skipped, or stop the run if that is one skip too many."""
        progress = self._progress
        budget = self._budgets[progress.part]
        if budget.streak == 0 or not self.is_skipping:
            backup = self._state.backup(Undo.SKIPPED_STEPS)
            self._streak_start = _StreakStart(progress.step, self._lasting_changes(), backup)
        try:
            budget.count_skip(error, progress.step + 1)
        except HardyError as too_many:
            self._revert_and_stop(too_many)
        self._recorder.record(
            step_event(EventKind.STEP_SKIPPED, "Skipped", error, "train", progress.step, part=progress.part)
        )
        self._skip_log.skip_step(progress.step, progress.part)
        # No rank may save a state that rests on this decision before the decision is on the disk.
        self._peers.barrier("skipped")

    def count_skip(self) -> None:
        """Note in the progress that a step was skipped. The caller holds the state lock."""
        progress = self._progress
        progress.skipped_steps += 1
        progress.step_debt = self._budgets[progress.part].step_debt
        progress.mark_inexact("a step was skipped")

    def warn_if_nothing_trains(self) -> None:
        if self._progress.step == _LONG_WITHOUT_UPDATE and not self._progress.updates:
            self._recorder.record(
                notice(f"WARNING: none of the first {_LONG_WITHOUT_UPDATE} steps has given a loss.")
            )

    def check_end_of_epoch(self) -> None:
        """Stop if every step so far has failed. A run too short for a long streak must not pass for trained."""
        if self._progress.updates == 0 and self._budgets[0].streak:
            self._revert_and_stop(self._budgets[0].every_step_fails())

    def check_end_of_run(self) -> None:
        """Stop if nothing was trained. Until now, steps without a loss could have been a warm-up."""
        self.check_end_of_epoch()
        progress = self._progress
        if progress.step and not progress.updates and "train/loss_scale" in progress.metrics:
            message = f"WARNING: all {progress.step} steps have overflowed in fp16, so nothing was trained."
            self._recorder.record(notice(message))
        elif progress.step and not progress.updates:
            problem = f"None of the run's {progress.step} steps has given a loss, so nothing was trained."
            raise StopTraining(Failed(f"{problem} Fix training_step, and use another trainer.run_dir."))
        if (streak := max(budget.streak for budget in self._budgets)) > 1:
            message = (
                f"WARNING: the run's last {streak} steps all failed and were skipped. That looks like a bug."
            )
            self._recorder.record(notice(message))

    def _revert_and_stop(self, error: HardyError) -> NoReturn:
        """Go back to before the streak, so that the run is still exact once the bug is fixed."""
        if (start := self._streak_start) is not None and self.is_skipping:
            with self._state.lock:
                start.backup.restore()
            self._record_revert(start.step)
            if self._skip_log.is_skipped(start.step - 1, 0):
                error = type(error)(
                    f"{error}\nThe steps that failed just before step {start.step} stay skipped: a validation or an "
                    "epoch's end came after them. For an exact run, start a new one from an earlier checkpoint."
                )
            elif self._progress.skipped_samples or self._progress.skipped_steps:
                error = type(error)(
                    f"{error}\nWhat was dropped or skipped before step {start.step} stays so. If this bug was the "
                    "cause, start a new run from an earlier checkpoint for an exact result."
                )
        raise StopTraining(error)

    def _record_revert(self, step: int) -> None:
        message = f"The skips from step {step} on were reverted: those batches will be retried."
        self._recorder.record(Event(EventKind.SKIPS_REVERTED, message, rank=0, step=step), quiet=True)
