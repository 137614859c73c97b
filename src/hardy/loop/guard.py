"""The watch kept around each step: for batches that kill the process, for time, and for slow ranks."""

from time import perf_counter

from hardy.data.batch import Batch, Surroundings, plain_index
from hardy.faults.restarts import Suspects, without_progress
from hardy.faults.stragglers import WINDOW_STEPS, Stragglers
from hardy.loop.session import Session
from hardy.step.ballot import Ballot
from hardy.step.stepper import Stepper

_OWN_WORK = ("data", "forward", "backward", "update")


class Guard:
    def __init__(self, stepper: Stepper, around: Surroundings, session: Session, hosts: list[str]) -> None:
        self._stepper, self._around, self._session, self._hosts = stepper, around, session, hosts
        self._progress, self._activity = around.progress, around.activity
        attempts = session.briefing.attempts
        self._suspects = Suspects.among(attempts, around.limits.retries)
        self._is_stalled = len(without_progress(attempts, session.briefing.updates)) >= 2
        self._stragglers, self._busy = Stragglers(), 0.0
        warm_up = max((attempt.first_step_seconds for attempt in attempts), default=0.0)
        if warm_up and self._progress.step in self._suspects.hung:
            # The step that hung is now the first, and must not get a first step's long patience.
            self._activity.warm_up_limit = around.limits.step_timeout + 2 * warm_up

    def wants_save_first(self) -> bool:
        """If this step kills the process again, it will cost no other."""
        return self._progress.step in self._suspects.deaths and not self.is_on_probation()

    def wants_save_before_validation(self) -> bool:
        """Attempts keep dying before they have saved, and the validation may be why."""
        return self._is_stalled and not self.is_on_probation()

    def is_on_probation(self) -> bool:
        """A batch has been skipped as poison, and no update has shown yet that the batch was the cause."""
        last, step = self._progress.last_update_step, self._progress.step
        return any(
            (last is None or last < poisoned) and poisoned < step for poisoned in self._suspects.poisoned
        )

    def run_step(self, batch: Batch) -> Ballot:
        step, ending, began = self._progress.step, self._session.ending, perf_counter()
        if step in self._suspects.poisoned and self._around.ledger.why_skipped(step, 0) is None:
            self._condemn(step, batch)
        ending.breadcrumb.leave(step)
        ballot = self._stepper.run(batch)
        ending.breadcrumb.leave(None)
        seconds, heartbeat = perf_counter() - began, ending.heartbeat
        assert heartbeat is not None
        heartbeat.steps += 1
        if self._activity.warm_up_limit is not None:
            if self._progress.last_update_step == step:
                self._activity.warm_up_limit, heartbeat.first_step_seconds = None, seconds
                heartbeat.note_timing()
                self._busy = self._own_work()
        elif limit := self._session.time_limit:
            limit.step_seconds = max(seconds, 0.99 * limit.step_seconds)
        if self._around.peers.size > 1 and heartbeat.steps % WINDOW_STEPS == 0:
            self._compare_ranks()
        return ballot

    def _condemn(self, step: int, batch: Batch) -> None:
        around, cause = self._around, self._suspects.causes[step]
        indices = [
            index for own in around.peers.gather("poison", plain_index(list(batch.indices))) for index in own
        ]
        message = (
            f"Skipped step {step}: {self._suspects.deaths[step]} attempts ended in it. The last time: {cause}"
        )
        details = {"loader": "train", "part": None, "indices": indices, "cause": cause}
        around.recorder.announce("step_skipped", message, durable=True, **details)
        around.ledger.skipped[step, None] = cause

    def _own_work(self) -> float:
        return sum(self._activity.seconds[phase] for phase in _OWN_WORK)

    def _compare_ranks(self) -> None:
        self._activity.enter("reduce")
        before, self._busy = self._busy, self._own_work()
        if found := self._stragglers.observe(self._around.peers.gather("busy", self._busy - before)):
            rank, ratio = found
            message = (
                f"Rank {rank} on {self._hosts[rank]} keeps taking {ratio:.1f} times as long as the others."
            )
            self._around.recorder.announce(
                "straggler", message, cause=f"rank {rank}", straggler=rank, host=self._hosts[rank]
            )
