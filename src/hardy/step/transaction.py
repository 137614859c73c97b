"""One try at one update. Until the vote passes, nothing has changed that cannot be put back."""

import gc
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import nn

from hardy import seeds
from hardy.config.settings import Settings
from hardy.data.batch import Loaded, MicroBatch, Surroundings, plain_index, tensors_in
from hardy.errors import Failed, HardyError
from hardy.process.gate import Gate
from hardy.process.world import World
from hardy.step.ballot import Ballot, Objection, Vote
from hardy.step.gradients import Gradients
from hardy.step.optimization import Update
from hardy.step.outputs import Log, Number, Output, read_back, read_output
from hardy.step.precision import Precision
from hardy.step.reduction import Reduction, share_from_first_rank
from hardy.step.undo import Undo


@dataclass(frozen=True)
class Tools:
    """What training and validation steps share."""

    settings: Settings
    around: Surroundings
    world: World
    precision: Precision
    gate: Gate
    undo: Undo
    vote: Vote
    log: Log

    def object_to(self, error: Exception, indices: Any, seconds: float) -> Objection:
        """`seconds` is how long such a step takes. If the others need far longer, they wait for this rank."""
        objection = Objection.to(error, self.world.rank, indices, self.around.classify)
        patience = min(self.settings.faults.step_timeout, 5 + 5 * seconds)
        self.around.activity.failure = objection.problem.story, patience
        return objection


@dataclass
class Trial:
    ballot: Ballot = field(default_factory=Ballot)
    outputs: list[tuple[MicroBatch, Output]] = field(default_factory=list)
    norm: Number = 0.0
    norm_value: float = 0.0
    factor: float = 1.0
    """What the gradients must still be multiplied by."""
    logged: dict[str, float] = field(default_factory=dict)


class Transaction:
    def __init__(
        self,
        update: Update,
        part: int,
        tools: Tools,
        modules: Callable[[], list[nn.Module]],
        hooks: Mapping[str, Callable[[], None]],
    ) -> None:
        self.update = update
        self._tools, self._modules, self._before_update = tools, modules, hooks.get("on_before_update")
        is_stock = all(
            type(optimizer).__module__.startswith("torch.optim.") for optimizer in update.optimizers
        )
        self._update_may_draw = "on_after_update" in hooks or not is_stock
        self._activity, self._progress = tools.around.activity, tools.around.progress
        self._key = seeds.derive(tools.settings.seed, "step", part)
        self._usual_seconds, self._clips = 0.0, bool(tools.settings.gradient_clip_val)
        self.gradients = Gradients(update.optimizers, self._start_reduction if tools.world.size > 1 else None)

    def _start_reduction(self, parameters: list[nn.Parameter]) -> Reduction:
        tools = self._tools
        assert tools.world.gradient_group is not None
        self._activity.enter("start")
        look_ahead = tools.settings.find_unused_parameters
        return Reduction(parameters, self._modules(), tools.world.gradient_group, self._activity, look_ahead)

    def attempt(self, load: Callable[[], Loaded], planned_samples: int) -> Trial:
        """Ends in a vote. Afterwards call `commit`, or `abandon`."""
        tools, trial = self._tools, Trial()
        if self.gradients.follow_optimizers():
            tools.undo.refresh()
        tools.undo.take()
        # Weights are relative to this until the vote has told their true sum.
        reference = self._progress.weight_scale or planned_samples or 1
        loss_scale = tools.precision.loss_scale
        self._compute(trial, load, tools.world.size * loss_scale, reference)
        self._activity.enter("reduce")
        if self.gradients.reduction is not None:
            trial.ballot.unused = sorted(self.gradients.reduction.finish())
        if trial.ballot.objection is None:
            self._measure(trial)
        trial.ballot = ballot = tools.vote(trial.ballot)
        if ballot.objection is None and ballot.weight:
            for index in ballot.unused:
                self.gradients.parameters[index].grad = None
            trial.factor = reference / ballot.weight / loss_scale
            if self._before_update is not None:
                self._run_hook(trial, self._before_update)
        return trial

    def _compute(self, trial: Trial, load: Callable[[], Loaded], scale: float, reference: float) -> None:
        micro, began = None, perf_counter()
        try:
            micro_batches, trial.ballot.drops = load()
            for micro in micro_batches:
                self._run_micro_batch(trial, micro, micro is micro_batches[-1], scale, reference)
            self._usual_seconds = max(perf_counter() - began, 0.9 * self._usual_seconds)
            return
        except Exception as error:
            if micro is None and not isinstance(error, HardyError):
                raise
            seconds = self._usual_seconds or 1 + perf_counter() - began
            objection = self._tools.object_to(error, micro.indices if micro else (), seconds)
            trial.ballot.objection = replace(
                objection, in_backward=self._activity.phase in ("backward", "reduce")
            )
        trial.outputs.clear()
        self._tools.log.take()
        if objection.kind == "out of memory":  # Only now has the traceback let go of the activations.
            gc.collect()
            torch.cuda.empty_cache()

    def _run_micro_batch(
        self, trial: Trial, micro: MicroBatch, is_last: bool, scale: float, reference: float
    ) -> None:
        tools, reduction = self._tools, self.gradients.reduction
        self._activity.enter("forward")
        seeds.seed_all(seeds.at(seeds.at(self._key, self._progress.step), micro.slot + 1), tools.world.device)
        call = partial(self.update.step, tools.precision.prepare(micro.data))
        with tools.precision.forward_context():
            returned = call() if reduction is None else reduction.forward(call, reduce=is_last)
        output = read_output(returned, tools.log.take(), "train")
        if returned is None:
            return
        if not isinstance(loss := output.loss, torch.Tensor) or loss.numel() != 1:
            what = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise Failed(f"A training step must give a tensor of one number as its 'loss', not {what}.")
        weight = _weight(micro, output)
        if isinstance(weight, torch.Tensor) and weight.is_cpu:
            weight = float(weight)
        if micro.size and isinstance(weight, float) and weight == 0 and not loss.isfinite():
            return  # A mean over no tokens.
        output.loss = None  # It would keep the graph alive.
        trial.outputs.append((micro, output))
        self._activity.enter("backward")
        if reduction is not None:
            reduction.before_backward(loss)
        factor = weight * scale / reference
        (loss if isinstance(factor, float) and factor == 1 else loss * factor).backward()

    def _measure(self, trial: Trial) -> None:
        ballot = trial.ballot
        trial.norm = self.gradients.norm(to_clip=self._clips)
        numbers: list[Number] = [trial.norm]
        for micro, output in trial.outputs:
            numbers += [_weight(micro, output), *output.values.values()]
        read = iter(read_back(numbers))
        trial.norm_value, bad = next(read), []
        for micro, output in trial.outputs:
            weight, values = next(read), dict(zip(output.values, read, strict=False))
            if not weight >= 0 or weight == math.inf or (weight and not math.isfinite(values["train/loss"])):
                bad.append(micro)
            elif weight:
                ballot.weight += weight
                ballot.has_own_weight |= output.weight is not None
                for name, value in values.items():
                    total, counted = ballot.sums.get(name, (0.0, 0.0))
                    ballot.sums[name] = [total + value * weight, counted + weight]
        if bad:
            ballot.objection = self._not_finite("bad loss", "The loss is not finite", bad)
        elif not math.isfinite(trial.norm_value):
            ballot.objection = self._not_finite(
                "bad gradient", "The gradient is not finite", [m for m, _ in trial.outputs]
            )

    def _not_finite(self, kind: str, summary: str, micro_batches: list[MicroBatch]) -> Objection:
        is_routine = kind == "bad gradient" and self._tools.precision.loss_scale > 1
        indices = [] if is_routine else [index for micro in micro_batches for index in _suspects(micro)]
        return Objection(kind, self._tools.world.rank, summary, indices=plain_index(indices))

    def _run_hook(self, trial: Trial, hook: Callable[[], None]) -> None:
        """The hook must see the true gradients, and may fail or spoil them, so it takes a second vote."""
        tools, second = self._tools, Ballot()
        self._activity.enter("update")
        tools.gate.before_change()
        self.gradients.scale(trial.factor)
        trial.factor = 1.0
        self._seed_alike()
        micro_batches = [micro for micro, _ in trial.outputs]
        try:
            hook()
            logged = tools.log.take()
            trial.norm = self.gradients.norm(to_clip=self._clips)
            trial.norm_value, *values = read_back([trial.norm, *logged.values()])
            trial.logged = dict(zip(logged, values, strict=True))
            if not math.isfinite(trial.norm_value):
                second.objection = self._not_finite(
                    "bad loss", "on_before_update left a gradient that is not finite", micro_batches
                )
        except Exception as error:
            tools.log.take()
            indices = [index for micro in micro_batches for index in micro.indices]
            second.objection = tools.object_to(error, indices, self._usual_seconds)
        second = tools.vote(second)
        trial.ballot.objection, trial.ballot.stop = second.objection, trial.ballot.stop or second.stop

    def _seed_alike(self) -> None:
        """Noise in an optimizer or a hook must be the same on all ranks."""
        seeds.seed_all(seeds.at(seeds.at(self._key, self._progress.step), 0), self._tools.world.device)

    def share_buffers(self) -> None:
        """Before the gate, since a rank that is lost here leaves the others' state whole."""
        if self._tools.world.size > 1:
            share_from_first_rank(self._tools.undo.buffers(), self._tools.world.gradient_group)

    def commit(self, trial: Trial) -> None:
        """Inside the gate."""
        if self._before_update is None and self._update_may_draw:
            self._seed_alike()
        self.gradients.scale(trial.factor)
        trial.norm_value *= trial.factor
        most = self._tools.settings.gradient_clip_val
        if most and isinstance(trial.norm, torch.Tensor) and trial.norm_value + 1e-6 > 0.99 * most:
            self.gradients.clip(trial.norm * trial.factor, most)
        for optimizer in self.update.optimizers:
            optimizer.step()
        self._tools.precision.adapt_scale(overflowed=False)

    def drop_gradients(self) -> None:
        for parameter in self._tools.undo.parameters:
            parameter.grad = None

    def abandon(self, objection: Objection) -> None:
        self._tools.undo.restore()
        self.drop_gradients()
        if objection.in_backward:  # A backward that ended early may have left DDP's reducer half way.
            self.gradients.close()


def _weight(micro: MicroBatch, output: Output) -> Number:
    return float(micro.size) if output.weight is None or not micro.size else output.weight


def _suspects(micro: MicroBatch) -> list[Any]:
    """The samples that hold a value that is not finite, or all of them if none does."""
    count, flagged = len(micro.indices), set()
    for tensor in tensors_in(micro.data):
        if tensor.is_floating_point() and tensor.layout is torch.strided and tensor.shape[:1] == (count,):
            flagged |= set((~tensor.isfinite()).reshape(count, -1).any(1).nonzero().flatten().tolist())
    return [micro.indices[offset] for offset in sorted(flagged)] or list(micro.indices)
