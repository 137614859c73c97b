"""Counting one loader's skipped samples and steps against the skip budget."""

import copy
from collections.abc import Sequence

from hardy.data.batch import Drop, Layout
from hardy.distributed.context import RunContext
from hardy.errors import Failed, HardyError, Interrupted
from hardy.faults import budget
from hardy.faults.budget import SkipCauses
from hardy.faults.classification import Origin
from hardy.faults.failures import ErrorKind
from hardy.faults.skip_log import SkipLog
from hardy.sample_sets import SampleSet
from hardy.step.errors import StepError

_ADVICE = {
    ErrorKind.OUT_OF_MEMORY: " Lower the batch size.",
    ErrorKind.NONFINITE_LOSS: " Check the data, the loss and the learning rate.",
    ErrorKind.NONFINITE_GRADIENT: " Check the loss, the precision and the learning rate.",
}


class SkipBudget:
    """One loader's skips. Every rank gives it the same merged reports, so all reach the same answer."""

    def __init__(self, loader: str, context: RunContext, skip_log: SkipLog, layout: Layout) -> None:
        self.sample_debt = self.step_debt = 0.0
        self.streak = 0
        """Steps skipped in a row."""
        self._last_error: StepError | None = None
        self._layout = layout
        self._bad: SampleSet | None = None
        """This loader's bad samples, with those of a validation that is under way. Made when it is first needed."""
        self._loader, self._progress, self._skip_log = loader, context.progress, skip_log
        self._fraction = context.settings.faults.max_skipped_fraction
        self._could_split = loader == "train" and not context.settings.faults.split_on_oom
        self._sample_causes, self._step_causes = SkipCauses(), SkipCauses()

    def share_quarantines(self, drops: Sequence[Drop]) -> None:
        """Any rank may get the sample next time."""
        for drop in drops:
            if drop.is_quarantined and not self._layout.sharded:
                self._skip_log.quarantine(self._loader, drop.label, self._progress.step)

    def allows(self, labels: Sequence[str], samples: int, samples_in_all: int) -> bool:
        """Whether these samples could be dropped from a batch of `samples`."""
        new = self._new_among(labels)
        return not new or not self._is_over(self._debt_with(new, samples), samples_in_all)

    def _new_among(self, labels: Sequence[str]) -> set[str]:
        known = self._progress.bad_samples.get(self._loader, ())
        return {label for label in labels if label not in known}

    def _debt_with(self, new: set[str], samples: int) -> float:
        charged = len(new)
        if new and (size := self._layout.dataset_size):
            charged = budget.count_faults(new, self._known(), self._fraction * size)
        return budget.next_debt(self.sample_debt, charged, samples, self._fraction)

    def _known(self) -> SampleSet:
        if self._bad is None:
            self._bad = copy.deepcopy(self._progress.bad_samples.get(self._loader, SampleSet()))
        return self._bad

    def _is_over(self, debt: float, samples_in_all: int) -> bool:
        return budget.is_over(debt, samples_in_all, self._fraction, budget.SAMPLE_WINDOW)

    def count_drops(self, drops: Sequence[Drop], samples: int, samples_in_all: int) -> set[str]:
        """Return the samples that failed for the first time. Raises Failed if they are too many."""
        self.share_quarantines(drops)
        new = self._new_among([drop.label for drop in drops])
        for drop in drops:
            if drop.label in new:
                self._sample_causes.add(drop.failure, [drop.label])
        debt = self._debt_with(new, samples)
        if new and self._is_over(debt, samples_in_all):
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
        if new:
            self._known().update(new)
        return new

    def count_success(self) -> None:
        self.streak = 0
        if self.step_debt:
            self.step_debt = budget.next_debt(self.step_debt, 0, 1, self._fraction)

    def count_skip(self, error: StepError, steps_in_all: int) -> None:
        """Count a skipped step, or raise if it is one too many."""
        self._last_error, failure = error, error.failure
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

    def every_step_fails(self) -> HardyError:
        assert self._last_error is not None
        failure = self._last_error.failure
        if self._last_error.origin is Origin.IO:
            return Interrupted(
                f"Every {self._loader} step fails with an I/O error. Run it again when that has passed, or raise "
                f"trainer.faults.outage_timeout.\n{failure.full_text}"
            )
        advice = _ADVICE.get(failure.kind, "")
        if failure.kind is ErrorKind.OUT_OF_MEMORY and self._could_split:
            advice += " Or set trainer.faults.split_on_oom."
        return Failed(
            f"One {self._loader} step after another fails, so this is a bug and not a bad batch.{advice}\n"
            f"{failure.full_text}"
        )
