"""The optimizers, schedulers, clipping and accumulation."""

from collections.abc import Callable
from typing import NamedTuple

from differential.model import LOSS_FACTOR
from torch import distributed, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import SGD, AdamW, SparseAdam
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

SGD_RATE = 0.02 / LOSS_FACTOR


def zero(parameters):
    if distributed.is_initialized():
        return ZeroRedundancyOptimizer(parameters, AdamW, lr=0.02)
    return AdamW(parameters, lr=0.02)  # The plain loop is one process.


OPTIMIZERS = {
    "SGD": lambda p: [SGD(p, SGD_RATE)],
    "momentum": lambda p: [SGD(p, SGD_RATE, momentum=0.5, weight_decay=LOSS_FACTOR)],
    "AdamW": lambda p: [AdamW(p, 0.02)],
    "two optimizers": lambda p: [AdamW(p[:2], 0.02), SGD(p[2:], SGD_RATE)],
    "ZeroRedundancyOptimizer": lambda p: [zero(p)],
}


class Schedule(NamedTuple):
    interval: str | None = None
    make: Callable | None = None
    monitor: str | None = None


SCHEDULERS = {
    "none": Schedule(),
    "per step": Schedule("step", lambda o: ExponentialLR(o, 0.9)),
    "per epoch": Schedule("epoch", lambda o: ExponentialLR(o, 0.5)),
    "plateau": Schedule("validation", lambda o: ReduceLROnPlateau(o, "min", 0.5, 0, 0.2), "val/loss"),
}
CLIPPING = {"none": None, "most steps": 0.2 * LOSS_FACTOR, "some steps": 1.5 * LOSS_FACTOR}
ACCUMULATION = {
    "1": {"accumulate_grad_batches": 1},
    "2": {"accumulate_grad_batches": 2},
    "3": {"accumulate_grad_batches": 3},
    "global batch of 7": {"global_batch_size": 7},
    "global batch of 18": {"global_batch_size": 18},
}


def build_optimizers(combination, model):
    sparse = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    dense = [p for p in model.parameters() if p.requires_grad and all(p is not s for s in sparse)]
    return OPTIMIZERS[combination.optimizer](dense) + ([SparseAdam(sparse, 0.02)] if sparse else [])
