"""Going back to a checkpoint when the weights have gone bad or the loss has spiked."""

from contextlib import suppress

from hardy.checkpoint.catalog import Catalog
from hardy.checkpoint.saver import BadWeights, CannotSave, Saver
from hardy.errors import Failed
from hardy.loop.assembly import Machine
from hardy.loop.restoring import Restorer
from hardy.loop.session import Session
from hardy.process.peers import Halt

MOST_ROLLBACKS = 5


class Rollback:
    def __init__(self, machine: Machine, saver: Saver, session: Session) -> None:
        self.watch_until = -1
        """Up to this step, the weights are checked after every update."""
        self._machine, self._saver, self._session = machine, saver, session
        self._peers, self._progress = session.world.peers, session.progress
        self._catalog, self._count = Catalog(session.run), session.briefing.rollbacks

    def check_weights(self) -> None:
        """Raises BadWeights on all ranks. If only some have them, no batch is to blame."""
        self._session.activity.enter("reduce")
        every = self._peers.gather("weights", self._machine.state.bad_weights()[:1])
        if any(every):
            culprit = self._progress.last_update_step if all(every) else None
            raise BadWeights(next(filter(None, every))[0], culprit)

    def after(self, bad: BadWeights) -> None:
        """With no known culprit, the steps are redone under watch, which finds it if there is one."""
        if bad.culprit is None:
            self.watch_until = self._progress.step
        self.skip(range(0) if bad.culprit is None else range(bad.culprit, bad.culprit + 1), str(bad))

    def skip(self, steps: range, why: str) -> None:
        session, found_at = self._session, self._progress.step
        with suppress(BadWeights):
            self._saver.finish()
        if self._count >= MOST_ROLLBACKS:
            raise CannotSave(
                Failed(
                    f"Stopped at step {found_at}: {why}, after {self._count} rollbacks. Lower the learning rate."
                )
            )
        self._count += 1
        for step in steps:
            session.recorder.note_once(
                "step_skipped",
                f"Skipping step {step}: {why}.",
                step=step,
                part=None,
                loader="train",
                indices=[],
                cause=why,
            )
            self._machine.tools.around.ledger.skipped[step, None] = why
        self.to_newest(steps.start if steps else found_at, why)
        what = f"skipping steps {steps.start} to {steps.stop - 1}" if steps else "to try those steps again"
        message = f"At step {found_at}, {why}. Rolled back to step {self._progress.step}, {what}."
        session.recorder.announce("rollback", message, step=found_at, to_step=self._progress.step, cause=why)

    def to_newest(self, latest_step: int, why: str) -> None:
        def choose() -> list[str]:
            names = self._catalog.list().usable[::-1]
            if not (early := [str(name) for name in names if name.step <= latest_step]):
                raise Failed(
                    f"At step {self._progress.step}, {why}, and no checkpoint is from before. "
                    "Raise trainer.checkpoint.keep."
                )
            for name in names[: len(names) - len(early)]:
                self._catalog.set_aside(name, f"Rolled back: {why}")
            return early

        try:
            names = self._peers.decide("rollback", choose)
            Restorer(self._machine, self._session).from_first_good(self._catalog.root, names, is_own=True)
        except Halt as halt:  # What is in memory now is bad, or half loaded.
            raise CannotSave(halt.ending) from None
        self._saver.note_restored()
