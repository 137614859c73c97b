"""A combination in a plain PyTorch loop, with all ranks in one process. Nothing here imports hardy.

It trains on the micro-batches that hardy saw. Each step's gradient is computed here and kept for comparison, and
the optimizers are then given hardy's. So rounding cannot build up: only gradients and means need a tolerance,
that of a single step, and weights, buffers and learning rates must agree bit for bit.
"""

import copy
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from differential import data, model, optimization


class MicroBatch(NamedTuple):
    epoch: int
    step: int
    rank: int
    batch: tuple
    rng_state: torch.Tensor

    @property
    def size(self):
        return len(self.batch[0])


def grouped(micro_batches, field):
    groups = defaultdict(list)
    for micro in micro_batches:
        groups[getattr(micro, field)].append(micro)
    return dict(sorted(groups.items()))


def final_state(net, ema, optimizers):
    return {
        "model": dict(net.state_dict()),
        "ema": dict(ema.state_dict()) if ema else {},
        "training": [module.training for module in net.modules()],
        "lr": [optimizer.param_groups[0]["lr"] for optimizer in optimizers],
    }


class PlainLoop:
    def __init__(self, combination):
        self.combination, self.precision = combination, model.PRECISIONS[combination.precision]
        self.model = model.build_model(combination).to(self.precision.dtype)
        self.ema = copy.deepcopy(self.model) if "EMA" in combination.features else None
        self.optimizers = optimization.build_optimizers(combination, self.model)
        self.schedule = optimization.SCHEDULERS[combination.scheduler]
        self.schedulers = [self.schedule.make(o) for o in self.optimizers if self.schedule.make]
        self.scaler = torch.amp.GradScaler("cpu", enabled=self.precision.autocast is torch.float16)
        self.step, self.train_errors = 0, []
        self.gradients, self.metrics = {}, defaultdict(dict)

    def fit(self, micro_batches, hardy_gradients):
        every_steps = data.VALIDATIONS[self.combination.validation].every_steps
        for epoch in grouped(micro_batches, "epoch").values():
            for global_batch in grouped(epoch, "step").values():
                before = copy.deepcopy((dict(self.model.named_buffers()), self.train_errors))
                loss = self.backward(global_batch)
                was_applied = self.update(hardy_gradients.get(self.step))
                self.step += 1
                if was_applied:
                    self.log("train/loss", loss)
                    self.log("lr", self.optimizers[0].param_groups[0]["lr"])
                else:
                    self.undo_forward(*before)
                self.step_schedulers("step")
                if every_steps and self.step % every_steps == 0:
                    self.step_schedulers("validation", self.validate())
            if not every_steps:
                self.step_schedulers("validation", self.validate())
            if "training metric" in self.combination.features:
                self.log("train/metric", fmean(self.train_errors))
            self.train_errors.clear()
            self.step_schedulers("epoch")
        if self.step not in self.metrics["val/loss"]:
            self.validate()
        return final_state(self.model, self.ema, self.optimizers)

    def undo_forward(self, buffers, train_errors):
        """The one documented difference: after an overflow hardy undoes the whole step, and not only its update."""
        self.train_errors = train_errors
        for name, buffer in buffers.items():
            owner, _, own = name.rpartition(".")
            setattr(self.model.get_submodule(owner), own, buffer)

    def backward(self, global_batch):
        """Leave the gradient of the weighted mean in the model, as DDP would, and return that mean."""
        ranks = self.combination.ranks
        replicas = [self.model, *(copy.deepcopy(self.model) for _ in range(1, ranks))]
        total = sum(self.weight_of(micro.batch) for micro in global_batch)
        mean = 0.0
        for micro in global_batch:
            torch.set_rng_state(micro.rng_state)
            with self.autocast():
                output, errors = model.training_step(
                    self.combination, replicas[micro.rank], micro.batch, self.step
                )
            share = self.weight_of(micro.batch) / total
            self.scaler.scale(output["loss"] * (share * ranks)).backward()
            mean += output["loss"].item() * share
            self.train_errors += errors.tolist()
        for copies in zip(*(replica.parameters() for replica in replicas), strict=True):
            if grads := [p.grad.to_dense() / ranks for p in copies if p.grad is not None]:
                copies[0].grad = sum(grads)  # Dense, since clip_grad_norm_ takes no sparse gradient.
        return mean

    def update(self, hardy_gradients):
        """Returns whether the update was applied, which it is unless fp16 overflowed."""
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        if max_norm := optimization.CLIPPING[self.combination.clipping]:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)
        own = {name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}
        for name, parameter in self.model.named_parameters():
            parameter.grad = (hardy_gradients or own).get(name)
        scale = self.scaler.get_scale()
        for optimizer in self.optimizers:
            self.scaler.step(optimizer)
        self.scaler.update()
        self.model.zero_grad()
        if self.scaler.get_scale() < scale:
            return False
        self.gradients[self.step] = own
        if self.ema:
            model.update_ema(self.ema, self.model)
        return True

    @torch.no_grad()
    def validate(self):
        """Log the validation's metrics, and return its loss."""
        net, dtype = copy.deepcopy(self.model).eval(), self.precision.dtype
        losses, weights, errors = [], [], []
        for x, y, ids in data.val_loader(self.combination):
            batch = x.to(dtype), y.to(dtype), ids
            with self.autocast():
                output, batch_errors = model.validation_step(self.combination, net, batch)
            losses.append(output["loss"].item())
            weights.append(self.weight_of(batch))
            errors += batch_errors.tolist()
        self.log("val/loss", np.average(losses, weights=weights).item())
        if "per-sample values" in self.combination.features:
            self.log("val/errors", fmean(errors))
        if "validation metric" in self.combination.features:
            self.log("val/metric", fmean(errors))
        return self.metrics["val/loss"][self.step]

    def weight_of(self, batch):
        ids = batch[2]
        return model.tokens_of(ids).sum().item() if "weight" in self.combination.features else len(ids)

    def autocast(self):
        return torch.autocast("cpu", self.precision.autocast, enabled=self.precision.autocast is not None)

    def step_schedulers(self, interval, *monitored):
        if interval == self.schedule.interval:
            for scheduler in self.schedulers:
                scheduler.step(*monitored)

    def log(self, name, value):
        self.metrics[name][self.step] = value
