"""The user's step on one micro-batch, through the loop's own parts, and then undone."""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

from hardy.data.batch import Batch, BatchSource, Layout, Loaded, MicroBatch
from hardy.diagnosis.replay.context import ReplayContext
from hardy.diagnosis.replay.isolation import failure_of
from hardy.distributed.peers import Peers
from hardy.errors import StopTraining
from hardy.faults.failures import ErrorKind, Failure
from hardy.faults.skip_log import SkipLog
from hardy.loop.build import make_evaluator, make_transactions
from hardy.parallel.strategy import Strategy
from hardy.step.vote import Vote

Metrics = dict[str, float]


class Steps:
    def __init__(self, replay: ReplayContext) -> None:
        self._replay, self._context = replay, replace(replay.context, peers=Peers())
        self._spec = replace(replay.spec, classify_error=self._note_error)
        self._failure: Failure | None = None
        self._debugger: Callable[[BaseException], None] | None = None
        self.names = [getattr(update.step, "__name__", "the step") for update in replay.built.updates]
        self._transactions = make_transactions(
            self._spec, self._context, replay.built, Strategy(), Vote(self._context)
        )

    @contextmanager
    def debugging(self, debugger: Callable[[BaseException], None]) -> Iterator[None]:
        """Pass a step's errors to `debugger`, while their tracebacks are still alive."""
        self._debugger = debugger
        try:
            yield
        finally:
            self._debugger = None

    def _note_error(self, error: BaseException) -> None:
        self._failure = failure_of(error)
        if self._debugger is not None:
            self._debugger(error)

    def train(self, part: int, micro: MicroBatch) -> Metrics | Failure:
        transaction, self._replay.progress.part = self._transactions[part], part
        result = transaction.try_step(lambda: Loaded([micro], []), micro.size)
        transaction.abandon(result)
        if (error := result.report.error) is None:
            return result.report.means
        if result.is_overflow:
            return replace(
                error.failure, summary=f"{error.failure.summary}, which under 16-mixed can be routine"
            )
        return error.failure

    def update(self, part: int, micro_batches: list[MicroBatch]) -> None:
        """Update the weights for real, since the batch's next update starts from the result."""
        transaction, samples = self._transactions[part], sum(micro.size for micro in micro_batches)
        result = transaction.try_step(lambda: Loaded(micro_batches, []), samples)
        if result.report.error is not None or not result.report.weight:
            transaction.abandon(result)
            return
        self._replay.built.state.keep_step()
        transaction.commit(result)
        self._replay.progress.updates += 1
        transaction.call_after_update(result)
        transaction.zero_grad()

    def validate(self, turn: int, micro: MicroBatch) -> Metrics | Failure:
        replay, self._failure = self._replay, None
        source = _OneBatch(
            micro._replace(slot=turn * replay.target.ranks + micro.slot), replay.batch_source.layout
        )
        built = replace(replay.built, val_sources={replay.target.loader: cast(BatchSource, source)})
        built.state.begin_step()
        try:
            metrics = make_evaluator(self._spec, self._context, built, Strategy(), SkipLog()).run().metrics
        except StopTraining as stop:
            return self._failure or Failure(ErrorKind.EXCEPTION, str(stop))
        finally:
            built.state.undo_step()
        if bad := [name for name, value in metrics.items() if not math.isfinite(value)]:
            return Failure(ErrorKind.NONFINITE_LOSS, f"{bad[0]} is not finite")
        return metrics


class _OneBatch:
    def __init__(self, micro: MicroBatch, layout: Layout) -> None:
        self._micro, self.layout = micro, layout

    def batches(self, epoch: int, cursor: int) -> Generator[Batch, None, None]:
        yield Batch(self._micro.size, self._micro.indices, lambda _: Loaded([self._micro], []))
