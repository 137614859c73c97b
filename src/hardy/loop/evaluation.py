"""One pass over the validation loaders. Nothing here changes the run."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count, islice
from time import perf_counter
from typing import Any, NamedTuple, NoReturn

import torch

from hardy import seeds
from hardy.data.batch import Batch, BatchSource, MicroBatch
from hardy.distributed.context import RunContext
from hardy.distributed.placement import DataRank
from hardy.errors import Failed, HardyError, StopTraining
from hardy.faults.classification import Action, Classifier
from hardy.faults.skip_log import SkipLog
from hardy.progress import Phase
from hardy.rundir.events import Event, EventKind
from hardy.state.entry import Undo
from hardy.state.registry import StateRegistry
from hardy.step.budget import SkipBudget
from hardy.step.errors import StepError, catch_step_error
from hardy.step.outputs import UnrecordedValues, read_output
from hardy.step.precision import Precision
from hardy.step.retries import step_event
from hardy.step.view import TrainerView
from hardy.step.vote import StepReport, Vote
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
    new_bad_samples: set[str] = field(default_factory=set)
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
        data_rank: DataRank,
        view: TrainerView,
        classify: Classifier,
        skip_log: SkipLog,
    ) -> None:
        self.sources = sources
        self._context, self._step, self._state, self._precision = context, step, state, precision
        self._data_rank, self._view, self._classify, self._skip_log = data_rank, view, classify, skip_log
        self._vote, self._usual_seconds = Vote(context), 0.0
        self._unrecorded = UnrecordedValues(context.recorder)

    def run(self, may_stop: Callable[[], bool] = lambda: True) -> Evaluation:
        """Validate. A request to stop raises StopTraining if `may_stop`, and the resumed run validates again."""
        result = Evaluation()
        try:
            with self._state.eval_mode(), torch.no_grad():
                for name, source in self.sources.items():
                    self._view.val_name = name.partition("/")[2] or None
                    self._run_loader(name, source, result, may_stop)
        finally:
            self._view.val_name = None
        return result

    def _run_loader(
        self, name: str, source: BatchSource, result: Evaluation, may_stop: Callable[[], bool]
    ) -> None:
        terms: Terms = defaultdict(list)
        budget, lost, seen, succeeded = SkipBudget(name, self._context, self._skip_log), 0, 0, False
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
                        budget.count_skip(report.error.failure, turn + 1)
                        self._record(EventKind.STEP_SKIPPED, "Skipped", report.error, name)
                        lost += len(report.error.indices)
                    result.new_bad_samples |= budget.count_drops(
                        report.drops, batch.samples, seen, source.layout.sharded
                    )
                except Failed as error:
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

    def _revert_and_stop(self, error: Failed) -> NoReturn:
        message = "This validation's skips were reverted: it will run again."
        self._context.recorder.record(Event(EventKind.SKIPS_REVERTED, message, rank=0), quiet=True)
        raise StopTraining(error)

    def _run_batch(
        self, name: str, batch: Batch, turn: int, is_wanted: bool, terms: Terms, result: Evaluation
    ) -> StepReport:
        """Run one batch with retries. Only the ranks that failed retry, so that nothing is counted twice."""
        own = StepReport()
        for tries in count(1):
            if is_wanted and (tries == 1 or own.error):
                own = self._attempt(name, batch, turn, terms)
            report = self._vote(own)
            result.had_errors |= report.error is not None
            if report.error and (stop_with := report.error.stop_with or report.stop):
                raise StopTraining(stop_with)
            if (
                report.error is None
                or report.error.action is Action.SKIP
                or tries > self._context.settings.faults.retries
            ):
                break
            self._record(EventKind.STEP_RETRIED, "Retrying", report.error, name)
        return report

    def _attempt(self, name: str, batch: Batch, turn: int, terms: Terms) -> StepReport:
        report, micro, began = StepReport(), None, perf_counter()
        metrics = self._state.metrics.backup(Undo.STEP)
        try:
            micro_batches, report.drops = batch.load(1)
            for micro in micro_batches:
                report.weight += self._evaluate(name, micro, turn, terms)
            self._usual_seconds = max(perf_counter() - began, 0.9 * self._usual_seconds)
        except Exception as exception:
            if micro is None and not isinstance(exception, HardyError):
                raise
            self._view.log.take()
            self._state.metrics.revert(metrics)  # The batch is tried again, and must count once.
            indices = micro.indices if micro else ()
            seconds = self._usual_seconds or 1 + perf_counter() - began
            report.error = catch_step_error(exception, indices, seconds, self._context, self._classify)
        return report

    def _evaluate(self, name: str, micro: MicroBatch, turn: int, terms: Terms) -> int:
        context = self._context
        context.activity.enter(Phase.VALIDATION)
        place = turn * self._data_rank.ranks + micro.slot
        seeds.seed_all(seeds.derive(context.settings.seed, name, "step", place), context.device)
        with self._state.weight_check.in_step, self._precision.forward_context():
            returned = self._step(self._precision.prepare(micro.data))
        output = read_output(returned, self._view.log.take(), name, micro)
        self._unrecorded.add(output.unrecorded)
        weight, *values = Readback(
            [micro.size if output.weight is None else output.weight, *output.values.values()]
        ).wait()
        if micro.size:
            for metric, value in zip(output.values, values, strict=True):
                terms[metric].append(Term(value, weight, micro.size, metric in output.per_sample))
        return micro.size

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
