"""One pass over the validation loaders. Nothing here changes the run."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple, NoReturn

import torch

from hardy import seeds
from hardy.callbacks import Callbacks, Hook
from hardy.data.batch import Batch, BatchSource, MicroBatch, plain_index
from hardy.distributed.context import RunContext
from hardy.errors import HardyError, StopTraining
from hardy.faults.classification import Action, Classifier
from hardy.faults.deaths import Remedy
from hardy.faults.failures import ErrorKind
from hardy.faults.restarts import BatchId
from hardy.faults.search import groups_to_leave_out
from hardy.faults.skip_log import SkipLog
from hardy.loop.fatal_batches import FatalBatches
from hardy.parallel.strategy import Strategy
from hardy.progress import Phase
from hardy.rundir.events import Event, EventKind
from hardy.state.accumulators import Accumulators
from hardy.state.entry import Undo
from hardy.state.registry import StateRegistry
from hardy.step.budget import SkipBudget
from hardy.step.errors import StepError, catch_step_error
from hardy.step.outputs import UnrecordedValues, read_output
from hardy.step.precision import Precision
from hardy.step.retries import step_event
from hardy.step.view import TrainerView
from hardy.step.vote import StepReport, Vote
from hardy.step.waiting import Waiting
from hardy.transfers import Readback


class Term(NamedTuple):
    """One batch's value of a metric."""

    value: float
    weight: float
    samples: int
    is_per_sample: bool


Terms = defaultdict[str, list[Term]]


@dataclass
class Evaluation:
    metrics: dict[str, float] = field(default_factory=dict)
    lost: int = 0
    """Samples left out."""
    new_bad_samples: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """By loader."""
    had_errors: bool = False


class Evaluator:
    def __init__(
        self,
        context: RunContext,
        sources: dict[str, BatchSource],
        step: Callable[[Any], Any],
        *,
        state: StateRegistry,
        precision: Precision,
        strategy: Strategy,
        fatal: FatalBatches,
        view: TrainerView,
        classify: Classifier,
        skip_log: SkipLog,
        callbacks: Callbacks,
    ) -> None:
        self.sources = sources
        self._context, self._step, self._state, self._precision = context, step, state, precision
        self._view, self._classify, self._skip_log = view, classify, skip_log
        self._strategy, self._data_rank, self._has_collectives = strategy, strategy.data_rank, False
        self._fatal, self._waiting = fatal, Waiting(context, "The validation step", fatal.in_flight)
        self._unexplained: set[tuple[str, int]] = set()
        """The loader and turn of batches that were skipped. They are not searched again."""
        self._callbacks, self._has_begun = callbacks, False
        self._vote, self._usual_seconds = Vote(context), 0.0
        self._unrecorded = UnrecordedValues(context.recorder)

    def run(self, may_stop: Callable[[], bool] = lambda: True) -> Evaluation:
        """Validate. A request to stop raises StopTraining if `may_stop`, and the resumed run validates again."""
        result, self._has_begun = Evaluation(), False
        try:
            with self._state.eval_mode(), torch.no_grad():
                self._call_start_hook()
                for name, source in self.sources.items():
                    self._view.val_name = name.partition("/")[2] or None
                    self._run_loader(name, source, result, may_stop)
        finally:
            self._view.val_name = None
        return result

    def _call_start_hook(self) -> None:
        if self._callbacks.has(Hook.VALIDATION_START):
            context, hook = self._context, Hook.VALIDATION_START
            context.activity.enter(Phase.VALIDATION)
            seeds.seed_all(seeds.derive(context.settings.seed, hook.value), context.device)
            with self._state.weight_check.in_step:
                self._callbacks.call(hook)
            self._strategy.release()

    def _run_loader(
        self, name: str, source: BatchSource, result: Evaluation, may_stop: Callable[[], bool]
    ) -> None:
        terms: Terms = defaultdict(list)
        budget = SkipBudget(name, self._context, self._skip_log, source.layout)
        lost, seen, succeeded = 0, 0, False
        most, ranks = self._context.settings.validation.max_batches, self._data_rank.ranks
        with closing(source.batches(0, 0)) as batches:
            for turn, batch in enumerate(islice(batches, most and -(-most // ranks))):
                is_wanted = most is None or turn * ranks + self._data_rank.rank < most
                report = self._run_batch(name, batch, turn, is_wanted, terms, result)
                if report.stop and may_stop():
                    raise StopTraining(report.stop)
                seen += batch.samples
                try:
                    if report.error is None:
                        budget.count_success()
                    else:
                        budget.count_skip(report.error, turn + 1)
                        self._record(EventKind.STEP_SKIPPED, "Skipped", report.error, name)
                        lost += len(report.error.indices)
                    result.new_bad_samples[name] |= budget.count_drops(report.drops, batch.samples, seen)
                except HardyError as error:
                    self._revert_and_stop(error)
                lost += len(report.drops)
                succeeded |= report.weight > 0
        if budget.streak and not succeeded:
            self._revert_and_stop(budget.every_step_fails())
        by_rank: list[Any] = self._context.peers.gather("validation", [dict(terms), self._unrecorded.take()])
        unrecorded = {metric: what for _, theirs in by_rank for metric, what in theirs.items()}
        self._unrecorded.warn(unrecorded)
        means = _means([theirs for theirs, _ in by_rank])
        result.metrics |= {metric: mean for metric, mean in means.items() if metric not in unrecorded}
        if lost:
            result.metrics[f"{name}/skipped"] = lost
            result.lost += lost

    def _revert_and_stop(self, error: HardyError) -> NoReturn:
        message = "This validation's skips were reverted: it will run again."
        self._context.recorder.record(Event(EventKind.SKIPS_REVERTED, message, rank=0), quiet=True)
        raise StopTraining(error)

    def _run_batch(
        self, name: str, batch: Batch, turn: int, is_wanted: bool, terms: Terms, result: Evaluation
    ) -> StepReport:
        which = BatchId(self._context.progress.step, name, turn)
        if self._fatal.remedy(which) is Remedy.SKIP:
            indices = plain_index(list(batch.indices)) if is_wanted else []
            return self._vote(
                StepReport(StepError(self._fatal.failure(which), self._context.peers.rank, indices))
            )
        self._fatal.begin(which, batch, partial(self._probe, name, turn))
        report = self._run_with_retries(name, batch, turn, is_wanted, terms, result)
        self._fatal.in_flight.set(None)
        return report

    def _probe(self, name: str, turn: int, load: Callable[[], MicroBatch | None]) -> None:
        if (micro := load()) is not None:
            self._try(name, turn, defaultdict(list), micro)
            self._context.activity.unvoted_error = None

    def _run_with_retries(
        self, name: str, batch: Batch, turn: int, is_wanted: bool, terms: Terms, result: Evaluation
    ) -> StepReport:
        """Only the ranks that failed retry, so that nothing is counted twice."""
        own = self._attempt(name, batch, turn, terms) if is_wanted else StepReport()
        may_be_a_sample = batch.divide is not None and (name, turn) not in self._unexplained
        self._waiting.reset()
        report, tries = self._vote(own), 1
        while (error := report.error) is not None:
            result.had_errors, searches = True, False
            if stop_with := error.stop_with or report.stop:
                raise StopTraining(stop_with)
            if error.action is not Action.SKIP and tries <= self._context.settings.faults.retries:
                self._record(EventKind.STEP_RETRIED, "Retrying", error, name)
            elif error.action is Action.SKIP or not self._waiting.pause(report, may_be_a_sample):
                if error.action is Action.SKIP or not may_be_a_sample:
                    self._waiting.note_lasting(error, was_a_sample=False)
                    self._unexplained.add((name, turn))
                    break
                may_be_a_sample, searches = False, self._can_search(name, turn)
            if own.error and searches:
                own = self._attempt_without_culprit(name, batch, turn, terms, own)
            elif own.error:
                own = self._attempt(name, batch, turn, terms)
            report, tries = self._vote(own), tries + 1
            if searches and report.error is None:
                self._waiting.note_lasting(error, was_a_sample=True)
        return report

    def _can_search(self, name: str, turn: int) -> bool:
        """Not if the step talks to other ranks, nor after a skipped batch, since a bug must stop the run soon."""
        has_collectives = any(self._context.peers.gather("alone", self._has_collectives))
        return not has_collectives and (name, turn - 1) not in self._unexplained

    def _attempt(self, name: str, batch: Batch, turn: int, terms: Terms) -> StepReport:
        report = StepReport()
        try:
            micro_batches, report.drops = batch.load(1)
        except HardyError as error:
            report.error = self._catch(error, (), self._usual_seconds or 1)
            return report
        for micro in micro_batches:
            report.error = report.error or self._try(name, turn, terms, micro)
            report.weight += 0 if report.error else micro.size
        return report

    def _attempt_without_culprit(
        self, name: str, batch: Batch, turn: int, terms: Terms, failed: StepReport
    ) -> StepReport:
        """Leave out one sample after the other. The first try that works is the batch's evaluation.

        A search by halves would be faster. But its parts would be counted, and a metric such as AUC needs the batch.
        """
        assert batch.divide is not None and failed.error is not None
        failure = failed.error.failure
        try:
            [micro_batch] = batch.divide()  # A rank gets one at a time.
            positions = list(micro_batch.indices)
            known = list(filter(micro_batch.has_failed_before, positions))
            for left_out in groups_to_leave_out(positions, known):
                if stop := self._context.stops.pending():
                    raise stop
                rest = micro_batch.load([position for position in positions if position not in left_out])
                if rest is not None and self._try(name, turn, terms, rest) is None:
                    for position in left_out:
                        # The error may just have passed, and that cannot be checked without counting twice.
                        is_lasting = micro_batch.can_quarantine and position in known and len(left_out) <= 2
                        micro_batch.drop(
                            position, failure, is_lasting and failure.kind is ErrorKind.EXCEPTION
                        )
                    return StepReport(weight=rest.size, drops=batch.load(1).drops)
        except HardyError as error:
            return StepReport(self._catch(error, (), self._usual_seconds or 1))
        return failed

    def _try(self, name: str, turn: int, terms: Terms, micro: MicroBatch) -> StepError | None:
        metrics, collectives = self._state.metrics.backup(Undo.STEP), self._strategy.count_collectives()
        # The first step may also call hooks that start the validation, whose work has to stay.
        accumulators = Accumulators(self._state.attributes) if self._has_begun else None
        began, self._has_begun = perf_counter(), True
        try:
            self._evaluate(name, micro, turn, terms)
            self._usual_seconds = max(perf_counter() - began, 0.9 * self._usual_seconds)
            return None
        except Exception as exception:
            error = self._catch(exception, micro.indices, self._usual_seconds or 1 + perf_counter() - began)
            self._view.log.take()
            self._state.metrics.revert(metrics)  # The batch is tried again, and must count once.
            if accumulators is not None:
                accumulators.restore()
            return error
        finally:
            self._has_collectives |= self._strategy.count_collectives() != collectives

    def _catch(self, exception: Exception, indices: Sequence[Any], usual_seconds: float) -> StepError:
        return catch_step_error(exception, indices, usual_seconds, self._context, self._classify)

    def _evaluate(self, name: str, micro: MicroBatch, turn: int, terms: Terms) -> None:
        context = self._context
        context.activity.enter(Phase.VALIDATION)
        place = turn * self._data_rank.ranks + micro.slot
        seeds.seed_all(seeds.derive(context.settings.seed, name, "step", place), context.device)
        try:
            with (
                self._state.weight_check.in_step,
                self._precision.forward_context(),
                self._strategy.in_step(),
            ):
                returned = self._step(self._precision.prepare(micro.data))
        finally:
            self._strategy.release()
        output = read_output(returned, self._view.log.take(), name, micro)
        self._unrecorded.add(output.unrecorded)
        weight, *values = Readback(
            [micro.size if output.weight is None else output.weight, *output.values.values()]
        ).wait()
        if micro.size:
            for metric, value in zip(output.values, values, strict=True):
                terms[metric].append(Term(value, weight, micro.size, metric in output.per_sample))

    def _record(self, kind: EventKind, what: str, error: StepError, name: str) -> None:
        self._context.recorder.record(step_event(kind, what, error, name, self._context.progress.step))


def _means(by_rank: list[dict[str, list[Term]]]) -> dict[str, float]:
    """The weighted means. They are summed exactly, so that the number of ranks does not show even in the last bit."""
    means = {}
    for metric in dict.fromkeys(name for terms in by_rank for name in terms):
        terms = [Term(*term) for own in by_rank for term in own.get(metric, ())]
        # In a batch of one sample, a value for each sample looks like a mean.
        is_per_sample = any(term.is_per_sample for term in terms)
        weighted = [(term.value, term.samples if is_per_sample else term.weight) for term in terms]
        if products := [value * weight for value, weight in weighted if weight]:
            total = math.fsum(products) if all(map(math.isfinite, products)) else sum(products)
            means[metric] = total / math.fsum(weight for _, weight in weighted)
    return means
