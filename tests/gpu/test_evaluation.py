"""Callbacks, whole-set metrics and manual optimization, on GPUs."""

from importlib import import_module

import pytest
import torch
from gpu.test_steps import ONE_EPOCH, Fused, counted
from gpu.tools import RARE_SAVES, OnGpu, be_deterministic, resumed_at
from harness import kill, raises

import hardy

pytestmark = pytest.mark.cuda


class Averaged(OnGpu):
    def configure_callbacks(self):
        return hardy.EMA(0.8, average_buffers=True)

    def validation_step(self, batch):
        self.collect("index", batch["index"])
        self.collect("rows", [{"x": row} for row in batch["x"]])
        return super().validation_step(batch)

    def on_validation_end(self, metrics):
        assert self.collected["index"].is_cpu and self.collected["rows"][0]["x"].is_cpu
        self.state["collected"] = self.collected["index"].tolist()


def test_a_kill_while_the_average_is_in_the_model_loses_nothing(gpu_job):
    job = gpu_job(Averaged, **RARE_SAVES)
    state = job.run(2, [kill(1, "validation", step=7)]).state
    assert state == gpu_job(Averaged, **RARE_SAVES).run(2).state and resumed_at(job) == [7]
    assert state["state"]["collected"] == list(range(11))


@pytest.mark.emulated
def test_the_average_adds_no_wait_for_the_device(gpu_job):
    class Quick(Fused):
        configure_callbacks = Averaged.configure_callbacks

    assert (
        gpu_job(Quick, **ONE_EPOCH).run(2, action=counted("syncs pageable_syncs")).returned == [{(1, 0)}] * 2
    )


def gan(cfg):
    be_deterministic()
    return import_module("integrations.gan").under_hardy(cfg)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_gan_is_rescued_between_its_updates(gpu_job, precision):
    cfg = {"size": 42, "module": {"every": 2}, "trainer": {"max_epochs": 2, "precision": precision}}
    job = gpu_job(gan, cfg, **RARE_SAVES)
    faults = [raises(OSError("once"), 0, "updated", step=1), kill(1, "critic", step=3)]
    outcome = job.run(2, faults)
    assert outcome.states == gpu_job(gan, cfg, **RARE_SAVES).run(2).states and resumed_at(job) == [3]
    torch.testing.assert_close(*(own["tensors"] for own in outcome.returned), rtol=0, atol=0)
