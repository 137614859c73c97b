"""The model's features, and the steps that both loops run."""

from typing import NamedTuple

import torch
from differential.data import unpack
from torch import nn
from torch.utils.checkpoint import checkpoint

LENGTH, WIDTH = 3, 6


def dense():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh())


class Residual(nn.Sequential):
    def forward(self, h):
        return h + super().forward(h)


def tied():
    first, second = dense(), dense()
    second[0].weight = first[0].weight
    return Residual(first, second)


def frozen():
    return Residual(dense(), nn.BatchNorm1d(LENGTH), nn.Dropout(0.5)).requires_grad_(False).eval()


def flat_batch_norm():
    """Fails on one sample. Over two, a small `eps` would amplify rounding."""
    norm = nn.BatchNorm1d(LENGTH * WIDTH, eps=0.5)
    return nn.Sequential(nn.Flatten(), norm, nn.Unflatten(1, (LENGTH, WIDTH)))


class UnusedHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.sometimes, self.never = dense(), dense()

    def forward(self, h):
        return h + self.sometimes(h) if h[0, :, 0].argmax() == 0 else h


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.block, self.reentrant = Residual(dense(), nn.Dropout(0.2)), reentrant

    def forward(self, h):
        return checkpoint(self.block, h, use_reentrant=self.reentrant) if self.training else self.block(h)


class ResizedBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("means", torch.zeros(1))

    def forward(self, h):
        if self.training:
            self.means = torch.cat([self.means, h.detach().mean()[None]])
        return h - self.means.mean()


class SparseEmbedding(nn.Embedding):
    def forward(self, h):
        return h + 0.1 * super().forward(h.argmax(-1))


LAYERS = {
    "BatchNorm": lambda: nn.BatchNorm1d(LENGTH),
    "BatchNorm without a length": flat_batch_norm,
    "dropout": lambda: nn.Dropout(0.2),
    "tied weights": tied,
    "frozen part": frozen,
    "unused heads": UnusedHeads,
    "reentrant checkpointing": lambda: Checkpointed(reentrant=True),
    "non-reentrant checkpointing": lambda: Checkpointed(reentrant=False),
    "resized buffer": ResizedBuffer,
    "sparse embedding": lambda: SparseEmbedding(WIDTH, WIDTH, sparse=True),
}
"""Each maps `[samples, LENGTH, WIDTH]` to the same shape."""
FEATURES = [
    *LAYERS,
    "find_unused_parameters",
    "EMA",
    "weight",
    "training metric",
    "validation metric",
    "per-sample values",
]


class Precision(NamedTuple):
    setting: str
    dtype: torch.dtype = torch.float32
    autocast: torch.dtype | None = None
    overflow_step: int | None = None


PRECISIONS = {
    "32-true": Precision("32-true"),
    "64-true": Precision("64-true", torch.float64),
    "bf16-true": Precision("bf16-true", torch.bfloat16),
    "bf16-mixed": Precision("bf16-mixed", autocast=torch.bfloat16),
    "16-mixed": Precision("16-mixed", autocast=torch.float16),
    "16-mixed with an overflow": Precision("16-mixed", autocast=torch.float16, overflow_step=2),
}
LOSS_FACTOR = 2**-8
"""Keeps scaled fp16 gradients far below overflow, so that rounding never decides whether a step is left out."""


def build_model(combination):
    torch.manual_seed(combination.seed)
    layers = [make() for name, make in LAYERS.items() if name in combination.features]
    return nn.Sequential(nn.Linear(4, WIDTH), *layers, nn.Flatten(), nn.Linear(LENGTH * WIDTH, 1))


def tokens_of(ids):
    return 1 + ids % 4


def _step(combination, model, batch):
    x, y, ids = unpack(batch)
    errors = (model(x)[:, 0] - y).square()
    if "weight" not in combination.features:
        return {"loss": errors.mean()}, errors.detach()
    tokens = tokens_of(ids)
    return {"loss": (errors * tokens).sum() / tokens.sum(), "weight": tokens.sum()}, errors.detach()


def training_step(combination, model, batch, step):
    """What the step returns, and each sample's error."""
    output, errors = _step(combination, model, batch)
    factor = 2**20 if step == PRECISIONS[combination.precision].overflow_step else LOSS_FACTOR
    return output | {"loss": output["loss"] * factor}, errors


def validation_step(combination, model, batch):
    output, errors = _step(combination, model, batch)
    return output | ({"errors": errors} if "per-sample values" in combination.features else {}), errors


@torch.no_grad()
def update_ema(ema, model):
    for average, parameter in zip(ema.parameters(), model.parameters(), strict=True):
        average.lerp_(parameter, 0.25)
