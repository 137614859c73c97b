"""One try at one update. Until the vote passes, nothing has changed that cannot be undone."""

import gc
import math
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch.optim import Optimizer

from hardy import seeds
from hardy.callbacks import Callbacks, Hook
from hardy.data.batch import Loaded, MicroBatch
from hardy.distributed.context import RunContext
from hardy.errors import Failed, HardyError
from hardy.faults.classification import Classifier
from hardy.faults.failures import ErrorKind, Failure
from hardy.parallel.strategy import Reducer, Strategy
from hardy.progress import Phase
from hardy.state.accumulators import Accumulators
from hardy.state.registry import StateRegistry
from hardy.step.errors import StepError, catch_step_error
from hardy.step.gradients import Gradients
from hardy.step.optimization import Update
from hardy.step.outputs import UnrecordedValues, read_output
from hardy.step.precision import Precision
from hardy.step.result import StepResult, nonfinite_error, weight_of
from hardy.step.view import TrainerView
from hardy.step.vote import StepReport, Vote
from hardy.transfers import Number, Readback


class Transaction:
    """One of a batch's updates. Call `try_step`, and then either `abandon`, or `commit` under the state lock."""

    knows_norm = True
    """Whether `StepResult.norm` is the norm of the update's gradient."""

    def __init__(
        self,
        context: RunContext,
        update: Update,
        part: int,
        *,
        state: StateRegistry,
        strategy: Strategy,
        precision: Precision,
        vote: Vote,
        callbacks: Callbacks,
        view: TrainerView,
        classify: Classifier,
    ) -> None:
        """`part` is this update's place among those of a batch."""
        self.update = update
        self._context, self._activity, self._progress = context, context.activity, context.progress
        self._state, self._strategy, self._precision, self._vote = state, strategy, precision, vote
        self._callbacks, self._view, self._classify = callbacks, view, classify
        self._gradients = Gradients(update.optimizers, strategy, state.attributes)
        self._has_before_hook = callbacks.has(Hook.BEFORE_UPDATE)
        self._has_after_hook = callbacks.has(Hook.AFTER_UPDATE)
        is_stock = all(
            type(optimizer).__module__.startswith("torch.optim.") for optimizer in update.optimizers
        )
        self._update_may_draw = self._has_after_hook or not is_stock
        self._key = seeds.derive(context.settings.seed, "step", part)
        self._max_norm = context.settings.gradient_clip_val
        self._usual_seconds = 0.0
        self._unrecorded = UnrecordedValues(context.recorder)

    def close(self) -> None:
        self._gradients.close()

    def prepare(self) -> None:
        """Follow changes to the optimizers. All ranks call this together."""
        if self._gradients.follow_optimizers():
            self._state.refresh()

    def try_step(
        self, load: Callable[[], Loaded], planned_samples: int, peek_next: Callable[[], Any] = lambda: None
    ) -> StepResult:
        """Compute the gradients and hold the vote. The result's report is then that of all ranks."""
        scale = self._precision.loss_scale
        result = self._try(StepResult(), load, planned_samples, peek_next, scale)
        if (error := result.report.error) and error.kind is ErrorKind.EMPTY_MEAN:
            # A mean over no tokens has spoiled the gradients. A GPU tells only afterwards which one to leave out.
            self.abandon(result)
            result = self._try(StepResult(reads_weights=True), load, planned_samples, peek_next, scale)
        if (error := result.report.error) and self._may_be_overflow(error):
            # At a scale of 0 nothing can overflow, and a derivative that is itself not finite still gives NaN.
            self.abandon(result)
            accumulators = Accumulators(self._state.attributes)
            unscaled = self._try(StepResult(reads_weights=True), load, planned_samples, peek_next, 0.0)
            accumulators.restore()
            unscaled.is_overflow = unscaled.report.error is None
            unscaled.report.error = unscaled.report.error or error
            return unscaled
        return result

    def _may_be_overflow(self, error: StepError) -> bool:
        return error.kind is ErrorKind.NONFINITE_GRADIENT and self._precision.scales_loss

    def _try(
        self,
        result: StepResult,
        load: Callable[[], Loaded],
        planned_samples: int,
        peek_next: Callable[[], Any],
        loss_scale: float,
    ) -> StepResult:
        gradients, report = self._gradients, result.report
        self.prepare()
        self._state.begin_step()
        self._strategy.wait_for_ranks()  # One that is still in a hook must not be sent gradients.
        began = perf_counter()
        # Weights are relative to this until the vote has told their true sum.
        reference = self._progress.weight_scale or planned_samples or 1
        scale = self._strategy.divisor * loss_scale
        self._forward_and_backward(result, load, gradients.reducer, scale, reference)
        self._activity.enter(Phase.REDUCE)
        report.unused = gradients.reducer.finish()
        # Before the readback, so that its wait covers this too, and a rank lost here leaves the others consistent.
        report.buffers_resized = not self._strategy.sync_buffers(self._state.buffers)
        self._take_norm(result, report)
        if report.error is None:
            self._read_back(result, peek_next, loss_scale)
            self._usual_seconds = max(perf_counter() - began, 0.9 * self._usual_seconds)
        else:
            self._wait_for_device()
        gradients.reducer.after_sync()
        result.report = report = self._vote(report)
        if report.error is None and report.weight and loss_scale:
            for index in report.unused:
                gradients.parameters[index].grad = None
            result.factor = reference / report.weight / loss_scale
            if self._has_before_hook:
                self._call_before_update(result)
        return result

    def probe(self, load: Callable[[], MicroBatch | None]) -> Failure | None:
        """Load a micro-batch and run it on this rank alone, and undo both. Call `prepare` first."""
        result, loss_scale = StepResult(reads_weights=True), 0.0 if self._precision.scales_loss else 1.0
        self._state.begin_step()
        try:
            micro = load()
        except Exception:
            self._state.undo_step()
            raise
        if micro is not None:
            accumulators = Accumulators(self._state.attributes)
            reference = self._progress.weight_scale or micro.size or 1
            reducer = self._strategy.wrap_alone()
            self._forward_and_backward(result, lambda: Loaded([micro], []), reducer, loss_scale, reference)
            reducer.finish()
            if result.report.error is None:
                if self.knows_norm:
                    result.norm = reducer.gradient_norm(
                        self._gradients.parameters, to_clip=bool(self._max_norm)
                    )
                self._read_back(result, lambda: None, loss_scale)
            accumulators.restore()
            self._wait_for_device()
        self._activity.unvoted_error = None
        self._state.undo_step()
        self.zero_grad()
        return result.report.error.failure if result.report.error else None

    def _forward_and_backward(
        self, result: StepResult, load: Callable[[], Loaded], reducer: Reducer, scale: float, reference: float
    ) -> None:
        micro, began = None, perf_counter()
        try:
            micro_batches, result.report.drops = load()
            for micro in micro_batches:
                self._run_micro_batch(result, micro, reducer, micro is micro_batches[-1], scale, reference)
            return
        except Exception as exception:
            if micro is None and not isinstance(exception, HardyError):
                raise
            seconds = self._usual_seconds or 1 + perf_counter() - began
            error = catch_step_error(
                exception, micro.indices if micro else (), seconds, self._context, self._classify
            )
        result.report.error = error
        result.outputs.clear()
        self._view.log.take()
        self._precision.uploader.forget()
        if error.kind is ErrorKind.OUT_OF_MEMORY:  # Only now has the traceback let go of the activations.
            gc.collect()
            torch.cuda.empty_cache()

    def _run_micro_batch(
        self,
        result: StepResult,
        micro: MicroBatch,
        reducer: Reducer,
        is_last: bool,
        scale: float,
        reference: float,
    ) -> None:
        self._activity.enter(Phase.FORWARD)
        self._seed(micro.slot + 1)
        step = partial(self.update.step, self._precision.prepare(micro.data))
        with self._precision.forward_context():
            returned = reducer.forward(step, is_last)
        output = read_output(returned, self._view.log.take(), "train", micro)
        if output.unrecorded and not self._has_after_hook:  # That one may use them.
            self._unrecorded.warn(output.unrecorded)
        if returned is None:
            return
        if not isinstance(loss := output.loss, torch.Tensor) or loss.numel() != 1:
            what = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise Failed(f"A training step must give a tensor of one number as its 'loss', not {what}.")
        weight = weight_of(micro, output)
        if isinstance(weight, torch.Tensor):  # In its own type, such as bf16, the factor would be rounded.
            weight = float(weight) if weight.is_cpu or result.reads_weights else weight.double()
        if micro.size and isinstance(weight, float) and weight == 0 and not loss.isfinite():
            return  # A mean over no tokens.
        output.loss = None  # It would keep the graph alive.
        if not is_last:
            output.copy_tensors(everything=self._has_after_hook)
        result.outputs.append((micro, output))
        self._activity.enter(Phase.BACKWARD)
        reducer.before_backward(loss)
        factor = weight * scale / reference
        (loss if isinstance(factor, float) and factor == 1 else loss * factor).backward()
        reducer.after_backward()

    def _take_norm(self, result: StepResult, report: StepReport) -> None:
        if report.error is None or self._strategy.shards > 1:  # The other ranks need this one's part.
            result.norm = self._gradients.norm(to_clip=bool(self._max_norm))

    def _read_back(self, result: StepResult, peek_next: Callable[[], Any], loss_scale: float) -> None:
        """Bring the losses and the gradient norm to the host. This is the step's one wait for the device."""
        readback = Readback(result.numbers())
        if readback.is_remote:
            self._precision.uploader.send_ahead(peek_next())
        else:
            self._wait_for_device()
        may_overflow = self._precision.scales_loss and loss_scale > 0
        result.summarise(readback.wait(), self._context.peers.rank, may_overflow)

    def _call_before_update(self, result: StepResult) -> None:
        """Run the hook on the true gradients. It may fail or spoil them, so it takes a second vote."""
        second = StepReport()
        self._activity.enter(Phase.UPDATE)
        self._state.lock.wait_for_copy()
        self._gradients.scale(result.factor)
        result.factor = 1.0
        self._seed(0)
        try:
            self._call_hook(Hook.BEFORE_UPDATE)
        except Exception as exception:
            indices = [index for micro in result.micro_batches for index in micro.indices]
            second.error = catch_step_error(
                exception, indices, self._usual_seconds, self._context, self._classify
            )
        logged = self._view.log.take()
        self._activity.enter(Phase.REDUCE)
        self._strategy.wait_for_ranks()
        second.buffers_resized = not self._strategy.sync_buffers(self._state.buffers)
        self._take_norm(result, second)
        if second.error is None:
            result.norm_value, *values = Readback([result.norm, *logged.values()]).wait()
            result.logged = dict(zip(logged, values, strict=True))
            if not math.isfinite(result.norm_value):
                summary = "on_before_update left a gradient that is not finite"
                rank = self._context.peers.rank
                second.error = nonfinite_error(ErrorKind.NONFINITE_LOSS, summary, rank, result.micro_batches)
        second = self._vote(second)
        result.report.error, result.report.stop = second.error, result.report.stop or second.stop
        result.report.buffers_resized = second.buffers_resized

    def _seed(self, slot: int) -> None:
        """Slot 0 is for the optimizers and the hooks, whose noise must be the same on all ranks."""
        seeds.seed_all(seeds.at(seeds.at(self._key, self._progress.step), slot), self._context.device)

    def _wait_for_device(self) -> None:
        if self._context.device.type == "cuda":
            torch.cuda.current_stream(self._context.device).synchronize()

    def sync_resized_buffers(self) -> None:
        """Call it after the vote and before the state lock: an update must never be queued behind a collective."""
        self._strategy.sync_resized_buffers(self._state.buffers)
        self._wait_for_device()

    def commit(self, result: StepResult) -> None:
        """Clip the gradients and step the optimizers. The caller holds the state lock."""
        if self._update_may_draw and not self._has_before_hook:
            self._seed(0)
        self._gradients.scale(result.factor)
        result.norm_value *= result.factor
        if (
            self._max_norm
            and isinstance(result.norm, torch.Tensor)
            and result.norm_value + 1e-6 > 0.99 * self._max_norm
        ):
            self._gradients.clip(self._max_norm, result.norm * result.factor)
        for optimizer in self.update.optimizers:
            optimizer.step()
        self._precision.adapt_scale(overflowed=False)

    def call_after_update(self, result: StepResult) -> dict[str, Number]:
        """Run the hook, and return what it logged."""
        if not self._has_after_hook:
            return {}
        self._view.step_outputs = [output.everything for _, output in result.outputs]
        self._view.updated = self._updated()
        self._call_hook(Hook.AFTER_UPDATE)
        self._view.step_outputs = []
        return self._view.log.take()

    def _updated(self) -> list[Optimizer]:
        return self.update.optimizers

    def _call_hook(self, hook: Hook) -> None:
        self._activity.is_in_hook = True
        try:
            self._callbacks.call(hook)
        finally:
            self._activity.is_in_hook = False
            self._strategy.release()

    def lower_loss_scale(self) -> float:
        self._precision.adapt_scale(overflowed=True)
        return self._precision.loss_scale

    def zero_grad(self) -> None:
        for parameter in self._state.parameters:
            parameter.grad = None

    def abandon(self, result: StepResult) -> None:
        self._state.undo_step()
        self.zero_grad()
        if (error := result.report.error) and error.in_backward:  # It may have left DDP's reducer half way.
            self._gradients.close()
