"""Validating during training, and acting on the metrics: plateau schedulers, early stopping, the best checkpoint."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from hardy.checkpoint.schedule import SaveReason
from hardy.distributed.context import RunContext
from hardy.errors import StopTraining, StopWithoutSaving, UsageError
from hardy.loop.checkpoints import Checkpoints
from hardy.loop.epoch_hooks import EpochHooks
from hardy.loop.evaluation import Evaluation, Evaluator
from hardy.parallel.strategy import Strategy
from hardy.progress import Phase
from hardy.rundir.events import notice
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
        strategy: Strategy,
        hooks: EpochHooks,
        schedulers: Schedulers,
        checkpoints: Checkpoints,
        evaluation_weights: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._context, self._settings, self._progress = context, context.settings, context.progress
        self._evaluator, self._state, self._hooks = evaluator, state, hooks
        self._schedulers, self._checkpoints = schedulers, checkpoints
        self._strategy, self._evaluation_weights = strategy, evaluation_weights

    def run_if_due(self) -> None:
        """Validate if this step is due. A resumed run may also still have to act on the last validation."""
        step, every = self._progress.step, self._settings.validation.every_steps
        if self._progress.unjudged or (every and step and step % every == 0):
            self._run(_SCHEDULED)

    def run_after_epoch(self) -> None:
        settings = self._settings.validation
        if settings.every_steps is None and (self._progress.epoch + 1) % (settings.every_epochs or 1) == 0:
            self._run(_SCHEDULED)
        if not self._evaluator.sources:
            self._require(self._schedulers.monitors)

    def run_last(self) -> None:
        self._run(_LAST)

    def _run(self, occasion: str) -> None:
        progress = self._progress
        if self._evaluator.sources and progress.validated_step != progress.step and not progress.part:
            self._checkpoints.save_before_validation()
            self._evaluate(occasion)
        if progress.unjudged and self._act_on_metrics():
            self._checkpoints.save(SaveReason.BEST)

    def _evaluate(self, occasion: str) -> None:
        """Validate, and note that in the progress. After a stop or a crash on the way, it runs again."""
        state = self._state
        state.begin_step()
        state.weight_check.begin()
        with ExitStack() as evaluating:
            evaluating.enter_context(self._evaluation_weights())
            evaluating.enter_context(state.eval_mode())
            try:
                result = self._evaluator.run(self._may_stop)
            except StopTraining as stop:
                evaluating.close()
                state.undo_step()
                if self._have_weights_changed():
                    raise StopWithoutSaving(stop.error) from None
                state.weight_check.end()
                raise
            self._sync_buffers()
            changes_weights = self._have_weights_changed()
            with state.lock:
                state.keep_step()
                state.weight_check.end()
                self._progress.validation_changes_weights |= changes_weights
                self._note(result, self._hooks.end_validation(result.metrics), occasion)
                self._evaluator.forget_collected()
        if result.had_errors and self._have_weights_changed():
            with state.lock:
                self._progress.mark_inexact("a failed validation step left other weights in the model")
            warning = (
                "WARNING: a validation step failed, and the weights are not those from before the validation. If "
                "the step swaps other weights in, swap them back in a 'finally'. The run is not exact."
            )
            self._context.recorder.record(notice(warning))

    def _sync_buffers(self) -> None:
        """As after a training step. Some change in eval mode too, as those of quantization observers do."""
        self._context.activity.enter(Phase.REDUCE)
        has_same_shapes = self._strategy.sync_buffers(self._state.buffers)
        if not all(self._context.peers.gather("resized", has_same_shapes)):
            self._strategy.sync_resized_buffers(self._state.buffers)

    def _have_weights_changed(self) -> bool:
        self._context.activity.enter(Phase.REDUCE)
        return any(self._context.peers.gather("swapped", self._state.weight_check.have_changed()))

    def _may_stop(self) -> bool:
        """Whether a stop now would lose nothing. Once a validation is known to swap weights, a save precedes it."""
        return self._progress.validation_changes_weights or not self._have_weights_changed()

    def _note(self, result: Evaluation, metrics: dict[str, float], occasion: str) -> None:
        progress = self._progress
        progress.metrics = {k: v for k, v in progress.metrics.items() if not k.endswith("/skipped")} | metrics
        for loader, labels in result.new_bad_samples.items():
            progress.add_bad_samples(loader, labels)
        progress.skipped_samples += result.lost
        progress.validated_step, progress.unjudged = progress.step, occasion
        progress.validation_lost = result.lost
        if result.lost:
            progress.mark_inexact("a validation left samples out")
        self._context.recorder.log_metrics(progress.step, metrics)

    def _act_on_metrics(self) -> bool:
        """Pass the metrics to the schedulers and to early stopping. Returns whether they are the best so far."""
        progress, monitor = self._progress, self._settings.checkpoint.monitor
        self._context.activity.enter(Phase.REDUCE)
        metrics = self._context.peers.broadcast("metrics", progress.metrics)  # A hook's may differ by rank.
        with self._state.lock:
            progress.metrics = metrics
        watched, mode = self._settings.stopping_metric
        self._require([*filter(None, [monitor, watched]), *self._schedulers.monitors])
        with self._state.lock:
            # The extra validation at the end must not change how the run continues if it is made longer.
            if progress.unjudged == _SCHEDULED:
                self._schedulers.tick("validation", metrics)
                if watched:
                    self._count_patience(metrics[watched], mode)
            progress.unjudged = None
            return monitor is not None and self._update_best(metrics[monitor])

    def _require(self, names: list[str]) -> None:
        for name in names:
            if name not in self._progress.metrics:
                there = ", ".join(self._progress.metrics) or "none"
                raise StopTraining(
                    UsageError(f"'{name}' is monitored, but no such metric exists. The metrics are: {there}.")
                )

    def _count_patience(self, value: float, mode: str) -> None:
        progress = self._progress
        if _is_better(value, progress.patience_value, mode, self._settings.early_stopping.min_delta):
            progress.patience_value, progress.stale_validations = value, 0
        else:
            progress.stale_validations += 1

    def _update_best(self, value: float) -> bool:
        progress = self._progress
        # Leaving out the hard samples is one way to a better score.
        is_comparable = progress.best_value is None or progress.validation_lost <= progress.best_lost
        if not is_comparable or not _is_better(value, progress.best_value, self._settings.checkpoint.mode):
            return False
        progress.best_value, progress.best_step = value, progress.step
        progress.best_lost = progress.validation_lost
        return True


def _is_better(value: float, best: float | None, mode: str, margin: float = 0.0) -> bool:
    sign = 1 if mode == "max" else -1
    return math.isfinite(value) and (best is None or sign * (value - best) > margin)
