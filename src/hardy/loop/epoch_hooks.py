"""The hooks between steps. The progress records which have run, so that a resumed run calls each exactly once."""

from typing import Any

from hardy import seeds
from hardy.callbacks import Callbacks, Hook
from hardy.distributed.context import RunContext
from hardy.errors import StopTraining, UsageError
from hardy.loop.unsaved_warnings import UnsavedWarnings
from hardy.progress import Phase
from hardy.state.registry import StateRegistry
from hardy.step.outputs import LoggedValues, full_name, read_values
from hardy.step.schedulers import Schedulers


class EpochHooks:
    def __init__(
        self,
        context: RunContext,
        callbacks: Callbacks,
        *,
        state: StateRegistry,
        log: LoggedValues,
        unsaved: UnsavedWarnings,
        schedulers: Schedulers,
        schedules_first: bool,
    ) -> None:
        """With `schedules_first`, the schedulers step before `on_epoch_end` and not after it."""
        self._context, self._progress, self._callbacks = context, context.progress, callbacks
        self._state, self._log, self._unsaved = state, log, unsaved
        self._schedulers, self._schedules_first = schedulers, schedules_first
        self.has_end_hook = callbacks.has(Hook.FIT_END)

    def call(self, hook: Hook, *args: Any) -> dict[str, float]:
        """Run a hook under its own seed, and return what it logged."""
        if not self._callbacks.has(hook):
            return {}
        context = self._context
        context.activity.enter(Phase.HOOK)
        seeds.seed_all(seeds.derive(context.settings.seed, hook.value, self._progress.step), context.device)
        self._unsaved.before_hook()
        self._callbacks.call(hook, *args)
        if hook not in (Hook.FIT_START, Hook.FIT_END):
            self._unsaved.after_hook(hook)
        self._state.refresh()
        return read_values(self._log.take())

    def call_and_record(self, hook: Hook) -> None:
        if logged := self.call(hook):
            self._context.recorder.log_metrics(self._progress.step, logged)

    def start_epoch(self) -> None:
        if not self._progress.epoch_started:
            with self._state.lock:
                self.call_and_record(Hook.EPOCH_START)
                self._progress.epoch_started = True

    def require_batches(self) -> None:
        if self._progress.cursor == 0:
            causes = "Is the dataset empty, a stream that is used up, or smaller than the global batch with drop_last?"
            raise StopTraining(UsageError(f"The training loader gave no batch. {causes}"))

    def end_epoch(self) -> None:
        progress = self._progress
        with self._state.lock:
            if self._schedules_first:
                self._schedulers.tick("epoch", progress.metrics)
            self.call_and_record(Hook.EPOCH_END)
            if not self._schedules_first:
                self._schedulers.tick("epoch", progress.metrics)
            progress.epoch, progress.cursor, progress.epoch_started = progress.epoch + 1, 0, False

    def end_validation(self, metrics: dict[str, float]) -> dict[str, float]:
        """Return the metrics with what the hook has added, such as a score that is no mean."""
        logged = self.call(Hook.VALIDATION_END, metrics)
        return read_values(metrics) | {full_name(name, "val"): value for name, value in logged.items()}

    def end_fit(self) -> None:
        with self._state.lock:
            self.call_and_record(Hook.FIT_END)
            self._progress.ended = True
