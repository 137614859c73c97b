"""Keeping count of what is skipped, and saying when it is too much."""

from collections.abc import Sequence
from typing import Any

from hardy.data.batch import Drop, Surroundings
from hardy.errors import Failed
from hardy.faults import budget
from hardy.faults.budget import Causes
from hardy.step.ballot import Objection


class Skips:
    """Every rank feeds it the same merged ballots, so all of them reach the same answer."""

    def __init__(
        self, loader: str, around: Surroundings, sample_debt: float = 0, step_debt: float = 0
    ) -> None:
        self.sample_debt, self.step_debt = sample_debt, step_debt
        self.streak = 0
        self.last_objection: Objection | None = None
        self._loader, self._around = loader, around
        self._fraction = around.limits.max_skipped_fraction
        self._sample_causes, self._step_causes = Causes(), Causes()

    def weigh_drops(self, drops: Sequence[Any], samples: int, samples_in_all: int, sharded: bool) -> set[str]:
        """Returns the samples that failed for the first time. Raises Failed if they are too many."""
        new: set[str] = set()
        for drop in map(Drop._make, drops):
            if drop.quarantined and not sharded:
                self._around.ledger.quarantined.add((self._loader, drop.label))
            if (name := f"{self._loader}:{drop.label}") not in self._around.progress.bad_samples:
                new.add(name)
                self._sample_causes.add(drop.cause, drop.summary, [drop.label])
        debt = budget.settle(self.sample_debt, len(new), samples, self._fraction)
        if new and budget.is_over(debt, samples_in_all, self._fraction, budget.SAMPLE_WINDOW):
            causes = str(self._sample_causes)
            advice = "Mend the data, or raise trainer.faults.max_skipped_fraction."
            if "Could not be batched" in causes.partition("\n")[0]:
                advice = "That is too many to be damaged data. Give the DataLoader a collate_fn that pads or fits them."
            raise Failed(
                f"Stopped at step {self._around.progress.step}: too many samples of the {self._loader} "
                f"loader could not be used.\n{causes}\n  {advice}"
            )
        self.sample_debt = debt
        return new

    def weigh_success(self) -> None:
        self.streak = 0
        if self.step_debt:
            self.step_debt = budget.settle(self.step_debt, 0, 1, self._fraction)

    def weigh_skip(self, objection: Objection, steps_in_all: int) -> None:
        """Raises Failed instead of allowing one skip too many."""
        self.last_objection = objection
        self._step_causes.add(objection.problem.cause, objection.summary, [])
        debt = budget.settle(self.step_debt, 1, 1, self._fraction)
        if self.streak >= budget.LONGEST_STREAK:
            raise self.all_failed()
        if budget.is_over(debt, steps_in_all, self._fraction, budget.STEP_WINDOW):
            raise Failed(
                f"Stopped at step {self._around.progress.step}: too many {self._loader} steps were skipped.\n"
                f"{self._step_causes}\n  Mend the cause, or raise trainer.faults.max_skipped_fraction. "
                f"The last one:\n{objection.problem.story}"
            )
        self.streak, self.step_debt = self.streak + 1, debt

    def all_failed(self) -> Failed:
        assert self.last_objection is not None
        advice = {
            "out of memory": " Lower the batch size, or set trainer.faults.split_on_oom.",
            "bad loss": " Check the data, the loss and the learning rate.",
            "bad gradient": " Check the loss, the precision and the learning rate.",
        }.get(self.last_objection.kind, "")
        return Failed(
            f"Every {self._loader} step fails, so this is a bug and not a bad batch.{advice}\n"
            f"{self.last_objection.problem.story}"
        )

    def record(self, kind: str, what: str, objection: Objection, **details: Any) -> None:
        """The rank that objected speaks for all."""
        around, problem = self._around, objection.problem
        if around.peers.rank == objection.rank:
            details |= {"loader": self._loader, "indices": objection.indices}
            details |= {"cause": problem.cause, "traceback": problem.traceback}
            where = (
                f"step {around.progress.step}" if self._loader == "train" else f"a batch of {self._loader}"
            )
            around.recorder.tell(
                kind, f"{what} {where}: {problem.summary}", durable=kind == "step_skipped", **details
            )
