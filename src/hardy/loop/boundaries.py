"""What happens between steps: validations, epochs and their hooks, each exactly once."""

import math
from typing import Any

from hardy import seeds
from hardy.errors import UsageError
from hardy.loop.assembly import Machine
from hardy.loop.recipe import Recipe
from hardy.loop.unsaved import UnsavedChanges
from hardy.process.peers import Halt
from hardy.step.outputs import full_name, read_values


class Boundaries:
    def __init__(self, machine: Machine, recipe: Recipe) -> None:
        self._machine, self._hooks, self._tools = machine, recipe.hooks, machine.tools
        self._around, self._settings = machine.tools.around, machine.tools.settings
        self._progress = self._around.progress
        self.unsaved = UnsavedChanges(recipe.kind, machine.attributes, machine.dataset, self._around.recorder)
        self.has_end_hook = "on_fit_end" in recipe.hooks
        self._schedules_first = recipe.schedules_before_epoch_end and not machine.schedule.monitors

    def call(self, name: str, *args: Any) -> dict[str, float]:
        """Run a hook, and return what it logged."""
        if name not in self._hooks:
            return {}
        self._around.activity.enter("hook")
        seeds.seed_all(seeds.derive(self._settings.seed, name, self._progress.step), self._tools.world.device)
        self.unsaved.before_hook()
        self._hooks[name](*args)
        if name not in ("on_fit_start", "on_fit_end"):
            self.unsaved.after_hook(name)
        self._tools.undo.refresh()
        return read_values(self._tools.log.take())

    def call_and_record(self, name: str) -> None:
        if logged := self.call(name):
            self._around.recorder.measure(self._progress.step, logged)

    def start_epoch(self) -> None:
        with self._tools.gate:
            self.call_and_record("on_epoch_start")
            self._progress.epoch_started = True

    def end_epoch(self) -> None:
        progress = self._progress
        if not self._machine.evaluator.feeds:
            self._require(self._machine.schedule.monitors)
        with self._tools.gate:
            if self._schedules_first:
                self._machine.schedule.tick("epoch", progress.metrics)
            self.call_and_record("on_epoch_end")
            if not self._schedules_first:
                self._machine.schedule.tick("epoch", progress.metrics)
            progress.epoch, progress.cursor, progress.epoch_started = progress.epoch + 1, 0, False

    def end_fit(self) -> None:
        with self._tools.gate:
            self.call_and_record("on_fit_end")
            self._progress.ended = True

    def can_validate(self) -> bool:
        progress = self._progress
        return (
            bool(self._machine.evaluator.feeds)
            and progress.validated_step != progress.step
            and not progress.part
        )

    def validate(self, occasion: str) -> None:
        """A stop or a crash on the way leaves no trace of it, and it runs again."""
        progress, undo = self._progress, self._tools.undo
        undo.take()
        try:
            result = self._machine.evaluator.run()
        except Halt:
            undo.restore()
            raise
        with self._tools.gate:
            undo.discard()
            metrics = self.finish_metrics(result.metrics)
            progress.metrics = {
                k: v for k, v in progress.metrics.items() if not k.endswith("/skipped")
            } | metrics
            progress.bad_samples |= result.new_bad_samples
            progress.skipped_samples += result.lost
            progress.validated_step, progress.unjudged, progress.validation_lost = (
                progress.step,
                occasion,
                result.lost,
            )
            if result.lost:
                progress.mark_inexact(progress.step)
            self._around.recorder.measure(progress.step, metrics)

    def finish_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        """The hook may add to them, such as a score that is no mean."""
        logged = self.call("on_validation_end", metrics)
        return read_values(metrics) | {full_name(name, "val"): value for name, value in logged.items()}

    def judge(self) -> bool:
        """Act on the last validation. Returns whether it is the best so far."""
        progress, monitor = self._progress, self._settings.checkpoint.monitor
        self._around.activity.enter("reduce")
        metrics = self._around.peers.broadcast("metrics", progress.metrics)  # A hook's may differ by rank.
        with self._tools.gate:
            progress.metrics = metrics
        self._require([*filter(None, [monitor]), *self._machine.schedule.monitors])
        with self._tools.gate:
            # The extra validation at the end must not set a longer run on another course.
            if progress.unjudged == "scheduled":
                self._machine.schedule.tick("validation", metrics)
                if monitor:
                    self._count_patience(metrics[monitor])
            progress.unjudged = None
            return monitor is not None and self._update_best(metrics[monitor])

    def _require(self, names: list[str]) -> None:
        for name in names:
            if name not in self._progress.metrics:
                there = ", ".join(self._progress.metrics) or "none"
                raise Halt(
                    UsageError(f"'{name}' is monitored, but no such metric exists. The metrics are: {there}.")
                )

    def _is_better(self, value: float, best: float | None, margin: float = 0.0) -> bool:
        sign = 1 if self._settings.checkpoint.mode == "max" else -1
        return math.isfinite(value) and (best is None or sign * (value - best) > margin)

    def _count_patience(self, value: float) -> None:
        progress = self._progress
        if self._is_better(value, progress.patience_value, self._settings.early_stopping.min_delta):
            progress.patience_value, progress.stale_validations = value, 0
        else:
            progress.stale_validations += 1

    def _update_best(self, value: float) -> bool:
        progress = self._progress
        # Leaving out the hard samples is one way to a better score.
        is_comparable = progress.best_value is None or progress.validation_lost <= progress.best_lost
        if not is_comparable or not self._is_better(value, progress.best_value):
            return False
        progress.best_value, progress.best_step, progress.best_lost = (
            value,
            progress.step,
            progress.validation_lost,
        )
        return True
