"""Counting one loader's skipped samples and steps against the skip budget."""

from collections.abc import Sequence

from hardy.data.batch import Drop
from hardy.distributed.context import RunContext
from hardy.errors import Failed
from hardy.faults import budget
from hardy.faults.budget import SkipCauses
from hardy.faults.failures import ErrorKind, Failure
from hardy.faults.skip_log import SkipLog

_ADVICE = {
    ErrorKind.OUT_OF_MEMORY: " Lower the batch size.",
    ErrorKind.NONFINITE_LOSS: " Check the data, the loss and the learning rate.",
    ErrorKind.NONFINITE_GRADIENT: " Check the loss, the precision and the learning rate.",
}


class SkipBudget:
    """One loader's skips. Every rank gives it the same merged reports, so all reach the same answer."""

    def __init__(self, loader: str, context: RunContext, skip_log: SkipLog) -> None:
        self.sample_debt = self.step_debt = 0.0
        self.streak = 0
        """Steps skipped in a row."""
        self._last_failure: Failure | None = None
        self._loader, self._progress, self._skip_log = loader, context.progress, skip_log
        self._fraction = context.settings.faults.max_skipped_fraction
        self._could_split = loader == "train" and not context.settings.faults.split_on_oom
        self._sample_causes, self._step_causes = SkipCauses(), SkipCauses()

    def count_drops(
        self, drops: Sequence[Drop], samples: int, samples_in_all: int, sharded: bool
    ) -> set[str]:
        """Return the samples that failed for the first time. Raises Failed if they are too many."""
        new: set[str] = set()
        for drop in drops:
            if drop.is_quarantined and not sharded:
                self._skip_log.quarantined.add((self._loader, drop.label))
            if (name := f"{self._loader}:{drop.label}") not in self._progress.bad_samples:
                new.add(name)
                self._sample_causes.add(drop.failure, [drop.label])
        debt = budget.next_debt(self.sample_debt, len(new), samples, self._fraction)
        if new and budget.is_over(debt, samples_in_all, self._fraction, budget.SAMPLE_WINDOW):
            advice = "Fix the data, or raise trainer.faults.max_skipped_fraction."
            if self._sample_causes.commonest_kind is ErrorKind.UNBATCHABLE:
                advice = (
                    "That is too many to be damaged data. Give the DataLoader a collate_fn that pads them."
                )
            raise Failed(
                f"Stopped at step {self._progress.step}: too many samples of the {self._loader} "
                f"loader could not be used.\n{self._sample_causes}\n  {advice}"
            )
        self.sample_debt = debt
        return new

    def count_success(self) -> None:
        self.streak = 0
        if self.step_debt:
            self.step_debt = budget.next_debt(self.step_debt, 0, 1, self._fraction)

    def count_skip(self, failure: Failure, steps_in_all: int) -> None:
        """Count a skipped step, or raise Failed if it is one too many."""
        self._last_failure = failure
        self._step_causes.add(failure)
        debt = budget.next_debt(self.step_debt, 1, 1, self._fraction)
        if self.streak >= budget.LONGEST_STREAK:
            raise self.every_step_fails()
        if budget.is_over(debt, steps_in_all, self._fraction, budget.STEP_WINDOW):
            raise Failed(
                f"Stopped at step {self._progress.step}: too many {self._loader} steps were skipped.\n"
                f"{self._step_causes}\n  Fix the cause, or raise trainer.faults.max_skipped_fraction. "
                f"The last error:\n{failure.full_text}"
            )
        self.streak, self.step_debt = self.streak + 1, debt

    def every_step_fails(self) -> Failed:
        failure = self._last_failure
        assert failure is not None
        advice = _ADVICE.get(failure.kind, "")
        if failure.kind is ErrorKind.OUT_OF_MEMORY and self._could_split:
            advice += " Or set trainer.faults.split_on_oom."
        return Failed(
            f"Every {self._loader} step fails, so this is a bug and not a bad batch.{advice}\n{failure.full_text}"
        )
