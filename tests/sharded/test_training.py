"""A sharded run gives what DDP gives. tests/differential compares the gradients with a plain loop's."""

import pytest
import torch
from harness import at, kill, rank
from sharded.tools import HSDP, WIDTH, Block, Blocks, Sharded, assert_close
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import hardy

DDP = {"trainer.strategy": "ddp"}


@pytest.mark.parametrize(("ranks", "changes"), [(3, {}), (4, HSDP)], ids=["fsdp", "hsdp"])
def test_the_weights_and_metrics_are_those_of_ddp(sharded, ranks, changes):
    """The last batch of an epoch has fewer samples than there are ranks, and so has the last of a validation."""
    ours, theirs = sharded(**changes).run(ranks), sharded(**DDP).run(ranks)
    assert_close(ours, theirs)
    assert ours.result["metrics"] == pytest.approx(theirs.result["metrics"], rel=1e-4)
    assert "WARNING" not in ours.log and "Warning" not in ours.log


def test_in_true_bf16_the_loss_follows_that_of_ddp(sharded):
    ours, theirs = (
        sharded(trainer__precision="bf16-true", trainer__max_steps=4, **each) for each in ({}, DDP)
    )
    assert {tensor.dtype for tensor in ours.run(3).tensors.values()} == {torch.bfloat16, torch.int64}
    theirs.run(3)
    for name in ("train/loss", "train/grad_norm"):
        assert ours.metric(name) == pytest.approx(
            theirs.metric(name), rel=4 * torch.finfo(torch.bfloat16).eps
        )


class Wayward(Blocks):
    """Each rank runs other blocks, and as often as its batch says."""

    def forward(self, x, step=None):
        h = self.first(x.flatten(1))
        for number in x[0].argsort().flatten().tolist()[: 1 + int(x[0, 0, 0] > 0) * 2]:
            h = self.blocks[number % 2](h) if number < 3 else h
        return self.last(h).squeeze(1)


class Astray(Sharded):
    def make_model(self):
        return Wayward(is_noisy=False)

    def training_step(self, batch):
        loss = super().training_step(batch)
        return None if batch["index"][0] % 5 == 0 else loss


@pytest.mark.parametrize(("ranks", "changes"), [(3, {}), (4, HSDP)], ids=["fsdp", "hsdp"])
def test_the_ranks_may_run_different_blocks_or_no_backward(sharded, ranks, changes):
    ours = sharded(Astray, **changes).run(ranks)
    assert_close(ours, sharded(Astray, **DDP).run(ranks))  # Weight decay would show a gradient of zeros.
    assert sharded(Astray, **changes).run(ranks, [kill(1, step=5)]).state == ours.state


class Sampling(Sharded):
    """Uses the model on one rank alone, and its parts without their parent."""

    def training_step(self, batch):
        h = batch["x"].flatten(1) @ self.model.first.weight.T
        with torch.no_grad():
            target = self.ema.last(self.ema.blocks[0](self.ema.first(batch["x"].flatten(1))))
        return (self.model.last(self.model.blocks[1](h)) - target - batch["y"][:, None]).square().mean()

    def on_after_update(self):
        super().on_after_update()
        if self.rank == 0:
            with torch.no_grad():
                self.log("sample", self.ema.blocks[2](self.ema.first(torch.ones(8))).sum())

    def on_fit_end(self):
        if self.rank == 0:
            torch.save(self.full_state_dict(), "full.pt")


def test_one_rank_may_call_the_model_alone_and_a_step_may_call_its_parts(sharded):
    ours, theirs = sharded(Sampling), sharded(Sampling, **DDP)
    outcome = ours.run(3)
    assert_close(outcome, theirs.run(3))
    assert ours.metric("sample") == pytest.approx(theirs.metric("sample"), rel=1e-4) != {}
    full = torch.load(ours.folder / "full.pt")
    torch.testing.assert_close(full, outcome.tensors, rtol=0, atol=0)
    assert full["first.weight"].data_ptr() == full["tied.weight"].data_ptr()


def after_fit(trainer):
    trainer.fit()
    sharded = {name for name, parameter in trainer.ema.named_parameters() if isinstance(parameter, DTensor)}
    with torch.no_grad():
        output = trainer.model.eval()(torch.ones(1, 2, 4))
    return sharded, output, trainer.full_state_dict(), trainer.validate(), trainer.validate("latest")


def test_the_model_can_be_called_gathered_and_validated_after_fit(sharded):
    job = sharded()
    (names, output, full, live, loaded), other, _ = job.run(3, action=after_fit).returned
    (plain := Blocks().eval()).load_state_dict(full)
    assert names == {name for name, _ in plain.named_parameters()} - {"scale"}
    torch.testing.assert_close(output, plain(torch.ones(1, 2, 4)))
    assert other[2] == {} and live == loaded == {"val/loss": job.status["metrics"]["val/loss"]}


class InPlace(Blocks):
    def __init__(self):
        super().__init__(is_noisy=False)
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x, step=None):
        for block in self.blocks:
            x = block(x).relu_().add(x)  # With three dimensions, a Linear's output is a view.
        return self.last(self.first(x.flatten(1))).squeeze(1)


class Habitual(Sharded):
    """What plain FSDP2 gets wrong without an error."""

    def make_model(self):
        return InPlace()

    def on_before_update(self):
        norm = sum(p.grad.norm().item() ** 2 for p in self.model.parameters() if p.grad is not None) ** 0.5
        self.model.first.weight.grad.data = self.model.first.weight.grad / norm
        self.log("norm", self.model.last.weight.grad.norm())
        at("before update", step=self.step)

    @torch.no_grad()
    def on_after_update(self):
        weight = self.model.first.weight
        weight.data = weight.data * (0.9 if weight.abs().max() > 0.3 else 1.1)
        weight[4] = weight[1]
        weight.data[:, 0] = 0


def test_ordinary_code_on_weights_and_gradients_does_what_it_does_under_ddp(sharded):
    ours, theirs = sharded(Habitual), sharded(Habitual, **DDP)
    outcome = ours.run(3)
    assert_close(outcome, theirs.run(3))
    assert ours.metric("norm") == pytest.approx(theirs.metric("norm"), rel=1e-4) != {}
    assert "Warning" not in outcome.log


class Custom(Sharded):
    def make_model(self):
        model = Blocks(is_noisy=False)
        model.blocks[2] = checkpoint_wrapper(model.blocks[2])
        model.blocks[0].up.requires_grad_(False)
        model.last.weight.is_exempt = True
        return model

    def shard_model(self, mesh):
        policy = MixedPrecisionPolicy(torch.float64, torch.float64, output_dtype=torch.float32)
        fully_shard(list(self.model.blocks[:2]), mesh=mesh)
        fully_shard(self.model.blocks[2], mesh=mesh, mp_policy=policy)

    def configure_optimizers(self):
        trained = [p for p in self.model.parameters() if not getattr(p, "is_exempt", False)]
        return torch.optim.NAdam(trained, lr=0.02)


def test_shard_model_chooses_the_units_and_a_kill_changes_nothing(sharded):
    ours = sharded(Custom).run(3)
    assert_close(ours, sharded(Custom, **DDP).run(3))
    assert sharded(Custom).run(3, [kill(1, step=5)]).state == ours.state


class Compiled(Sharded):
    def make_model(self):
        torch.compiler.set_stance(force_backend="aot_eager")
        return Blocks()


def graphs(trainer):
    return rank.fit(trainer) | {"graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"]}


def test_a_compiled_model_gives_the_same_weights(sharded):
    changes = {"trainer.max_steps": 3, "val_size": 3}
    compiled = sharded(Compiled, trainer__compile=True, **changes).run(3, action=graphs)
    assert_close(compiled, sharded(**DDP, **changes).run(3))
    assert compiled.returned[0]["graphs"]


class Adversarial(Sharded):
    def configure_model(self):
        self.state.update(calls=[])
        makers = nn.ModuleList(Block(0.1) for _ in range(2))
        return {"makers": makers, "critic": nn.Sequential(Block(0), Block(0), nn.Linear(WIDTH, 1))}

    def configure_optimizers(self):
        return [
            {
                "optimizer": torch.optim.SGD(self.model.critic.parameters(), 0.1, 0.9),
                "step": self.critic_step,
            },
            {"optimizer": torch.optim.SGD(self.model.makers.parameters(), 0.1, 0.9), "step": self.maker_step},
        ]

    def fake(self, batch):
        return self.model.makers[1](self.model.makers[0](torch.randn(len(batch["x"]), WIDTH)))

    def critic_step(self, batch):
        real, fake = (
            self.model.critic(batch["x"].flatten(1)[:, :WIDTH]),
            self.model.critic(self.fake(batch).detach()),
        )
        return (real - 1).square().mean() + fake.square().mean()

    def maker_step(self, batch):
        return at("forward", (self.model.critic(self.fake(batch)) - 1).square().mean(), step=self.step)

    val_dataloader, on_after_update = hardy.Trainer.val_dataloader, hardy.Trainer.on_after_update


def test_a_dict_of_modules_with_two_updates_trains_as_under_ddp(sharded):
    changes = {"trainer.checkpoint.monitor": None}
    ours = sharded(Adversarial, **changes).run(3)
    assert_close(ours, sharded(Adversarial, **DDP, **changes).run(3))
    assert sharded(Adversarial, **changes).run(3, [kill(2, step=6)]).state == ours.state


class OnlyRankZeroLoads(Sharded):
    def make_model(self):
        model = Blocks()
        if self.rank == 0:
            nn.init.constant_(model.first.weight, 0.25)
        return model


def test_weights_that_only_rank_zero_has_loaded_reach_every_shard(sharded):
    outcome = sharded(OnlyRankZeroLoads, lr=0.0, trainer__max_steps=1).run(3)
    assert (outcome.tensors["first.weight"] == 0.25).all()
