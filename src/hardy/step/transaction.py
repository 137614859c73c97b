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
from hardy.step.outputs import Log, Output, read_output
from hardy.step.precision import Precision
from hardy.step.reduction import Reduction, share_from_first_rank
from hardy.step.undo import Undo
from hardy.transfers import Number, Readback, raise_if_broken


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
        raise_if_broken(self.world.device)  # Whatever the error says, it is then no batch's doing.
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
    reads_weights: bool = False
    """Whether to wait for each micro-batch's weight before its backward, even on a GPU."""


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
        self._shows_outputs = "on_after_update" in hooks
        self._update_may_draw = self._shows_outputs or not is_stock
        self._activity, self._progress = tools.around.activity, tools.around.progress
        self._key = seeds.derive(tools.settings.seed, "step", part)
        self._usual_seconds, self._clips = 0.0, bool(tools.settings.gradient_clip_val)
        self.gradients = Gradients(update.optimizers, self._start_reduction if tools.world.size > 1 else None)

    def _start_reduction(self, parameters: list[nn.Parameter]) -> Reduction:
        world, look_ahead = self._tools.world, self._tools.settings.find_unused_parameters
        assert world.gradient_group is not None
        self._activity.enter("start")
        return Reduction(
            parameters, self._modules(), world.gradient_group, self._activity, world.gpu, look_ahead
        )

    def attempt(
        self, load: Callable[[], Loaded], planned_samples: int, peek_next: Callable[[], Any] = lambda: None
    ) -> Trial:
        """Ends in a vote. Afterwards call `commit`, or `abandon`."""
        trial = self._try(Trial(), load, planned_samples, peek_next)
        if (objection := trial.ballot.objection) and objection.kind == "no weight":
            # A mean over no tokens has spoiled the gradients. A GPU tells only afterwards which one to leave out.
            self.abandon(objection)
            return self._try(Trial(reads_weights=True), load, planned_samples, peek_next)
        return trial

    def _try(
        self, trial: Trial, load: Callable[[], Loaded], planned_samples: int, peek_next: Callable[[], Any]
    ) -> Trial:
        tools = self._tools
        if self.gradients.follow_optimizers():
            tools.undo.refresh()
        tools.undo.take()
        began = perf_counter()
        # Weights are relative to this until the vote has told their true sum.
        reference = self._progress.weight_scale or planned_samples or 1
        loss_scale = tools.precision.loss_scale
        self._compute(trial, load, tools.world.size * loss_scale, reference)
        self._activity.enter("reduce")
        if self.gradients.reduction is not None:
            trial.ballot.unused = sorted(self.gradients.reduction.finish())
        self._share_buffers_before(trial.ballot)
        if trial.ballot.objection is None:
            self._measure(trial, peek_next)
            self._usual_seconds = max(perf_counter() - began, 0.9 * self._usual_seconds)
        else:
            self._await_device()
        tools.world.gpu.clear_marks()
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
        self._tools.precision.uploader.forget()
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
        if isinstance(weight, torch.Tensor):  # In its own type, such as bf16, the factor would be rounded.
            weight = float(weight) if weight.is_cpu or trial.reads_weights else weight.double()
        if micro.size and isinstance(weight, float) and weight == 0 and not loss.isfinite():
            return  # A mean over no tokens.
        output.loss = None  # It would keep the graph alive.
        if not is_last:
            output.copy_tensors(everything=self._shows_outputs)
        trial.outputs.append((micro, output))
        self._activity.enter("backward")
        if reduction is not None:
            reduction.before_backward(loss)
        factor = weight * scale / reference
        (loss if isinstance(factor, float) and factor == 1 else loss * factor).backward()

    def _measure(self, trial: Trial, peek_next: Callable[[], Any]) -> None:
        """Has the step's one wait for the device."""
        ballot = trial.ballot
        trial.norm = self.gradients.norm(to_clip=self._clips)
        numbers: list[Number] = [trial.norm]
        for micro, output in trial.outputs:
            numbers += [_weight(micro, output), *output.values.values()]
        readback = Readback(numbers)
        if readback.is_remote:
            self._tools.precision.uploader.send_ahead(peek_next())
        else:
            self._await_device()
        read = iter(readback.wait())
        trial.norm_value, bad, has_empty_mean, has_bad_weight = next(read), [], False, False
        for micro, output in trial.outputs:
            weight, values = next(read), dict(zip(output.values, read, strict=False))
            if not 0 <= weight < math.inf:
                bad.append(micro)
                has_bad_weight = True
            elif weight and not math.isfinite(values["train/loss"]):
                bad.append(micro)
            elif weight:
                ballot.weight += weight
                ballot.has_own_weight |= output.weight is not None
                for name, value in values.items():
                    total, counted = ballot.sums.get(name, (0.0, 0.0))
                    ballot.sums[name] = [total + value * weight, counted + weight]
            elif micro.size:
                has_empty_mean |= not math.isfinite(values["train/loss"])
        if bad:
            summary = "The 'weight' is negative or not finite" if has_bad_weight else "The loss is not finite"
            ballot.objection = self._not_finite("bad loss", summary, bad)
        elif has_empty_mean and not math.isfinite(trial.norm_value):
            ballot.objection = Objection(
                "no weight", self._tools.world.rank, "A loss of weight 0 is not finite"
            )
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
        except Exception as error:
            indices = [index for micro in micro_batches for index in micro.indices]
            second.objection = tools.object_to(error, indices, self._usual_seconds)
        logged = tools.log.take()
        self._activity.enter("reduce")
        self._share_buffers_before(second)
        if second.objection is None:
            trial.norm = self.gradients.norm(to_clip=self._clips)
            trial.norm_value, *values = Readback([trial.norm, *logged.values()]).wait()
            trial.logged = dict(zip(logged, values, strict=True))
            if not math.isfinite(trial.norm_value):
                second.objection = self._not_finite(
                    "bad loss", "on_before_update left a gradient that is not finite", micro_batches
                )
        second = tools.vote(second)
        trial.ballot.objection, trial.ballot.stop = second.objection, trial.ballot.stop or second.stop
        trial.ballot.buffers_resized = second.buffers_resized

    def _seed_alike(self) -> None:
        """Noise in an optimizer or a hook must be the same on all ranks."""
        seeds.seed_all(seeds.at(seeds.at(self._key, self._progress.step), 0), self._tools.world.device)

    def _share_buffers_before(self, ballot: Ballot) -> None:
        """Before the readback, so that its wait covers this too, and a rank lost here leaves the others whole."""
        world, undo = self._tools.world, self._tools.undo
        if world.size > 1 and undo.fits(undo.buffers()):
            self.share_buffers()
        elif world.size > 1:  # A rank that failed still has the old shapes, and all must make the same call.
            ballot.buffers_resized = True
            share_from_first_rank(undo.earlier_buffers(), world.gradient_group)

    def share_buffers(self) -> None:
        share_from_first_rank(self._tools.undo.buffers(), self._tools.world.gradient_group)

    def share_resized_buffers(self) -> None:
        """After the vote and before the gate: an update must never be queued behind a collective."""
        self.share_buffers()
        self._await_device()

    def _await_device(self) -> None:
        if (device := self._tools.world.device).type == "cuda":
            torch.cuda.current_stream(device).synchronize()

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
