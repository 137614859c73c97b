"""What a step costs in waits for the device, and that it computes what plain PyTorch does."""

import time
from dataclasses import dataclass
from importlib import import_module

import pytest
import torch
from gpu.tools import RARE_SAVES, OnGpu, Plain, be_deterministic, emulator, occupy_gpu
from harness import Samples, at, kill, raises
from harness.rank import fit
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

import hardy

pytestmark = pytest.mark.cuda


def counted(fields):
    """An action that fits, and returns by how much the emulator's counters grew in each step of the first epoch."""

    def action(trainer):
        from hardy.step.stepper import Stepper

        run, seen, overflows = Stepper.run, [], []

        def run_behind_a_kernel(stepper, batch):
            seen.append([getattr(emulator(), name) for name in fields.split()])
            overflows.append(stepper._progress.overflows)
            occupy_gpu(0.05)  # Or asking whether the device is done would pass for waiting.
            return run(stepper, batch)

        Stepper.run = run_behind_a_kernel
        trainer.fit()
        steps = [step for step in range(2, 5) if overflows[step] == overflows[step + 1]]  # Those run twice.
        return {tuple(b - a for a, b in zip(*seen[step : step + 2], strict=True)) for step in steps}

    return action


class Fused(Plain):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.parameters(), fused=True)


class Logging(Fused):
    def training_step(self, batch):
        self.log("mean", batch["x"].mean())
        return {"loss": super().training_step(batch), "weight": (batch["y"] < 1e9).sum()}

    def on_after_update(self):
        self.log("bias", self.model.last.bias.sum())


def lightning(cfg):
    return import_module("gpu.modules").logging_trainer(cfg)


ONE_EPOCH = {"trainer.max_steps": 6, "trainer.checkpoint.monitor": None, "size": 96, **RARE_SAVES}


@pytest.mark.emulated
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("trainer", "changes", "waits"),
    [
        (Fused, {"trainer.gradient_clip_val": 0.1}, 1),
        (Fused, {"trainer.precision": "16-mixed"}, 1),
        (Logging, {"trainer.precision": "bf16-mixed", "trainer.accumulate_grad_batches": 2}, 1),
        (lightning, {}, 1),
        (lightning, {"trainer.accumulate_grad_batches": 2}, 1),
        (OnGpu, {}, 2),
    ],
    ids=["clipping", "fp16", "logs and weights", "Lightning", "Lightning, accumulating", "on_before_update"],
)
def test_the_host_waits_once_a_step_and_never_in_pageable_memory(gpu_job, ranks, trainer, changes, waits):
    outcome = gpu_job(trainer, **ONE_EPOCH, **changes).run(ranks, action=counted("syncs pageable_syncs"))
    assert outcome.returned == [{(waits, 0)}] * ranks, outcome.log


class Stream(IterableDataset):
    def __init__(self):
        self.samples = Samples(96)

    def __iter__(self):
        return (self.samples[index] for index in range(96))


@dataclass(frozen=True)
class Fields:
    x: torch.Tensor
    y: torch.Tensor
    index: torch.Tensor

    def __getitem__(self, name):
        return getattr(self, name)


def as_fields(samples):
    return Fields(**default_collate(samples))


LOADERS = {
    "pinned": lambda: DataLoader(Samples(96), 4, num_workers=2, pin_memory=True),
    "not pinned": lambda: DataLoader(Samples(96), 4, num_workers=1),
    "frozen dataclass": lambda: DataLoader(Samples(96), 4, num_workers=1, collate_fn=as_fields),
    "stream": lambda: DataLoader(Stream(), 4, num_workers=2, pin_memory=True),
}


class Changing(Plain):
    """Changes its batch in place, which a retry must not see."""

    def train_dataloader(self):
        return LOADERS[self.cfg.loader]()

    def training_step(self, batch):
        assert batch["x"].is_cuda
        batch["x"].mul_(2)
        return super().training_step(batch)


class TwoUpdates(Changing):
    def configure_optimizers(self):
        parts = self.model.first, self.model.last
        return [
            {"optimizer": torch.optim.SGD(p.parameters(), 0.01), "step": self.training_step} for p in parts
        ]


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("trainer", "loader"), [*((Changing, name) for name in LOADERS), (TwoUpdates, "pinned")]
)
def test_the_next_batch_is_on_its_way_before_the_host_waits(gpu_job, trainer, loader):
    def uploads_between_wait_and_step(trainer):
        from hardy.data.workers import Workers
        from hardy.step.stepper import Stepper

        peek, wait, run = Workers.peek, torch.cuda.Event.synchronize, Stepper.run
        marks, late = {"uploads": 0}, []

        def peek_until_there(workers, ticket):  # The workers share two cores with everything else.
            while (data := peek(workers, ticket)) is None:
                time.sleep(0.01)
            return data

        Workers.peek = peek_until_there
        torch.cuda.Event.synchronize = lambda event: (marks.update(uploads=emulator().uploads), wait(event))
        Stepper.run = lambda *args: (marks.update(first=True), run(*args))[1]
        trainer.trace = lambda batch: (
            marks.pop("first", 0) and late.append(emulator().uploads - marks["uploads"])
        )
        trainer.fit()
        return late[1:]

    outcome = gpu_job(trainer, loader=loader, **ONE_EPOCH).run(action=uploads_between_wait_and_step)
    assert outcome.returned[0] == [0] * 5, outcome.log


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("trainer", "loader"), [(Changing, "pinned"), (Changing, "stream"), (TwoUpdates, "pinned")]
)
def test_batches_that_were_sent_ahead_give_the_bits_of_batches_that_were_not(gpu_job, trainer, loader):
    def never_ahead():
        import_module("hardy.transfers").Uploader.send_ahead = lambda *_: None

    faults = [raises(RuntimeError("once"), 0, step=2), raises(RuntimeError("once"), 1, "backward", step=4)]
    faults += [kill(1, step=7), kill(0, "sample", skip=60)]
    outcome = gpu_job(trainer, loader=loader).run(2, faults)
    assert outcome.state == gpu_job(trainer, loader=loader).run(2, before=never_ahead).state


@pytest.mark.parametrize("where", ["dataset", "collate_fn"])
def test_augmentation_on_the_gpu_in_the_ranks_own_process_is_exact(gpu_job, where):
    def noisy(data):
        return data | {"x": data["x"].cuda() + torch.randn(data["x"].shape, device="cuda")}

    class Noisy(Samples):
        def __getitem__(self, index):
            return noisy(super().__getitem__(index))

    class Augmenting(Plain):
        def train_dataloader(self):
            if where == "dataset":
                return DataLoader(Noisy(20), 4)
            return DataLoader(Samples(20), 4, collate_fn=lambda samples: noisy(default_collate(samples)))

    faults = [
        raises(OSError("once"), place="sample", index=6),
        raises(RuntimeError("once"), step=2),
        kill(step=7),
    ]
    assert gpu_job(Augmenting).run(1, faults).state == gpu_job(Augmenting).run(1).state


def test_a_run_on_the_cpu_pins_nothing(jobs):
    class Unpinned(OnGpu):
        def trace(self, batch):
            assert not batch["x"].is_pinned()

    assert jobs(Unpinned, trainer__accelerator="cpu", trainer__max_steps=3).run().state["updates"] == 3


@pytest.mark.emulated
def test_a_compiled_model_resumes_exactly(gpu_job):
    class Compiled(Exact):
        def training_step(self, batch):
            return at("forward", super().training_step(batch), step=self.step)

    def without_inductor():
        torch.compiler.set_stance(force_backend="aot_eager")

    job, calm = (gpu_job(Compiled, {"trainer": {"max_steps": 6, "compile": True}}) for _ in range(2))
    expected = calm.run(before=without_inductor).state
    assert job.run(1, [kill(step=3)], before=without_inductor).state == expected


class Exact(hardy.Trainer):
    """No randomness, so that a bare loop can do the same."""

    def configure_model(self):
        be_deterministic()
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0.01)

    def train_dataloader(self):
        x = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
        return DataLoader(
            list(zip(x, x.sum(1, keepdim=True), strict=True)), 8, num_workers=1, pin_memory=True
        )

    def training_step(self, batch):
        return (
            nn.functional.mse_loss(predicted := self.model(batch[0]), batch[1]) + predicted.softmax(0)[0, 0]
        )


@pytest.mark.parametrize(
    ("precision", "dtype"), [("32-true", None), ("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)]
)
def test_the_weights_are_those_of_a_bare_loop(gpu_job, precision, dtype):
    def bare_loop(trainer):
        trainer.model = trainer.configure_model().cuda()
        optimizer, scaler = (
            trainer.configure_optimizers(),
            torch.amp.GradScaler(enabled=dtype is torch.float16),
        )
        for _ in range(3):
            for batch in trainer.train_dataloader():
                before = [buffer.clone() for buffer in trainer.model.buffers()], scaler.get_scale()
                with torch.autocast("cuda", dtype, enabled=dtype is not None):
                    loss = trainer.training_step([tensor.cuda() for tensor in batch])
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                if scaler.get_scale() < before[1]:  # hardy undoes all of a step that overflows.
                    torch._foreach_copy_(list(trainer.model.buffers()), before[0])
        return {name: tensor.cpu() for name, tensor in trainer.model.state_dict().items()}

    job = gpu_job(Exact, {"trainer": {"max_epochs": 3, "precision": precision}})
    plain = job.attempt(action=bare_loop)
    assert plain.code == 0, plain.log
    torch.testing.assert_close(job.run(1).tensors, plain.returned[0], rtol=0, atol=0)


class Masked(Plain):
    """Rank 1 has no tokens at step 2. It gives a mean over none, or with `knows` no loss at all."""

    def training_step(self, batch):
        mask = torch.full_like(batch["y"], float((self.step, self.rank) != (2, 1)))
        each = (self.model(batch["x"]) - batch["y"]) ** 2
        if self.cfg.knows and not mask.any():
            return None
        return {"loss": (each * mask).sum() / mask.sum(), "weight": mask.sum()}


def test_a_mean_over_no_tokens_is_left_out_and_skips_nothing(gpu_job):
    job = gpu_job(Masked, knows=False)
    assert job.run(2).state == gpu_job(Masked, knows=True).run(2).state
    assert not job.events("step_skipped", "step_retried")


def test_outputs_that_the_next_micro_batch_overwrites_are_kept(gpu_job):
    class Replaying(Plain):
        """Returns the same memory every time, as a CUDA graph does."""

        def training_step(self, batch):
            self._static = getattr(self, "_static", torch.zeros(4, device=self.device))
            self._static.copy_(batch["index"])
            return {"loss": super().training_step(batch), "first": self._static[0], "all": self._static}

        def on_after_update(self):
            self.state["calls"].append([output["all"].tolist() for output in self.step_outputs])

        def train_dataloader(self):
            return DataLoader(Samples(8), 4)

    job = gpu_job(Replaying, trainer__accumulate_grad_batches=2, trainer__max_steps=1)
    assert [[0, 1, 2, 3], [4, 5, 6, 7]] in job.run(1).state["state"]["calls"]
    assert job.metric("train/first") == {1: 2.0}


def test_buffers_that_grow_are_shared_and_undone(gpu_job):
    class Growing(Plain):
        def configure_model(self):
            model = super().configure_model()
            model.register_buffer("seen", torch.zeros(0))
            return model

        def training_step(self, batch):
            loss = super().training_step(batch)
            self.model.seen = torch.cat([self.model.seen, batch["y"][:1]])
            return loss

    outcome = gpu_job(Growing).run(2, [raises(RuntimeError("before it grew"), 1, step=2), kill(0, step=9)])
    assert outcome.state == gpu_job(Growing).run(2).state and len(outcome.tensors["seen"]) == 21


def rich_from_its_class(cfg):
    modules = import_module("integrations.modules")
    be_deterministic()
    return modules.LightningTrainer(cfg, modules.Rich, modules.Points())


@pytest.mark.emulated
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_lightning_module_built_by_the_trainer_reports_what_it_does_on_a_cpu(gpu_job, jobs, ranks):
    cfg = {"trainer": {"max_epochs": 2, "checkpoint": {"every_steps": 4}}}
    job, on_cpu = gpu_job(rich_from_its_class, cfg), jobs(rich_from_its_class, cfg)
    outcome = job.run(ranks, [kill(ranks - 1, step=5), raises(RuntimeError("once"), 0, step=8)], action=fit)
    assert outcome.state == gpu_job(rich_from_its_class, cfg).run(ranks).state
    assert outcome.result["metrics"] == pytest.approx(on_cpu.run(ranks).result["metrics"], rel=1e-4)


def test_what_a_lightning_module_logs_in_its_step_arrives(gpu_job, jobs):
    job, on_cpu = gpu_job(lightning, **ONE_EPOCH), jobs(lightning, **ONE_EPOCH)
    assert (job.run(2, [kill(1, step=3)]).code, on_cpu.run(2).code) == (0, 0)
    for name in ("loss_step", "loss_epoch", "rate", "total_step", "total_epoch"):
        assert job.metric(name) == pytest.approx(on_cpu.metric(name), rel=1e-3) != {}
