"""Taking one batch to the end: try, retry, skip or stop, and then advance the run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from hardy.callbacks import Callbacks, Hook
from hardy.data.batch import Batch, BatchSource, Loaded, MicroBatch
from hardy.distributed.context import RunContext
from hardy.errors import StopTraining
from hardy.faults.classification import Action
from hardy.faults.failures import ErrorKind
from hardy.faults.spikes import track_loss
from hardy.progress import Phase
from hardy.rundir.events import EventKind
from hardy.state.registry import StateRegistry
from hardy.step.errors import StepError
from hardy.step.metrics import StepMetrics
from hardy.step.result import StepResult
from hardy.step.retries import MOST_PIECES, Recovery, choose_recovery, step_event
from hardy.step.sample_search import Outcome, SampleSearch
from hardy.step.schedulers import Schedulers
from hardy.step.skips import StepSkips
from hardy.step.transaction import Transaction
from hardy.step.vote import StepReport, Vote
from hardy.step.waiting import Waiting
from hardy.tensors import deep_copy
from hardy.transfers import copy_for_upload

_PER_UPDATE_METRICS = ("train/loss", "train/grad_norm", "lr")


@dataclass(slots=True)
class _Tries:
    """What has been tried for one update."""

    regroup: Callable[[], None] | None
    failed: int = 0
    pieces: int = 1
    searches_left: int = 3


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
        search: SampleSearch,
        waiting: Waiting,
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
        self._search, self._waiting, self._note_loaded = search, waiting, note_loaded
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
        transaction, tries = self._transactions[self._progress.part], _Tries(batch.regroup)
        while True:
            load = partial(self._load, batch, tries.pieces)
            result = transaction.try_step(load, batch.samples, batch.peek_next)
            self._metrics.flush_late()
            report, error = result.report, result.report.error
            if error is None:
                return self._commit(batch, transaction, result, is_split=tries.pieces > 1)
            transaction.abandon(result)
            self._loaded = None  # The step may have changed its tensors.
            self._skips.share_quarantines(report.drops)
            if error.stop_with:
                raise StopTraining(error.stop_with)
            if result.is_overflow:
                return self._pass_overflow(batch, transaction, report)
            if not self._prepare_retry(batch, transaction, report, tries):
                self._waiting.note_lasting(error, was_a_sample=False)
                self._skips.decide_to_skip(error)
                return self._skip(batch, report)

    def _prepare_retry(
        self, batch: Batch, transaction: Transaction, report: StepReport, tries: _Tries
    ) -> bool:
        """Do what may make the next try work. Returns False if there is nothing left but to skip the step."""
        error = report.error
        assert error is not None
        if error.kind is ErrorKind.BATCH_TOO_SMALL and tries.regroup is not None:
            tries.regroup()
            tries.regroup = None
            self._record(EventKind.STEP_RETRIED, "Retrying, with no micro-batch of one sample,", error)
            return True
        tries.failed += 1
        if tries.failed == 1:
            self._waiting.reset()
            if error.kind.is_nonfinite:
                self._check_weights()
        can_split = batch.can_be_cut and tries.pieces < MOST_PIECES
        recovery = choose_recovery(error, tries.failed, self._limits, can_split)
        if recovery is Recovery.SPLIT:
            tries.pieces *= 2
            self._record(EventKind.STEP_SPLIT, f"Retrying, in {tries.pieces} pieces,", error)
        elif recovery is Recovery.RETRY:
            self._record(EventKind.STEP_RETRIED, "Retrying", error)
        else:
            return error.action is Action.RETRY and self._wait_or_search(batch, transaction, report, tries)
        return True

    def _wait_or_search(
        self, batch: Batch, transaction: Transaction, report: StepReport, tries: _Tries
    ) -> bool:
        assert report.error is not None
        is_about_size = tries.pieces > 1 or report.error.kind is ErrorKind.BATCH_TOO_SMALL
        may_be_a_sample = tries.searches_left > 0 and batch.divide is not None and not is_about_size
        if self._waiting.pause(report, may_be_a_sample):
            return True
        if not may_be_a_sample:
            return False
        outcome = self._search.run(batch, transaction, report)
        tries.searches_left = 0 if outcome is Outcome.UNEXPLAINED else tries.searches_left - 1
        if outcome is Outcome.DROPPED:
            self._waiting.note_lasting(report.error, was_a_sample=True)
            tries.failed = 0
        return True

    def probe(self, load: Callable[[], MicroBatch | None]) -> None:
        """Run the step on this rank alone, and undo it. Call `prepare_probes` on all ranks first."""
        for transaction in self._transactions[self._progress.part :]:
            transaction.probe(load)

    def prepare_probes(self) -> None:
        for transaction in self._transactions:
            transaction.prepare()

    def _load(self, batch: Batch, pieces: int) -> Loaded:
        part, loaded = self._progress.part, self._loaded
        if loaded is None or any(drop.part == part for drop in loaded.drops):
            loaded = batch.load(pieces)
            self._note_loaded(batch, loaded)
            self._callbacks.call(Hook.BATCH_LOADED, batch, loaded)
        if len(self._transactions) == 1:
            return loaded
        self._loaded = loaded
        copy = copy_for_upload if self._context.device.type == "cuda" else deep_copy
        fresh = [micro._replace(data=copy(micro.data)) for micro in loaded.micro_batches]
        return Loaded(fresh, [drop for drop in loaded.drops if drop.part == part])

    def _commit(
        self, batch: Batch, transaction: Transaction, result: StepResult, is_split: bool
    ) -> StepReport:
        report = result.report
        if too_many := self._skips.check_drops(report.drops, batch.samples):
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
        if transaction.knows_norm:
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
        if too_many := self._skips.check_drops(report.drops, batch.samples):
            raise StopTraining(too_many)
        with self._state.lock:
            self._skips.count_drops(report.drops)
            self._progress.overflows += 1
            scale = transaction.lower_loss_scale()
            self._metrics.add({"train/loss_scale": scale, "train/overflows": self._progress.overflows})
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
