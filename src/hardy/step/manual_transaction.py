"""One try at a step that updates the weights itself. The state's backup holds all that this can change."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from hardy.batches import map_batch
from hardy.data.batch import Loaded, MicroBatch
from hardy.errors import Failed
from hardy.faults.classification import Action
from hardy.faults.failures import ErrorKind, Failure
from hardy.parallel.strategy import Reducer
from hardy.progress import Phase
from hardy.step.errors import StepError
from hardy.step.manual_updates import END, FAILURE, Abandoned, ManualUpdates
from hardy.step.outputs import read_output
from hardy.step.result import StepResult
from hardy.step.transaction import Transaction
from hardy.step.vote import StepReport


class ManualTransaction(Transaction):
    knows_norm = False
    _updates: ManualUpdates

    def prepare(self) -> None:
        self._state.lock.wait_for_copy()  # A save may still be reading the optimizers.

    def _forward_and_backward(
        self, result: StepResult, load: Callable[[], Loaded], reducer: Reducer, scale: float, reference: float
    ) -> None:
        updates = self._updates = self._view.manual = ManualUpdates(
            self._context,
            self._strategy,
            self._precision,
            self._state.parameters,
            self.update.optimizers,
            is_probe=reducer is not self._gradients.reducer,
        )
        # Autocast would go on using its copies of the weights from before an update.
        was_caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with suppress(Abandoned):
                super()._forward_and_backward(result, partial(self._load, load), reducer, scale, reference)
                updates.agree(END if result.report.error is None else FAILURE)
        except Failed as mismatch:
            failure, rank = Failure(ErrorKind.EXCEPTION, str(mismatch)), self._context.peers.rank
            result.report.error = StepError(failure, rank, action=Action.STOP, stop_with=mismatch)
        finally:
            torch.set_autocast_cache_enabled(was_caching)
            self._view.manual = None
        if updates.lost_peer is not None:
            raise updates.lost_peer
        self._view.log.take()
        result.norm = updates.norm

    def _load(self, load: Callable[[], Loaded]) -> Loaded:
        """A rank without samples borrows a batch, at a weight of 0: only the step knows which updates to make."""
        (micro_batches, drops), updates = load(), self._updates
        counts, sizes = zip(
            *updates.agree("the start", [len(micro_batches), sum(m.size for m in micro_batches)]), strict=True
        )
        if not sum(sizes):
            return Loaded([], drops)
        if not all(counts):
            rank, lender = self._context.peers.rank, counts.index(1)
            lent = (
                map_batch(micro_batches[0].data, torch.is_tensor, torch.Tensor.cpu)
                if rank == lender
                else None
            )
            data = self._strategy.gather_objects(lent)[lender]
            updates.is_borrowed = not micro_batches
            micro_batches = micro_batches or [MicroBatch(data, 0, rank, ())]
        updates.share = micro_batches[0].size * len(sizes) / sum(sizes)
        return Loaded(micro_batches, drops)

    def _run_micro_batch(self, result: StepResult, micro: MicroBatch, *_: Any) -> None:
        self._activity.enter(Phase.FORWARD)
        self._seed(micro.slot + 1)
        with self._precision.forward_context():
            self.update.step(self._precision.prepare(micro.data))
        output = read_output({"loss": self._updates.loss}, self._view.log.take(), "train", micro)
        result.outputs.append((micro, output))

    def _take_norm(self, result: StepResult, report: StepReport) -> None:
        """Each backward has taken its own."""

    def _may_be_overflow(self, error: StepError) -> bool:
        return False

    def commit(self, result: StepResult) -> None:
        self._progress.overflows += self._updates.overflows

    def _updated(self) -> list[Optimizer]:
        return self._updates.stepped

    def zero_grad(self) -> None:
        """The step does that."""
