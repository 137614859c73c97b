"""Watching each step: for batches that kill the process, for how long it takes, and for slow ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

from hardy.data.batch import Batch, plain_index
from hardy.distributed.context import RunContext
from hardy.faults.deaths import Remedy, hung_steps
from hardy.faults.restarts import BatchId, without_progress
from hardy.faults.skip_log import SkipLog
from hardy.faults.stragglers import WINDOW_STEPS, Stragglers
from hardy.loop.fatal_batches import FatalBatches
from hardy.loop.heartbeat import record_timing
from hardy.loop.resume_plan import ResumePlan
from hardy.progress import Phase
from hardy.rundir.events import Event, EventKind, SkipEvent
from hardy.step.stepper import Stepper
from hardy.step.vote import StepReport

_OWN_WORK = (Phase.DATA, Phase.FORWARD, Phase.BACKWARD, Phase.UPDATE)


class StepMonitor:
    def __init__(
        self,
        context: RunContext,
        plan: ResumePlan,
        fatal: FatalBatches,
        skip_log: SkipLog,
        *,
        hosts: list[str],
        has_snapshot: bool,
        after_first_step: Callable[[], None],
    ) -> None:
        """`has_snapshot` says that this attempt has resumed from one."""
        self._has_snapshot, self._after_first_step = has_snapshot, after_first_step
        self._context, self._progress, self._activity = context, context.progress, context.activity
        self._fatal, self._in_flight, self._skip_log, self._hosts = fatal, fatal.in_flight, skip_log, hosts
        self._fatal_steps = {batch.step for batch in fatal.deaths if batch.loader == "train"}
        self._poisoned = {step for step in self._fatal_steps if fatal.remedy(BatchId(step)) is Remedy.SKIP}
        self.keeps_dying = len(without_progress(plan.attempts, plan.updates)) >= 2
        self._stragglers, self._busy = Stragglers(), 0.0
        first_step = max((attempt.first_step_seconds for attempt in plan.attempts), default=0.0)
        if first_step and self._progress.step in hung_steps(plan.attempts):
            # The step that hung is now the first, and must not get a first step's long timeout.
            self._activity.first_step_timeout = context.settings.faults.step_timeout + 2 * first_step

    def has_died_at_this_step(self) -> bool:
        return self._progress.step in self._fatal_steps

    def needs_precaution(self) -> bool:
        """Whether to wait for a checkpoint before this step. After one death in it, a snapshot will do."""
        if not self.has_died_at_this_step():
            return False
        return not self._has_snapshot or len(self._fatal.deaths[BatchId(self._progress.step)]) > 1

    def is_skip_unconfirmed(self) -> bool:
        """Whether a batch was skipped for killing the process, and no update has yet shown that it was the cause."""
        if not self._poisoned:
            return False
        last, step = self._progress.last_update_step, self._progress.step
        return any((last is None or last < poisoned) and poisoned < step for poisoned in self._poisoned)

    @contextmanager
    def blaming_this_step(self) -> Iterator[None]:
        """For loading its batch ahead of time: a death there counts as one in the step."""
        self._in_flight.set(self._progress.step)
        yield
        self._in_flight.set(None)

    def run_step(self, stepper: Stepper, batch: Batch) -> StepReport:
        activity, step = self._activity, self._progress.step
        if step in self._fatal_steps and not self._skip_log.is_skipped(step, 0):
            self._begin_fatal_step(stepper, batch)
        else:
            self._in_flight.set(step)
        began = perf_counter()
        report = stepper.run(batch)
        self._in_flight.set(None)
        seconds = perf_counter() - began
        activity.steps += 1
        if activity.first_step_timeout is None:
            activity.step_seconds = max(seconds, 0.99 * activity.step_seconds)
        elif self._progress.last_update_step == step:
            activity.first_step_timeout, activity.first_step_seconds = None, seconds
            record_timing(self._context)
            self._after_first_step()
            self._busy = self._own_work()
        if activity.steps % WINDOW_STEPS == 0 and self._context.peers.size > 1:
            self._compare_ranks()
        return report

    def _begin_fatal_step(self, stepper: Stepper, batch: Batch) -> None:
        step = self._progress.step
        if step in self._poisoned:
            self._skip_poison_batch(step, batch)
        else:
            stepper.prepare_probes()
            self._fatal.begin(BatchId(step), batch, stepper.probe)

    def _skip_poison_batch(self, step: int, batch: Batch) -> None:
        by_rank = self._context.peers.gather("poison", plain_index(list(batch.indices)))
        cause = self._fatal.deaths[BatchId(step)][-1].cause
        message = f"Skipped step {step}: {self._fatal.failure(BatchId(step)).summary}"
        indices = [index for own in by_rank for index in own]
        self._context.recorder.record(
            SkipEvent(EventKind.STEP_SKIPPED, message, rank=0, loader="train", indices=indices, cause=cause)
        )
        self._skip_log.skip_step(step)

    def _own_work(self) -> float:
        return sum(self._activity.seconds[phase] for phase in _OWN_WORK)

    def _compare_ranks(self) -> None:
        self._activity.enter(Phase.REDUCE)
        before, self._busy = self._busy, self._own_work()
        if found := self._stragglers.observe(self._context.peers.gather("busy", self._busy - before)):
            rank, ratio = found
            message = (
                f"Rank {rank} on {self._hosts[rank]} keeps taking {ratio:.1f} times as long as the others."
            )
            details = {"straggler": rank, "host": self._hosts[rank]}
            self._context.recorder.record(
                Event(EventKind.STRAGGLER, message, rank=0, cause=f"rank {rank}", details=details)
            )
