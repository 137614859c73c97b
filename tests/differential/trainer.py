"""A combination as a hardy trainer, which records its micro-batches and gradients for the plain loop."""

import copy

import torch
from differential import data, model, optimization
from differential.plain import MicroBatch, final_state
from harness import at
from harness.rank import fit, whole
from torchmetrics import MeanMetric

import hardy


def settings(combination):
    return optimization.ACCUMULATION[combination.accumulation] | {
        "accelerator": "cpu",
        "strategy": "fsdp" if combination.shard_size else "ddp",
        "shard_size": combination.shard_size,
        "seed": combination.seed,
        "max_epochs": combination.epochs,
        "precision": model.PRECISIONS[combination.precision].setting,
        "gradient_clip_val": optimization.CLIPPING[combination.clipping],
        "find_unused_parameters": "find_unused_parameters" in combination.features,
        "validation": {"every_steps": data.VALIDATIONS[combination.validation].every_steps},
        "checkpoint": {"every_steps": 2},
    }


# Each rank is a process of its own. On the trainer, these would be reported as unsaved state.
micro_batches, gradients = [], {}


def fit_and_report(trainer):
    returned = fit(trainer)
    final = final_state(trainer.model, trainer.ema, trainer.optimizers)
    final |= {name: {key: whole(tensor) for key, tensor in final[name].items()} for name in ("model", "ema")}
    # Not the parameter groups: inside ZeRO they are a copy, which is out of date between steps.
    state = returned["state"]
    state |= {"optimizers": [optimizer["state"] for optimizer in state["optimizers"]], "lr": final["lr"]}
    return returned | {"final": final, "micro_batches": micro_batches, "gradients": gradients}


def mark_backward(module, args, output):
    if output.requires_grad:  # A hook, since an autograd.Function turns off the search for unused parameters.
        output.register_hook(lambda gradient: at("backward", gradient))


class Generated(hardy.Trainer):
    def __init__(self, combination, cfg):
        super().__init__(cfg)
        self.combination = combination

    def configure_model(self):
        features, net = self.combination.features, model.build_model(self.combination)
        self.ema = copy.deepcopy(net).requires_grad_(False) if "EMA" in features else None
        self.train_error = MeanMetric() if "training metric" in features else None
        self.val_error = MeanMetric() if "validation metric" in features else None
        net[0].register_forward_hook(mark_backward)
        return net

    def shard_model(self, mesh):
        """The model has no repeated blocks. These include one that only some micro-batches run."""
        from torch.distributed.fsdp import fully_shard

        heads = (
            part for layer in self.model if isinstance(layer, model.UnusedHeads) for part in layer.children()
        )
        checkpointed = (layer.block for layer in self.model if isinstance(layer, model.Checkpointed))
        for block in (
            *heads,
            *checkpointed,
            *(layer for layer in self.model if isinstance(layer, model.Residual)),
        ):
            fully_shard(block, mesh=mesh)

    def train_dataloader(self):
        source = data.Source(self.combination.size, self.rank, self.world_size, at)
        return data.train_loader(self.combination, source)

    def val_dataloader(self):
        return data.val_loader(self.combination)

    def configure_optimizers(self):
        optimizers = optimization.build_optimizers(self.combination, self.model)
        optimizers[0].register_step_pre_hook(self.record_gradients)
        interval, make, monitor = optimization.SCHEDULERS[self.combination.scheduler]
        if make is None:
            return optimizers
        return optimizers, [
            {"scheduler": make(o), "interval": interval, "monitor": monitor} for o in optimizers
        ]

    def record_gradients(self, *_):
        named = self.model.named_parameters()
        gradients[self.step] = {name: whole(p.grad).clone() for name, p in named if p.grad is not None}

    def training_step(self, batch):
        seen = copy.deepcopy(data.unpack(batch))
        micro = MicroBatch(self.epoch, self.step, self.rank, seen, random_state := torch.get_rng_state())
        # A step that overflows runs a second time, with the same seeds.
        may_repeat = self.step == model.PRECISIONS[self.combination.precision].overflow_step
        if not may_repeat or not any(torch.equal(random_state, earlier[-1]) for earlier in micro_batches):
            micro_batches.append(micro)
        output, errors = model.training_step(self.combination, self.model, batch, self.step)
        if self.train_error is not None:
            self.train_error.update(errors)
        return at("forward", output)

    def validation_step(self, batch):
        output, errors = model.validation_step(self.combination, self.model, batch)
        if self.val_error is not None:
            self.val_error.update(errors)
        return at("validation", output)

    def on_epoch_start(self):
        at("epoch start")

    def on_after_update(self):
        # A step is tried again if BatchNorm refuses a micro-batch of one sample. Keep only its last try.
        earlier = sum(micro.step < self.step for micro in micro_batches)
        del micro_batches[earlier : len(micro_batches) - len(self.step_outputs)]
        if self.ema is not None:
            model.update_ema(self.ema, self.model)
        at("after update")

    def on_validation_end(self, metrics):
        if self.val_error is not None:
            metrics["val/metric"] = self.val_error.compute().item()
            self.val_error.reset()
        at("validation end")

    def on_epoch_end(self):
        if self.train_error is not None:
            self.log("train/metric", self.train_error.compute())
            self.train_error.reset()
        at("epoch end")


class WithBeforeUpdate(Generated):
    """A class of its own, since hardy scales and clips gradients by another route when this hook exists."""

    def on_before_update(self):
        at("before update")


def make_trainer(combination, cfg):
    return (WithBeforeUpdate if combination.place == "before update" else Generated)(combination, cfg)
