"""The user's step on one micro-batch, through the loop's own parts, and then undone."""

import math
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import cast

from hardy.data.batch import Batch, Feed, Layout, Loaded, MicroBatch
from hardy.diagnosis.replay.isolation import Trouble
from hardy.diagnosis.replay.stage import Stage
from hardy.faults.verdicts import Problem
from hardy.process.peers import Halt, Peers
from hardy.process.placement import Placement
from hardy.process.world import World
from hardy.step.ballot import Objection, Vote
from hardy.step.evaluation import Evaluator
from hardy.step.transaction import Transaction

Metrics = dict[str, float]


class Steps:
    def __init__(self, stage: Stage) -> None:
        self.on_error: Callable[[BaseException], None] = lambda _: None
        """Called while the traceback is still alive."""
        self._stage, machine, tools = stage, stage.machine, stage.machine.tools
        self._trouble: Trouble | None = None
        alone = Peers()
        self._tools = replace(
            tools,
            world=World(Placement(), tools.world.device),
            around=replace(tools.around, peers=alone, classify=self._note_error),
            vote=Vote(alone, tools.around.activity, lambda: None),
        )
        updates = machine.optimization.updates
        self.names = [getattr(update.step, "__name__", "the step") for update in updates]
        self._transactions = [
            Transaction(update, part, self._tools, machine.modules, stage.recipe.hooks)
            for part, update in enumerate(updates)
        ]

    def _note_error(self, error: BaseException) -> None:
        self._trouble = Trouble.of(error)
        self.on_error(error)

    def train(self, part: int, micro: MicroBatch) -> Metrics | Trouble:
        transaction, self._stage.progress.part = self._transactions[part], part
        ballot = transaction.attempt(lambda: Loaded([micro], []), micro.size).ballot
        transaction.abandon(Objection("retry", 0, ""))
        if (objection := ballot.objection) is None:
            return {name: total / weight for name, (total, weight) in ballot.sums.items()}
        if objection.kind == "bad gradient" and self._tools.precision.loss_scale > 1:
            return Trouble("not finite", Problem(f"{objection.summary}, which under 16-mixed can be routine"))
        return Trouble("not finite" if objection.kind.startswith("bad") else "error", objection.problem)

    def update(self, part: int, micro_batches: list[MicroBatch]) -> None:
        """For real, since the batch's next update starts from the result."""
        transaction, stage = self._transactions[part], self._stage
        samples = sum(micro.size for micro in micro_batches)
        trial = transaction.attempt(lambda: Loaded(micro_batches, []), samples)
        if trial.ballot.objection is not None or not trial.ballot.weight:
            transaction.abandon(Objection("retry", 0, ""))
            return
        self._tools.undo.discard()
        transaction.commit(trial)
        stage.progress.updates += 1
        if hook := stage.recipe.hooks.get("on_after_update"):
            stage.view.step_outputs = [output.everything for _, output in trial.outputs]
            hook()
            self._tools.log.take()
        transaction.drop_gradients()

    def validate(self, turn: int, micro: MicroBatch) -> Metrics | Trouble:
        stage, self._trouble = self._stage, None
        feed = _OneBatch(micro._replace(slot=turn * stage.target.ranks + micro.slot), stage.feed.layout)
        step = stage.recipe.validation_step
        evaluator = Evaluator(
            {stage.target.loader: cast(Feed, feed)}, step, stage.machine.modules, self._tools
        )
        stage.view.val_name = lambda: evaluator.current_loader
        self._tools.undo.take()
        try:
            metrics = evaluator.run().metrics
        except Halt as halt:
            return self._trouble or Trouble("error", Problem(str(halt)))
        finally:
            self._tools.undo.restore()
        if bad := [name for name, value in metrics.items() if not math.isfinite(value)]:
            return Trouble("not finite", Problem(f"{bad[0]} is not finite"))
        return metrics


class _OneBatch:
    def __init__(self, micro: MicroBatch, layout: Layout) -> None:
        self._micro, self.layout = micro, layout

    def batches(self, epoch: int, cursor: int) -> Generator[Batch, None, None]:
        yield Batch(self._micro.size, self._micro.indices, lambda _: Loaded([self._micro], []))
