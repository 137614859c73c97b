"""The loop."""

from contextlib import closing, suppress

from hardy.checkpoint.saver import BadWeights, CannotSave, Saver
from hardy.data.batch import Feed
from hardy.errors import UsageError, unpack
from hardy.faults.spikes import spiked_steps
from hardy.loop.boundaries import Boundaries
from hardy.loop.guard import Guard
from hardy.loop.rollback import Rollback
from hardy.process.peers import Halt
from hardy.step.ballot import Ballot
from hardy.step.stepper import Stepper
from hardy.step.transaction import Tools


class _StateReplaced(Exception):
    """A checkpoint has been loaded, so the loop must find its place again."""


class Loop:
    """Every decision comes from the progress alone, so the loop can be entered at any saved point."""

    def __init__(
        self,
        feed: Feed,
        stepper: Stepper,
        boundaries: Boundaries,
        saver: Saver,
        rollback: Rollback,
        guard: Guard,
        tools: Tools,
    ) -> None:
        self._feed, self._stepper, self._boundaries = feed, stepper, boundaries
        self._saver, self._rollback, self._guard = saver, rollback, guard
        self._settings, self._progress, self._vote = tools.settings, tools.around.progress, tools.vote

    def run(self) -> None:
        while True:
            try:
                return self._run_or_save()
            except BadWeights as bad:
                self._rollback.after(bad)
            except _StateReplaced:
                pass

    def _run_or_save(self) -> None:
        try:
            self._train()
            self._finish()
        except CannotSave:
            raise
        except Halt:
            self._stepper.read_late_logs()
            with suppress(BadWeights, CannotSave):  # The reason for stopping is the one to report.
                self._saver.save_and_wait("stop")
            raise

    def _train(self) -> None:
        progress = self._progress
        self._save("start")
        self._after_step(self._vote(Ballot()))
        while progress.epoch_started or not self.is_complete():
            if not progress.epoch_started:
                self._boundaries.start_epoch()
            with closing(self._feed.batches(progress.epoch, progress.cursor)) as batches:
                for batch in batches:
                    if self.is_complete():
                        return
                    if self._guard.wants_save_first():
                        self._saver.save_and_wait("caution")
                    self._after_step(self._guard.run_step(batch))
            self._end_epoch()

    def is_complete(self) -> bool:
        settings, progress = self._settings, self._progress
        limits = (
            (settings.max_steps, progress.step),
            (settings.max_epochs, progress.epoch),
            (settings.early_stopping.patience, progress.stale_validations),
        )
        return any(limit is not None and count >= limit for limit, count in limits)

    def _after_step(self, ballot: Ballot) -> None:
        progress, every = self._progress, self._settings.validation.every_steps
        milestones = self._settings.checkpoint.milestone_steps
        if progress.step == 2:  # A crash may come before the first save.
            self._boundaries.unsaved.after_steps()
        if progress.step <= self._rollback.watch_until:
            self._rollback.check_weights()
        if steps := spiked_steps(progress):
            self._rollback.skip(steps, "the loss has spiked and stayed high")
            raise _StateReplaced
        if ballot.stop:
            raise Halt(unpack(ballot.stop))
        if progress.unjudged or (every and progress.step and progress.step % every == 0):
            self._validate("scheduled")
        # While the loss is high or steps are being skipped, the run may yet have to go back.
        is_in_doubt = (
            progress.spike_start is not None or self._stepper.is_skipping or self._guard.is_on_probation()
        )
        if not is_in_doubt or (milestones and progress.step % milestones == 0):
            if self._saver.is_due_by_steps():
                self._save("steps")
            elif ballot.attend_to_saves and self._saver.attend():
                self._save("time")

    def _end_epoch(self) -> None:
        if self._progress.cursor == 0:
            raise Halt(
                UsageError(
                    "The training loader gave no batch. Is the dataset empty, a stream that is used up, "
                    "or smaller than the global batch with drop_last?"
                )
            )
        self._stepper.insist_on_an_update()
        if self._settings.validation.every_steps is None:
            self._validate("scheduled")
        self._boundaries.end_epoch()
        if (stop := self._vote(Ballot()).stop) and not self.is_complete():
            raise Halt(unpack(stop))

    def _validate(self, occasion: str) -> None:
        if self._boundaries.can_validate():
            if self._guard.wants_save_before_validation() and not self._stepper.is_skipping:
                self._saver.save_and_wait("caution")
            self._boundaries.validate(occasion)
        if self._progress.unjudged and self._boundaries.judge():
            self._save("best")

    def _save(self, why: str) -> None:
        self._boundaries.unsaved.after_steps()
        self._stepper.read_late_logs()  # A resumed run does not redo this step.
        self._saver.save(why)
        self._reunite()

    def _reunite(self) -> None:
        if self._saver.divergence:
            self._rollback.to_newest(self._progress.step, "the replicas differ")
            raise _StateReplaced

    def _finish(self) -> None:
        self._stepper.insist_on_an_update()
        self._stepper.insist_on_a_loss()
        self._stepper.warn_of_last_skips()
        self._stepper.read_late_logs()
        self._validate("last")
        if not self._progress.ended:
            if self._boundaries.has_end_hook:  # If it raises, no step is lost.
                self._saver.save_and_wait("last")
            self._boundaries.end_fit()
        self._saver.save_and_wait("last", must_succeed=True)
        self._reunite()
