"""Going back to a checkpoint when the weights have gone bad, the loss has spiked or the replicas differ."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hardy.checkpoint.catalog import Catalog
from hardy.checkpoint.saver import BadWeights, Saver
from hardy.distributed.context import RunContext
from hardy.errors import Failed, StopTraining, StopWithoutSaving
from hardy.faults.skip_log import SkipLog
from hardy.faults.spikes import spiked_steps
from hardy.loop.data_check import DataCheck
from hardy.loop.restore import Restorer
from hardy.progress import Phase
from hardy.rundir.events import EventKind, RollbackEvent, SkipEvent
from hardy.snapshot.periodic import PeriodicSnapshots
from hardy.state.registry import StateRegistry

MOST_ROLLBACKS = 5


class _RolledBack(Exception):
    """A checkpoint has been loaded, so the loop must find its place again."""


class Rollback:
    def __init__(
        self,
        context: RunContext,
        catalog: Catalog,
        *,
        state: StateRegistry,
        saver: Saver,
        snapshots: PeriodicSnapshots,
        restorer: Restorer,
        data: DataCheck,
        skip_log: SkipLog,
        earlier_rollbacks: int,
    ) -> None:
        self._context, self._peers, self._progress = context, context.peers, context.progress
        self._catalog, self._state, self._saver = catalog, state, saver
        self._restorer, self._skip_log, self._count = restorer, skip_log, earlier_rollbacks
        self._data, self._snapshots = data, snapshots
        self._check_until = -1
        """Up to this step, the weights are checked after every update."""

    @contextmanager
    def handling_bad_state(self) -> Iterator[None]:
        """End the block early, with a checkpoint loaded, if the run has to go back."""
        try:
            yield
        except _RolledBack:
            pass
        except BadWeights as bad:
            if bad.culprit is None:  # Redo the steps with a check after each, which finds it if there is one.
                self._check_until = self._progress.step
            self._skip(range(0) if bad.culprit is None else range(bad.culprit, bad.culprit + 1), str(bad))

    def check_step(self) -> None:
        if self._progress.step <= self._check_until:
            self.check_weights()
        if steps := spiked_steps(self._progress):
            self._skip(steps, "the loss has spiked and stayed high")
            raise _RolledBack

    def check_weights(self) -> None:
        """Raise BadWeights on all ranks if any has them. If only some copies do, no batch is to blame."""
        self._context.activity.enter(Phase.REDUCE)
        every = self._peers.gather("weights", self._state.bad_weights()[:1])
        if any(every):
            shards = self._state.shards
            is_in_every_copy = all(
                any(every[first : first + shards]) for first in range(0, len(every), shards)
            )
            culprit = self._progress.last_update_step if is_in_every_copy else None
            raise BadWeights(next(filter(None, every))[0], culprit)

    def reload_if_replicas_differ(self) -> None:
        """Load the last save, if it found the ranks to differ. It holds the state that most of them share."""
        if self._saver.replicas_differ:
            self._snapshots.discard()
            self._load_newest(self._progress.step, "the replicas differ")
            raise _RolledBack

    def _skip(self, steps: range, why: str) -> None:
        recorder, found_at = self._context.recorder, self._progress.step
        with suppress(BadWeights):
            self._saver.finish()
        self._snapshots.discard()
        if self._count >= MOST_ROLLBACKS:
            problem = (
                f"Stopped at step {found_at}: {why}, after {self._count} rollbacks. Lower the learning rate."
            )
            raise StopWithoutSaving(Failed(problem))
        self._count += 1
        for step in steps:
            message = f"Skipping step {step}: {why}."
            event = SkipEvent(
                EventKind.STEP_SKIPPED, message, rank=0, step=step, loader="train", indices=[], cause=why
            )
            recorder.record(event, quiet=True)
            self._skip_log.skip_step(step)
        self._load_newest(steps.start if steps else found_at, why)
        what = f"skipping steps {steps.start} to {steps.stop - 1}" if steps else "to retry those steps"
        to_step = self._progress.step
        message = f"At step {found_at}, {why}. Rolled back to step {to_step}, {what}."
        recorder.record(
            RollbackEvent(EventKind.ROLLBACK, message, rank=0, step=found_at, to_step=to_step, cause=why)
        )

    def _load_newest(self, latest_step: int, why: str) -> None:
        def choose() -> list[str]:
            names = self._catalog.list().usable[::-1]
            if not (early := [str(name) for name in names if name.step <= latest_step]):
                raise Failed(
                    f"At step {self._progress.step}, {why}, and there is no checkpoint from before that. "
                    "Raise trainer.checkpoint.keep."
                )
            for name in names[: len(names) - len(early)]:
                self._catalog.set_aside(name, f"Rolled back: {why}")
            return early

        try:
            names = self._peers.run_on_rank_zero("rollback", choose)
            self._restorer.from_first_good(self._catalog.root, names, is_own=True)
        except StopTraining as stop:  # What is in memory now is bad, or half loaded.
            raise StopWithoutSaving(stop.error) from None
        self._saver.note_restored()
        self._data.expect(self._restorer.about_data)
