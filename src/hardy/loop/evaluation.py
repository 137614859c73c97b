"""One pass over the validation loaders. Nothing here changes the run."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, NoReturn

import torch

from hardy import seeds
from hardy.callbacks import Callbacks, Hook
from hardy.data.batch import BatchSource, MicroBatch
from hardy.distributed.context import RunContext
from hardy.errors import HardyError, StopTraining
from hardy.faults.classification import Classifier
from hardy.faults.skip_log import SkipLog
from hardy.loop.batch_retries import BatchRetries
from hardy.loop.collecting import Collection
from hardy.loop.fatal_batches import FatalBatches
from hardy.parallel.strategy import Strategy
from hardy.progress import Phase
from hardy.rundir.events import Event, EventKind
from hardy.state.accumulators import Accumulators
from hardy.state.entry import Undo
from hardy.state.registry import StateRegistry
from hardy.step.budget import SkipBudget
from hardy.step.collected import Collected
from hardy.step.outputs import UnrecordedValues, read_output
from hardy.step.precision import Precision
from hardy.step.view import TrainerView
from hardy.transfers import Readback


class Term(NamedTuple):
    """One batch's value of a metric."""

    value: float
    weight: float
    samples: int
    is_per_sample: bool


@dataclass
class _Pass:
    """What this rank has from one loader so far."""

    name: str
    collection: Collection
    terms: defaultdict[str, list[Term]] = field(default_factory=lambda: defaultdict(list))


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
        self._view, self._skip_log, self._strategy = view, skip_log, strategy
        self._data_rank = strategy.data_rank
        self._retries = BatchRetries(context, strategy, fatal, classify, "The validation step")
        self._callbacks, self._has_begun = callbacks, False
        self._unrecorded = UnrecordedValues(context.recorder)

    def run(self, may_stop: Callable[[], bool] = lambda: True) -> Evaluation:
        """Validate. A request to stop raises StopTraining if `may_stop`, and the resumed run validates again."""
        result, self._has_begun, failed_votes = Evaluation(), False, self._retries.failed_votes
        self._view.collected = Collected()
        try:
            with self._state.eval_mode(), torch.no_grad():
                self._call_start_hook()
                for name, source in self.sources.items():
                    self._view.val_name = name.partition("/")[2] or None
                    self._run_loader(name, source, result, may_stop)
        finally:
            self._view.val_name = None
        result.had_errors = self._retries.failed_votes > failed_votes
        return result

    def forget_collected(self) -> None:
        """No checkpoint holds the values, so a later hook must not come to depend on them."""
        self._view.collected = None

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
        own = _Pass(name, Collection(source.layout))
        budget = SkipBudget(name, self._context, self._skip_log, source.layout)
        lost, seen, succeeded = 0, 0, False
        most, ranks = self._context.settings.validation.max_batches, self._data_rank.ranks
        with closing(source.batches(0, 0)) as batches:
            for turn, batch in enumerate(islice(batches, most and -(-most // ranks))):
                is_wanted = most is None or turn * ranks + self._data_rank.rank < most
                step = partial(self._try, own, turn) if is_wanted else None
                probe = partial(self._try, _Pass(name, Collection(source.layout)), turn)
                report = self._retries.run(name, turn, batch, step, probe)
                if report.stop and may_stop():
                    raise StopTraining(report.stop)
                seen += batch.samples
                try:
                    if report.error is None:
                        budget.count_success()
                    else:
                        budget.count_skip(report.error, turn + 1)
                        self._retries.record(EventKind.STEP_SKIPPED, "Skipped", report.error, name)
                        lost += len(report.error.indices)
                    result.new_bad_samples[name] |= budget.count_drops(report.drops, batch.samples, seen)
                except HardyError as error:
                    self._revert_and_stop(error)
                lost += len(report.drops)
                succeeded |= report.weight > 0
        if budget.streak and not succeeded:
            self._revert_and_stop(budget.every_step_fails())
        self._gather(own, result)
        if lost:
            result.metrics[f"{name}/skipped"] = lost
            result.lost += lost

    def _gather(self, own: _Pass, result: Evaluation) -> None:
        by_rank: list[Any] = self._context.peers.gather(
            "validation", [dict(own.terms), self._unrecorded.take(), own.collection.names]
        )
        terms, odd_values, names = zip(*by_rank, strict=True)
        unrecorded = {metric: what for theirs in odd_values for metric, what in theirs.items()}
        self._unrecorded.warn(unrecorded)
        result.metrics |= {name: mean for name, mean in _means(list(terms)).items() if name not in unrecorded}
        collected = own.collection.gather(sorted(set().union(*names)), self._strategy)
        prefix = f"{self._view.val_name}/" if self._view.val_name else ""
        assert self._view.collected is not None
        self._view.collected |= {prefix + name: rows for name, rows in collected.items()}

    def _revert_and_stop(self, error: HardyError) -> NoReturn:
        message = "This validation's skips were reverted: it will run again."
        self._context.recorder.record(Event(EventKind.SKIPS_REVERTED, message, rank=0), quiet=True)
        raise StopTraining(error)

    def _try(self, own: _Pass, turn: int, micro: MicroBatch) -> None:
        metrics = self._state.metrics.backup(Undo.STEP)
        # The first step may also call hooks that start the validation, whose work has to stay.
        accumulators = Accumulators(self._state.attributes) if self._has_begun else None
        self._has_begun = True
        try:
            self._evaluate(own, micro, turn)
        except Exception:
            self._view.log.take()
            self._state.metrics.revert(metrics)  # The batch is tried again, and must count once.
            if accumulators is not None:
                accumulators.restore()
            raise

    def _evaluate(self, own: _Pass, micro: MicroBatch, turn: int) -> None:
        context = self._context
        context.activity.enter(Phase.VALIDATION)
        place = turn * self._data_rank.ranks + micro.slot
        seeds.seed_all(seeds.derive(context.settings.seed, own.name, "step", place), context.device)
        self._view.collecting.begin_step()
        try:
            with (
                self._state.weight_check.in_step,
                self._precision.forward_context(),
                self._strategy.in_step(),
            ):
                returned = self._step(self._precision.prepare(micro.data))
        finally:
            collected = self._view.collecting.end_step()
            self._strategy.release()
        output = read_output(returned, self._view.log.take(), own.name, micro)
        self._unrecorded.add(output.unrecorded)
        weight, *values = Readback(
            [micro.size if output.weight is None else output.weight, *output.values.values()]
        ).wait()
        own.collection.add(collected, micro, place)
        if micro.size:
            for metric, value in zip(output.values, values, strict=True):
                own.terms[metric].append(Term(value, weight, micro.size, metric in output.per_sample))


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
