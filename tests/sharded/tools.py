"""A small model of blocks whose shards are uneven or empty, and a trainer for it that knows nothing of FSDP."""

import copy

import torch
from harness import Toy, at
from harness.toy import Tripwire
from torch import nn

IMPORTS = ("hardy.parallel.fsdp.strategy", "torch.distributed.checkpoint", "hardy.distributed.fabric")
FSDP = {"trainer.strategy": "fsdp", "trainer.gradient_clip_val": 1.0, "trainer.max_epochs": 2}
HSDP = {"trainer.shard_size": 2}
RARE_SAVES = {"trainer.checkpoint.every_steps": 1000}
WIDTH = 7


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, h):
        return h + self.dropout(self.down(self.up(self.norm(h)).tanh()))


class Blocks(nn.Module):
    """With tied weights outside the blocks, and a scalar, which FSDP cannot shard."""

    def __init__(self, is_noisy=True):
        super().__init__()
        self.first, self.tied = nn.Linear(8, WIDTH), nn.Linear(8, WIDTH, bias=False)
        self.tied.weight = self.first.weight
        self.norm = nn.BatchNorm1d(2) if is_noisy else nn.Identity()
        self.blocks = nn.ModuleList(Block(0.1 * is_noisy) for _ in range(3))
        self.last, self.scale = nn.Linear(WIDTH, 1), nn.Parameter(torch.ones(()))

    def reset_parameters(self):
        nn.init.ones_(self.scale)

    def forward(self, x, step=None):
        x = self.norm(x).flatten(1)
        h = self.blocks[0](self.first(x) + self.tied(x.cos()))
        h = self.blocks[1](Tripwire.apply(at("between blocks", h, step=step), step))
        return self.scale * self.last(self.blocks[2](h)).squeeze(1)


class Sharded(Toy):
    """`quiet` leaves out whatever depends on how a batch is divided. `meta` builds on the meta device."""

    def configure_model(self):
        with torch.device("meta" if self.cfg.get("meta") else "cpu"):
            model = at("configure", self.make_model())
        self.ema = copy.deepcopy(model).requires_grad_(False)
        self.state.update(calls=[], noise=torch.zeros(()))
        return model

    def make_model(self):
        return Blocks(not self.cfg.get("quiet"))

    def training_step(self, batch):
        loss = super().training_step(batch)
        for index in set(batch["index"].tolist()):
            loss = at("in step", loss, index=index)
        return loss

    def on_before_update(self):
        at("before update", self, step=self.step)


def starts(job):
    return [event["step"] for event in job.events("start")]


def rescues(job):
    return [event["step"] for event in job.events("checkpoint") if event["why"] == "rescue"]


def assert_close(outcome, expected):
    torch.testing.assert_close(outcome.tensors, expected.tensors, rtol=1e-4, atol=1e-5)
