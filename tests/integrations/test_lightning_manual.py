"""Manual optimization: as under Lightning's own Trainer, and exact after faults between its updates."""

import re
from importlib import import_module

import pytest
import torch
from harness import Fault, kill, raises
from harness.rank import fit

CFG = {"trainer": {"max_epochs": 3, "checkpoint": {"every_steps": 4}, "faults": {"outage_timeout": 10}}}


def gan(cfg):
    return import_module("integrations.gan").under_hardy(cfg)


def with_tracker(trainer):
    return fit(trainer) | {"tracker": trainer.model.trainer.callbacks[0].state_dict()}


def by_hardy(cfg):
    trainer = gan(cfg)
    trainer.fit()
    return import_module("integrations.gan").summary(trainer.model)


def by_lightning(cfg):
    module = import_module("integrations.gan")
    trainer = module.under_lightning(cfg)
    trainer.lightning_module.trainer = trainer
    return module.summary(trainer.lightning_module)


def assert_same(one, other):
    assert one.states == other.states
    torch.testing.assert_close(
        *([own["tracker"] for own in o.returned] for o in (one, other)), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [(1, {"module.every": 3}), (1, {"trainer.precision": "bf16-mixed"}), (2, {})],
    ids=["gradients kept between batches", "bf16", "two ranks"],
)
def test_the_same_batches_give_lightnings_weights_and_hooks(warm_jobs, ranks, changes):
    ours, theirs = (
        warm_jobs(lambda cfg: cfg, CFG, module__draws=False, **changes).run(ranks, action=action)
        for action in (by_hardy, by_lightning)
    )
    assert ours.code == theirs.code == 0, ours.log + theirs.log
    assert ours.returned[0].pop("calls") == theirs.returned[0].pop("calls")
    torch.testing.assert_close(ours.returned[0], theirs.returned[0], rtol=0, atol=0)
    assert [own["tracker"]["total"] for own in ours.returned] == [
        own["tracker"]["total"] for own in theirs.returned
    ]


@pytest.mark.parametrize(("ranks", "precision"), [(1, "32-true"), (2, "32-true"), (2, "16-mixed")])
def test_a_gan_with_a_callback_is_killed_and_ends_bit_identical(warm_jobs, ranks, precision):
    calm, job = (warm_jobs(gan, CFG, module__every=3, trainer__precision=precision) for _ in range(2))
    last = ranks - 1
    faults = [
        raises(OSError("once"), 0, "updated", step=0),
        raises(OSError("once"), last, "backward", step=2),
        Fault("critic", lambda loss: loss * float("nan"), rank=last, step=3),
        kill(last, "critic", step=6),
        kill(0, "updated", step=7),
        raises(OSError("once"), last, "forward", step=9),
        kill(last, "backward", step=11),
    ]
    outcome = job.run(ranks, faults, action=with_tracker)
    assert_same(outcome, calm.run(ranks, action=with_tracker))
    assert outcome.result["inexact_from"] is None and len(job.events("step_retried")) >= 4
    for name in ("critic_loss_step", "critic_loss_epoch", "distance", "batches", "train/loss"):
        assert job.metric(name) == calm.metric(name) != {}
    if ranks == 2:  # The survivor saved the state from before the step, whose first update it had made.
        assert [event["step"] for event in job.events("start")] == [0, 6, 7, 11]
        assert len({own["tracker"]["total"] for own in outcome.returned}) == 2


def test_a_rank_without_samples_makes_the_same_updates_and_counts_nothing(warm_jobs):
    """The last two samples are one each for two of the ranks, which BatchNorm turns into one pair."""
    calm, job = (warm_jobs(gan, CFG, size=26, trainer__max_epochs=2) for _ in range(2))
    assert_same(
        job.run(3, [kill(2, "critic", step=2)], action=with_tracker), calm.run(3, action=with_tracker)
    )
    assert set(calm.metric("seen").values()) == {26} and not calm.events("replicas_differ", "step_skipped")


def test_a_sample_that_fails_after_the_first_update_is_found_and_dropped(warm_jobs):
    job = warm_jobs(gan, CFG, trainer__max_epochs=1)
    outcome = job.run(2, [raises(ValueError("bad label"), place="sample in step", index=13, times=None)])
    assert outcome.states[0] == outcome.states[1]
    assert [event["indices"] for event in job.events("sample_quarantined", "sample_dropped")] == [[13]]
    assert job.metric("seen") == {5: 39} and not job.events("step_skipped")


def test_ranks_that_make_different_updates_are_stopped(warm_jobs):
    def uneven(cfg):
        trainer = gan(cfg)
        trainer.model.every = 1 + trainer.rank
        return trainer

    job = warm_jobs(uneven, CFG)
    assert job.run(2).code == 1
    assert "Rank 0 came to the step() of optimizer 0, and rank 1 to manual_backward()" in job.log


def test_what_cannot_go_with_manual_optimization_is_refused_by_name(warm_jobs):
    job = warm_jobs(gan, CFG)
    assert job.run(trainer__gradient_clip_val=1, trainer__accumulate_grad_batches=2).code == 2
    assert "with trainer.gradient_clip_val" in job.log and "with trainer.accumulate_grad_batches" in job.log
    job.attempt(2, [kill(1, "critic", step=2)])
    assert job.run(1).code == 2 and "or a batch_size of 8" in job.log
    assert job.run(1, batch_size=8, trainer__allow_changes=["batch_size"]).code == 0, job.log


@pytest.mark.parametrize(
    ("batches", "when"),
    [
        (13, {"every_n_train_steps": 26}),
        (20, {"every_n_epochs": 2}),
        (20, {"every_n_epochs": 2, "save_on_train_epoch_end": False}),
    ],
    ids=["within an epoch", "at an epoch's end", "before an epoch's last hook"],
)
def test_lightnings_checkpoint_goes_on_with_its_callbacks_and_schedulers(warm_jobs, batches, when):
    def by_both(cfg):
        module = import_module("integrations.gan")
        saving = module.L.pytorch.callbacks.ModelCheckpoint("ckpt", "{step}", save_top_k=-1, **when)
        theirs = module.under_lightning(cfg, saving)
        theirs.lightning_module.trainer = theirs
        cfg["trainer"]["resume_from"] = f"ckpt/step={2 * batches}.ckpt"
        return by_hardy(cfg), module.summary(theirs.lightning_module)

    job = warm_jobs(lambda cfg: cfg, CFG, module__draws=False)
    outcome = job.run(action=by_both)
    assert outcome.code == 0, job.log
    ours, theirs = outcome.returned[0]
    calls = ours.pop("calls")
    assert calls == theirs.pop("calls")[-len(calls) :] and calls[0] == (
        "step",
        *divmod(batches, 10),
        2 * batches,
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert re.search("Taken: .*lr_schedulers.*callbacks.Tracker", job.log)
