"""Validating during training, and acting on the metrics: plateau schedulers, early stopping, the best checkpoint."""

import math

from hardy.checkpoint.schedule import SaveReason
from hardy.distributed.context import RunContext
from hardy.errors import StopTraining, UsageError
from hardy.loop.checkpoints import Checkpoints
from hardy.loop.epoch_hooks import EpochHooks
from hardy.loop.evaluation import Evaluator
from hardy.progress import Phase
from hardy.state.registry import StateRegistry
from hardy.step.schedulers import Schedulers

_SCHEDULED, _LAST = "scheduled", "last"
"""The values of `Progress.unjudged`."""


class Validation:
    def __init__(
        self,
        context: RunContext,
        evaluator: Evaluator,
        *,
        state: StateRegistry,
        hooks: EpochHooks,
        schedulers: Schedulers,
        checkpoints: Checkpoints,
    ) -> None:
        self._context, self._settings, self._progress = context, context.settings, context.progress
        self._evaluator, self._state, self._hooks = evaluator, state, hooks
        self._schedulers, self._checkpoints = schedulers, checkpoints

    def run_if_due(self) -> None:
        """Validate if this step is due. A resumed run may also still have to act on the last validation."""
        step, every = self._progress.step, self._settings.validation.every_steps
        if self._progress.unjudged or (every and step and step % every == 0):
            self._run(_SCHEDULED)

    def run_after_epoch(self) -> None:
        if self._settings.validation.every_steps is None:
            self._run(_SCHEDULED)
        if not self._evaluator.sources:
            self._require(self._schedulers.monitors)

    def run_last(self) -> None:
        self._run(_LAST)

    def _run(self, occasion: str) -> None:
        progress = self._progress
        if self._evaluator.sources and progress.validated_step != progress.step and not progress.part:
            self._checkpoints.save_if_validation_may_crash()
            self._evaluate(occasion)
        if progress.unjudged and self._act_on_metrics():
            self._checkpoints.save(SaveReason.BEST)

    def _evaluate(self, occasion: str) -> None:
        """Validate, and note that in the progress. After a stop or a crash on the way, it runs again."""
        progress = self._progress
        self._state.begin_step()
        try:
            result = self._evaluator.run()
        except StopTraining:
            self._state.undo_step()
            raise
        with self._state.lock:
            self._state.keep_step()
            metrics = self._hooks.end_validation(result.metrics)
            progress.metrics = {
                k: v for k, v in progress.metrics.items() if not k.endswith("/skipped")
            } | metrics
            progress.bad_samples |= result.new_bad_samples
            progress.skipped_samples += result.lost
            progress.validated_step, progress.unjudged = progress.step, occasion
            progress.validation_lost = result.lost
            if result.lost:
                progress.mark_inexact(progress.step)
            self._context.recorder.log_metrics(progress.step, metrics)

    def _act_on_metrics(self) -> bool:
        """Pass the metrics to the schedulers and to early stopping. Returns whether they are the best so far."""
        progress, monitor = self._progress, self._settings.checkpoint.monitor
        self._context.activity.enter(Phase.REDUCE)
        metrics = self._context.peers.broadcast("metrics", progress.metrics)  # A hook's may differ by rank.
        with self._state.lock:
            progress.metrics = metrics
        self._require([*filter(None, [monitor]), *self._schedulers.monitors])
        with self._state.lock:
            # The extra validation at the end must not change how the run continues if it is made longer.
            if progress.unjudged == _SCHEDULED:
                self._schedulers.tick("validation", metrics)
                if monitor:
                    self._count_patience(metrics[monitor])
            progress.unjudged = None
            return monitor is not None and self._update_best(metrics[monitor])

    def _require(self, names: list[str]) -> None:
        for name in names:
            if name not in self._progress.metrics:
                there = ", ".join(self._progress.metrics) or "none"
                raise StopTraining(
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
        progress.best_value, progress.best_step = value, progress.step
        progress.best_lost = progress.validation_lost
        return True
