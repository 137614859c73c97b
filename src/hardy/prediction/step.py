"""One call of `predict_step`."""

from collections.abc import Callable
from typing import Any

import pyarrow as pa

from hardy import seeds
from hardy.data.batch import Batch, MicroBatch
from hardy.distributed.context import RunContext
from hardy.parallel.strategy import Strategy
from hardy.prediction.columns import to_table
from hardy.progress import Phase
from hardy.step.precision import Precision
from hardy.step.view import TrainerView


class PredictStep:
    def __init__(
        self,
        context: RunContext,
        step: Callable[[Any], Any],
        precision: Precision,
        strategy: Strategy,
        view: TrainerView,
        batch_size: int,
    ) -> None:
        self._context, self._step, self._precision, self._strategy = context, step, precision, strategy
        self._view, self._batch_size = view, batch_size
        self._rows: list[pa.Table] = []
        self._seed = 0

    def begin(self, batch: Batch) -> None:
        """All tries of a batch get the same seed, on whatever rank."""
        first = batch.indices[0] if batch.indices else 0
        self._seed = seeds.derive(self._context.settings.seed, "predict", "step", first)
        self._view.batch_number = first // self._batch_size

    def keep(self, micro: MicroBatch) -> None:
        self._rows.append(self.run(micro))

    def take_rows(self) -> list[pa.Table]:
        rows, self._rows = self._rows, []
        return rows

    def run(self, micro: MicroBatch) -> pa.Table:
        self._context.activity.enter(Phase.FORWARD)
        seeds.seed_all(self._seed, self._context.device)
        try:
            with self._precision.forward_context(), self._strategy.in_step():
                returned = self._step(self._precision.prepare(micro.data))
        finally:
            self._strategy.release()
            self._view.log.take()
        return to_table(returned, micro.indices)
