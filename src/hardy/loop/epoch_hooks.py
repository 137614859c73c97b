"""The hooks between steps. The progress records which have run, so that a resumed run calls each exactly once."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from hardy import seeds
from hardy.callbacks import Callbacks, Hook
from hardy.distributed.context import RunContext
from hardy.errors import StopTraining, UsageError
from hardy.loop.adjustments import Adjustments
from hardy.loop.modes import eval_mode_for_hook
from hardy.loop.unsaved_warnings import UnsavedWarnings
from hardy.progress import Phase
from hardy.rundir.events import notice
from hardy.state.metrics import even_out_lists
from hardy.state.registry import StateRegistry
from hardy.step.outputs import LoggedValues, full_name, read_values
from hardy.step.schedulers import Schedulers


class _TestMetrics(dict[str, float]):
    """They answer to validation's names too, so that one hook can serve both."""

    def __missing__(self, name: str) -> float:
        if not name.startswith("val/") or (own := full_name(name, "test")) not in self:
            raise KeyError(name)
        return self[own]


class EpochHooks:
    def __init__(
        self,
        context: RunContext,
        callbacks: Callbacks,
        *,
        state: StateRegistry,
        log: LoggedValues,
        unsaved: UnsavedWarnings,
        adjustments: Adjustments,
        schedulers: Schedulers,
        schedules_first: bool,
        check_modes: Callable[[], str | None],
        after_hook: Callable[[], None],
    ) -> None:
        """With `schedules_first`, the schedulers step before `on_epoch_end` and not after it.

        `check_modes` gives a warning if the modules' modes are wrong for training.
        """
        self._context, self._progress, self._callbacks = context, context.progress, callbacks
        self._state, self._log, self._unsaved = state, log, unsaved
        self._schedulers, self._schedules_first = schedulers, schedules_first
        self._adjustments, self._after_hook = adjustments, after_hook
        self._check_modes, self._warned = check_modes, set[str]()
        self.has_end_hook = callbacks.has(Hook.FIT_END)

    def call(self, hook: Hook, *args: Any) -> dict[str, float]:
        """Run a hook under its own seed, and return what it logged."""
        if not self._callbacks.has(hook):
            return {}
        context = self._context
        context.activity.enter(Phase.HOOK)
        if hook is not Hook.FIT_START:
            self._state.metrics.pool()
            even_out_lists(self._state.attributes.submodules(), context.peers)
        seeds.seed_all(seeds.derive(context.settings.seed, hook.value, self._progress.step), context.device)
        self._unsaved.before_hook()
        with self._adjustments.watching() if hook not in (Hook.FIT_START, Hook.FIT_END) else nullcontext():
            returned = self._callbacks.call(hook, *args)
        self._after_hook()
        if any(isinstance(value, Mapping) for value in returned):
            self._warn_once(f"WARNING: what {hook} returns is ignored. Record values with self.log.")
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
        if warning := self._check_modes():
            self._warn_once(warning)

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            self._context.recorder.record(notice(warning))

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

    def end_validation(self, metrics: dict[str, float], split: str = "val") -> dict[str, float]:
        """Return the metrics with what the hook has added, such as a score that is no mean."""
        metrics = _TestMetrics(metrics) if split == "test" else metrics
        with eval_mode_for_hook(self._state) if self._callbacks.has(Hook.VALIDATION_END) else nullcontext():
            logged = self.call(Hook.VALIDATION_END, metrics)
        metrics = read_values(metrics) | {full_name(name, split): value for name, value in logged.items()}
        for name, value in metrics.items():
            if not math.isfinite(value):
                self._warn_of_nonfinite(name, value)
        return metrics

    def _warn_of_nonfinite(self, name: str, value: float) -> None:
        warning = f"WARNING: {name} is {value}, which is not finite."
        advice = (
            "One such batch spoils the mean. Return a 'weight' of 0 for a batch that has nothing to count."
        )
        settings = self._context.settings
        if name in (settings.checkpoint.monitor, settings.early_stopping.monitor, *self._schedulers.monitors):
            effect = (
                f"It is monitored, and the validation at step {self._progress.step} counts as no improvement."
            )
            self._context.recorder.record(replace(notice(f"{warning} {effect} {advice}"), cause=warning))
        else:
            self._warn_once(f"{warning} {advice}")

    def tear_down(self) -> None:
        self._callbacks.call(Hook.TEARDOWN)

    def end_fit(self) -> None:
        check = self._state.weight_check
        with self._state.lock:
            if self.has_end_hook:
                check.note_weights()
                self.call_and_record(Hook.FIT_END)
                self._context.activity.enter(Phase.REDUCE)
                changed = self._context.peers.gather("changed at the end", check.have_changed())
                self._progress.end_changed_weights = any(changed)
            self._progress.ended = True
