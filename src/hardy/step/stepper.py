"""Taking one batch to the end: try, retry, skip or stop, and then advance the run."""

import math
from collections.abc import Callable
from functools import partial

from hardy.callbacks import Callbacks, Hook
from hardy.data.batch import Batch, BatchSource, Loaded
from hardy.distributed.context import RunContext
from hardy.errors import StopTraining
from hardy.faults.failures import ErrorKind
from hardy.faults.spikes import track_loss
from hardy.progress import Phase
from hardy.rundir.events import EventKind
from hardy.state.registry import StateRegistry
from hardy.step.errors import StepError
from hardy.step.metrics import StepMetrics
from hardy.step.result import StepResult
from hardy.step.retries import MOST_PIECES, Recovery, choose_recovery, step_event
from hardy.step.schedulers import Schedulers
from hardy.step.skips import StepSkips
from hardy.step.transaction import Transaction
from hardy.step.vote import StepReport, Vote
from hardy.tensors import deep_copy
from hardy.transfers import copy_for_upload

_PER_UPDATE_METRICS = ("train/loss", "train/grad_norm", "lr")


class Stepper:
    def __init__(
        self,
        context: RunContext,
        transactions: list[Transaction],
        source: BatchSource,
        *,
        state: StateRegistry,
        schedulers: Schedulers,
        skips: StepSkips,
        metrics: StepMetrics,
        vote: Vote,
        callbacks: Callbacks,
        check_weights: Callable[[], None],
        note_loaded: Callable[[Batch, Loaded], None],
    ) -> None:
        """A batch gets each transaction in turn. `check_weights` raises if a weight is not finite."""
        self._context, self._progress, self._limits = context, context.progress, context.settings.faults
        self._transactions, self._source = transactions, source
        self._state, self._schedulers = state, schedulers
        self._skips, self._metrics, self._vote = skips, metrics, vote
        self._callbacks, self._check_weights = callbacks, check_weights
        self._note_loaded = note_loaded
        self._loaded: Loaded | None = None
        """Kept for the next update, where a batch gets several."""

    def run(self, batch: Batch) -> StepReport:
        """Run all updates of a batch. Returns the last vote's report, with its requests to stop or save."""
        self._callbacks.call(Hook.STEP_START)
        self._metrics.begin_step()
        try:
            report = self._run_update(batch)
            while self._progress.part:
                report = self._run_update(batch)
        finally:
            self._loaded = None
        self._skips.warn_if_nothing_trains()
        self._callbacks.call(Hook.STEP_END)
        return report

    def _run_update(self, batch: Batch) -> StepReport:
        if not self._skips.begin():
            return self._skip(batch, self._vote(StepReport()))
        transaction, pieces, tries, regroup = self._transactions[self._progress.part], 1, 0, batch.regroup
        while True:
            result = transaction.try_step(partial(self._load, batch, pieces), batch.samples, batch.peek_next)
            self._metrics.flush_late()
            report, error, tries = result.report, result.report.error, tries + 1
            if error is None:
                return self._commit(batch, transaction, result, is_split=pieces > 1)
            transaction.abandon(result)
            self._loaded = None  # The step may have changed its tensors.
            if error.stop_with:
                raise StopTraining(error.stop_with)
            if transaction.is_overflow(error):
                return self._pass_overflow(batch, transaction, report)
            if error.kind is ErrorKind.BATCH_TOO_SMALL and regroup is not None:
                regroup()
                regroup, tries = None, tries - 1
                self._record(EventKind.STEP_RETRIED, "Retrying, with no micro-batch of one sample,", error)
                continue
            if error.kind.is_nonfinite and tries == 1:
                self._check_weights()
            recovery = choose_recovery(error, tries, self._limits, batch.can_be_cut and pieces < MOST_PIECES)
            if recovery is Recovery.SKIP:
                self._skips.decide_to_skip(error)
                return self._skip(batch, report)
            if recovery is Recovery.SPLIT:
                pieces *= 2
                self._record(EventKind.STEP_SPLIT, f"Retrying, in {pieces} pieces,", error)
            else:
                self._record(EventKind.STEP_RETRIED, "Retrying", error)

    def _load(self, batch: Batch, pieces: int) -> Loaded:
        if (loaded := self._loaded) is None:
            loaded = batch.load(pieces)
            self._note_loaded(batch, loaded)
            self._callbacks.call(Hook.BATCH_LOADED, batch, loaded)
        if len(self._transactions) == 1:
            return loaded
        self._loaded = loaded
        copy = copy_for_upload if self._context.device.type == "cuda" else deep_copy
        fresh = [micro._replace(data=copy(micro.data)) for micro in loaded.micro_batches]
        return Loaded(fresh, loaded.drops if self._progress.part == 0 else [])

    def _commit(
        self, batch: Batch, transaction: Transaction, result: StepResult, is_split: bool
    ) -> StepReport:
        report = result.report
        if too_many := self._skips.check_drops(report.drops, batch.samples, self._source.layout.sharded):
            transaction.abandon(result)
            raise StopTraining(too_many)
        if report.buffers_resized:
            transaction.sync_resized_buffers()
        self._context.activity.enter(Phase.UPDATE)
        with self._state.lock:
            self._state.keep_step()
            self._skips.count_success(report.drops)
            if is_split:
                self._progress.mark_inexact("a batch ran out of memory, and was split")
            if report.weight:
                self._update(transaction, result)
            transaction.zero_grad()
            self._advance(batch)
        return report

    def _update(self, transaction: Transaction, result: StepResult) -> None:
        progress, report = self._progress, result.report
        rate = transaction.update.optimizers[0].param_groups[0].get("lr")
        transaction.commit(result)
        progress.updates, progress.last_update_step = progress.updates + 1, progress.step
        # A power of two, so that scaling by it rounds nothing.
        progress.weight_scale = 2.0 ** round(math.log2(report.weight)) if report.has_own_weight else None
        values = report.means
        if progress.part == 0 and (factor := self._limits.spike_factor):
            track_loss(progress, values["train/loss"], factor)
        values["train/grad_norm"] = result.norm_value
        if isinstance(rate, int | float):
            values["lr"] = rate
        if len(self._transactions) > 1:
            name = getattr(transaction.update.step, "__name__", str(progress.part)).removesuffix("_step")
            values = {
                f"{key}/{name}" if key in _PER_UPDATE_METRICS else key: value for key, value in values.items()
            }
        self._metrics.add(values | result.logged)
        if logged := transaction.call_after_update(result):
            self._metrics.add_late(logged)

    def _pass_overflow(self, batch: Batch, transaction: Transaction, report: StepReport) -> StepReport:
        """Leave the update out and lower the loss scale, as GradScaler does."""
        with self._state.lock:
            self._metrics.add({"train/loss_scale": transaction.lower_loss_scale()})
            self._advance(batch)
        return report

    def _skip(self, batch: Batch, report: StepReport) -> StepReport:
        with self._state.lock:
            self._skips.count_skip()
            self._advance(batch)
        return report

    def _advance(self, batch: Batch) -> None:
        """Move on to the batch's next update, or past the batch. The caller holds the state lock."""
        progress = self._progress
        progress.part = (progress.part + 1) % len(self._transactions)
        if progress.part == 0:
            progress.step += 1
            progress.cursor += self._source.advance
            self._source.position = batch.position
        self._metrics.end_update()
        if progress.part == 0:
            self._schedulers.tick("step", progress.metrics)

    def _record(self, kind: EventKind, what: str, error: StepError) -> None:
        self._context.recorder.record(step_event(kind, what, error, "train", self._progress.step))
